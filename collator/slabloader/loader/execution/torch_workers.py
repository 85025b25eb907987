"""Outside Linux: our Worker, in the processes of torch's own loader, which gives task k to worker k mod n."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from slabloader.loader.execution.executor import CANNOT_LOAD_AGAIN, Executor, Task
from slabloader.loader.execution.worker import OUTCOMES, BeginEpoch, Reply, Worker, WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.progress import Epoch, Outcome
from slabloader.loader.report import failures
from slabloader.torch_internals import StockLoader, worker_processes


class _Messages:
    """Torch's sampler. A message is a worker's BeginEpoch or None, and a task or None for an idle turn.

    The indices were drawn before, so that an error of the sampler's is raised outside torch's iterator.
    """

    epoch: Epoch
    begins: list[BeginEpoch]

    def __iter__(self) -> Iterator[Any]:
        return itertools.zip_longest(self.begins, self._tasks())

    def _tasks(self) -> Iterator[Any]:
        source, first = self.epoch.source, self.epoch.progress
        yield from [None] * first.turn
        for number in map(first.undelivered, itertools.count()):
            if number >= source.drawn:
                return
            indices = source.get(number)
            place = self.epoch.place(number) if self.epoch.order.has_places else None
            spares = source.spares_for(number) if self.epoch.config.on_error == "replace" else None
            listed = indices.tolist() if type(indices) is memoryview else indices
            yield number, listed, None, spares and pickle.dumps(spares), place


class _Answers(torch.utils.data.Dataset[Any]):
    """Torch's dataset. The batch is kept apart, so that torch shares and pins that alone."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._worker: Worker | None = None

    def __getitem__(self, message: Any) -> Any:
        if self._worker is None:
            index = get_worker_info().id  # type: ignore[union-attr]
            self._worker = Worker(self._setup, index, None, heartbeat.unwatched())
        begin, task = message
        if begin is not None:
            self._worker.begin(begin)
        if task is None:
            return None
        reply = Reply._make(self._worker.answer(*task))
        return reply.payload, pickle.dumps(reply._replace(payload=None))


def _unchanged(answer: Any) -> Any:
    return answer


class TorchExecutor(Executor):
    _loader: torch.utils.data.DataLoader[Any] | None = None

    def begin(self, epoch: Epoch) -> None:
        config, start, are_new = self._config, epoch.start, self._loader is None
        self.is_interruptible = False
        if self._loader is None:
            self._messages = _Messages()
            self._loader = StockLoader(
                _Answers(WorkerSetup(config, start.base_seed, start.datapipe_seed)),
                batch_size=None,
                sampler=self._messages,
                num_workers=config.workers,
                collate_fn=_unchanged,
                pin_memory=self._pins,
                timeout=config.timeout,
                multiprocessing_context=config.start_method,
                generator=torch.Generator(),  # The real one has been drawn from already.
                prefetch_factor=config.prefetch_factor,
                persistent_workers=config.persistent,
            )
        spares = pickle.dumps(epoch.source.spares() if config.on_error == "replace" else [])
        begins = [
            BeginEpoch(epoch.epoch_config(), spares, state if are_new else None)
            for state in itertools.islice(itertools.cycle(epoch.progress.workers), config.workers)
        ]
        self._epoch = self._messages.epoch = epoch
        self._messages.begins = begins
        self._draw(0)
        self._iterate()

    def _iterate(self) -> None:
        """From the first batch that is undelivered."""
        assert self._loader is not None
        self._is_stale = False
        iterator = iter(self._loader)
        self._answers, self.processes = filter(None, iterator), worker_processes(iterator)

    def _draw(self, beyond_depth: int) -> None:
        depth = self._config.prefetch_factor * self._config.workers
        self._epoch.source.reach(self._epoch.progress.batches + depth + beyond_depth)

    def wait(self, task: Task, since: float) -> None:
        if self._is_stale:
            if not self._epoch.order.has_places:
                raise RuntimeError(CANNOT_LOAD_AGAIN)
            self._iterate()
        self._draw(1)
        payload, pickled = next(self._answers)
        reply, progress = pickle.loads(pickled), self._epoch.progress
        task.worker, task.samples = progress.turn, reply.samples
        task.state = reply.applied_to(progress.workers[task.worker], self._stats)
        task.diagnostics = reply.diagnostics and pickle.loads(reply.diagnostics)
        task.outcome = OUTCOMES[reply.outcome]
        failed = task.outcome in (Outcome.ERROR, Outcome.BAD_START)
        task.value = failures.thaw(payload) if failed else payload

    def running_workers(self) -> int:
        return 0 if self._loader is None else self._config.workers

    def stop(self) -> None:
        self._loader, self._answers = None, filter(None, ())
