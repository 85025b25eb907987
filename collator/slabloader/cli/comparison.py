"""Checks and times one loader on torch's iterator and on slabs. It needs install()."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch.utils.data

from slabloader.cli.epochs import Inspection, Timing, inspect_epoch, time_epoch
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.fingerprint import first_difference
from slabloader.cli.output import counted, milliseconds
from slabloader.loader import hooks
from slabloader.loader.hooks import Machine, advise
from slabloader.slabs import cuda
from slabloader.torch_internals import StockLoader
from slabwatch.units import format_size

Loader = torch.utils.data.DataLoader[Any]
_YOURS, _OURS = "your loader", "loader on slabs"
_WORTHWHILE = 1.1  # A smaller gain is within the noise of most machines.
_BEYOND_NOISE = 2  # Such a gain in the median stands, even with one slow round.
_HEADER = ["", "median ms", "range", "speed-up", "first batch ms", "added memory"]


class Comparison:
    def __init__(self, loader: Loader, takes_options: bool = True) -> None:
        self._loader, self._takes_options = loader, takes_options
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        found = (getattr(owner, "generator", None) for owner in owners)
        self._states = [(each, each.get_state()) for each in found if isinstance(each, torch.Generator)]

    def run(self, batches: int, seconds: float | None, rounds: int) -> Iterator[str | list[list[str]]]:
        """Gives lines of text, and a table with its header."""
        loader, seen = self._loader, {_YOURS: self._inspect(_YOURS, batches, seconds or math.inf)}
        if not (count := len(seen[_YOURS].batches)):
            raise BadInput("your loader gave no batch. Check the dataset's length, and drop_last.")
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        settings = f"batch_size={size}, num_workers={loader.num_workers}"
        yield f"{counted(count, 'batch', 'batches')} a round, {settings}."
        seen[_OURS] = self._inspect(_OURS, count)
        yield self._verdict(seen[_YOURS], seen[_OURS])

        with self._copy(_YOURS) as yours, self._copy(_OURS) as ours:
            timings = _time({_YOURS: yours, _OURS: ours}, count, rounds)
            times, steps = list(_where_time_goes(ours, rounds)), self._next_steps(ours, count)
        medians = {name: statistics.median(each.total_s for each in timings[name]) for name in timings}
        speed_up = medians[_YOURS] / medians[_OURS]
        yield ""
        yield [_HEADER, *(_row(name, timings[name], medians[_YOURS], seen[name]) for name in timings)]
        if is_noisy(timings[_YOURS], timings[_OURS], speed_up):
            yield "The ranges overlap, so part of the speed-up may be noise. More --rounds would tell."
        first = f"Put `slabloader run` before your command: it loads {speed_up:.1f}x as fast."
        if speed_up < _WORTHWHILE:
            first = "Changing the loader alone gains no speed here."
        yield from ("", f"Where the time goes in the {_OURS}", *(f"- {line}" for line in times))
        yield from ("", "What to change next", *(f"- {line}" for line in (first, *steps)))

    @contextlib.contextmanager
    def _copy(self, name: str) -> Iterator[Loader]:
        """Gives what lies under a subclass's own __iter__, since that is the part that `run` replaces."""
        for generator, state in self._states:
            generator.set_state(state)
        copy = object.__new__(StockLoader if name == _YOURS else torch.utils.data.DataLoader)
        vars(copy).update(vars(self._loader), _iterator=None)
        try:
            yield copy
        finally:
            hooks.close(copy)

    def _inspect(self, name: str, count: int, seconds: float = math.inf) -> Inspection:
        with self._copy(name) as loader, _blame(name):
            return inspect_epoch(loader, count, seconds)

    def _verdict(self, yours: Inspection, ours: Inspection) -> str:
        arrange = list if self._loader.in_order else sorted
        if not (difference := first_difference(arrange(yours.batches), arrange(ours.batches))):
            return f"The {_OURS} gives exactly your loader's batches."
        if not self._loader.in_order:
            return "The batches could not be checked: with in_order=False, timing decides which come."
        again = self._inspect(_YOURS, len(yours.batches))
        if own := first_difference(yours.batches, again.batches, "the first run"):
            return (
                f"The batches could not be checked, because your loader differs from itself: {own}. "
                "Seed its own generators, or draw from the global ones of random, NumPy or torch."
            )
        raise CheckFailed(
            f"the {_OURS} differs from your loader: {difference}. Known causes: samples whose values "
            "torch's workers wrap to fit the first one's dtype, and a dataset that returns one reused buffer."
        )

    def _next_steps(self, loader: Loader, count: int) -> list[str]:
        try:
            share = min(count / len(loader), 1.0)
        except Exception:  # The stream or the sampler has no length.
            share = 1.0
        steps = advise(hooks.stats_of(loader), self._takes_options, Machine.here(), share)
        if cuda.driver.available() and not loader.pin_memory:
            steps.append("Set pin_memory=True, and copy batches to the GPU with non_blocking=True.")
        return steps


@contextlib.contextmanager
def _blame(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name == _YOURS:
            raise BadInput(f"{name} raised the {type(error).__name__} above.") from error
        raise CheckFailed(f"the {name} raised the error above, which your loader did not.") from error


def _time(loaders: dict[str, Loader], count: int, rounds: int) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in loaders}
    for _ in range(rounds):
        for name, loader in loaders.items():
            with _blame(name):
                timings[name].append(time_epoch(loader, count))
            if name == _YOURS and not timings[name][-1].first_batch_s:
                raise BadInput(
                    "your loader gave no batch in a later epoch, so it cannot be timed. Have the stream "
                    "or sampler make a new iterator in its __iter__, instead of keeping one."
                )
    return timings


def is_noisy(yours: list[Timing], other: list[Timing], speed_up: float) -> bool:
    """Whether a modest gain that would be recommended has a round that was slower than one of the user's."""
    slowest, fastest = max(each.total_s for each in other), min(each.total_s for each in yours)
    return _WORTHWHILE <= speed_up < _BEYOND_NOISE and slowest > fastest


def _row(name: str, rounds: list[Timing], stock_s: float, seen: Inspection) -> list[str]:
    totals = [each.total_s for each in rounds]
    first = statistics.median(each.first_batch_s for each in rounds)
    spread = f"{milliseconds(min(totals))}-{milliseconds(max(totals))}"
    median, memory = milliseconds(statistics.median(totals)), format_size(seen.added_bytes)
    return [name, median, spread, f"{stock_s / statistics.median(totals):.1f}x", milliseconds(first), memory]


def _where_time_goes(loader: Loader, rounds: int) -> Iterator[str]:
    stats = hooks.gauge(loader)() or {}
    fetch, collate, wait = (milliseconds(stats[name] / rounds) for name in ("fetch_s", "collate_s", "wait_s"))
    share = stats["fetch_s"] / (stats["fetch_s"] + stats["collate_s"] or 1)
    yield (
        f"Your dataset: {fetch} ms a round over all processes, {share:.0%} of the work, "
        f"{stats['fetch_s'] / max(stats['samples'], 1) * 1e6:,.1f} microseconds a sample."
    )
    yield f"Collating: {collate} ms a round, into {format_size(stats['pool_bytes'])} of slabs."
    for field, reasons in stats["fallbacks"].items():
        if not all(reason.startswith("collate_fn ") for reason in reasons):
            yield f"{field} is collated by torch ({'; '.join(reasons)})."
    yield f"The trainer waited {wait} ms a round."
    if slowest := stats["slowest_samples"][:3]:
        yield "Slowest samples: " + ", ".join(f"{index} ({milliseconds(s)} ms)" for index, s in slowest) + "."
