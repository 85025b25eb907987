"""Turns what `compare` measured into sentences."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from slabloader import Collator, DataLoader
from slabloader.cli.epochs import Timing
from slabloader.cli.output import counted, milliseconds
from slabloader.slabs import cuda
from slabloader.system.cpus import usable_cpus
from slabwatch.units import format_size

_WORTHWHILE = 1.1  # a smaller gain is within the noise of most machines
_LARGE_SHARE = 0.3
_OUTLIER_S = 0.05  # the scheduler alone can hold a sample up for less than this
_COSTLY_SAMPLE_S = 1e-4  # well above the cost of a read from SharedCache


@dataclasses.dataclass(frozen=True)
class Evidence:
    loader: DataLoader[Any]
    stats: dict[str, Any]
    yours: list[Timing]
    plug_in: list[Timing]
    drop_in: list[Timing]

    @property
    def sample_s(self) -> float:
        return float(self.stats["fetch_s"] / max(self.stats["samples"], 1))

    @property
    def fetch_share(self) -> float:
        return float(self.stats["fetch_s"] / (self.stats["fetch_s"] + self.stats["collate_s"] or 1))


def where_time_goes(evidence: Evidence) -> Iterator[str]:
    stats, rounds = evidence.stats, len(evidence.drop_in)
    fetch, collate, wait = (milliseconds(stats[name] / rounds) for name in ("fetch_s", "collate_s", "wait_s"))
    yield (
        f"Your dataset: {fetch} ms a round over all processes, {evidence.fetch_share:.0%} of the work, "
        f"{evidence.sample_s * 1e6:,.1f} microseconds a sample."
    )
    yield f"Collating: {collate} ms a round, into {format_size(stats['pool_bytes'])} of slabs."
    yield f"The trainer waited {wait} ms a round."
    if slowest := stats["slowest_samples"][:3]:
        yield "Slowest samples: " + ", ".join(f"{index} ({milliseconds(s)} ms)" for index, s in slowest) + "."


def next_steps(evidence: Evidence) -> Iterator[str]:
    yield _which_loader(evidence)
    yield from _about_collating(evidence)
    yield from _about_workers(evidence)
    yield from _about_the_dataset(evidence)
    if cuda.driver.available() and not evidence.loader.pin_memory:
        yield "Set pin_memory=True, and copy batches to the GPU with non_blocking=True."


def _median(timings: list[Timing]) -> float:
    return statistics.median(timing.total_s for timing in timings)


def _which_loader(evidence: Evidence) -> str:
    drop_in, plug_in = (_median(evidence.yours) / _median(t) for t in (evidence.drop_in, evidence.plug_in))
    if max(drop_in, plug_in) < _WORTHWHILE:
        return "Changing the loader alone gains no speed here."
    if plug_in > drop_in * _WORTHWHILE:
        return f"Give your loader collate_fn=slabloader.Collator(...): {plug_in:.1f}x as fast."
    return f"Use slabloader.DataLoader, with the same arguments: {drop_in:.1f}x as fast."


def _about_collating(evidence: Evidence) -> Iterator[str]:
    for field, reasons in evidence.stats["fallbacks"].items():
        if field == "batch" and all(reason.startswith("collate_fn ") for reason in reasons):
            continue
        yield (
            f"{field} is collated by torch ({'; '.join(reasons)}). "
            "Return arrays, tensors or numbers of one dtype for it."
        )
    collate: Any = evidence.loader.collate_fn
    own = (collate.fn if isinstance(collate, Collator) else collate) not in (None, default_collate)
    if own and evidence.loader.batch_sampler is not None and evidence.fetch_share < 1 - _LARGE_SHARE:
        yield (
            f"Your collate_fn takes {1 - evidence.fetch_share:.0%} of the work. If it only stacks, "
            "leave it out. If it pads, Collator(pad={field: value}) does that in C."
        )


def _about_workers(evidence: Evidence) -> Iterator[str]:
    loader, cpus = evidence.loader, usable_cpus()
    workers = loader.num_workers
    first = statistics.median(timing.first_batch_s for timing in evidence.drop_in)
    if workers > cpus:
        yield (
            f"{workers} workers share {counted(cpus, 'CPU')}. "
            f"Unless samples wait for storage, try num_workers={cpus}."
        )
    elif workers < cpus and cpus > 1 and evidence.fetch_share > 0.5:
        sharding = ", once the stream splits itself by get_worker_info()"
        more = min(cpus, max(4, 2 * workers))
        needs_it = not workers and isinstance(loader.dataset, IterableDataset)
        yield f"There are CPUs to spare. Try num_workers={more}{sharding if needs_it else ''}."
    if workers and not loader.persistent_workers and first > _LARGE_SHARE * _median(evidence.drop_in):
        yield (
            f"The first batch takes {milliseconds(first)} ms, which includes starting workers. "
            "If epochs are short, set persistent_workers=True."
        )


def _about_the_dataset(evidence: Evidence) -> Iterator[str]:
    for index, seconds in evidence.stats["slowest_samples"][:3]:
        if seconds > max(_OUTLIER_S, 20 * evidence.sample_s):
            yield f"Look at sample {index}: it took {milliseconds(seconds)} ms, far more than the others."
    if evidence.fetch_share > 0.5:
        lead = "Most of the work is in your dataset, which no loader can shorten."
        if isinstance(evidence.loader.dataset, IterableDataset):
            yield f"{lead} Move what can be done on whole batches into batch_transform."
        elif evidence.sample_s > _COSTLY_SAMPLE_S:
            yield f"{lead} SharedCache(dataset, transform=augment) reads and decodes each sample only once."
        else:
            yield f"{lead} If it indexes arrays, ArrayDataset and Convert gather whole batches in C."
