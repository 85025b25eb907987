"""Where a loader's time goes, over its whole life."""

import collections
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from slabloader.collate.recipe import WHOLE_BATCH, report_fallback
from slabloader.datasets.protocols import class_keeps_state, is_told_the_epoch
from slabloader.introspect.walk import held
from slabloader.known.plan import Step
from slabloader.loader.config import Config
from slabloader.loader.report.profile import PINNING

_KEPT = 10
# These are keys of Stats.amounts. Those of the profile are pairs of "computing" or "waiting" and a label.
DECODED_BYTES, SAMPLE_BYTES, SIZES_TOLD = "bytes of JPEG pixels", "bytes of a sample", "sizes told"
HELPERS_S = "CPU seconds of the workers' other threads"


class Slowest:
    """The slowest samples so far, as (index, seconds). Whoever reports them resets `changed`."""

    def __init__(self) -> None:
        self.samples: list[tuple[Any, float]] = []
        self.changed = False

    def note(self, index: Any, seconds: float) -> float:
        """Returns the time that a sample must exceed to be worth noting."""
        samples = self.samples
        if len(samples) < _KEPT or seconds > samples[-1][1]:
            name = index if type(index) in (int, str) else repr(index)[:200]  # An index may be large.
            best = dict(samples)
            best[name] = max(seconds, best.get(name, 0.0))
            samples = self.samples = sorted(best.items(), key=lambda item: -item[1])[:_KEPT]
            self.changed = True
        return samples[-1][1] if len(samples) == _KEPT else 0.0

    def merge(self, samples: list[tuple[Any, float]]) -> None:
        for index, seconds in samples:
            self.note(index, seconds)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What advice must know of a Config. It holds none of the user's objects, so it can outlive them."""

    is_installed: bool = False
    workers: int = 0
    prefetch_factor: int = 2
    concurrency: int = 1
    is_persistent: bool = False
    is_batched: bool = True
    is_seeded: bool = False
    scales_workers: bool = False
    prefetches_next_epoch: bool = False
    can_split: bool = True  # Several workers could fill one batch.
    is_stream: bool = False
    is_ours: bool = False  # The dataset is one of slabloader's.
    keeps_state: bool = False
    has_set_epoch: bool = False
    caps_threads: bool = False
    has_stock_sampler: bool = True  # Its next epoch can then be guessed.

    @classmethod
    def of(cls, config: Config, has_stock_sampler: bool, last: "Setup | None") -> "Setup":
        kind, recipe = type(config.dataset), config.recipe
        if last is not None and last.workers:  # The search may take milliseconds, so it is not repeated.
            has_set_epoch = last.has_set_epoch
        else:
            has_set_epoch = bool(config.workers and held(config.roots(), is_told_the_epoch))
        return cls(
            is_installed=config.is_installed,
            workers=int(config.workers),
            prefetch_factor=config.prefetch_factor,
            concurrency=config.concurrency,
            is_persistent=config.persistent,
            is_batched=config.batched,
            is_seeded=config.seeding == "sample",
            scales_workers=config.scales_workers,
            prefetches_next_epoch=config.prefetch_next_epoch,
            can_split=config.batched and (recipe.fn, recipe.pad, config.batch_transform) == (None,) * 3,
            is_stream=config.is_stream,
            is_ours=kind.__module__.partition(".")[0] == "slabloader",
            keeps_state=class_keeps_state(config.dataset),
            has_set_epoch=has_set_epoch,
            caps_threads=config.worker_threads is not None,
            has_stock_sampler=has_stock_sampler,
        )


