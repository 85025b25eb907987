"""Persistent workers keep their copy of the dataset, which set_epoch in the trainer never reaches."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, roots_of
from slabloader.loader.config import Config
from slabloader.loader.sampling.checksum import checksum
from slabloader.loader.sampling.held_generators import held, held_by_path

_RUN_BY_WORKERS = ("__getitem__", "__getitems__", "__call__", "forward")


def _codes(kind: type, name: str) -> Iterator[types.CodeType]:
    """Of a method or property, and of those that it overrides and calls."""
    for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
        function = member.fget if type(member) is property else member
        if type(function) is not types.FunctionType:
            return
        yield (code := getattr(inspect.unwrap(function), "__code__", function.__code__))
        if name not in code.co_names:
            return


def _uses(kind: type, methods: list[str]) -> set[tuple[str, str]]:
    """(opname, attribute), in these methods of the class and all that they mention."""
    uses = set()
    for name in methods:
        codes = list(_codes(kind, name))
        for code in codes:
            codes += [each for each in code.co_consts if type(each) is types.CodeType]
            methods += [each for each in code.co_names if each not in methods]
            for before, step in itertools.pairwise(dis.get_instructions(code)):
                if before.argrepr.endswith("self") or step.opname == "STORE_ATTR":  # `+=` stores from afar
                    uses.add((step.opname, step.argrepr))
    return uses


@functools.lru_cache(256)
def _attributes(kind: type, is_stream: bool) -> list[str]:
    """What its set_epoch writes and a worker reads. One that only a sampler reads need not reach them."""
    if not hasattr(kind, "set_epoch") or (issubclass(kind, Sampler) and not is_stream):
        return []
    read = _uses(kind, [*_RUN_BY_WORKERS, *("__iter__", "__next__") * is_stream])
    written = [name for opname, name in _uses(kind, ["set_epoch"]) if opname == "STORE_ATTR"]
    return sorted(name for name in written if ("LOAD_ATTR", name) in read)


def _holders(config: Config) -> dict[str, Any]:
    def has_some(value: Any) -> bool:
        return bool(_attributes(type(value), config.is_stream))  # type: ignore[arg-type]

    roots = roots_of(config)
    return held_by_path(roots, has_some) if config.persistent and held(roots, has_some) else {}


def _values(config: Config, holders: dict[str, Any]) -> dict[str, int]:
    """As checksums, by path. No property runs."""
    values = {}
    for path, holder in holders.items():
        for name in _attributes(type(holder), config.is_stream):  # type: ignore[arg-type]
            value = inspect.getattr_static(holder, name, None)
            is_slot = type(value) is types.MemberDescriptorType
            values[f"{path}.{name}"] = checksum(getattr(holder, name, None) if is_slot else value)
    return values


class _Values(Probe):
    _holders: dict[str, Any] | None = None

    def look(self, loaded: Loaded) -> dict[str, int] | None:
        if not self._epoch or loaded.batches > 1:
            return None
        if self._holders is None:
            self._holders = _holders(self._config)
        return _values(self._config, self._holders) or None


class StaleEpoch(Check):
    """A worker that has the value by shared memory, or counts epochs itself, no longer has the first one."""

    probe = _Values
    _holders: dict[str, Any] | None = None

    def begin(self, config: Config, beginning: Beginning) -> None:
        if self._holders is None:
            self._holders = _holders(config)
            self._first = _values(config, self._holders)
        self._config, self._latest = config, _values(config, self._holders)

    def weigh(self, worker: int, evidence: dict[str, int], batch: Any) -> str | None:
        for path, value in evidence.items():
            if value == self._first.get(path) != self._latest.get(path):
                return (
                    f"{path.rpartition('.')[0]}.set_epoch does not reach the workers: {path} has changed in "
                    "the trainer, but persistent workers keep their copy from the first epoch. Keep it in "
                    "shared memory, such as a multiprocessing.Value, or set persistent_workers=False."
                )
        return None
