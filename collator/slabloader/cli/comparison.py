"""Checks and times one loader on torch's iterator and on slabs, and tries the advice. It needs install()."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.utils.data

from slabloader.cli.epochs import Inspection, Timing, inspect_epoch, time_epoch
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.fingerprint import first_difference
from slabloader.cli.options import OTHER_BATCHES, command_line
from slabloader.cli.output import counted, milliseconds
from slabloader.integrations import registry
from slabloader.integrations.install import install
from slabloader.loader import hooks
from slabloader.loader.hooks import Advice, Machine, advise
from slabloader.slabs import cuda
from slabloader.torch_internals import StockLoader
from slabwatch.units import format_size

Loader = torch.utils.data.DataLoader[Any]
Flags = dict[str, Any]
_YOURS, _OURS = "your loader", "loader on slabs"
_WORTHWHILE = 1.1  # A smaller gain is within the noise of most machines.
_BEYOND_NOISE = 2  # Such a gain in the median stands, even with one slow round.
_MOST_TRIALS, _CHECKED_BATCHES = 3, 8
_HEADER = ["", "median ms", "range", "speed-up", "first batch ms", "added memory"]


class _Side(NamedTuple):
    name: str
    flags: Flags | None  # None for the script as it is


class Comparison:
    def __init__(
        self, loader: Loader, stays: bool = False, command: Callable[[Flags], str] | None = None
    ) -> None:
        """One that `stays` on its own iterator can gain only from fast samples."""
        self._loader, self._stays = loader, stays
        self._command = command or (lambda flags: command_line(flags, "..."))
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        found = (getattr(owner, "generator", None) for owner in owners)
        self._states = [(each, each.get_state()) for each in found if isinstance(each, torch.Generator)]
        self._yours, self._ours = (
            _Side(_YOURS, None),
            _Side("loader with fast samples" if stays else _OURS, {}),
        )

    def run(self, batches: int, seconds: float | None, rounds: int) -> Iterator[str | list[list[str]]]:
        """Gives lines of text, and a table with its header."""
        loader, yours, ours = self._loader, self._yours, self._ours
        seen = {yours.name: self._inspect(yours, batches, seconds or math.inf)}
        if not (count := len(seen[yours.name].batches)):
            raise BadInput("your loader gave no batch. Check the dataset's length, and drop_last.")
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        settings = f"batch_size={size}, num_workers={loader.num_workers}"
        yield f"{counted(count, 'batch', 'batches')} a round, {settings}."
        seen[ours.name] = self._inspect(ours, count)
        yield self._verdict(seen[yours.name], seen[ours.name])

        timings, figures, advice = self._race(yours, ours, count, rounds)
        stock = timings[yours.name]
        yield ""
        yield [_HEADER, *(_row(name, timings[name], _median(stock), seen[name]) for name in timings)]
        speed_up = _median(stock) / _median(timings[ours.name])
        if is_noisy(stock, timings[ours.name], speed_up):
            yield "The ranges overlap, so part of the speed-up may be noise. More --rounds would tell."
        elif 1 / _WORTHWHILE < speed_up < _WORTHWHILE:
            yield "That difference is within the noise."
        if figures is not None:
            times = (f"- {line}" for line in _where_time_goes(figures, rounds))
            yield from ("", f"Where the time goes in the {_OURS}", *times)
        yield from ("", "What to change next")
        yield from self._try_flags(advice, speed_up, count, rounds)

    def _try_flags(self, advice: list[Advice], speed_up: float, count: int, rounds: int) -> Iterator[str]:
        """Each trial is timed in turns with the best so far, so that a drift of the machine cancels."""
        best, tried = self._ours, list[Flags]()
        while len(tried) < _MOST_TRIALS:
            if (
                next_one := next((each for each in advice if each.flags and each.flags not in tried), None)
            ) is None:
                break
            tried.append(next_one.flags)
            trial = _Side("trial", {**(best.flags or {}), **next_one.flags})
            flags = command_line(next_one.flags, "").removeprefix("slabloader run ").strip()
            try:
                if objection := self._objection(trial, count):
                    yield f"- Tried {flags}: {objection}."
                    continue
                timings, _, later = self._race(best._replace(name="best"), trial, count, rounds)
            except CheckFailed as failure:
                yield f"- Tried {flags}: it raised {failure.__cause__!r}."
                continue
            gain = _median(timings["best"]) / _median(timings["trial"])
            if gain < _WORTHWHILE or is_noisy(timings["best"], timings["trial"], gain):
                verdict = "slower" if gain < 1 / _WORTHWHILE else "within the noise of these rounds"
                yield f"- Tried {flags}: {gain:.2f}x, which is {verdict}."
            else:
                yield f"- Tried {flags}: {gain:.1f}x as fast as without. {next_one.reason}"
                best, advice, speed_up = trial, later, speed_up * gain
        yield from (f"- {each.text}" for each in advice if not each.flags)
        if cuda.driver.available() and not self._loader.pin_memory:
            yield "- Set pin_memory=True, and copy batches to the GPU with non_blocking=True."
        if speed_up < _WORTHWHILE:
            yield "- Neither `slabloader run` nor its flags gain speed here."
            return
        draws = ", with other random numbers" if OTHER_BATCHES.keys() & (best.flags or {}) else ""
        if {"persistent_workers", "prefetch_next_epoch"} & set(best.flags or ()):
            draws += ", unless the script changes its dataset between epochs"
        yield f"- The best command loads {speed_up:.1f}x as fast{draws}:"
        yield f"  {self._command(best.flags or {})}"

    def _objection(self, trial: _Side, count: int) -> str | None:
        """Under sample seeding, workers and threads must give what one thread gives."""
        flags = trial.flags or {}
        with self._copy(trial) as loader, _as(trial):
            next(iter(loader), None)
            if left_out := registry.record_of(loader).left_out:
                return f"it is left out, because {next(iter(left_out.values()))}"
        if not flags.keys() & {"workers", "concurrency"}:
            return None
        serial, parallel = (
            self._inspect(_Side("trial", each | {"seeding": "sample"}), min(count, _CHECKED_BATCHES)).batches
            for each in ({"workers": 0}, flags)
        )
        if self._loader.in_order and (difference := first_difference(serial, parallel, "one thread")):
            return f"it is not advised, since it gives other samples than one thread does: {difference}"
        return None

    @contextlib.contextmanager
    def _copy(self, side: _Side) -> Iterator[Loader]:
        """On slabs it gives what lies under a subclass's own __iter__, since `run` replaces only that."""
        for generator, state in self._states:
            generator.set_state(state)
        on_slabs = StockLoader if side.flags is None else torch.utils.data.DataLoader
        copy = object.__new__(type(self._loader) if self._stays else on_slabs)
        vars(copy).update(vars(self._loader), _iterator=None)
        try:
            yield copy
        finally:
            hooks.close(copy)

    def _inspect(self, side: _Side, count: int, seconds: float = math.inf) -> Inspection:
        with self._copy(side) as loader, _as(side):
            return inspect_epoch(loader, count, seconds)

    def _race(
        self, first: _Side, second: _Side, count: int, rounds: int
    ) -> tuple[dict[str, list[Timing]], dict[str, Any] | None, list[Advice]]:
        """Also returns the second one's figures and advice."""
        timings: dict[str, list[Timing]] = {first.name: [], second.name: []}
        with self._copy(first) as one, self._copy(second) as other:
            Machine.start_watching()
            for _ in range(rounds):
                for side, loader in ((first, one), (second, other)):
                    with _as(side):
                        timings[side.name].append(time_epoch(loader, count))
                    if side.flags is None and not timings[side.name][-1].first_batch_s:
                        raise BadInput(
                            "your loader gave no batch in a later epoch, so it cannot be timed. Have the "
                            "stream or sampler make a new iterator in its __iter__, and keep none."
                        )
            if self._stays:
                return timings, None, []
            try:
                share = min(count / len(other), 1.0)
            except Exception:  # The stream or the sampler has no length.
                share = None
            return timings, hooks.gauge(other)(), advise(hooks.stats_of(other), Machine.here(), share)

    def _verdict(self, yours: Inspection, ours: Inspection) -> str:
        arrange, name = list if self._loader.in_order else sorted, self._ours.name
        if not (difference := first_difference(arrange(yours.batches), arrange(ours.batches))):
            return f"The {name} gives exactly your loader's batches."
        if not self._loader.in_order:
            return "The batches could not be checked: with in_order=False, timing decides which come."
        again = self._inspect(self._yours, len(yours.batches))
        if own := first_difference(yours.batches, again.batches, "the first run"):
            return (
                f"The batches could not be checked, because your loader differs from itself: {own}. "
                "Seed its own generators, or draw from the global ones of random, NumPy or torch."
            )
        raise CheckFailed(
            f"the {name} differs from your loader: {difference}. Known causes: samples whose values "
            "torch's workers wrap to fit the first one's dtype, and a dataset that returns one reused buffer."
        )


