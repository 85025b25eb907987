"""What to change about a loader, from what it measured. `slabloader run` and `compare` both ask here.

Each rule estimates the waiting that its change would remove, and that ranks them. The model: the workers
share the work, which overlaps with training. So `excess` is the waiting that only more or cheaper work
removes, and the rest, `slack`, comes from the schedule: cold starts, and workers that stand idle.
"""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from slabloader.collate.recipe import OWN_FUNCTION
from slabloader.loader.report.profile import DECODING, FUSED
from slabloader.loader.report.stats import DECODED_BYTES, HELPERS_S, SAMPLE_BYTES, SIZES_TOLD, Setup, Stats
from slabloader.system.cpus import cpus_of_this_rank, idle_seconds, local_ranks, runnable_per_core
from slabloader.system.memory import available_memory

_NOTICEABLE = 0.02  # A gain below this share of the loop is within the noise.
_LARGE_SHARE = 0.3
_OUTLIER_S = 0.05  # The scheduler alone can hold a sample up for less than this.
_COSTLY_SAMPLE_S = 1e-4  # This is well above the cost of a read from SharedCache.
_WORKERS_START_S, _TRANSPORT_S = 0.02, 1e-4  # Workers add this much to an epoch, and to a batch.
_HEADROOM = 1.5  # So many workers or threads are advised for each that is needed on average.
_MOST_LANES, _MOST_IN_FLIGHT = 32, 64
_PREFETCH_FACTORS = (8, 16, 32)
_A_SPARE_CPU, _SHORTEST_WATCH_S = 0.3, 0.2
_FULL_CROWDING = 6  # On a full machine, only samples that hardly use a CPU are surely waiting.
_NEED_SAMPLE_SEEDING = {"seeding", "concurrency", "prefetch_next_epoch"}
_FEW_BATCHES = 4  # An epoch is short if no worker gets more than this.


class Advice(NamedTuple):
    saves_s: float
    change: str  # It is a sentence without its full stop.
    reason: str
    flags: dict[str, Any] = {}  # noqa: RUF012  They are the keywords of install() that make the change.

    @property
    def text(self) -> str:
        return f"{self.change}. {self.reason}".rstrip()


@dataclasses.dataclass(frozen=True)
class Machine:
    cpus: int  # These are this rank's.
    load: float = 0.0  # So many processes are runnable for each core.
    idle: float = math.inf  # So many of this rank's CPUs have been idle, on average.
    memory: float = math.inf  # These bytes are available.
    _since: ClassVar[tuple[float, float] | None] = None

    @classmethod
    def start_watching(cls) -> None:
        cls._since = time.monotonic(), idle_seconds()

    @classmethod
    def here(cls) -> "Machine":
        idle = math.inf
        if cls._since is not None and (elapsed := time.monotonic() - cls._since[0]) > _SHORTEST_WATCH_S:
            idle = (idle_seconds() - cls._since[1]) / elapsed / local_ranks()
        return cls(cpus_of_this_rank(), runnable_per_core(), idle, available_memory())


def advise(stats: Stats, machine: Machine, share_of_epoch: float | None = None) -> list[Advice]:
    """Returns the changes that are worth making, best first.

    With a `share_of_epoch`, the measured epochs were cut short to that, so their starts count for less.
    """
    if stats.setup is None or not stats.batches:
        return []
    case = _Case(stats, stats.setup, machine, share_of_epoch)
    rules = (_in_flight, _workers, _threads, _starts, _prefetch, _idle_workers, _collating, _dataset)
    found = sorted((advice for rule in rules for advice in rule(case)), key=lambda advice: -advice.saves_s)
    return [advice for advice in found if advice.saves_s >= _NOTICEABLE * (case.wait_s + case.step_s)]


class _Case:
    def __init__(self, stats: Stats, setup: Setup, machine: Machine, share: float | None) -> None:
        self.setup, self.cpus, self.epochs, self.batches = setup, machine.cpus, stats.epochs, stats.batches
        self.stats, self.machine, share_of_epoch = stats, machine, share or 1.0
        self.figures: dict[str, Any] = stats.as_dict(0, False, 0)
        self.can_seed = not setup.is_stream and not setup.keeps_state
        self.epoch_samples = stats.samples / max(stats.epochs, 1) / share if share else stats.epoch_samples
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
        crowding = max(crowding, _FULL_CROWDING * (machine.idle < _A_SPARE_CPU))
        self.computing = min(max(self.figures["cpu_share"] * crowding, 0.01), 1.0)
        self.do_samples_wait = self.computing < 0.5 and self.fetch_s > 0.5 * self.work_s
        self.excess_s = min(self.excess_with(self.lanes), self.wait_s) if setup.workers else self.wait_s
        self.slack_s = self.wait_s - self.excess_s

    def excess_with(self, workers: float) -> float:
        return max(max(self.work_s / workers, self.serial_s) - self.step_s, 0.0)

    def setting(self, saves_s: float, reason: str, condition: str = "", **flags: Any) -> Advice:
        """Under install() the change is one of flags, and for the drop-in one of its arguments."""
        seeds = not self.setup.is_seeded and bool(flags.keys() & _NEED_SAMPLE_SEEDING)
        condition += " (its random numbers differ from torch's)" * seeds
        if self.setup.is_installed:
            words = (
                f"--{name.replace('_', '-')}{'' if it is True else f' {it}'}" for name, it in flags.items()
            )
            return Advice(saves_s, f"Run with {' '.join(words)}{condition}", reason, flags)
        arguments = (
            f"{'num_' * (name == 'workers')}{name}={it!r}".replace("'", '"') for name, it in flags.items()
        )
        return Advice(saves_s, f"Set {', '.join(arguments)}{condition}", reason)

    def size_that_fits(self, sample_bytes: float) -> str | None:
        """That of a cache of the whole dataset, if it is known to fit into memory with room to spare."""
        if not (sample_bytes and self.epoch_samples):
            return None
        mebibytes = math.ceil(1.2 * sample_bytes * self.epoch_samples / (64 << 20)) * 64
        return f"{mebibytes}MiB" if mebibytes << 20 < self.machine.memory / 2 else None


