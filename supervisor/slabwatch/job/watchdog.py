"""The heartbeats of one attempt: who has beaten, and who has been silent for too long."""

from __future__ import annotations

import collections
import os
import time

from slabwatch import core, heartbeat_table, linux
from slabwatch.job.options import Options
from slabwatch.units import format_time

_RATE_WINDOW_NS = 10 * 10**9
_ANONYMOUS = 0  # stands for notify messages whose senders had ended before we could look at them


class _Source:
    def __init__(self, pid: int) -> None:
        self.pid, self.beat_ns = pid, 0
        self.stall = core.Stall()
        self.rank: int | None = None

    def view(self) -> dict[str, object]:
        return {"pid": self.pid or None, "rank": self.rank, "beat_ns": self.beat_ns}

    def label(self) -> str:
        if self.pid == _ANONYMOUS:
            return "the job"
        return f"process {self.pid}" if self.rank is None else f"rank {self.rank} (process {self.pid})"


class _TableSource(_Source):
    """A Python process that owns a row of the table."""

    def __init__(self, pid: int, row: memoryview) -> None:
        super().__init__(pid)
        self.row = row
        self._history: collections.deque[tuple[int, int, int]] = collections.deque()

    def look(self, now: int) -> None:
        row, history = self.row, self._history
        self.beat_ns = row[heartbeat_table.BEAT_NS]
        self.rank = row[heartbeat_table.RANK] if row[heartbeat_table.RANK] >= 0 else None
        if history and row[heartbeat_table.SAMPLES] < history[-1][1]:
            history.clear()  # the last look was at the row's former owner
        if row[heartbeat_table.SAMPLES] and (not history or row[heartbeat_table.SAMPLES] != history[-1][1]):
            history.append((self.beat_ns, row[heartbeat_table.SAMPLES], row[heartbeat_table.WAIT_NS]))
        while len(history) > 2 and now - history[1][0] > _RATE_WINDOW_NS:
            history.popleft()

    def view(self) -> dict[str, object]:
        row, rate, wait_share = self.row, None, None
        if len(self._history) > 1:
            span, samples, waited = (b - a for a, b in zip(self._history[0], self._history[-1], strict=True))
            # From batch to batch, so that slow steps read steadily. Only a longer silence lowers it.
            silence = time.monotonic_ns() - self._history[-1][0]
            rate = samples / max(span, silence, 1) * 1e9
            wait_share = min(waited / max(span, 1), 1.0)
        return {
            **super().view(),
            "suspending": row[heartbeat_table.SUSPENDED] > 0,
            "samples": row[heartbeat_table.SAMPLES],
            "samples_per_s": rate,
            "wait_share": wait_share,
            "restarts": row[heartbeat_table.RESTARTS],
            "restart_reason": heartbeat_table.read_text(row[heartbeat_table.REASON]) or None,
        }


