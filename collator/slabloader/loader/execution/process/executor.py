"""The trainer's side of supervised workers: it sends tasks, reads replies, and replaces the dead.

A death takes three steps, since describing its sample is user code: collect() notes it, wait() judges
it outside the gate, and the next collect() acts on the decision. A replacement is then on probation until
its first batch. If it fails that, the executor gives up, and reads no worker any more.
"""

import collections
import itertools
import math
import pickle
import select
import time
from typing import Any

from slabloader import messages
from slabloader.errors import WorkerError, is_from_a_handler
from slabloader.loader.execution.executor import Executor, Task
from slabloader.loader.execution.process import recovery
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.process.memory_limits import Window
from slabloader.loader.execution.process.parts import Joined
from slabloader.loader.execution.process.probation import Probation
from slabloader.loader.execution.process.proof import Proof
from slabloader.loader.execution.process.protocol import (
    Response,
    Trail,
    Verdict,
    WorkerHandle,
    WorkerTask,
    decode_indices,
    encode_indices,
    load_payload,
)
from slabloader.loader.execution.process.start_method import start_workers
from slabloader.loader.execution.process.worker import WorkerMain
from slabloader.loader.execution.worker import OUTCOMES, BeginEpoch, Reply, WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.dataset_state import keeps_state
from slabloader.loader.progress import START, Diagnostics, Epoch, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import pack
from slabloader.system.native import gate
from slabwatch import beats
from slabwatch.workers import Exited, Stalled, WorkerGroup

# Python's handler for a signal that comes just before poll(), or to another thread, runs only after it.
_LONGEST_WAIT_S = 0.2
# After a wait that Ctrl-C or the timeout broke off, a worker that is still this long at one sample is
# taken to be the reason, and the next epoch does not wait for it.
PATIENCE_AFTER_BREAK_S = 1.0
_LONGEST_TRAIL = 4096  # Only batches that fail follow one another so long without evidence.

_BATCH = Outcome.BATCH  # looking up a member of an enum is slow