class Stats:
    def __init__(self) -> None:
        self.setup: Setup | None = None  # This is as of the latest iter().
        self.batches = self.samples = self.restarts = self.bad_samples = 0
        self.wait_s = self.busy_s = self.fetch_s = 0.0
        self.loop_s = 0.0  # It runs from each epoch's first next() to its latest.
        self.epochs = 0
        self.iter_s = self.first_batch_s = 0.0  # The second is a part of wait_s, and the first is not.
        self.cpu_s = self.clock_s = 0.0  # They cover only the batches for which both were read.
        self.slowest = Slowest()
        self.amounts = collections.defaultdict[Any, float](float)
        self.pin_s = 0.0
        self.epoch_samples: int | None = None  # A whole epoch has had so many, over all ranks.
        # Each observer is called as a next() begins, and with True once an epoch has ended.
        self.observers: dict[str, Callable[[Stats, bool], None]] = {}
        self.last_wait = 0.0, 0.0  # The latest batch was asked for and delivered at these times.
        self.spans: list[tuple[int, int, float, float]] = []  # The observer that traces takes them out.
        self._steps: dict[str, list[Step]] = {}  # These are the latest for each part of the work.
        # This says why this epoch's collate function is a fallback, and how many batches came before.
        self._collate_fn: tuple[str | None, int] = None, 0
        self._fallbacks: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def note_iter(self, config: Config, has_stock_sampler: bool, seconds: float) -> None:
        self.setup = Setup.of(config, has_stock_sampler, self.setup)
        self.epochs += 1
        self.iter_s += seconds
        self._fallbacks, self._collate_fn = self._all_fallbacks(), (config.recipe.bypass, self.batches)

    def add(self, other: "Stats") -> None:
        """Adds the figures of a loader that was made alike."""
        for name, value in vars(other).items():
            if isinstance(value, int | float) and name != "epoch_samples":
                setattr(self, name, getattr(self, name) + value)
        self.setup, self._steps = other.setup, self._steps | other._steps
        self.epoch_samples = other.epoch_samples or self.epoch_samples
        self.note_amounts(list(other.amounts.items()))
        self.slowest.merge(other.slowest.samples)
        for field, reasons in other._all_fallbacks().items():
            self._fallbacks[field].update(reasons)

    def _all_fallbacks(self) -> dict[str, collections.Counter[str]]:
        fallbacks = copy.deepcopy(self._fallbacks)
        reason, before = self._collate_fn
        if reason is not None and self.batches > before:
            fallbacks[WHOLE_BATCH][reason] += self.batches - before
        return fallbacks

    def note_fallbacks(self, fallbacks: list[tuple[str, str]]) -> None:
        for field, reason in fallbacks:
            if not self._fallbacks[field][reason]:
                report_fallback(field, reason)
            self._fallbacks[field][reason] += 1

    def note_amounts(self, amounts: list[tuple[Any, float]]) -> None:
        for key, amount in amounts:
            self.amounts[key] += amount

    def tell_observers(self, is_at_the_end: bool) -> None:
        for observer in list(self.observers.values()):
            observer(self, is_at_the_end)

    def profile(self) -> list[dict[str, Any]]:
        """The largest part comes first."""
        parts = {key[1]: {"computing_s": 0.0, "waiting_s": 0.0} for key in self.amounts if type(key) is tuple}
        for label, part in parts.items():
            part.update({f"{how}_s": self.amounts.get((how, label), 0.0) for how in ("computing", "waiting")})
        if parts and self.pin_s:
            parts[PINNING] = {"computing_s": self.pin_s, "waiting_s": 0.0}
        return [
            {"name": name, **parts[name]} for name in sorted(parts, key=lambda it: -sum(parts[it].values()))
        ]

    def note_fast_samples(self, news: list[tuple[str, list[Step]]]) -> None:
        self._steps = self._steps | dict(news)

    @property
    def steps(self) -> list[Step]:
        """A step that the dataset's plan has declined may still have been fast by its single calls."""
        planned, calls, collate = (self._steps.get(part, []) for part in ("dataset", "calls", "collate"))
        fast = {name for name, why in calls if why is None}
        planned = [step for step in planned if step[0] not in fast]
        return [*planned, *(step for step in calls if step[0] not in dict(planned)), *collate]

    def as_dict(self, pool_bytes: int, pinned: bool, workers: int) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "samples": self.samples,
            "wait_s": self.wait_s,
            "wait_share": (self.wait_s + self.iter_s) / (self.loop_s + self.iter_s) if self.loop_s else 0.0,
            "epochs": self.epochs,
            "loop_s": self.loop_s + self.iter_s,
            "start_s": self.iter_s + self.first_batch_s,
            "workers": workers,
            "fetch_s": self.fetch_s,
            "collate_s": max(self.busy_s - self.fetch_s, 0.0),
            "cpu_share": min(self.cpu_s / self.clock_s, 1.0) if self.clock_s else 0.0,
            "pool_bytes": pool_bytes,
            "pinned": pinned,
            "restarts": self.restarts,
            "bad_samples": self.bad_samples,
            "fallbacks": {field: dict(reasons) for field, reasons in self._all_fallbacks().items()},
            "fast_samples": [{"name": name, "fast": not why, "reason": why} for name, why in self.steps],
            "profile": self.profile(),
            "slowest_samples": list(self.slowest.samples),
        }