def _in_flight(case: _Case) -> Iterator[Advice]:
    setup = case.setup
    # Samples are timed only if they are loaded one at a time, and not by __getitems__.
    wants_several = case.figures["slowest_samples"] and (setup.workers or setup.is_batched)
    if not (case.do_samples_wait and case.can_seed and wants_several):
        return
    enough = _HEADROOM * (case.work_s / case.lanes / case.step_s if setup.workers else _MOST_LANES)
    times = min(enough, 1 / case.computing)  # Threads share one core.
    count = min(2 ** math.ceil(math.log2(max(times * setup.concurrency, 1))), _MOST_IN_FLIGHT)
    if count > setup.concurrency:
        times = min(count / setup.concurrency, 1 / case.computing)
        left = (
            case.excess_with(case.lanes * times) if setup.workers else max(case.work_s / times, case.serial_s)
        )
        share = case.figures["cpu_share"]
        why = f"Samples wait rather than compute: they use a CPU for {share:.0%} of their time."
        yield case.setting(
            case.excess_s - left, why, ", if __getitem__ is safe on threads", concurrency=count
        )


def _workers(case: _Case) -> Iterator[Advice]:
    setup, cpus = case.setup, case.cpus

    def change(saves_s: float, count: int, why: str) -> Advice:
        if setup.is_stream:
            splits = "once the stream splits itself that many ways by get_worker_info()"
            return Advice(saves_s, f"Set num_workers={count}, {splits}", why)
        return case.setting(saves_s, why, workers=count)

    if setup.workers > cpus and not case.do_samples_wait:
        why = f"Now {setup.workers} workers compete for this rank's CPUs."
        yield change(0.1 * case.wait_s * (1 - cpus / setup.workers), cpus, why)
    # Threads are cheaper than processes, where they can be had.
    is_beyond_cpus = case.do_samples_wait and not any(_in_flight(case))
    most = min(int(cpus / case.computing), _MOST_LANES) if is_beyond_cpus else cpus
    if case.machine.idle < _A_SPARE_CPU and not is_beyond_cpus:
        return
    count = min(math.ceil(_HEADROOM * case.work_s / case.step_s), most)
    if not is_beyond_cpus and case.machine.idle < cpus:
        count = min(count, case.lanes + math.ceil(case.machine.idle))
    if count <= setup.workers or setup.scales_workers or most == 1:
        return
    cost_s = 0.0 if setup.workers else _WORKERS_START_S * case.epochs + _TRANSPORT_S * case.batches
    why = "The workers cannot keep up" if setup.workers else "Training stands still while each batch loads"
    room = "samples wait rather than compute" if is_beyond_cpus else "there are CPUs to spare"
    yield change(case.excess_s - case.excess_with(count) - cost_s, count, f"{why}, and {room}.")


