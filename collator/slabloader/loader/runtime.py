"""What a loader keeps from one epoch to the next. It belongs to one process, and is never copied."""

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from slabloader import messages
from slabloader.loader.checks.runner import Checks
from slabloader.loader.config import Config, Loader, read_config
from slabloader.loader.execution.executor import Executor, Learned
from slabloader.loader.execution.inline import InlineExecutor
from slabloader.loader.progress import Carryover, Epoch, Once
from slabloader.loader.report.stats import Stats
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.sampler_state import START_AFRESH
from slabloader.loader.sampling.seeded_order import SeededOrder
from slabloader.loader.state.load import Saved, load
from slabloader.loader.state.look import LONGEST_LOOK, Applied, CallStack, StepWatch, call_stack
from slabloader.loader.state.read_ahead import Checkpoint, ReadAhead
from slabloader.loader.state.save import save
from slabloader.slabs.backend import Pool, new_pool
from slabloader.slabs.pinning import can_pin, pinner
from slabloader.slabs.spare import watcher
from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.loader.execution.process.round_robin import RoundRobin
    from slabloader.loader.execution.process.shared_queue import SharedQueue
else:
    from slabloader.loader.execution.torch_workers import TorchExecutor as RoundRobin
    from slabloader.loader.execution.torch_workers import TorchExecutor as SharedQueue

# A seeding is an order and a schedule in the trainer, and a Seeding where batches are made. The rest of the
# loader asks those objects, and never for the seeding's name.
_ORDERS = {"torch": Order, "sample": SeededOrder}
SCHEDULES: dict[str, type[Executor]] = {"torch": RoundRobin, "sample": SharedQueue}

_TWO_ITERATORS = (
    "An earlier iterator of this loader is still open, after {} batches, and a later one has come and gone. "
    "If the earlier one is the training loop, save after its next batch, or give the other pass a loader of "
    "its own. If not, delete it."
)


