"""The trainer's side of the supervised workers: it reads their replies, and replaces the dead.

Which worker gets which job is the business of a Dispatch. A death takes three steps, since describing its
sample is user code: attend() notes it, wait() judges it outside the gate, and the next attend() acts on the
decision. A replacement gets no job until it has passed its proof, and is on probation until its first batch.
If it fails either, the crew gives up, and reads no worker any more.

begin() and wait() are called outside the signal gate. The rest is called inside, runs no user code, and never
blocks. A signal handler may close the crew whenever the gate is open.
"""

import itertools
import math
import pickle
import select
import time
from collections.abc import Iterable
from typing import Any

from slabloader import messages
from slabloader.errors import WorkerError
from slabloader.loader.execution.process import recovery
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.process.memory_limits import Window
from slabloader.loader.execution.process.protocol import (
    Dispatch,
    Evidence,
    Job,
    Proof,
    Trail,
    WorkerHandle,
    give_error,
)
from slabloader.loader.execution.process.start_method import start_workers
from slabloader.loader.execution.process.worker import WorkerMain
from slabloader.loader.execution.worker import OUTCOMES, BeginEpoch, Reply
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.dataset_state import keeps_state
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.progress import START, Epoch, Outcome
from slabloader.loader.report import failures
from slabloader.loader.report.stats import Stats
from slabloader.slabs.transport import pack
from slabloader.system.native import gate
from slabwatch import beats
from slabwatch.workers import Exited, Stalled

# Python's handler for a signal that comes just before poll(), or to another thread, runs only after it.
LONGEST_WAIT_S = 0.2
# After a wait that Ctrl-C or the timeout broke off, a worker that is still this long at one sample is
# taken to be the reason, and the next epoch does not wait for it.
_PATIENCE_AFTER_BREAK_S = 1.0
_LONGEST_TRAIL = 4096  # Only batches that fail follow one another so long without evidence.

_BATCH = Outcome.BATCH  # Looking up a member of an enum is slow.


