"""What an integration may observe and ask of a loader. It uses the names here, and the public DataLoader.

Each operation takes the loader and does one thing to it. None hands out the Runtime, an epoch or an executor,
so those can change without a framework's code noticing.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from slabloader.loader.config import OBSERVING, Config, Loader, Options, choose_seeding, read_config
from slabloader.loader.fetch.stream_support import BEFORE_LOAD, RECOGNISERS, StreamSupport
from slabloader.loader.progress import Carryover
from slabloader.loader.report.advice import Advice, Machine, advise
from slabloader.loader.report.stats import Stats
from slabloader.loader.runtime import runtime_of as _runtime_of
from slabloader.loader.sampling.seeds import derive
from slabloader.loader.sampling.stateful import is_stateful
from slabloader.loader.state.format import is_in_mid_epoch, seal, verify
from slabloader.loader.state.load import Saved
from slabloader.loader.state.read_ahead import MOST_HELD, Checkpoint, ReadAhead

# These are passed on from the floors below, beside the operations of this module.
__all__ = [
    "BEFORE_LOAD", "MOST_HELD", "OBSERVING", "RECOGNISERS", "Advice", "Checkpoint", "Config", "Machine",
    "Options", "Saved", "Stats", "StreamSupport", "advise", "choose_seeding", "is_in_mid_epoch",
    "is_stateful", "read_config", "seal", "verify",
]  # fmt: skip

_Notes = TypeVar("_Notes")


class Hooks:
    """Each is called for every drop-in, so it must first tell whether its framework is the caller."""

    def before_iter(self, loader: Loader) -> None:
        pass

    def checkpoint(self, loader: Loader) -> dict[str, Any] | None:
        """Returns what state_dict() gives in place of the loader's own state."""
        return None

    def load(self, loader: Loader, state: Any) -> bool:
        """Returns True if it has taken the state in place of load_state_dict()."""
        return False


REGISTERED: list[Hooks] = []


class Position(NamedTuple):
    """How far the latest epoch has come."""

    batches: int
    samples: int
    is_finished: bool
    is_over: bool  # It has finished, and not in a failure that a resume would try again.


def position(loader: Loader) -> Position | None:
    if (epoch := _runtime_of(loader).epoch) is None:
        return None
    return Position(epoch.progress.batches, epoch.progress.samples, epoch.finished, epoch.is_over)


def stats_of(loader: Loader) -> Stats:
    return _runtime_of(loader).stats


def gauge(loader: Loader) -> Callable[[], dict[str, Any] | None]:
    """Returns a function that gives what stats() would, or None once nothing uses the loader."""
    method = weakref.WeakMethod(_runtime_of(loader).statistics)
    return lambda: (statistics := method()) and statistics()


def close(loader: Loader) -> None:
    """Ends its workers and frees its slabs, also if it is of torch's own class."""
    _runtime_of(loader).close()
    vars(loader)["_iterator"] = None


def notes(loader: Loader, kind: type[_Notes]) -> _Notes:
    """Returns the loader's one instance of that class. No copy or fork of the loader shares it."""
    return _runtime_of(loader).notes.setdefault(kind, kind())  # type: ignore[no-any-return]


def save(loader: Loader, caller: Checkpoint) -> dict[str, Any]:
    return _runtime_of(loader).state_dict(loader, caller)


def load(loader: Loader, state: Any, or_else: str, may_reshard: bool) -> None:
    """`or_else` is the way out that an error offers, besides building the loader as it was."""
    _runtime_of(loader).load_state_dict(loader, state, or_else, may_reshard)


def unapplied(loader: Loader) -> Saved | None:
    """Returns the state that was loaded, until a next() has applied it."""
    return _runtime_of(loader).saved


def apply_again(loader: Loader, saved: Saved, as_finished: bool = False) -> None:
    """Has the next iter() go on from a state that unapplied() gave, or from the end of its epoch."""
    if as_finished:
        saved = dataclasses.replace(saved, own=saved.own | {"epoch": saved.own["epoch"] | {"finished": True}})
    _runtime_of(loader).saved = saved


def expect_read_ahead(loader: Loader, allows_looks: bool = False) -> None:
    """From the next iter() on, a Checkpoint can leave out batches that were delivered.

    Without `allows_looks`, the framework itself gives a state back that it has not used.
    """
    runtime = _runtime_of(loader)
    runtime.read_ahead, runtime.allows_looks = runtime.read_ahead or ReadAhead(), allows_looks


def set_origin(loader: Loader, seed: int, epoch: int) -> None:
    """Under sample seeding, iter() draws no seed from now on, and does not count its calls."""
    _runtime_of(loader).origin = Carryover(epoch, seeds=(derive(seed),) * 4)


def skip_counter(loader: Loader) -> Callable[[int], None]:
    """Returns a function by which a sampler says how many samples it has left out at the epoch's start."""
    reference = weakref.ref(_runtime_of(loader))

    def count(samples: int) -> None:
        if (runtime := reference()) is not None and (epoch := runtime.epoch) is not None:
            epoch.source.anchor(0, epoch.source.position(0) + samples)

    return count


def finish_prefetched(loader: Loader) -> None:
    """Has persistent workers run out an epoch that is cut short, so that a state shows their draws."""
    epoch = _runtime_of(loader).epoch
    if epoch is not None and epoch.config.persistent and (executor := epoch.executor()):
        epoch.progress = epoch.progress._replace(workers=executor.end_epoch() or epoch.progress.workers)
