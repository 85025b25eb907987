"""What to change about a loader, from what it measured. `slabloader run` and `compare` both ask here.

Each rule estimates the waiting that its change would remove, and that ranks them. The model: the workers
share the work, which overlaps with training. So `excess` is the waiting that only more or cheaper work
removes, and the rest, `slack`, comes from the schedule: cold starts, and workers that stand idle.
"""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from slabloader.collate.recipe import OWN_FUNCTION
from slabloader.known.pictures import DECODING
from slabloader.loader.report.stats import Setup, Stats
from slabloader.system.cpus import cpus_of_this_rank

_NOTICEABLE = 0.02  # A gain below this share of the loop is within the noise.
_LARGE_SHARE = 0.3
_OUTLIER_S = 0.05  # The scheduler alone can hold a sample up for less than this.
_COSTLY_SAMPLE_S = 1e-4  # This is well above the cost of a read from SharedCache.
_WORKERS_START_S, _TRANSPORT_S = 0.02, 1e-4  # Workers add this much to an epoch, and to a batch.
_HEADROOM = 1.5  # So many workers or threads are advised for each that is needed on average.
_MOST_LANES = 32
_PREFETCH_FACTORS = (8, 16, 32)
_FEW_BATCHES = 4  # An epoch is short if no worker gets more than this.


class Advice(NamedTuple):
    saves_s: float
    text: str


@dataclasses.dataclass(frozen=True)
class Machine:
    cpus: int  # These are this rank's.
    load: float = 0.0  # So many processes are runnable for each core.

    @classmethod
    def here(cls) -> "Machine":
        load = os.getloadavg()[0] / (os.cpu_count() or 1) if hasattr(os, "getloadavg") else 0.0
        return cls(cpus_of_this_rank(), load)


def advise(stats: Stats, takes_options: bool, machine: Machine, share_of_epoch: float = 1.0) -> list[str]:
    """Returns the changes that are worth making, best first.

    `takes_options` says that the loader is slabloader.DataLoader, or could be. With a `share_of_epoch`, the
    measured epochs were cut short, so their starts count for less.
    """
    if stats.setup is None or not stats.batches:
        return []
    case = _Case(stats, stats.setup, takes_options, machine, share_of_epoch)
    rules = (_in_flight, _workers, _starts, _prefetch, _idle_workers, _collating, _dataset)
    found = sorted((advice for rule in rules for advice in rule(case)), key=lambda advice: -advice.saves_s)
    return [advice.text for advice in found if advice.saves_s >= _NOTICEABLE * (case.wait_s + case.step_s)]


class _Case:
    def __init__(
        self, stats: Stats, setup: Setup, takes_options: bool, machine: Machine, share_of_epoch: float
    ) -> None:
        self.setup, self.cpus, self.epochs, self.batches = setup, machine.cpus, stats.epochs, stats.batches
        self.figures: dict[str, Any] = stats.as_dict(0, False, 0)
        self.can_seed = takes_options and not setup.is_stream and not setup.keeps_state
        self.start_s = self.figures["start_s"] * share_of_epoch
        self.wait_s = stats.wait_s - stats.first_batch_s + self.start_s
        self.step_s = max(stats.loop_s - stats.wait_s, 1e-9)
        self.work_s, self.fetch_s = max(stats.busy_s, stats.fetch_s, 1e-9), stats.fetch_s
        self.epoch_batches = stats.batches / max(stats.epochs, 1) / share_of_epoch
        self.sample_s = stats.fetch_s / max(stats.samples, 1)
        # No number of workers shortens one sample. It comes in each epoch, if the total has room for that.
        slowest_s = max((seconds for _, seconds in stats.slowest.samples), default=0.0)
        self.serial_s = slowest_s * (stats.epochs if slowest_s * stats.epochs < 1.1 * stats.fetch_s else 1)
        self.lanes = max(setup.workers, 1)
        # A sample that queues for a core is not one that waits for storage.
        crowding = max(1.0, setup.workers / machine.cpus, machine.load)
        self.computing = min(max(self.figures["cpu_share"] * crowding, 0.01), 1.0)
        self.do_samples_wait = self.computing < 0.5 and self.fetch_s > 0.5 * self.work_s
        self.excess_s = min(self.excess_with(self.lanes), self.wait_s) if setup.workers else self.wait_s
        self.slack_s = self.wait_s - self.excess_s

    def excess_with(self, workers: float) -> float:
        return max(max(self.work_s / workers, self.serial_s) - self.step_s, 0.0)

    def use(self, options: str) -> str:
        """Returns the start of a sentence about options that need sample seeding."""
        change = "" if self.setup.is_seeded else " (its random numbers differ from torch's)"
        return f"Use slabloader.DataLoader with {options}{change}"