class _NotifySource(_Source):
    """A process that sent WATCHDOG=1, or on whose behalf it was sent."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self.started, self.parent = linux.start_time(pid), linux.parent_of(pid)
        self.rank = linux.rank_of(pid)
        self.messages = 0


class Watchdog:
    def __init__(self, options: Options) -> None:
        self._options = options
        name = f"slabwatch-pulses-{os.urandom(6).hex()}"  # so that a stale address finds nothing
        self.address = f"{os.getpid()}:{name}"
        self._fd = linux.new_memfd(name)
        os.ftruncate(self._fd, heartbeat_table.SIZE)
        self._table = memoryview(linux.Mapping(self._fd, heartbeat_table.SIZE)).cast("q")
        self._table[heartbeat_table.VERSION] = heartbeat_table.LAYOUT
        self._rows: dict[tuple[int, int], _TableSource] = {}
        self._notifiers: dict[int, _NotifySource] = {}
        self._starting_s = 0.0
        self._triggered = False

    @property
    def begun(self) -> bool:
        return bool(self._table[heartbeat_table.BEGUN])

    def close(self) -> None:
        os.close(self._fd)

    def notify(self, pid: int, message: dict[str, str]) -> None:
        watchdog = message.get("WATCHDOG")
        self._triggered |= watchdog == "trigger"
        if watchdog == "1" or message.get("READY") == "1":
            self._table[heartbeat_table.BEGUN] = 1
        if watchdog == "1":
            self._credit(pid, time.monotonic_ns()).messages += 1

    def check(self, elapsed: float) -> str | None:
        """Counts `elapsed` seconds against all who were silent. Returns why the job is hung, if it is."""
        self._look_at_rows()
        self._look_at_notifiers()
        if any(each.row[heartbeat_table.SUSPENDED] > 0 for each in self._rows.values()):
            elapsed = 0.0
        if self._triggered:
            return "the job reported a hang itself, with WATCHDOG=trigger"
        limit, overdue = self._options.heartbeat_timeout, []
        for each in (*self._rows.values(), *self._notifiers.values()):
            if not each.beat_ns or each.stall.moved(self._last_beat(each)):
                continue
            each.stall.seconds += elapsed
            if limit is not None and each.stall.seconds >= limit:
                overdue.append(each)
        if overdue and any(linux.is_traced(each.pid) for each in self._rows.values()):
            for each in overdue:  # the others wait for the one in the debugger
                each.stall.seconds = 0.0
        elif overdue and limit is not None:
            overdue = sorted([each for each in overdue if each.pid] or overdue, key=lambda each: each.beat_ns)
            names = ", ".join(each.label() for each in overdue[:4]) + (" and more" if overdue[4:] else "")
            return f"no heartbeat from {names} for {format_time(limit)}"
        self._starting_s += elapsed
        limit = self._options.startup_timeout
        if not self.begun and limit is not None and self._starting_s >= limit:
            return f"no first heartbeat within {format_time(limit)} of the start"
        return None

    def reset_deadlines(self) -> bool:
        """Starts every deadline over. False if the job has reported a hang itself."""
        self._starting_s = 0.0
        for each in (*self._rows.values(), *self._notifiers.values()):
            each.stall.seconds = 0.0
        return not self._triggered

    def view(self) -> list[dict[str, object]]:
        by_pid = {each.pid: each for each in (*self._notifiers.values(), *self._rows.values())}
        return [{**each.view(), "beat_ns": self._last_beat(each)} for each in by_pid.values()]

    def _last_beat(self, source: _Source) -> int:
        """A process may beat in both ways, and a nameless beat may be anyone's."""
        if source.pid not in self._notifiers:
            return source.beat_ns
        everyone = (*self._rows.values(), *self._notifiers.values())
        return max(each.beat_ns for each in everyone if source.pid in (each.pid, _ANONYMOUS))

    def _credit(self, pid: int, beat_ns: int) -> _NotifySource:
        if pid == os.getpid() or linux.start_time(pid) is None:
            pid = _ANONYMOUS
        if pid not in self._notifiers:
            self._notifiers[pid] = _NotifySource(pid)
        for each in self._notifiers.values():
            # Those who beat through helpers may have sent the nameless one.
            if each.pid == pid or (pid == _ANONYMOUS and not each.messages):
                each.beat_ns = max(each.beat_ns, beat_ns)
        return self._notifiers[pid]

    def _look_at_rows(self) -> None:
        now, rows = time.monotonic_ns(), {}
        for index, claimed in enumerate(self._table[heartbeat_table.CLAIMED :: heartbeat_table.ROW].tolist()):
            if index and claimed and (pid := linux.byte_owner(self._fd, index)):
                key = (index, pid)
                rows[key] = self._rows.get(key) or _TableSource(pid, heartbeat_table.row(self._table, index))
                rows[key].look(now)
        self._rows = rows

    def _look_at_notifiers(self) -> None:
        for pid, each in list(self._notifiers.items()):
            if pid != _ANONYMOUS and (each.started is None or linux.start_time(pid) != each.started):
                del self._notifiers[pid]
                # One message and gone: a helper such as systemd-notify, which spoke for its parent.
                if each.messages == 1 and (each.started is None or linux.start_time(each.parent) is not None):
                    self._credit(each.parent, each.beat_ns)
