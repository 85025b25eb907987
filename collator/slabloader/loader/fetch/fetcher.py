"""What turns a batch of indices into a batch, in a worker or in the trainer alike."""

import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from slabloader import messages
from slabloader.collate.backend import Builder
from slabloader.collate.placement import lend_all
from slabloader.datasets.epochs import note_epoch
from slabloader.errors import WorkerError, is_from_a_handler
from slabloader.known.calls import Calls
from slabloader.known.plan import Step
from slabloader.known.sources import DECODED
from slabloader.loader.config import Config
from slabloader.loader.fetch.concurrent import ConcurrentSource
from slabloader.loader.fetch.dataset_state import DatasetState
from slabloader.loader.fetch.seeding import seeding_for
from slabloader.loader.progress import Cursor, Diagnostics, EpochConfig, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.report.profile import Profile
from slabloader.loader.report.stats import DECODED_BYTES, SAMPLE_BYTES, SIZES_TOLD, Slowest
from slabloader.loader.sampling.randomness import Snapshot
from slabloader.loader.sampling.seeds import Place
from slabloader.slabs.backend import Pool
from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.loader.fetch._reader import Reader
else:
    from slabloader.loader.fetch.plain_reader import PlainReader as Reader

_TRACEBACKS = 5  # Formatting one costs more than most samples do, so only the first bad samples get theirs.

# These samples have killed workers. Each has its error and its description, under its heartbeat.POSITION.
FatalSamples = dict[int, tuple[failures.Frozen, str | None]]


class RetryPlan(NamedTuple):
    """What the deaths of workers have shown about a batch."""

    fatal: FatalSamples
    narrow: bool  # Its samples are to be loaded one at a time, so that the next death names one.


def _around(calls: Calls | None, profile: Profile | None) -> Callable[..., Any]:
    """Returns what takes a function that loads, and its arguments. It holds no fetcher, so threads may."""
    runs: list[Any] = [each.run for each in (profile, calls) if each is not None]
    return functools.partial(runs[0], *runs[1:]) if runs else lambda load, *arguments: load(*arguments)