def _in_flight(case: _Case) -> Iterator[Advice]:
    setup = case.setup
    # Samples are timed only if they are loaded one at a time, and not by __getitems__.
    wants_several = case.figures["slowest_samples"] and (setup.workers or setup.is_batched)
    if not (case.do_samples_wait and case.can_seed and wants_several):
        return
    enough = _HEADROOM * (case.work_s / case.lanes / case.step_s if setup.workers else _MOST_LANES)
    times = min(enough, 1 / case.computing)  # Threads share one core.
    count = min(2 ** math.ceil(math.log2(max(times * setup.concurrency, 1))), _MOST_LANES * setup.concurrency)
    if count > setup.concurrency:
        times = min(count / setup.concurrency, 1 / case.computing)
        left = (
            case.excess_with(case.lanes * times) if setup.workers else max(case.work_s / times, case.serial_s)
        )
        yield Advice(
            case.excess_s - left,
            f"{case.use(f'concurrency={count}')}, if __getitem__ is safe on threads. Samples wait rather "
            f"than compute: they use a CPU for {case.figures['cpu_share']:.0%} of their time.",
        )


def _workers(case: _Case) -> Iterator[Advice]:
    setup, cpus = case.setup, case.cpus
    if setup.workers > cpus and not case.do_samples_wait:
        text = f"Set num_workers={cpus}. Now {setup.workers} workers compete for this rank's CPUs."
        yield Advice(0.1 * case.wait_s * (1 - cpus / setup.workers), text)
    # Threads are cheaper than processes, where they can be had.
    is_beyond_cpus = case.do_samples_wait and not any(_in_flight(case))
    most = min(int(cpus / case.computing), _MOST_LANES) if is_beyond_cpus else cpus
    count = min(math.ceil(_HEADROOM * case.work_s / case.step_s), most)
    if count <= setup.workers or setup.scales_workers or most == 1:
        return
    cost_s = 0.0 if setup.workers else _WORKERS_START_S * case.epochs + _TRANSPORT_S * case.batches
    text = f"Set num_workers={count}"
    if setup.is_stream:
        text += ", once the stream splits itself that many ways by get_worker_info()"
    elif case.can_seed and not is_beyond_cpus:
        text += ', or num_workers="auto" in slabloader.DataLoader'
    why = "The workers cannot keep up" if setup.workers else "Training stands still while each batch loads"
    room = "samples wait rather than compute" if is_beyond_cpus else "there are CPUs to spare"
    yield Advice(case.excess_s - case.excess_with(count) - cost_s, f"{text}. {why}, and {room}.")


def _starts(case: _Case) -> Iterator[Advice]:
    setup = case.setup
    if not setup.workers or case.epochs < 2 or setup.has_set_epoch:  # Persistent workers would miss that.
        return
    later_s = case.start_s * (1 - 1 / case.epochs)
    loading_s = min(case.work_s / case.batches * (case.epochs - 1), later_s)  # First batches take this.
    why = f"{case.start_s / (case.wait_s or 1):.0%} of the waiting is at the starts of epochs"
    can_prefetch = case.can_seed and setup.has_stock_sampler and not setup.prefetches_next_epoch
    if not setup.is_persistent and (loading_s < _LARGE_SHARE * later_s or not can_prefetch):
        yield Advice(min(later_s - loading_s, case.slack_s), f"Set persistent_workers=True. {why}.")
    elif can_prefetch:
        options = "prefetch_next_epoch=True" + ("" if setup.is_persistent else ", persistent_workers=True")
        yield Advice(min(later_s, case.slack_s), f"{case.use(options)}. {why}.")