@contextlib.contextmanager
def _as(side: _Side) -> Iterator[None]:
    """Torch skips no bad sample, whatever the script has asked for."""
    install(on_error="raise", **{"fast_samples": False} if side.flags is None else side.flags)
    try:
        yield
    except Exception as error:
        if side.flags is None:
            raise BadInput(f"{side.name} raised the {type(error).__name__} above.") from error
        raise CheckFailed(f"the {side.name} raised the error above, which your loader did not.") from error


def _median(rounds: list[Timing]) -> float:
    return statistics.median(each.total_s for each in rounds)


def is_noisy(yours: list[Timing], other: list[Timing], speed_up: float) -> bool:
    """Whether a modest gain that would be recommended has a round that was slower than one of the user's."""
    slowest, fastest = max(each.total_s for each in other), min(each.total_s for each in yours)
    return _WORTHWHILE <= speed_up < _BEYOND_NOISE and slowest > fastest


def _row(name: str, rounds: list[Timing], stock_s: float, seen: Inspection) -> list[str]:
    totals = [each.total_s for each in rounds]
    first = statistics.median(each.first_batch_s for each in rounds)
    spread = f"{milliseconds(min(totals))}-{milliseconds(max(totals))}"
    median, memory = milliseconds(_median(rounds)), format_size(seen.added_bytes)
    return [name, median, spread, f"{stock_s / _median(rounds):.1f}x", milliseconds(first), memory]


def _where_time_goes(stats: dict[str, Any], rounds: int) -> Iterator[str]:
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