class Runtime:
    """It refers to neither its loader nor an iterator, so that dropping those cleans up at once."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.owner = 0  # This is the loader's id, since copy.copy hands its attributes to another loader.
        self.stats, self.checks = Stats(), Checks()
        self.epoch: Epoch | None = None  # This epoch began or delivered last.
        self._outer: Callable[[], Epoch | None] = lambda: None  # This epoch was running when `epoch` began.
        self._steps: StepWatch | None = None  # It runs while the outer epoch may be a look that is kept.
        self.saved: Saved | None = None  # This state is loaded, and not yet applied.
        self._applied: Applied | None = None
        self._stack: CallStack = []  # The latest iter() that found a loaded state was called from here.
        self.allows_looks = True
        self.origin: Carryover | None = None  # A framework that resumes by itself sets the seeds and epoch.
        self.read_ahead: ReadAhead | None = None  # A framework that takes batches early asks for it.
        self.notes: dict[type, Any] = {}  # Integrations keep theirs here.
        self.pins, self._learned, self._said_once = False, Learned(), set[str]()
        self._pools: dict[bool, Pool | None] = {}
        # These have no callbacks, since a Ctrl-C that lands in one is swallowed.
        self._executors: list[weakref.ref[Executor]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickle of torch's loader must open without slabloader.

    def new_executor(self, config: Config, wants_pins: bool) -> Executor:
        self.pins = wants_pins and can_pin(stacklevel=3)
        in_place = self.pins and config.pins_in_place
        shared = in_place or config.workers > 0
        pools = self._pools
        # Only a pinned epoch frees a registered slab from behind its fence.
        if (pool := pools.get(shared)) is None or (pool.pinner and not in_place):
            pool = pools[shared] = new_pool(shared)
        if pool is not None and in_place:
            pool.pinner = pinner
        kind = SCHEDULES[config.seeding] if config.workers else InlineExecutor
        executor = kind(config, pool, self.pins, self.stats, self._learned)
        self._executors = [weakref.ref(each) for each in (*self._live_executors(), executor)]
        return executor

    def take_back_a_look(self) -> None:
        """Loads the last state again if it was only looked at. iter() and a resuming next() call this."""
        if (applied := self._applied) is None or self.saved is not None:
            return
        if applied.is_used_up(self.epoch, stack := call_stack()):
            self._applied = None
        elif applied.was_a_look(stack):
            self.saved, self._applied = applied.saved, None

    def note_start(self, epoch: Epoch) -> None:
        if (last := self._epoch_in_use(is_saving=False)) is not None:
            last.bad_samples.sum_up(last.progress.bad_samples)
            last.was_overtaken, self._outer = True, weakref.ref(last)
            if (fetcher := last.fetcher()) is not None:
                fetcher.stop_snapshots()
            may_be_a_look = 0 < last.taken <= LONGEST_LOOK and not last.finished and last.executor()
            self._steps = StepWatch(epoch) if may_be_a_look and not epoch.config.is_installed else None
        if (saved := epoch.resumed_from) is not None:
            self._applied = epoch.resumed_from = None
            if self.allows_looks and saved.own["epoch"] is not None:
                self._applied = Applied(saved, epoch, self._stack, read_ahead=self.read_ahead is not None)
        elif self._applied is not None:
            self._applied.epoch = epoch
        self.epoch = epoch

    def _epoch_in_use(self, is_saving: bool) -> Epoch | None:
        """Returns the latest, unless that was a look from inside a loop that is still running."""
        epoch, outer = self.epoch, self._outer()
        if epoch is None or outer is None or outer is epoch or outer.finished or not outer.taken:
            return epoch
        is_dropped, is_short = epoch.executor() is None, not epoch.finished and epoch.taken <= LONGEST_LOOK
        if is_dropped and is_short and epoch.taken < outer.taken:
            return outer
        is_left = is_dropped or epoch.finished
        is_unclear = is_left and outer.executor() not in (None, epoch.executor())
        if is_saving and is_unclear and not (self._steps and self._steps.has_trained_on(epoch)):
            raise RuntimeError(_TWO_ITERATORS.format(outer.taken))
        return epoch

    def _live_executors(self) -> list[Executor]:
        return [executor for reference in self._executors if (executor := reference()) is not None]

    def reclaim(self) -> None:
        """Takes back what the workers of abandoned epochs had prepared."""
        pool = self._pools.get(True)
        if pool is not None and pool.usable_here:
            pool.reclaim_from_dead({pid for each in self._live_executors() for pid in each.pids()})

    def discard_prefetched(self) -> None:
        for executor in self._live_executors():
            executor.discard_prefetched()

    def warn(self, warning: str) -> None:
        if warning not in self._said_once:
            self._said_once.update([warning] if type(warning) is Once else [])
            messages.warn(warning)

    def note_iter(self, config: Config, has_stock_sampler: bool, seconds: float) -> None:
        if self.saved is not None:
            self._stack = call_stack()
        self.stats.note_iter(config, has_stock_sampler, seconds)
        if any(self._pools.values()):
            watcher.watch(self, is_starting=True)

    def pools(self) -> "list[Pool]":
        """For the watcher of spare slabs, which also gives back those of an abandoned epoch."""
        if not self._live_executors():
            self.reclaim()
        return list(filter(None, list(self._pools.values())))

    def let_go_of_pools(self) -> None:
        """Unless an iterator uses them. A pool ends with the last of its batches."""
        if not self._live_executors():
            self._pools = {}

    def pool_bytes(self) -> int:
        return sum(pool.total_bytes for pool in self._pools.values() if pool is not None)

    def statistics(self) -> dict[str, Any]:
        workers = sum(executor.running_workers() for executor in self._live_executors())
        return self.stats.as_dict(self.pool_bytes(), self.pins, workers)

    def close(self) -> None:
        watcher.forget(self)
        for executor in self._live_executors():
            executor.close()
        if self.epoch is not None:
            self.epoch.bad_samples.sum_up(self.epoch.progress.bad_samples)
        pools, self._pools, self._learned = self._pools, {}, Learned()
        for pool in filter(None, pools.values()):
            pool.close()
        if any(pool is not None and pool.pinner for pool in pools.values()):
            pinner.after_close()

    def state_dict(self, loader: Loader, caller: Checkpoint | None = None) -> dict[str, Any]:
        if self.saved is not None:
            return self.saved.as_given()
        config, self._applied = read_config(loader), None
        state = save(config, order_of(loader, config), self._epoch_in_use(is_saving=True), caller)
        return self.read_ahead.amend(state, caller) if caller and self.read_ahead else state

    def load_state_dict(
        self, loader: Loader, state: Any, or_else: str = START_AFRESH, may_reshard: bool = True
    ) -> None:
        config = read_config(loader)
        self.saved = load(state, config, order_of(loader, config), or_else, may_reshard)
        self._applied = None
        if self.saved is None:
            self.epoch = None


def order_of(loader: Loader, config: Config) -> Order:
    return _ORDERS[config.seeding](loader, config)


def runtime_of(loader: Loader) -> Runtime:
    """It is made on first use, and anew in a forked child, which keeps only a state that was loaded."""
    runtime: Runtime | None = vars(loader).get("_own_runtime")
    if runtime is None or runtime.pid != os.getpid() or runtime.owner != id(loader):
        saved, runtime = runtime.saved if runtime else None, Runtime()
        runtime.saved, runtime.owner = saved, id(loader)
        vars(loader).update(_own_runtime=runtime, _iterator=None)
    return runtime
