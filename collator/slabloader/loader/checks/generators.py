"""Torch seeds a worker's global generators, but one that the dataset holds is copied to each as it stands.

The rule: a generator is in the same state in two workers after their first batches, and in another common
state after their second ones, although they loaded different samples. One batch is not enough, since a
generator may be used once to make a table that all workers need alike.
"""

import zlib

from slabloader.introspect.checksum import checksum
from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe
from slabloader.loader.config import Config

_Step = tuple[str, int, int]  # These are a generator's name, and checksums of its two states.


class _Steps(Probe):
    _first: dict[str, tuple[object, int]] | None = None

    def wanted(self, config: Config) -> int:
        return 2 if config.workers > 1 else 0

    def look(self, loaded: Loaded) -> tuple[int, list[_Step]] | None:
        """A persistent worker's second batch may come in its second epoch."""
        own = self._generators.own
        states = self._generators.snapshot() if own else {}
        now = {name: (generator, zlib.crc32(states[name])) for name, generator in own.items()}
        if self._first is None:
            self._first = now
            return None
        self.batches, steps = 0, []
        for name in filter(self._should_differ, now):
            # One that is made anew may well have a seed that neighbouring samples share.
            (generator, before), after = self._first.get(name, (None, 0)), now[name][1]
            if generator is own[name] and before != after:
                steps.append((name, before, after))
        return (checksum(loaded.indices), steps) if steps else None

    def _should_differ(self, name: str) -> bool:
        """Workers must agree on the draws by which a stream shuffles itself before they split it."""
        return not (self._config.is_stream and name.startswith("dataset"))


class RepeatedGenerator(Check):
    probe = _Steps

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config, self._seen = config, dict[_Step, tuple[int, int]]()

    def weigh(self, worker: int, evidence: tuple[int, list[_Step]], batch: object) -> str | None:
        indices, steps = evidence
        for step in steps:
            other, other_indices = self._seen.setdefault(step, (worker, indices))
            if other != worker and (self._config.is_stream or other_indices != indices):
                return (
                    f"The random generator {step[0]} gives the same numbers in every worker, so "
                    "augmentations repeat. Seed it in worker_init_fn from "
                    "torch.utils.data.get_worker_info().seed, or draw from the global generators of torch, "
                    "NumPy or Python."
                )
        return None