class ProcessExecutor(Executor):
    takes_tasks_ahead = True
    _pool: Pool
    _group: WorkerGroup | None = None

    def begin(self, epoch: Epoch) -> None:
        config, are_new = self._config, self._group is None
        if are_new:
            self._start(epoch)
        self._is_sound = False
        self._source, self._has_cursors = epoch.source, config.is_stream or keeps_state(config)
        self._spares = epoch.source.spares() if config.on_error == "replace" else []
        self._begin = BeginEpoch(
            epoch.epoch_config(), pack(self._spares, None), None, False, next(self._epochs)
        )
        self._watches_all = not config.in_order or config.timeout > 0
        with gate:
            for worker, state in zip(self._workers, itertools.cycle(epoch.progress.workers)):
                worker.state = state
                if are_new and state != START:
                    self._catching_up[worker.index] = 0
                self._send(worker, pickle.dumps(self._begin._replace(state=state if are_new else None)))
            self._is_sound = True

    def _start(self, epoch: Epoch) -> None:
        config, depth = self._config, self._config.prefetch_factor * self._config.workers
        self._window = Window(config, self._pool, depth, depth)
        setup = WorkerSetup(config, epoch.start.base_seed, epoch.start.datapipe_seed)
        self._group = self._started(WorkerMain(setup, self._pool), config.workers)

    def _started(self, main: WorkerMain, count: int) -> WorkerGroup:
        group = start_workers(main, count, self._learned.start_methods)
        self._workers = [
            WorkerHandle(index, Channel(group.channel(index), False), group.heartbeat(index), START)
            for index in range(self._config.workers)
        ]
        self._main, self._events_fd, self.processes = main, group.fileno(), group.processes()
        self._serials, self._epochs = itertools.count(1), itertools.count(1)
        self._tasks: collections.deque[WorkerTask] = collections.deque()  # the scheduler's
        self._backlogged: set[int] = set()
        self._talking: list[WorkerHandle] = []
        self._dead: list[WorkerHandle] = []
        self._stalls: list[tuple[Stalled, WorkerTask | None]] = []
        self._decisions: list[recovery.RecoveryDecision] = []
        self._heard = 0.0
        self._probations: dict[int, Probation] = {}
        self._catching_up: dict[int, int] = {}  # The progress of each that takes over, until it answers.
        self._slowest_ms = 0
        self._failure: failures.Frozen | None = None  # why it has given up
        self._is_sound = self._has_events = self._wait_was_broken = False
        self._has_told = self._is_running_out = False
        return group

    def stop(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            self._tasks.clear()
            group.close()

    def pids(self) -> list[int]:
        return [worker.heartbeat[heartbeat.PID] for worker in self._workers] if self._group else []

    def running_workers(self) -> int:
        return sum(worker.is_running for worker in self._workers) if self._group else 0

    def new_task(self, number: int, indices: Any) -> Task:
        return self._encoded(number, indices, self._spares_for(number))

    def _spares_for(self, number: int) -> list[Any] | None:
        return self._source.spares_for(number) if self._config.on_error == "replace" else None

    def _encoded(self, number: int, indices: Any, spares: list[Any] | None) -> WorkerTask:
        try:
            task = WorkerTask(number, encode_indices(indices, self._config.batched))
            if spares is not None:
                task.spares = pack(spares, None)
            return task
        except Exception as error:
            task = WorkerTask(number, None)
            self._fail(task, error, f"pickling the indices of {failures.name_batch(self._config, indices)}")
            return task

    def _fail(self, task: Task, error: Exception, doing: str) -> None:
        if is_from_a_handler(error):
            raise
        frozen = failures.freeze(error, failures.whereabouts(error, self._config, None, doing))
        task.outcome, task.value = Outcome.ERROR, failures.thaw(frozen)

    def submit(self, tasks: collections.deque[WorkerTask], most: int | None = None) -> None:
        self._tasks, sent = tasks, len(tasks)
        if self._failure is not None:
            return
        while sent and not tasks[sent - 1].serial:
            sent -= 1
        for at in range(sent, min(len(tasks), most or self._window.size)):
            task = tasks[at]
            task.serial, worker = next(self._serials), self._workers[task.worker]
            if task.outcome is None:
                worker.tasks.append(task)
                if worker.is_lost:
                    self._answer_for_lost(worker)
                else:
                    self._send(worker, task.request())
        if tasks:
            self._workers[tasks[0].worker].heartbeat[heartbeat.AWAITED] = tasks[0].serial

    def _send(self, worker: WorkerHandle, frame: bytes) -> None:
        if worker.is_running and not worker.channel.send(frame):
            self._backlogged.add(worker.index)

    def wait(self, task: Task, since: float) -> None:
        if self._failure is None:
            self._wait(self._workers if self._watches_all else [self._workers[task.worker]], since)
        elif task.outcome is None:  # As for a lost worker, a stream has one error, and then ends.
            error = None if self._has_told and self._config.is_stream else self._failure
            task.packed, self._has_told = (error, {}, ()), True
            task.outcome = Outcome.ERROR if error else Outcome.ENDED

    def _give_up(self, error: failures.Frozen) -> None:
        self._failure, self._is_sound = self._failure or error, False

    def _wait(self, workers: list[WorkerHandle], since: float) -> None:
        self._wait_was_broken = True
        if self._dead or self._stalls:
            self._judge()
        else:
            left = max(since, self._heard) + (self._config.timeout or math.inf) - time.perf_counter()
            if left <= 0:
                raise RuntimeError(f"DataLoader timed out after {self._config.timeout} seconds")
            began = time.perf_counter()
            self._poll(workers, min(left, _LONGEST_WAIT_S), since)
            if self._catching_up:
                self._beat_for_replays()
            if self._probations and self._config.sample_timeout is None:
                self._keep_deadlines(time.perf_counter() - began)
        self._wait_was_broken = False

    def _beat_for_replays(self) -> None:
        """A replay can take long, and slabwatch would take that for a hang."""
        for index, seen in list(self._catching_up.items()):
            self._catching_up[index] = now = self._workers[index].heartbeat[heartbeat.PROGRESS]
            if seen and now != seen:
                beats.heartbeat()

    def _keep_deadlines(self, waited_s: float) -> None:
        for probation in list(self._probations.values()):
            if self._group is not None and (error := probation.overdue(waited_s)):
                with gate:
                    self._give_up(error)
                    for index in probation.stuck_with_it() if self._group else ():
                        self._group.kill(index)  # or closing would wait for each in vain

    def _poll(self, workers: list[WorkerHandle], seconds: float, since: float) -> None:
        poller, watched = select.poll(), {}
        poller.register(self._events_fd, select.POLLIN)
        for index in self._backlogged:
            poller.register(self._workers[index].channel.fd, select.POLLOUT)
        for worker in workers:
            if worker.tasks and not worker.channel.ended:
                watched[worker.channel.fd] = worker
                writes = select.POLLOUT * (worker.index in self._backlogged)
                poller.register(worker.channel.fd, select.POLLIN | writes)
        ready = [fd for fd, _ in poller.poll(1000 * seconds)]
        self._has_events |= self._events_fd in ready
        if workers is self._workers and (talking := [watched[fd] for fd in ready if fd in watched]):
            self._talking, self._heard = talking, time.perf_counter()

    def _judge(self) -> None:
        stalls, self._stalls = self._stalls, []
        for event, task in stalls:
            if warning := recovery.stall_warning(self._config, event, task, self._spares):
                messages.warn(warning)
        dead = [(worker, worker.exited) for worker in self._dead]
        self._decisions = [
            recovery.RecoveryDecision(self._config, worker, event, self._spares, self._main.was_pickled)
            for worker, event in dead
            if event is not None and event is worker.exited  # or a signal handler's next() has replaced it
        ]
        recovery.announce(self._config, self._decisions)

    def collect(self) -> None:
        self._attend()
        if self._tasks and self._tasks[0].outcome is None:
            self._receive(self._workers[self._tasks[0].worker])

    def collect_next(self, count: int) -> None:
        for task in itertools.islice(self._tasks, count):
            if task.outcome is None:
                self._receive(self._workers[task.worker])

    def _attend(self) -> None:
        if self._backlogged:
            self._backlogged = {at for at in self._backlogged if not self._workers[at].channel.flush()}
        while self._decisions and self._failure is None:
            self._act_on(self._decisions.pop(0))
        if self._has_events and self._failure is None:
            self._has_events = False
            self._note_events()
        while self._talking:
            self._drain(self._talking.pop())

    def _drain(self, worker: WorkerHandle) -> None:
        while self._receive(worker):
            pass

    def _receive(self, worker: WorkerHandle) -> bool:
        """Answers the worker's first task, if its reply has come."""
        if self._failure or not (worker.tasks or worker.proof) or (frame := worker.channel.receive()) is None:
            return False
        if worker.proof is not None:
            self._hear_verdict(worker, pickle.loads(frame))
            self._receive(worker)  # A wait may not show a reply that was read with it.
        else:
            self._take_in(worker, worker.tasks.popleft(), tuple.__new__(Response, pickle.loads(frame)))
        return True

    def _hear_verdict(self, worker: WorkerHandle, verdict: Verdict) -> None:
        worker.proof, worker.retiring = None, verdict.retiring
        if verdict.objection is not None:
            self._give_up(self._probations[worker.index].death.refusal(verdict.objection))
        for task in worker.tasks:
            task.is_untried = False

    def _take_in(self, worker: WorkerHandle, task: WorkerTask, response: Response) -> None:
        reply, slabs = tuple.__new__(Reply, response.reply), response.slabs
        claimed: Any = None
        if response.evidence is not None:
            worker.trail = Trail(response.evidence, worker.state, self._begin, [task.load()])
        elif (trail := worker.trail) is not None and len(trail.loads) < _LONGEST_TRAIL:
            trail.loads.append(task.load())
        worker.state = task.state = reply.applied_to(worker.state, self._stats)
        task.outcome, task.samples = OUTCOMES[reply.outcome], reply.samples
        worker.retiring = worker.retiring or response.retiring
        worker.blameless_deaths, self._wait_was_broken = 0, False
        if self._catching_up:
            self._catching_up.pop(worker.index, None)
        if self._probations and worker.index in self._probations:
            self._end_probation(worker, task, reply)
        if task.outcome is _BATCH and not task.abandoned:
            if response.nbytes:  # a part has none
                self._window.note(response.nbytes)
            try:
                claimed, slabs = self._pool.claim(slabs) if slabs else {}, []
            except MemoryError as error:
                task.outcome, reply = Outcome.ERROR, reply._replace(payload=failures.freeze(error))
        elif task.outcome is Outcome.BAD_START:
            self._is_sound = False
        if slabs:
            self._pool.discard(slabs)
        task.packed = reply.payload, claimed, [reply.diagnostics] if reply.diagnostics else ()

    def _end_probation(self, worker: WorkerHandle, task: WorkerTask, reply: Reply) -> None:
        """A fetcher that has a cursor proves itself in its first batch, which nobody may be waiting for."""
        if task.outcome is not Outcome.ENDED:
            del self._probations[worker.index]
        if task.abandoned and task.outcome is Outcome.ERROR and reply.payload[1] == WorkerError.__name__:
            self._give_up(reply.payload)

    def unpack(self, task: WorkerTask) -> None:
        if (packed := task.packed) is None:
            return
        payload, claimed, diagnostics = packed
        try:
            if diagnostics:
                columns = zip(*map(pickle.loads, diagnostics), strict=True)
                task.diagnostics = Diagnostics._make([*itertools.chain(*column)] for column in columns)
            if task.outcome is _BATCH:
                task.value = (
                    payload.batch(self._pool)
                    if type(payload) is Joined
                    else load_payload(self._pool, payload, claimed)
                )
            elif payload is not None:
                task.value = failures.thaw(payload)
        except Exception as error:
            self._fail(
                task, error, f"unpickling {failures.name_batch(self._config, decode_indices(task.indices))}"
            )
        task.packed = None

    def _note_events(self) -> None:
        for event in self._group.events() if self._group else ():
            worker = self._workers[event.index]
            if not isinstance(event, Exited):
                self._find_tasks(worker, event)
                self._stalls.append((event, recovery.task_in_hand(worker, event)))
                continue
            self._drain(worker)  # first, since its slabs are about to be taken back
            if event.gone and event.pid is not None:
                self._pool.reclaim(event.pid)
            self._find_tasks(worker, event)
            if worker.is_dismissed and not worker.tasks:
                worker.is_running, worker.trail, worker.proof = False, None, None
                self._probations.pop(worker.index, None)
            else:
                worker.exited = event
                self._dead.append(worker)

    def _find_tasks(self, worker: WorkerHandle, event: Exited | Stalled) -> None:
        """Brings `worker.tasks` up to date."""
        if isinstance(event, Exited) and event.cause == "killed":
            worker.tasks = collections.deque(task for task in worker.tasks if not task.abandoned)

    def _act_on(self, decision: recovery.RecoveryDecision) -> None:
        group, worker = self._group, decision.worker
        if group is None or worker.exited is not decision.event:
            return
        self._dead.remove(worker)
        self._backlogged.discard(worker.index)
        worker.exited, worker.blameless_deaths = None, decision.blameless_deaths
        if decision.error is not None and (decision.stops_all or (decision.is_lost and self._is_running_out)):
            for each in self._workers:  # What they have finished is still delivered.
                self._drain(each)
            worker.is_running = False
            self._give_up(decision.error)
            return
        if decision.is_lost:
            self._is_sound, worker.is_lost, worker.error = False, True, decision.error
            worker.is_running = False
            self._probations.pop(worker.index, None)
        else:
            self._replace(group, decision)
        self._hand_on(worker, decision.event)

    def _replace(self, group: WorkerGroup, decision: recovery.RecoveryDecision) -> None:
        worker, task = decision.worker, decision.task
        if decision.error is not None:
            self._answer(worker.tasks.popleft(), decision.error)
        elif task is not None:
            task.is_untried = True
            task.deaths, task.retry = decision.next_try or (task.deaths, task.retry)
        self._slowest_ms = max(self._slowest_ms, *(w.heartbeat[heartbeat.SLOWEST_MS] for w in self._workers))
        worker.proof = self._proof_for(worker)
        self._launch(group, worker)
        self._catching_up[worker.index] = 0
        if not decision.is_routine:
            self._probations[worker.index] = Probation(decision, self._slowest_ms / 1000, self._workers)
            group.note_restart(worker.index, decision.what)
            self._stats.restarts += 1

    def _proof_for(self, worker: WorkerHandle) -> Proof | None:
        config = self._config
        if config.on_worker_death != "verify" or config.is_stream:
            return None
        if worker.trail is not None:
            return Proof(heartbeat.PROVING, worker.trail.begin, worker.trail, None)
        lost = next((task for task in worker.tasks if task.is_untried), None)
        if lost is None or self._has_cursors:
            return None
        return Proof(lost.serial, self._begin, None, lost.load())

    def _answer(self, task: WorkerTask, error: failures.Frozen | None) -> None:
        task.outcome, task.packed = Outcome.ERROR if error else Outcome.ENDED, (error, {}, ())

    def _launch(self, group: WorkerGroup, worker: WorkerHandle) -> None:
        awaited = worker.heartbeat[heartbeat.AWAITED]
        group.restart(worker.index)  # which clears the heartbeat
        worker.heartbeat[heartbeat.AWAITED] = awaited
        worker.channel, worker.retiring = Channel(group.channel(worker.index), False), None
        worker.is_running, worker.is_dismissed = True, False
        if worker.proof is not None:
            self._send(worker, pickle.dumps(worker.proof))
        self._send(worker, pickle.dumps(self._begin._replace(state=worker.state, is_replacement=True)))

    def _hand_on(self, worker: WorkerHandle, event: Exited) -> None:
        """The tasks that a dead worker has left."""
        if worker.is_lost:
            self._answer_for_lost(worker)
        for task in worker.tasks:
            self._send(worker, task.request())

    def _answer_for_lost(self, worker: WorkerHandle) -> None:
        """Each batch of a lost worker is an error. A stream has one error, and then ends."""
        while worker.tasks:
            self._answer(worker.tasks.popleft(), worker.error)
            if self._config.is_stream:
                worker.error = None

    def end_epoch(self) -> tuple[WorkerState, ...]:
        if self._group is None:
            return ()
        try:
            if self._is_sound:
                self._run_out(self._group)
        except OSError:  # a replacement could not be started, which has left a step half done
            self._is_sound = False
        finally:
            self._is_running_out = False
        self._stop_unless_sound()
        return tuple(worker.state for worker in self._workers)

    def _stop_unless_sound(self) -> None:
        """The next epoch then has new workers, so a failure that no batch has told of is raised here."""
        if self._group is not None and not self._is_sound:
            self.stop()
            if self._failure is not None and not self._has_told:
                raise failures.thaw(self._failure)

    def _run_out(self, group: WorkerGroup) -> None:
        """Torch's workers finish an abandoned epoch's tasks too, and their random generators show it."""
        is_wary, began = self._wait_was_broken, time.perf_counter()
        with gate:
            self._is_running_out = True
            for task in self._tasks:
                task.abandoned = True
        moved = {worker.index: (-1, 0.0) for worker in self._workers}
        while True:
            with gate:
                if self._group is not group:  # a signal handler has closed the loader
                    return
                self._talking = list(self._workers)
                self.collect()
                self.submit(self._tasks, most=len(self._tasks))
                for worker in (each for each in self._workers if each.tasks):
                    worker.heartbeat[heartbeat.AWAITED] = worker.tasks[0].serial
                    progress, since = moved[worker.index]
                    if worker.heartbeat[heartbeat.PROGRESS] != progress or not progress:
                        moved[worker.index] = worker.heartbeat[heartbeat.PROGRESS], time.perf_counter()
                    elif is_wary and time.perf_counter() - since > PATIENCE_AFTER_BREAK_S:
                        worker.retiring = "was still stuck in an abandoned epoch"
                        group.kill(worker.index)
                if self._failure or not any(worker.tasks for worker in self._workers):
                    self._tasks.clear()
                    return
            self._wait(self._workers, math.inf if is_wary else began)
