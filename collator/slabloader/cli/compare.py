"""Run your own torch loader beside slabloader's: equal batches, speed, memory, and what to change next."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.data

from slabloader import Collator, DataLoader
from slabloader.cli.advice import Evidence, next_steps, where_time_goes
from slabloader.cli.epochs import Inspection, Timing, inspect_epoch, seed_everything, time_epoch
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.fingerprint import first_difference
from slabloader.cli.output import counted, milliseconds, say, show_table
from slabloader.cli.user_code import blamed, loader_function
from slabwatch.units import format_size

_Loader = torch.utils.data.DataLoader[Any]
_YOURS, _PLUG_IN, _DROP_IN = _NAMES = "your loader", "plug-in", "drop-in"
_MOST_BATCHES, _MOST_SECONDS = (
    2000,
    5.0,
)  # without --batches: a stream may be endless, and an epoch take hours
_CARRIED_OVER = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE.py:FUNCTION", help="a function that returns your loader")
    parser.add_argument(
        "--batches",
        type=_count,
        metavar="N",
        help=f"batches in a round (default: an epoch, cut off at {_MOST_BATCHES} or {_MOST_SECONDS:g} s)",
    )
    parser.add_argument("--rounds", type=_count, default=5, metavar="N", help="timed rounds (default: 5)")


def execute(arguments: argparse.Namespace) -> None:
    make = loader_function(arguments.target)
    with _contender(_YOURS, make) as yours, _blame(_YOURS):
        limits = (arguments.batches,) if arguments.batches else (_MOST_BATCHES, _MOST_SECONDS)
        seen = {_YOURS: inspect_epoch(yours, *limits)}
        settings, in_order = _settings(yours), yours.in_order
    del yours  # its persistent workers would count towards the others' memory
    count = len(seen[_YOURS].batches)
    if not count:
        raise BadInput("your loader gave no batch. Check the dataset's length, and drop_last.")
    say(f"{counted(count, 'batch', 'batches')} a round, {settings}.")
    for name in (_PLUG_IN, _DROP_IN):
        seen[name] = _inspect(name, make, count)
    say(_verdict(seen, in_order, again=lambda: _inspect(_YOURS, make, count)))

    with contextlib.ExitStack() as stack:
        loaders = {name: stack.enter_context(_contender(name, make)) for name in _NAMES}
        timings: dict[str, list[Timing]] = {name: [] for name in _NAMES}
        for _ in range(arguments.rounds):
            for name, loader in loaders.items():
                with _blame(name):
                    timings[name].append(time_epoch(loader, count))
                if name == _YOURS and not timings[name][-1].first_batch_s:
                    raise BadInput(
                        "your loader gave no batch in a later epoch, so it cannot be timed. Have the stream "
                        "or sampler make a new iterator in its __iter__, instead of keeping one."
                    )
        drop_in = loaders[_DROP_IN]
        assert isinstance(drop_in, DataLoader)
        evidence = Evidence(drop_in, drop_in.stats(), *(timings[name] for name in _NAMES))
    _report(timings, seen, evidence)


def _report(timings: dict[str, list[Timing]], seen: dict[str, Inspection], evidence: Evidence) -> None:
    rows = []
    baseline = statistics.median(timing.total_s for timing in timings[_YOURS])
    for name, rounds in timings.items():
        totals = [timing.total_s for timing in rounds]
        median, first = statistics.median(totals), statistics.median(each.first_batch_s for each in rounds)
        spread = f"{milliseconds(min(totals))}-{milliseconds(max(totals))}"
        memory = format_size(seen[name].added_bytes)
        rows.append(
            [name, milliseconds(median), spread, f"{baseline / median:.1f}x", milliseconds(first), memory]
        )
    say()
    show_table(("", "median ms", "range", "speed-up", "first batch ms", "added memory"), rows)
    for title, lines in (
        ("Where the drop-in's time goes", where_time_goes(evidence)),
        ("What to change next", next_steps(evidence)),
    ):
        say()
        say(title, "bold")
        for line in lines:
            say(f"- {line}")


def _verdict(seen: dict[str, Inspection], in_order: bool, again: Callable[[], Inspection]) -> str:
    def difference_from_yours(other: Inspection, source: str = "torch") -> str | None:
        arrange = list if in_order else sorted
        return first_difference(arrange(seen[_YOURS].batches), arrange(other.batches), source)

    for name in (_PLUG_IN, _DROP_IN):
        if difference := difference_from_yours(seen[name]):
            if not in_order:
                return "The batches could not be checked: with in_order=False, timing decides which come."
            if own := difference_from_yours(again(), "the first run"):
                return (
                    f"The batches could not be checked, because your loader differs from itself: {own}. "
                    "Seed its own generators, or draw from the global ones of random, NumPy or torch."
                )
            raise CheckFailed(
                f"the {name} differs from your loader: {difference}. Known causes: samples of mixed dtypes, "
                "a dataset that returns one reused buffer, and a DataLoader subclass that changes batches."
            )
    return "The plug-in and the drop-in give exactly your loader's batches."


def _inspect(name: str, make: Callable[[], _Loader], count: int) -> Inspection:
    with _contender(name, make) as loader, _blame(name):
        return inspect_epoch(loader, count)


@contextlib.contextmanager
def _contender(name: str, make: Callable[[], _Loader]) -> Iterator[_Loader]:
    """Each is built on a new loader of the user's, since samplers and generators hold state."""
    seed_everything()
    loader = make()
    if isinstance(loader, DataLoader) and (loader.on_error != "raise" or loader.batch_transform):
        raise BadInput(
            "your loader uses on_error or batch_transform, which torch's loader lacks, so there is "
            "nothing equal to compare it with. Leave them out, or read loader.stats() in your own run."
        )
    for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(generator.initial_seed())  # a global one has moved on since the last call
    if name != _YOURS:
        collate = loader.collate_fn
        if name == _PLUG_IN and not isinstance(collate, Collator):
            collate = Collator(collate)
        kind = torch.utils.data.DataLoader if name == _PLUG_IN else DataLoader
        with _blame(name):
            loader = kind(loader.dataset, collate_fn=collate, **_arguments_of(loader))
    try:
        yield loader
    finally:
        if isinstance(loader, DataLoader):
            loader.close()


@contextlib.contextmanager
def _blame(name: str) -> Iterator[None]:
    if name == _YOURS:
        with blamed(name):
            yield
        return
    try:
        yield
    except Exception as error:
        raise CheckFailed(f"the {name} raised the error above, which your loader did not.") from error


def _arguments_of(loader: _Loader) -> dict[str, Any]:
    arguments = {name: getattr(loader, name) for name in _CARRIED_OVER}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**arguments, "batch_sampler": loader.batch_sampler}
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        arguments["sampler"] = loader.sampler
    return {**arguments, "batch_size": loader.batch_size, "drop_last": loader.drop_last}


def _settings(loader: _Loader) -> str:
    return f"batch_size={loader.batch_size}, num_workers={loader.num_workers}"


def _count(text: str) -> int:
    digits = text.strip().replace("_", "").replace(",", "")
    if not digits.isdecimal() or int(digits) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, but got {text!r}")
    return int(digits)