def _threads(case: _Case) -> Iterator[Advice]:
    """Each worker's pool has a thread for every core, and its threads spin while they wait for each other."""
    setup, share = case.setup, case.stats.amounts.get(HELPERS_S, 0.0) / max(case.stats.cpu_s, 1e-9)
    if setup.workers > 1 and not setup.caps_threads and share > _LARGE_SHARE:
        why = f"Threads of BLAS, OpenMP or the like take {min(share, 1):.0%} of the workers' CPU time."
        if setup.is_installed:
            yield case.setting(case.wait_s * share, why, worker_threads=max(case.cpus // setup.workers, 1))
        else:
            yield Advice(
                case.wait_s * share, "Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1 for the job", why
            )


def _starts(case: _Case) -> Iterator[Advice]:
    """Persistent workers would miss a set_epoch, and the flag for them is refused for a stream."""
    setup = case.setup
    if (
        not setup.workers
        or case.epochs < 2
        or setup.has_set_epoch
        or (setup.is_stream and setup.is_installed)
    ):
        return
    later_s = case.start_s * (1 - 1 / case.epochs)
    loading_s = min(case.work_s / case.batches * (case.epochs - 1), later_s)  # First batches take this.
    why = f"{case.start_s / (case.wait_s or 1):.0%} of the waiting is at the starts of epochs."
    can_prefetch = case.can_seed and setup.has_stock_sampler and not setup.prefetches_next_epoch
    if not setup.is_persistent and (loading_s < _LARGE_SHARE * later_s or not can_prefetch):
        yield case.setting(min(later_s - loading_s, case.slack_s), why, persistent_workers=True)
    elif can_prefetch:
        more = {} if setup.is_persistent or setup.is_installed else {"persistent_workers": True}
        yield case.setting(min(later_s, case.slack_s), why, "", prefetch_next_epoch=True, **more)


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
        yield case.setting(
            min(case.wait_s - case.start_s, case.slack_s) * min(factor / needed, 1.0),
            f"Some batches take much longer than others, and {setup.prefetch_factor} ahead for each worker "
            f"do not bridge them. That keeps up to {factor * setup.workers} batches in memory.",
            prefetch_factor=factor,
        )


def _idle_workers(case: _Case) -> Iterator[Advice]:
    """With torch's seeding each batch belongs to one worker, and the others cannot help it."""
    setup = case.setup
    if not setup.workers or setup.is_seeded:
        return
    can_share = case.can_seed and setup.workers > 1
    batch_s, slowest = case.work_s / case.batches, case.figures["slowest_samples"]
    if can_share and setup.can_split and slowest and case.epoch_batches <= _FEW_BATCHES * setup.workers:
        # All of the first batch is waited for, and the workers end the epoch at different times.
        saves_s = batch_s * case.epochs * (1 - 1 / setup.workers) + max(case.wait_s - case.start_s, 0.0)
        why = "An epoch has few batches, and all workers would then fill each one together."
        yield case.setting(min(saves_s, case.slack_s), why, seeding="sample")
    elif can_share and slowest and slowest[0][1] > max(_OUTLIER_S, 4 * case.sample_s, batch_s):
        why = f"A few slow samples, of up to {slowest[0][1] * 1000:,.0f} ms, hold up the other workers"
        saves_s = min(case.wait_s - case.start_s, case.slack_s)
        yield case.setting(saves_s, f"{why}, which could then load past them.", seeding="sample")


def _collating(case: _Case) -> Iterator[Advice]:
    share = 1 - case.fetch_s / case.work_s
    for field, reasons in case.figures["fallbacks"].items():
        if not all(reason.startswith(OWN_FUNCTION) for reason in reasons):
            change = f"Return arrays, tensors or numbers of one dtype for {field}"
            why = f"It is collated by torch: {'; '.join(reasons)}."
        elif share > _LARGE_SHARE and case.setup.is_batched:
            change = (
                "Leave your collate_fn out if it only stacks, or use Collator(pad={field: Pad()}) if it pads"
            )
            why = f"It takes {share:.0%} of the work."
        else:
            continue
        yield Advice(_by_cheaper_work(case, share), change, why)


def _dataset(case: _Case) -> Iterator[Advice]:
    setup, share, amounts = case.setup, case.fetch_s / case.work_s, case.stats.amounts
    for index, seconds in case.figures["slowest_samples"][:3]:
        if seconds > max(_OUTLIER_S, 20 * case.sample_s):
            why = f"It took {seconds * 1000:,.0f} ms, far more than the others."
            yield Advice(min(seconds, case.wait_s) / 2, f"Look at sample {index}", why)
    if share <= 0.5:
        return
    saves_s, why = _by_cheaper_work(case, share), f"Your dataset does {share:.0%} of the work."
    is_fast = any(step["fast"] for step in case.figures["fast_samples"])
    pixels = case.size_that_fits(amounts.get(DECODED_BYTES, 0) / max(case.stats.samples, 1))
    samples = case.size_that_fits(amounts.get(SAMPLE_BYTES, 0) / amounts.get(SIZES_TOLD, 1))
    profile = {part["name"]: part["computing_s"] + part["waiting_s"] for part in case.figures["profile"]}
    decodes_much = profile.get(DECODING, 0) + profile.get(FUSED, 0) >= _LARGE_SHARE * sum(profile.values())
    if pixels and setup.is_installed and decodes_much:
        yield case.setting(saves_s, f"{why} Its decoded images fit in memory.", cache=pixels)
    elif not (setup.is_stream or setup.is_ours or is_fast) and case.sample_s <= _COSTLY_SAMPLE_S:
        yield Advice(saves_s, "If the dataset indexes arrays, use ArrayDataset with Convert or Images", why)
    elif setup.is_installed and not case.figures["profile"]:
        yield Advice(saves_s / 2, "Run with --profile to see which of its steps is slow", why)
    elif samples and not (setup.is_stream or setup.is_ours or is_fast):
        change = "Read and decode each sample only once, with SharedCache(dataset, transform=augment)"
        yield Advice(saves_s, change, f"{why} Its samples fit in {samples}.")
    elif case.figures["profile"]:
        yield Advice(saves_s, f"Look at {case.figures['profile'][0]['name']}, which takes longest", why)


def _by_cheaper_work(case: _Case, share: float) -> float:
    """How much of that share goes cannot be measured. A low guess puts changes of one argument first."""
    return min(case.excess_s, case.work_s * share / case.lanes) / 3