class Crew:
    """It has a place for each of `config.workers`, and starts with `count` of them."""

    def __init__(
        self,
        main: WorkerMain,
        count: int,
        dispatch: Dispatch[Any],
        window: Window,
        stats: Stats,
        start_methods: dict[str, str],
    ) -> None:
        self.main, self._config, self._pool = main, main.setup.config, main.pool
        self._dispatch, self._window, self._stats = dispatch, window, stats
        self.group = start_workers(main, count, start_methods)
        self._backlogged: set[int] = set()  # These workers' sockets have not taken all that was sent.
        self.workers = [WorkerHandle(at, self.group, self._backlogged) for at in range(self._config.workers)]
        self._events_fd, dispatch.guardian = self.group.fileno(), self.group.supervisor_pid or 0
        self.count, self.epochs = count, 0  # `count` leaves out workers that are lost or dismissed.
        self.failure: failures.Frozen | None = None  # This says why it has given up.
        self.has_told = False  # The failure has been some batch's error.
        self.is_sound = True  # It can serve another epoch.
        self.is_running_out = False  # Nobody will ask for the jobs that are out.
        self.wait_was_broken = self.is_closed = self._has_events = False
        self._talking: list[WorkerHandle] = []
        self._heard = 0.0
        self._dead: list[WorkerHandle] = []
        self._stalls: list[tuple[Stalled, Job | None]] = []
        self._decisions: list[recovery.Decision] = []
        self._probations: dict[int, recovery.Probation] = {}
        self._catching_up: dict[int, int] = {}  # This has the progress of those that take over a state.
        self._last_moved: dict[int, tuple[int, float]] = {}  # This has the suspects' progress, and its time.
        self._slowest_ms = 0

    def begin(self, epoch: Epoch) -> None:
        config, are_new = self._config, not self.epochs
        self._spares = epoch.source.spares() if config.on_error == "replace" else []
        self._keeps_state, self.epochs = keeps_state(config), self.epochs + 1
        self._begin = BeginEpoch(epoch.epoch_config(), pack(self._spares, None), None, False, self.epochs)
        with gate:
            for worker, state in zip(self.workers, itertools.cycle(epoch.progress.workers)):
                worker.state = state
                if are_new and state != START:
                    self._catching_up[worker.index] = 0
                worker.send(pickle.dumps(self._begin._replace(state=state if are_new else None)))

    def close(self) -> None:
        self.is_closed = True
        for worker in self.workers:
            worker.is_running = False
        self.group.close()

    def serving(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.is_running and not worker.is_dismissed]

    def wait(self, workers: list[WorkerHandle], since: float, seconds: float = LONGEST_WAIT_S) -> None:
        """Returns when there may be a reply from one of these workers, or something else to attend to."""
        self.wait_was_broken = True
        if self._dead or self._stalls:
            self._judge()
        else:
            began = time.perf_counter()
            left = max(since, self._heard) + (self._config.timeout or math.inf) - began
            if left <= 0:
                raise RuntimeError(f"DataLoader timed out after {self._config.timeout} seconds")
            self.listen(workers, min(left, seconds))
            if self._catching_up:
                self._beat_for_replays()
            if self._probations and self._config.sample_timeout is None:
                self._keep_deadlines(time.perf_counter() - began)
        self.wait_was_broken = False

    def listen(self, workers: list[WorkerHandle], seconds: float) -> None:
        """If these are all the workers, the next attend() reads those that have spoken."""
        poller = select.poll()
        poller.register(self._events_fd, select.POLLIN)
        for index in self._backlogged:
            poller.register(self.workers[index].channel.fd, select.POLLOUT)
        for worker in workers:
            if worker.is_running and not worker.channel.ended:
                writes = select.POLLOUT * (worker.index in self._backlogged)
                poller.register(worker.channel.fd, select.POLLIN | writes)
        ready = dict(poller.poll(1000 * seconds))
        self._has_events |= self._events_fd in ready
        if workers is self.workers and (talking := [each for each in workers if each.channel.fd in ready]):
            self._talking, self._heard = talking, time.perf_counter()

    def _beat_for_replays(self) -> None:
        """A replay can take long, and slabwatch would take that for a hang."""
        for index, seen in list(self._catching_up.items()):
            self._catching_up[index] = now = self.workers[index].heartbeat[heartbeat.PROGRESS]
            if seen and now != seen:
                beats.heartbeat()

    def _keep_deadlines(self, waited_s: float) -> None:
        for probation in list(self._probations.values()):
            if not self.is_closed and (error := probation.overdue(waited_s)):
                with gate:
                    self._give_up(error)
                    for index in () if self.is_closed else probation.stuck_with_it():
                        self.group.kill(index)  # Otherwise closing would wait for each in vain.

    def _judge(self) -> None:
        config, stalls, self._stalls = self._config, self._stalls, []
        for event, job in stalls:
            messages.warn(recovery.stall_warning(config, event, job, self._spares))
        out, unpickles = self._dispatch.out, self.main.was_pickled
        self._decisions = [
            recovery.Decision(config, each, out, self._spares, unpickles) for each in self._dead
        ]
        running = sum(worker.is_running for worker in self.workers)
        recovery.announce(config, self._decisions, running if self._dispatch.shares_jobs else 0)

    def _give_up(self, error: failures.Frozen) -> None:
        self.failure, self.is_sound = self.failure or error, False

    def attend(self) -> None:
        """Does what the last wait has found to be due."""
        if self._backlogged:
            self._backlogged -= {at for at in self._backlogged if self.workers[at].channel.flush()}
        while self._decisions and self.failure is None:
            self._act_on(self._decisions.pop(0))
        if self._has_events and self.failure is None:
            self._has_events = False
            self._note_events()
        if self._talking:
            self.drain(self._talking)
            self._talking = []
        if self._last_moved:
            self._kill_the_stuck()

    def drain(self, workers: Iterable[WorkerHandle]) -> None:
        for worker in workers:
            while self.receive(worker):
                pass

    def receive(self, worker: WorkerHandle) -> bool:
        """Takes in the worker's next message. Returns False if none has come."""
        if self.failure or not worker.is_running or (frame := worker.channel.receive()) is None:
            return False
        if worker.proof is None:
            self._take_in(worker, *pickle.loads(frame))
            return True
        (objection, worker.retiring), worker.proof, worker.untried = pickle.loads(frame), None, None
        if objection is None:
            self._dispatch.hand_on(worker)
        else:
            self._give_up(self._probations[worker.index].death.refusal(objection))
        return True

    def _take_in(
        self,
        worker: WorkerHandle,
        serial: int,
        fields: tuple[Any, ...],
        slabs: list[tuple[int, int, int]],
        nbytes: int,
        retiring: str | None,
        evidence: Evidence | None,
    ) -> None:
        """The arguments after the first are what ProcessWorker has sent."""
        job, reply = self._dispatch.out[serial], tuple.__new__(Reply, fields)
        payload, claimed = reply.payload, None
        if evidence is not None:
            worker.trail = Trail(evidence, worker.state, self._begin, [job.request()])
        elif (trail := worker.trail) is not None and len(trail.requests) < _LONGEST_TRAIL:
            trail.requests.append(job.request())
        worker.state = job.state = reply.applied_to(worker.state, self._stats)
        job.outcome, job.samples = OUTCOMES[reply.outcome], reply.samples
        worker.retiring = worker.retiring or retiring
        worker.blameless_deaths, self.wait_was_broken = 0, False
        if self._catching_up:
            self._catching_up.pop(worker.index, None)
        if worker.index in self._probations and job.outcome is not Outcome.ENDED:
            del self._probations[worker.index]
            # A stream proves itself in its first batch, which nobody may be waiting for.
            if job.abandoned and job.outcome is Outcome.ERROR and payload[1] == WorkerError.__name__:
                self._give_up(payload)
        if job.outcome is _BATCH and not job.abandoned:
            if nbytes:  # A part of a batch gives none.
                self._window.note(nbytes)
            try:
                claimed, slabs = self._pool.claim(slabs) if slabs else {}, []
            except MemoryError as error:
                job.outcome, payload = Outcome.ERROR, failures.freeze(error)
        elif job.outcome is Outcome.BAD_START:
            self.is_sound = False
        if slabs:
            self._pool.discard(slabs)
        job.packed = payload, claimed, [reply.diagnostics] if reply.diagnostics else ()
        self._dispatch.settle(job, reply.busy_s)

    def _note_events(self) -> None:
        for event in self.group.events():
            worker = self.workers[event.index]
            if not isinstance(event, Exited):
                self._stalls.append((event, self._dispatch.out.get(event.heartbeat[heartbeat.TASK])))
                continue
            self.drain([worker])  # This comes first, since its slabs are about to be taken back.
            if event.gone and event.pid is not None:
                self._pool.reclaim(event.pid)
            self._dispatch.note_exit(event)
            if worker.is_dismissed and not self._dispatch.held_by(worker.index):
                worker.is_running, worker.trail, worker.proof = False, None, None
                self._probations.pop(worker.index, None)
            else:
                worker.exited = event
                self._dead.append(worker)

    def _act_on(self, decision: recovery.Decision) -> None:
        worker = decision.worker
        self._dead.remove(worker)
        self._backlogged.discard(worker.index)
        worker.exited, worker.blameless_deaths = None, decision.blameless_deaths
        if decision.error is not None and (decision.stops_all or (decision.is_lost and self.is_running_out)):
            self.drain(self.workers)  # What they have finished is still delivered.
            worker.is_running = False
            self._give_up(decision.error)
            return
        if decision.is_lost:
            self.is_sound = worker.is_running = False
            worker.is_lost, worker.error = True, decision.error
            self._probations.pop(worker.index, None)
        else:
            self._replace(decision)
        if self._config.concurrency > 1 and decision.event.exit_code != 0:  # Any job of its may be to blame.
            for job in self._dispatch.held_by(worker.index):
                job.retry = job.retry or RetryPlan({}, False)
        if worker.proof is None:
            self._dispatch.hand_on(worker)
        self.count = max(len(self.serving()), 1)

    def _replace(self, decision: recovery.Decision) -> None:
        worker, job = decision.worker, decision.job
        if job is not None and decision.error is not None:
            give_error(job, decision.error)
            self._dispatch.settle(job)
        elif job is not None:
            worker.untried = job
            job.deaths, job.retry = decision.next_try or (job.deaths, job.retry)
        self._slowest_ms = max(self._slowest_ms, *(w.heartbeat[heartbeat.SLOWEST_MS] for w in self.workers))
        worker.proof = self._proof_for(worker)
        self.launch(worker)
        self._catching_up[worker.index] = 0
        if not decision.is_routine:
            self._probations[worker.index] = recovery.Probation(
                decision, self._slowest_ms / 1000, self.workers
            )
            self.group.note_restart(worker.index, decision.what)
            self._stats.restarts += 1

    def _proof_for(self, worker: WorkerHandle) -> Proof | None:
        if self._config.on_worker_death != "verify" or self._config.is_stream:
            return None
        if worker.trail is not None:
            return Proof(heartbeat.PROVING, worker.trail.begin, worker.trail, None)
        if (lost := worker.untried) is None or lost.serial not in self._dispatch.out or self._keeps_state:
            return None
        return Proof(lost.serial, self._begin, None, lost.request())

    def launch(self, worker: WorkerHandle) -> None:
        """Starts a process in that worker's place."""
        awaited = worker.heartbeat[heartbeat.AWAITED]
        self.group.restart(worker.index)  # This clears the heartbeat.
        worker.heartbeat[heartbeat.AWAITED], self._dispatch.guardian = awaited, self.group.supervisor_pid or 0
        worker.channel, worker.retiring = Channel(self.group.channel(worker.index), False), None
        worker.is_running, worker.is_dismissed = True, False
        if worker.proof is not None:
            worker.send(pickle.dumps(worker.proof))
        worker.send(pickle.dumps(self._begin._replace(state=worker.state, is_replacement=True)))

    def is_calm(self) -> bool:
        return self.is_sound and not self._dead

    def suspect_the_slow(self) -> None:
        """After a wait that was broken off, watches the workers for as long as abandoned jobs are out."""
        if self.wait_was_broken:
            self._last_moved = {worker.index: (-1, 0.0) for worker in self.workers}

    def _kill_the_stuck(self) -> None:
        held_by, now = self._dispatch.held_by, time.perf_counter()
        for index, (seen, since) in self._last_moved.items():
            if (progress := self.workers[index].heartbeat[heartbeat.PROGRESS]) != seen or not progress:
                self._last_moved[index] = progress, now
            elif now - since > _PATIENCE_AFTER_BREAK_S and any(job.abandoned for job in held_by(index)):
                self.workers[index].retiring = "was still stuck in an abandoned epoch"
                self.group.kill(index)
        if not any(job.abandoned for job in self._dispatch.out.values()):
            self._last_moved = {}