class Fetcher:
    """fetch() returns a batch, or else an Outcome, and then `samples` is 0. If it raises, doing() says where.

    With `bare`, a batch may hold Fields in the place of tensors. `is_plain` then says that it holds no
    tensor at all.
    """

    cursor: Cursor | None = None
    source: ConcurrentSource | None = None  # The dataset is read through this, if samples overlap or await.
    place = Place(0, 0)  # The executor sets it before each fetch() under sample seeding.
    windows: list[Any] | None = None  # If the next rows are a part of a batch, they are written into these.
    pending: WorkerState | None = None  # It is another process's state, which this one has yet to take over.
    is_known = False  # Only our own code runs, so a batch follows from its indices and the generators.
    is_replacement = False  # `pending` is from a worker that died or was retired, and not from a checkpoint.

    def __init__(
        self, config: Config, pool: "Pool | None", heartbeat: memoryview, slowest: Slowest, bare: bool
    ) -> None:
        self._config, self._pool, self._heartbeat = config, pool, heartbeat
        self._tolerant = config.on_error != "raise"
        self._transform = config.batch_transform
        self._bare = bare and self._transform is None
        self._writes_rows = config.batched and config.recipe.fn is None
        self._tracebacks_left = _TRACEBACKS
        self.reader = Reader(heartbeat, slowest, self._tolerant)
        self.diagnostics: Diagnostics | None = None
        self.samples, self.is_plain = 0, False
        self.labels: Any = None
        self._doing: str | None = None
        self._calls = Calls(config.fast_samples, config.cache)
        self._profile = Profile() if config.profile else None
        self._around = _around(self._calls, self._profile)
        self._has_told_size = False
        self._told: dict[str, list[Step]] = {}
        self.seeding, self.dataset_state = seeding_for(config), DatasetState(config, messages.warn)
        self.generators = self.seeding.generators
        self.reader.before_sample = self.seeding.before_sample
        self._prepare()

    def _prepare(self) -> None:
        """A subclass sets up its own parts here."""

    def begin(self, epoch_config: EpochConfig, spares: Callable[[], list[Any]]) -> None:
        note_epoch()
        self._epoch, self.spares = epoch_config, spares
        self.pending = self.pending and self.pending.for_next_epoch()
        self.generators.begin_epoch()

    def open(self) -> None:
        """Calls iter() on a stream, unless that was done, and takes over what is pending."""

    def catch_up(self, number: int, indices: Any, retry: RetryPlan | None) -> None:
        """Takes over what is pending, before this batch of a map-style dataset."""

    def take_snapshot(self, at_any_cost: bool = True) -> None:
        """Puts the dataset's state into the cursor."""

    def stop_snapshots(self) -> None:
        """Is called once another iter() has begun on this dataset, whose state may now be of that pass."""

    def can_be_replaced(self, is_new: bool) -> bool:
        """Whether another process could go on from here, for sure."""
        return True

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        began = time.perf_counter() if self._config.trace else 0.0
        try:
            return self._around(self._fetch, number, indices, retry)
        finally:
            if self._calls.reasons:
                self._tell_steps("calls", self._calls.steps)
            if DECODED:
                self.found().amounts.append((DECODED_BYTES, sum(DECODED.copy())))
                DECODED.clear()
            while self._profile is not None and self._profile.seen:
                self.found().amounts.append(self._profile.seen.popleft())
            if began:
                self.found().spans.append((os.getpid(), number, began, time.perf_counter()))

    def _fetch(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        raise NotImplementedError

    def doing(self, indices: Any) -> str:
        doing, self._doing = self._doing, None
        return doing or f"collating {failures.name_batch(self._config, indices)}"

    def is_an_interrupt(self, error: BaseException) -> bool:
        """Whether it is the trainer's own, and says nothing about the sample. The batch is then made again.

        Under "raise" a signal handler's exception ends its batch like any other, as in torch.
        """
        is_in_trainer = self._tolerant and not self._config.workers
        return not isinstance(error, Exception) or (is_in_trainer and is_from_a_handler(error))

    def _is_no_samples_fault(self, error: Exception | None) -> bool:
        return error is not None and (failures.is_no_bad_sample(error) or self.is_an_interrupt(error))

    def found(self) -> Diagnostics:
        if self.diagnostics is None:
            self.diagnostics = Diagnostics([], [], [], [], [], [], [])
        return self.diagnostics

    def _require_generators(self, wanted: Snapshot) -> None:
        """Raises if one has not been made in this process, unless the user has asked for trust."""
        config = self._config
        is_trusted = config.is_stream and config.stream_resume in ("state", "restart")
        if is_trusted or (self.is_replacement and config.on_worker_death == "replace"):
            return
        if missing := self.generators.missing(wanted):
            text = (
                f"The random generator {missing[0]} cannot be restored, because this process has not made "
                "it, and so its numbers would repeat. Make it in __init__ or worker_init_fn."
            )
            if self.is_replacement:
                raise WorkerError(f'{text} To let a new worker start it over, use on_worker_death="replace".')
            raise RuntimeError(f"{text} If the program has changed, load {{}} to start afresh.")

    def _new_sink(self, capacity: int) -> Any:
        """Our own collator takes each sample as it comes. Any other wants the list."""
        return Builder(self._pool, capacity, self._config.recipe.pad, True) if self._writes_rows else []

    def _finish(self, sink: Any, labels: Any) -> Any:
        """Makes the batch of the samples in a sink."""
        self.labels = labels
        if self._writes_rows:
            return self._built(sink.finish(labels, self._bare), sink, len(sink))
        if self._config.batched:
            return self._collate(sink, labels, len(sink))
        return self._collate(sink[0], None, 1)

    def _collate(self, samples: Any, labels: Any, count: int) -> Any:
        self.seeding.before("collate")
        recipe = self._config.recipe
        batch, builder = recipe.collate(samples, self._pool, labels, self._bare)
        self._tell_steps("collate", recipe.known.steps)
        return self._built(batch, builder, count)

    def _leave_calls_alone(self, does: bool) -> None:
        self._around = _around(None if does else self._calls, self._profile)

    def _tell_steps(self, part: str, steps: list[Step]) -> None:
        if steps != self._told.get(part, []):
            self._told[part] = steps
            self.found().fast_samples.append((part, steps))

    def _built(self, batch: Any, builder: Builder | None, count: int) -> Any:
        self.samples = count or 1
        self.is_plain = self._bare and builder is not None and not builder.holds_tensors
        if not self._has_told_size and builder is not None and builder.nbytes:
            self._has_told_size = True
            self.found().amounts.extend([(SAMPLE_BYTES, builder.nbytes / self.samples), (SIZES_TOLD, 1)])
        if builder is not None and builder.fallbacks:
            self.found().fallbacks.extend(builder.fallbacks)
        return batch if self._transform is None else self._transformed(batch)

    def _transformed(self, batch: Any) -> Any:
        assert self._transform is not None
        self.seeding.before("transform")
        self.reader.work_on_batch(self.samples)
        try:
            lend_all(batch)
            return self._transform(batch)
        except Exception:
            self._doing = f"running batch_transform on {failures.name_batch(self._config, self.labels)}"
            raise

    def _note_bad(self, index: Any, error: Exception | None) -> None:
        """Records a sample that failed, or was None. Under "raise", raises its error."""
        description = failures.describe(self._config, index)
        if not self._tolerant or self._is_no_samples_fault(error):
            assert error is not None
            self._doing = f"loading {failures.name_sample(self._config, index, description)}"
            try:
                raise error
            finally:
                del error  # This frame and the error would keep each other, and the iterator, alive.
        addition = ""
        if error is None:
            error = ValueError("the sample is None")
        elif self._tracebacks_left and error.__traceback__ is not None:
            self._tracebacks_left -= 1
            addition = failures.original_traceback(error)
        self.found().bad.append((index, failures.freeze(error, addition), description))

    def _nothing(self, reason: Outcome) -> Outcome:
        self.samples = 0
        return reason
