"""Checks and times several ways to iterate one loader. Both forms of `compare` come here."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.utils.data

from slabloader.cli.epochs import Inspection, Timing, inspect_epoch, time_epoch
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.fingerprint import first_difference
from slabloader.cli.output import Block, counted, milliseconds
from slabloader.cli.user_code import blamed
from slabloader.loader.hooks import Machine, advise
from slabloader.loader.runtime import Runtime, runtime_of
from slabloader.slabs import cuda
from slabwatch.units import format_size

Loader = torch.utils.data.DataLoader[Any]
YOURS = "your loader"
WORTHWHILE = 1.1  # a smaller gain is within the noise of most machines
_BEYOND_NOISE = 2  # such a gain in the median stands, even with one slow round
_HEADER = ["", "median ms", "range", "speed-up", "first batch ms", "added memory"]


class Comparison:
    """`makers` give a new loader at each call. The first is YOURS, and the last runs on our iterator.

    `recommend` turns the speed-ups of the others into a sentence.
    """

    def __init__(
        self,
        makers: Mapping[str, Callable[[], Loader]],
        recommend: Callable[[dict[str, float]], str],
        takes_options: bool = True,
    ) -> None:
        self._makers, self._recommend, self._takes_options = makers, recommend, takes_options
        _, *self._others = makers

    def run(self, batches: int, seconds: float | None, rounds: int) -> Iterator[Block]:
        with self._contender(YOURS) as yours, _blame(YOURS):
            seen = {YOURS: inspect_epoch(yours, batches, seconds or math.inf)}
            size = yours.batch_size or getattr(yours.batch_sampler, "batch_size", None)
            settings, in_order = f"batch_size={size}, num_workers={yours.num_workers}", yours.in_order
        del yours  # its persistent workers would count towards the others' memory
        count = len(seen[YOURS].batches)
        if not count:
            raise BadInput("your loader gave no batch. Check the dataset's length, and drop_last.")
        yield f"{counted(count, 'batch', 'batches')} a round, {settings}."
        for name in self._others:
            seen[name] = self._inspect(name, count)
        yield self._verdict(seen, in_order, count)

        with contextlib.ExitStack() as stack:
            loaders = {name: stack.enter_context(self._contender(name)) for name in self._makers}
            timings = _time(loaders, count, rounds)
            ours = loaders[self._others[-1]]
            times, steps = list(_where_time_goes(runtime_of(ours), rounds)), self._next_steps(ours, count)
        medians = {name: statistics.median(each.total_s for each in timings[name]) for name in timings}
        speed_ups = {name: medians[YOURS] / medians[name] for name in timings}
        yield [_HEADER, *(_row(name, timings[name], speed_ups[name], seen[name]) for name in timings)]
        if any(is_noisy(timings[YOURS], timings[name], speed_ups[name]) for name in self._others):
            yield "The ranges overlap, so part of the speed-up may be noise. More --rounds would tell."
        yield {f"Where the time goes in the {self._others[-1]}": times}
        yield {"What to change next": [self._recommend(speed_ups), *steps]}

    @contextlib.contextmanager
    def _contender(self, name: str) -> Iterator[Loader]:
        loader = self._makers[name]()
        try:
            yield loader
        finally:
            runtime_of(loader).close()
            vars(loader)["_iterator"] = None

    def _inspect(self, name: str, count: int) -> Inspection:
        with self._contender(name) as loader, _blame(name):
            return inspect_epoch(loader, count)

    def _verdict(self, seen: dict[str, Inspection], in_order: bool, count: int) -> str:
        def difference_from_yours(other: Inspection, source: str = "torch") -> str | None:
            arrange = list if in_order else sorted
            return first_difference(arrange(seen[YOURS].batches), arrange(other.batches), source)

        for name in self._others:
            if difference := difference_from_yours(seen[name]):
                if not in_order:
                    return "The batches could not be checked: with in_order=False, timing decides which come."
                if own := difference_from_yours(self._inspect(YOURS, count), "the first run"):
                    return (
                        f"The batches could not be checked, because your loader differs from itself: {own}. "
                        "Seed its own generators, or draw from the global ones of random, NumPy or torch."
                    )
                raise CheckFailed(
                    f"the {name} differs from your loader: {difference}. Known causes: samples whose values "
                    "torch's workers wrap to fit the first one's dtype, a dataset that returns one reused "
                    "buffer, and a DataLoader subclass that changes batches."
                )
        verb = "give" if len(self._others) > 1 else "gives"
        return f"The {' and the '.join(self._others)} {verb} exactly your loader's batches."

    def _next_steps(self, loader: Loader, count: int) -> list[str]:
        try:
            share = min(count / len(loader), 1.0)
        except Exception:  # a stream or a sampler without a length
            share = 1.0
        steps = advise(runtime_of(loader).stats, self._takes_options, Machine.here(), share)
        if cuda.driver.available() and not loader.pin_memory:
            steps.append("Set pin_memory=True, and copy batches to the GPU with non_blocking=True.")
        return steps


def generators_of(loader: Loader) -> list[torch.Generator]:
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return [each for owner in owners if isinstance(each := getattr(owner, "generator", 0), torch.Generator)]


@contextlib.contextmanager
def _blame(name: str) -> Iterator[None]:
    if name == YOURS:
        with blamed(name):
            yield
        return
    try:
        yield
    except Exception as error:
        raise CheckFailed(f"the {name} raised the error above, which your loader did not.") from error


def _time(loaders: dict[str, Loader], count: int, rounds: int) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in loaders}
    for _ in range(rounds):
        for name, loader in loaders.items():
            with _blame(name):
                timings[name].append(time_epoch(loader, count))
            if name == YOURS and not timings[name][-1].first_batch_s:
                raise BadInput(
                    "your loader gave no batch in a later epoch, so it cannot be timed. Have the stream "
                    "or sampler make a new iterator in its __iter__, instead of keeping one."
                )
    return timings


def is_noisy(yours: list[Timing], other: list[Timing], speed_up: float) -> bool:
    """Whether a modest gain that would be recommended has a round that was slower than one of the user's."""
    slowest, fastest = max(each.total_s for each in other), min(each.total_s for each in yours)
    return WORTHWHILE <= speed_up < _BEYOND_NOISE and slowest > fastest


def _row(name: str, rounds: list[Timing], speed_up: float, seen: Inspection) -> list[str]:
    totals, first = (
        [each.total_s for each in rounds],
        statistics.median(each.first_batch_s for each in rounds),
    )
    spread = f"{milliseconds(min(totals))}-{milliseconds(max(totals))}"
    median, memory = milliseconds(statistics.median(totals)), format_size(seen.added_bytes)
    return [name, median, spread, f"{speed_up:.1f}x", milliseconds(first), memory]


def _where_time_goes(runtime: Runtime, rounds: int) -> Iterator[str]:
    stats = runtime.statistics()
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
