"""The trainer's side of its workers: it sends tasks, reads replies, and replaces the dead.

Only wait() blocks, and it changes nothing. All else is called inside the signal gate.
"""

import itertools
import pickle
import select
from collections.abc import Iterable
from typing import Any

from slabloader import messages
from slabloader.loader.execution.process import recovery
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.process.memory_limits import Window
from slabloader.loader.execution.process.start_method import start_crew
from slabloader.loader.execution.process.worker import Assignment
from slabloader.loader.execution.protocol import BAD_START, BATCH, ERROR, BeginEpoch, News, decode_indices
from slabloader.loader.execution.tasks import Task, WorkerHandle
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import ENDED, EpochConfig
from slabloader.loader.fetch.stream_fetcher import WorkerState
from slabloader.loader.report import failures
from slabloader.loader.report.stats import Stats
from slabloader.slabs._field import received
from slabloader.slabs.transport import pack
from slabwatch.workers import Exited

# Python's handler for a signal that comes just before poll(), or to another thread, runs only after it.
_LONGEST_WAIT_S = 0.2


class ProcessExecutor:
    def __init__(self, assignment: Assignment, places: Iterable[WorkerState], stats: Stats) -> None:
        self._config, self._pool, self._stats = assignment.config, assignment.pool, stats
        self._crew = crew = start_crew(assignment)
        self.links = [
            WorkerHandle(
                index,
                Channel(crew.channel(index), False),
                crew.heartbeat(index),
                place,
                assignment.was_pickled,
            )
            for index, place in enumerate(places)
        ]
        self.window = Window(self._config)
        self.serials = itertools.count(1)
        self.is_sound = True  # false once it cannot serve another epoch
        self._briefing: BeginEpoch | None = None
        self._backlogged: set[int] = set()
        self._events_fd = crew.fileno()
        self._has_events = False

    def close(self) -> None:
        self.is_sound = False
        self._crew.close()

    def pids(self) -> list[int]:
        """Of the workers whose replies may still be read, dead or alive."""
        return [link.heartbeat[heartbeat.PID] for link in self.links]

    def begin(self, epoch_config: EpochConfig, spares: list[Any]) -> None:
        are_new, self._briefing = self._briefing is None, BeginEpoch(epoch_config, spares, None)
        frame = None if are_new else pack(self._briefing, None)  # the same for all, and the spares are many
        for link in self.links:
            self._send(link, frame or self._briefing_for_new(link))

    def _briefing_for_new(self, link: WorkerHandle) -> bytes:
        assert self._briefing is not None
        return pack(self._briefing._replace(place=link.place), None)

    def send(self, task: Task) -> None:
        link = self.links[task.worker]
        link.tasks.append(task)
        if not link.is_lost:
            self._send(link, task.frame())
        else:
            self._answer_for_lost(link)

    def _send(self, link: WorkerHandle, frame: bytes) -> None:
        if not link.channel.send(frame):
            self._backlogged.add(link.index)

    def tend(self) -> None:
        """Does what has piled up since the last call."""
        if self._backlogged:
            self._backlogged = {index for index in self._backlogged if not self.links[index].channel.flush()}
        if self._has_events:
            self._has_events = False
            self._handle_events()

    def wait(self, links: Iterable[WorkerHandle], timeout: float) -> list[WorkerHandle]:
        """Sleeps until there may be something to do. Returns those of `links` that have sent something."""
        poller, watched = select.poll(), {}
        poller.register(self._events_fd, select.POLLIN)
        for index in self._backlogged:
            poller.register(self.links[index].channel.fd, select.POLLOUT)
        for link in links:
            if link.tasks and not link.channel.ended:
                watched[link.channel.fd] = link
                poller.register(
                    link.channel.fd, select.POLLIN | select.POLLOUT * (link.index in self._backlogged)
                )
        ready = [fd for fd, _ in poller.poll(1000 * max(min(timeout, _LONGEST_WAIT_S), 0))]
        self._has_events |= self._events_fd in ready
        return [watched[fd] for fd in ready if fd in watched]

    def receive(self, link: WorkerHandle) -> bool:
        """Answers the link's first task, if its reply has come."""
        if not link.tasks or (frame := link.channel.receive()) is None:
            return False
        outcome, payload, slabs, samples, nbytes, busy_s, fetch_s, random, cursor, news = pickle.loads(frame)
        task, place, stats = link.tasks.popleft(), link.place, self._stats
        if random is not None or cursor is not None:
            link.place = WorkerState(
                {**place.random, **(random or {})}, place.opening_random, cursor or place.cursor
            )
        task.outcome, task.samples, task.place = outcome, samples, link.place
        link.blameless_deaths = 0
        stats.busy_s += busy_s
        stats.fetch_s += fetch_s
        if news is not None:
            self._hear(link, task, news)
        if outcome == BATCH and not task.abandoned:
            self.window.note(nbytes)
            try:
                task.value = pickle.loads(
                    payload if type(payload) is bytes else received(*payload).array().data
                )
                return True
            except Exception as error:
                name = failures.name_batch(self._config, decode_indices(task.indices))
                where = failures.whereabouts(error, self._config, None, f"unpickling {name}")
                outcome, payload = ERROR, failures.freeze(error, where)
        self._pool.discard(slabs)
        if outcome in (ERROR, BAD_START):
            task.outcome, task.value = ERROR, payload
            self.is_sound &= outcome == ERROR
        return True

    def _hear(self, link: WorkerHandle, task: Task, news: News) -> None:
        task.diagnostics, slowest, link.retiring, start = news
        if start:
            task.place = link.place = link.place._replace(opening_random=start | link.place.opening_random)
        self._stats.slowest.merge(slowest)

    def give_up_tasks(self, link: WorkerHandle) -> None:
        """Has a worker that is stuck in an abandoned task replaced."""
        link.retiring = "was still stuck in an abandoned epoch"
        self._crew.kill(link.index)

    def _handle_events(self) -> None:
        assert self._briefing is not None
        replaced: dict[str, list[int]] = {}
        for event in self._crew.events():
            link = self.links[event.index]
            if isinstance(event, Exited):
                if (what := self._replace(link, event)) is not None:
                    replaced.setdefault(what, []).append(link.index)
            else:
                messages.warn(recovery.stall_warning(self._config, link, event, self._briefing.spares))
        for what, indices in replaced.items():
            many, names = len(indices) > 1, ", ".join(map(str, indices))
            messages.warn(
                f"DataLoader worker process{'es' * many} {names} {what}. "
                f"{'Replacements go' if many else 'A replacement goes'} on from a fresh copy of the dataset."
            )

    def _replace(self, link: WorkerHandle, event: Exited) -> str | None:
        """Returns what happened to the worker, unless none takes its place."""
        assert self._briefing is not None
        retiring = link.retiring
        while self.receive(link):  # first, since its slabs are about to be taken back
            pass
        link.retiring = link.retiring or retiring
        if event.gone and event.pid is not None:
            self._pool.reclaim(event.pid)
        if event.cause == "killed":
            link.tasks.clear()
        decision = recovery.RecoveryDecision(self._config, link, event, self._briefing.spares)
        self._backlogged.discard(link.index)
        if decision.error is not None and decision.seat_is_lost:
            self.is_sound, link.is_lost, link.error = False, True, failures.freeze(decision.error)
            self._answer_for_lost(link)
            return None
        if decision.error is not None:
            task = link.tasks.popleft()
            task.outcome, task.value = ERROR, failures.freeze(decision.error)
        awaited = link.heartbeat[heartbeat.AWAITED]
        self._crew.restart(link.index)  # which clears the heartbeat
        link.heartbeat[heartbeat.AWAITED] = awaited
        self._crew.note_restart(link.index, decision.what)
        self._stats.restarts += 1
        link.channel, link.retiring = Channel(self._crew.channel(link.index), False), None
        self._send(link, self._briefing_for_new(link))
        for task in link.tasks:
            self._send(link, task.frame())
        return "lost the supervisor, which was killed" if event.cause == "supervisor" else decision.what

    def _answer_for_lost(self, link: WorkerHandle) -> None:
        """Each batch of a lost seat is an error. A stream has one error, and then ends."""
        while link.tasks:
            task = link.tasks.popleft()
            task.outcome, task.value = (ERROR, link.error) if link.error else (ENDED, None)
            if self._config.is_stream:
                link.error = None
