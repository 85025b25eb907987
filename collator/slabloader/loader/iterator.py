"""What the loader's iterators share. None refers to its loader, so that dropping either cleans up."""

import warnings
from typing import TYPE_CHECKING, Any

import torch

from slabloader.loader.config import Config
from slabloader.loader.progress import Carryover, Epoch, begin_epoch
from slabloader.loader.runtime import Runtime
from slabloader.loader.sampling.order import Order
from slabloader.loader.state.resume import resume_epoch
from slabloader.slabs.pinning import can_pin
from slabloader.torch_internals import BaseIterator, profiler_is_on, promised_length

if TYPE_CHECKING:
    from slabloader.loader.dataloader import DataLoader

STOPPED_BY_DATASET = "The dataset raised StopIteration, which ends the loop as it does with torch's loader: "
INTERRUPTED = (
    "An interrupt landed inside {}, which cannot go on after that, or another thread or a signal handler's "
    "caller is still in there. Call iter(loader) for a new epoch, or first "
    "loader.load_state_dict(loader.state_dict()) to go on with this one."
)


class EpochIterator(BaseIterator):
    """A subclass of torch's for the frameworks that check, but with none of its state."""

    _epoch: Epoch

    def __init__(self, loader: "DataLoader[Any]", config: Config, runtime: Runtime) -> None:
        self._config, self._runtime, self._stats = config, runtime, runtime.stats
        self._order = Order(loader, config)
        self._pins = config.pin_memory and can_pin()
        self._is_running = self._is_closed = self._is_waiting_to_resume = False
        self._carryover = Carryover(runtime.next_epoch_number())
        if not config.workers and runtime.epoch is not None and not runtime.epoch.config.workers:
            self._carryover = self._carryover._replace(places=runtime.epoch.progress.places)
        runtime.adopt(self)
        self._open(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Torch's __iter__ calls this for each later epoch of persistent workers."""
        self._is_running = self._is_closed = False
        self._carryover = self._hand_over()
        self._open(loader)

    def _open(self, loader: "DataLoader[Any]") -> None:
        self._promised_length = promised_length(loader) if self._config.is_stream else None
        self._delivered = 0
        # A resume waits for next(), since Lightning calls iter() before it calls set_epoch.
        self._is_waiting_to_resume = self._runtime.saved is not None
        if not self._is_waiting_to_resume:
            self._begin()

    def _begin(self) -> None:
        runtime, config = self._runtime, self._config
        if runtime.epoch is not None:
            runtime.epoch.bad_samples.sum_up()
        if self._is_waiting_to_resume and runtime.saved is not None:
            self._release()
            epoch = resume_epoch(config, self._order, runtime.saved)
            runtime.saved, runtime.stream_lacks_state = None, True
        else:
            epoch = begin_epoch(config, self._order, self._carryover)
        self._epoch = runtime.epoch = epoch
        self._is_waiting_to_resume = False
        self._start()
        self._is_running = True

    def __next__(self) -> Any:
        if self._promised_length is None and not profiler_is_on():
            return self._next()
        with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
            batch = self._next()
        self._delivered += 1
        if self._promised_length is not None and self._delivered > self._promised_length:
            warnings.warn(
                f"Length of IterableDataset {self._config.dataset} was reported to be "
                f"{self._promised_length}(when accessing len(dataloader)), but {self._delivered} samples "
                "have been fetched. If there are workers, each must take its own share of the stream.",
                stacklevel=2,
            )
        return batch

    def _resume_or_stop(self) -> None:
        """For a next() that finds the iterator not running."""
        if self._is_waiting_to_resume and not self._is_closed:
            self._begin()
        elif not self._is_waiting_to_resume and self._epoch.finished:
            raise StopIteration
        elif self._is_closed:
            raise RuntimeError("The loader was closed in this epoch. Call iter(loader) for a new one.")
        else:
            raise RuntimeError(INTERRUPTED.format("the loader's own bookkeeping or the dataset's stream"))

    def _finish(self, check: bool = True) -> None:
        self._is_running = False
        try:
            self._epoch.finish(check)
        finally:
            if not self._config.persistent:
                self._release()

    def close(self) -> None:
        self._is_running, self._is_closed = False, True
        self._release()

    _shutdown_workers = close  # torch's private name, which many programs call

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return 0 if self._is_waiting_to_resume else self._epoch.progress.position

    def __len__(self) -> int:
        return len(self._order.sampler)

    def worker_pids(self) -> list[int]:
        return []

    def _start(self) -> None:
        raise NotImplementedError

    def _next(self) -> Any:
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError

    def _hand_over(self) -> Carryover:
        """Ends the current epoch of persistent workers."""
        raise NotImplementedError