def _prefetch(case: _Case) -> Iterator[Advice]:
    """Workers that keep up on average still make the trainer wait, if a slow batch outlasts the prefetch."""
    setup = case.setup
    if not setup.workers or setup.is_seeded or case.epoch_batches <= _FEW_BATCHES * setup.workers:
        return
    turn_s = max(case.step_s * setup.workers, case.work_s) / case.batches  # A worker has this per batch.
    slowest_s = max((seconds for _, seconds in case.figures["slowest_samples"]), default=0.0)
    needed = (slowest_s + case.work_s / case.batches) / turn_s
    factor = next((each for each in _PREFETCH_FACTORS if each >= needed), _PREFETCH_FACTORS[-1])
    if min(needed, factor) > setup.prefetch_factor:
        change = (
            f"Run with --prefetch-factor {factor}" if setup.is_installed else f"Set prefetch_factor={factor}"
        )
        yield Advice(
            min(case.wait_s - case.start_s, case.slack_s) * min(factor / needed, 1.0),
            f"{change}. Some batches take much longer than others, and {setup.prefetch_factor} ahead for "
            f"each worker do not bridge them. That keeps up to {factor * setup.workers} batches in memory.",
        )


def _idle_workers(case: _Case) -> Iterator[Advice]:
    """With torch's seeding each batch belongs to one worker, and the others cannot help it."""
    setup = case.setup
    if not setup.workers or setup.is_seeded:
        return
    can_share, seeded = case.can_seed and setup.workers > 1, case.use('seeding="sample"')
    batch_s, slowest = case.work_s / case.batches, case.figures["slowest_samples"]
    if can_share and setup.can_split and slowest and case.epoch_batches <= _FEW_BATCHES * setup.workers:
        # All of the first batch is waited for, and the workers end the epoch at different times.
        saves_s = batch_s * case.epochs * (1 - 1 / setup.workers) + max(case.wait_s - case.start_s, 0.0)
        text = f"{seeded}. An epoch has few batches, and all workers would then fill each one together."
        yield Advice(min(saves_s, case.slack_s), text)
    elif can_share and slowest and slowest[0][1] > max(_OUTLIER_S, 4 * case.sample_s, batch_s):
        why = f"A few slow samples, of up to {slowest[0][1] * 1000:,.0f} ms, hold up the other workers"
        saves_s = min(case.wait_s - case.start_s, case.slack_s)
        yield Advice(saves_s, f"{seeded}. {why}, which could then load past them.")


def _collating(case: _Case) -> Iterator[Advice]:
    share = 1 - case.fetch_s / case.work_s
    for field, reasons in case.figures["fallbacks"].items():
        if not all(reason.startswith(OWN_FUNCTION) for reason in reasons):
            text = (
                f"Return arrays, tensors or numbers of one dtype for {field}. It is collated by torch: "
                f"{'; '.join(reasons)}."
            )
        elif share > _LARGE_SHARE and case.setup.is_batched:
            text = (
                f"Leave your collate_fn out if it only stacks, or use Collator(pad={{field: value}}) if it "
                f"pads. It takes {share:.0%} of the work."
            )
        else:
            continue
        yield Advice(_by_cheaper_work(case, share), text)


def _dataset(case: _Case) -> Iterator[Advice]:
    setup, share = case.setup, case.fetch_s / case.work_s
    for index, seconds in case.figures["slowest_samples"][:3]:
        if seconds > max(_OUTLIER_S, 20 * case.sample_s):
            text = f"Look at sample {index}: it took {seconds * 1000:,.0f} ms, far more than the others."
            yield Advice(min(seconds, case.wait_s) / 2, text)
    if share <= 0.5:
        return
    fast = {step["name"] for step in case.figures["fast_samples"] if step["fast"]}
    if DECODING in fast:
        if "cache" in fast or not setup.is_installed:
            return
        change = "If the decoded images fit in memory, keep them there with --cache SIZE"
    elif setup.is_stream or setup.is_ours or fast:
        change = "Move steps that draw no random numbers, such as normalising, to the GPU"
    elif case.sample_s > _COSTLY_SAMPLE_S:
        change = (
            "Read and decode each sample only once, with SharedCache(dataset, transform=augment), or with "
            "the cache of Images for image files"
        )
    else:
        change = "If the dataset indexes arrays, use ArrayDataset with Convert or Images, which work in C"
    yield Advice(_by_cheaper_work(case, share), f"{change}. Your dataset does {share:.0%} of the work.")


def _by_cheaper_work(case: _Case, share: float) -> float:
    """How much of that share goes cannot be measured. A low guess puts changes of one argument first."""
    return min(case.excess_s, case.work_s * share / case.lanes) / 3
