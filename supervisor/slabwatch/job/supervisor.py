"""A job's supervisor: the process that starts it, watches it, restarts it and outlives none of it.

It is the runner's child, in a process group of its own and with all signals blocked, so that it is still
there to clear up when the runner or the runner's group is killed. The runner sends it each signal
that it gets as two bytes: the number, and whether it came from the terminal.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterable

from slabwatch import core, linux
from slabwatch.errors import CannotRun, printable
from slabwatch.job import launch, notify
from slabwatch.job.attempt import OWN_FAILURE, Attempt, Result
from slabwatch.job.heartbeat_timeout import HeartbeatTimeout
from slabwatch.job.journal import Journal
from slabwatch.job.options import Options
from slabwatch.job.policy import RestartPolicy
from slabwatch.job.warning import WarningRelay
from slabwatch.job.watchdog import Hang, Watchdog
from slabwatch.preemption import SAVED
from slabwatch.units import format_time, parse_time

# The runner passes this back like any signal, behind all that it had been sent before.
MARKER = signal.SIGRTMIN

_SECOND_INTERRUPT_S = 10.0  # A Ctrl-C later than this is a first one again, as at a debugger's prompt.
_ECHO_S = 0.02  # timeout(1) sends one signal twice: to its child, and to its group.
_MARKER_WAIT_S = 1.0  # The runner may be stopped.
_LEFTOVERS_KILL_S = 0.5  # What the command has left running gets so long between SIGTERM and SIGKILL.
_LEFTOVERS_QUIET_S = 1.0  # Workers and resource trackers end sooner by themselves, and get no mention.
_SLOWEST_CLOCK_S = 2.0  # The clock then ticks four times a second, which keeps `status` fresh.


class _RunnerGone(Exception):
    pass


class JobSupervisor:
    def __init__(
        self,
        options: Options,
        runner: launch.RunnerInfo,
        signal_pipe: int,
        journal: Journal,
        notify_socket: notify.NotifySocket,
    ) -> None:
        self._options, self._runner, self._signal_pipe = options, runner, signal_pipe
        self._journal, self._notify = journal, notify_socket
        self._reaper = core.Reaper(runner.pid)
        limits = (options.heartbeat_timeout, options.startup_timeout, _SLOWEST_CLOCK_S)
        self._clock = core.StallClock(min(limit for limit in limits if limit is not None))
        self._stop: tuple[int, str] | None = None  # It holds the signal, and who asked.
        self._interrupted_at = self._warned_at = -math.inf
        self._timeout = HeartbeatTimeout(options)
        self._logged_timeout = self._timeout.seconds
        self._markers_out = 0
        self._attempt = Attempt()  # It is the current one, or else the last.
        self._relay = WarningRelay(options.warning_signal, options.grace)
        self._watchdog: Watchdog | None = None

    def serve(self, on_start: Callable[[], None]) -> int:
        """Returns the exit code. `on_start` is called each time that the command has been started."""
        result = Result("failed", OWN_FAILURE, "slabwatch itself failed")
        try:
            self._recall_timeout()
            result = self._attempts(on_start)
        except CannotRun as error:
            result = Result("failed", error.exit_code, str(error))
            self._journal.log(str(error))
        except _RunnerGone:
            result = Result("stopped", 128 + signal.SIGKILL, "ended, because `slabwatch run` was killed")
        finally:
            self._kill_all()
            self._notify.close()
            self._journal.end(*result, after_warning=self._attempt.after_warning and not self._stop)
        if self._stop and not self._reaper.parent_gone:
            core.send_signal(self._runner.pid, signal.SIGCONT)
        while (pending := self._journal.flush()) and not self._reaper.parent_gone:
            self._reaper.wait(None, write=pending)
        return result.exit_code

    def _recall_timeout(self) -> None:
        """A job that a scheduler has queued again may run on another machine, but keeps its log folder."""
        for event in self._journal.earlier_events("timeout") if self._timeout.auto else ():
            with contextlib.suppress(TypeError, ValueError):
                self._timeout.at_least(parse_time(event.get("heartbeat_timeout_s")))
        if (seconds := self._timeout.seconds) and seconds != self._logged_timeout:
            self._logged_timeout = seconds
            self._journal.log(
                f"the heartbeat timeout starts at {format_time(seconds)}, as an earlier run learnt"
            )

    def _attempts(self, on_start: Callable[[], None]) -> Result:
        journal, allowed = self._journal, self._options.restarts
        policy, restarts = RestartPolicy(allowed), journal.record["restarts"]
        while True:
            began = time.monotonic()
            result = self._run_attempt(on_start)
            attempt, lasted = self._attempt, time.monotonic() - began
            if result.state == "finished" or self._stop:
                return result
            if result.state == "stopped" or attempt.after_warning:
                if allowed:
                    kind = "a scheduler's warning" if attempt.after_warning else "a deliberate stop"
                    journal.log(f"{result.outcome}. That counts as {kind}, so there is no restart.")
                return result
            waits = attempt.turned_away and not attempt.beaten and bool(restarts)
            if waits and (delay := policy.after_closed_rendezvous(lasted, self._timeout.seconds)):
                journal.log(f"{result.outcome}. Waiting {format_time(delay)} for the other nodes to restart.")
            elif delay := policy.after_failure(lasted, attempt.beaten, attempt.step):
                waits = False
                journal.log(
                    f"{result.outcome}. Restart {len(restarts) + 1} of {allowed} in {format_time(delay)}."
                )
                journal.event("restart", reason=result.outcome, delay_s=delay)
            else:
                return self._give_up(result, policy.hopeless)
            if cancelled := self._back_off(delay):
                signum, who = cancelled
                return Result("stopped", 128 + signum, f"{result.outcome}, and {who} cancelled the restart")
            if not waits:
                restarts.append({"time": time.time(), "reason": result.outcome})

    def _back_off(self, delay: float) -> tuple[int, str] | None:
        """Returns the signal that cancelled the restart, and who sent it."""
        self._journal.update(state="restarting", job_pid=None)
        start_at, warned_at = time.monotonic() + delay, self._warned_at
        while not self._stop and (time.monotonic() < start_at or linux.is_stopped(self._runner.pid)):
            self._step(start_at if time.monotonic() < start_at else math.inf)
            if self._warned_at != warned_at:
                self._attempt.after_warning = True
                warning = self._options.warning_signal
                return self._stop or (warning, core.signal_name(warning))
        return self._stop

    def _give_up(self, result: Result, why: str | None) -> Result:
        if why:
            result = result._replace(outcome=f"{result.outcome} ({why})")
        if self._options.restarts:
            self._journal.log(f"{result.outcome}. " + ("Giving up." if why else "No restarts are left."))
        elif (self._attempt.killed_by or self._attempt.unequal_batches) and not self._attempt.hang:
            self._journal.log(result.outcome)  # A shell would say so too.
        return result

    def _run_attempt(self, on_start: Callable[[], None]) -> Result:
        journal, options = self._journal, self._options
        self._attempt = attempt = Attempt()
        self._relay = WarningRelay(options.warning_signal, options.grace)
        self._watchdog = watchdog = Watchdog(self._timeout, options.startup_timeout, journal.log)
        self._publish()
        oom = linux.OomKills()
        name, count = journal.record["name"], len(journal.record["restarts"])
        variables = launch.environment(options, name, count, watchdog.address, self._notify.address)
        journal.update(state="running")  # The job may at once ask about itself.
        modes = linux.terminal_modes(self._runner.group)
        attempt.pid, attempt.running = launch.start(options.command, variables, self._runner), True
        journal.update(job_pid=attempt.pid)
        journal.event("start", pid=attempt.pid, command=options.command)
        on_start()
        self._clock.tick()
        while attempt.running and time.monotonic() < attempt.kill_at:
            self._step(attempt.kill_at)
            oom.forget_old()
        forced, ended_at = attempt.running, time.monotonic()
        if forced:
            journal.log("the job is killed: it has not ended within --grace, or Ctrl-C came twice")
            journal.event("kill")
            attempt.status = signal.SIGKILL  # This stands if even SIGKILL does not end it.
        else:
            self._catch_up_with_runner()
            attempt.saved = watchdog.saved
            self._let_leftovers_finish()
            self._end_leftovers(self._runner.group or attempt.pid)
        self._kill_all()
        if modes and (attempt.hang or attempt.killed_by) and linux.terminal_modes(self._runner.group):
            linux.set_terminal_modes(modes)  # A shell does this after a killed job, but sees us exit.
        attempt.running, attempt.beaten, attempt.step = False, watchdog.begun, watchdog.step
        attempt.after_warning = ended_at <= self._warned_at + options.grace
        attempt.cut_short = self._relay.was_indirect
        attempt.unequal_batches = attempt.unequal_batches if attempt.hang else watchdog.unequal_batches()
        attempt.out_of_memory = not forced and attempt.status != 0 and oom.claim()
        self._watchdog = None
        watchdog.close()
        self._publish()
        result = attempt.result(self._stop[1] if self._stop else None, options.warning_signal)
        journal.event("exit", exit_code=result.exit_code, outcome=result.outcome)
        return result

    def _catch_up_with_runner(self) -> None:
        """A job can end of a Ctrl-C before the runner has told us of it, and would look failed."""
        self._markers_out += 1
        core.send_signal(self._runner.pid, MARKER)
        deadline = time.monotonic() + _MARKER_WAIT_S
        while self._markers_out > 0 and time.monotonic() < deadline:
            self._step(deadline)

    def _let_leftovers_finish(self) -> None:
        attempt, grace, now = self._attempt, self._options.grace, time.monotonic()
        warned_until = self._warned_at + grace
        was_told = attempt.kill_at != math.inf or now <= warned_until
        if attempt.hang or attempt.killed_by or not (was_told or attempt.code in (0, SAVED)):
            return
        deadline = warned_until if now <= warned_until else now + grace
        say_at, stop, interrupted_at = now + _LEFTOVERS_QUIET_S, self._stop, self._interrupted_at
        while orphans := self._reaper.children():
            until = min(deadline, attempt.kill_at)
            if time.monotonic() >= until or (self._stop, self._interrupted_at) != (stop, interrupted_at):
                break
            if time.monotonic() >= say_at:
                say_at, names = math.inf, ", ".join(map(core.describe_process, orphans[:4]))
                left = format_time(until - time.monotonic())
                self._journal.log(f"the command has ended. Waiting up to {left} for {names}")
                self._journal.update(state="stopping")
            self._step(min(until, say_at, time.monotonic() + self._reaper.orphan_poll_s))
        for pid in orphans:
            self._journal.log(f"{core.describe_process(pid)} was left running, and is ended unfinished")
            self._journal.event("leftover", pid=pid, program=linux.program_of(pid))

    def _end_leftovers(self, group: int) -> None:
        death, warning = self._attempt.killed_by, self._options.warning_signal
        wrapper = death in (signal.SIGTERM, signal.SIGHUP, warning)
        self._attempt.kill_at = min(self._attempt.kill_at, time.monotonic() + self._options.grace)
        soon = time.monotonic() + _LEFTOVERS_KILL_S
        told: set[tuple[int, bool]] = set()
        while orphans := set(self._reaper.children()):
            owed = {pid for pid in orphans if wrapper and _is_program_of_wrapper(pid, group)}
            deadline = self._attempt.kill_at if owed else min(self._attempt.kill_at, soon)
            if time.monotonic() >= deadline:
                break
            due = {(pid, death == warning and not self._stop and pid in owed) for pid in orphans}
            for pid, is_warned in due - told:
                if is_warned:
                    self._warn([pid])
                else:
                    core.send_signal(pid, signal.SIGTERM)
                core.send_signal(pid, signal.SIGCONT)
            told = due
            self._step(min(deadline, time.monotonic() + self._reaper.orphan_poll_s))

    def _kill_all(self) -> None:
        for pid in self._reaper.kill_all():
            self._journal.log(core.describe_survivor(pid))
            self._journal.event("survivor", pid=pid)
        self._reap()

    def _step(self, until: float) -> None:
        """Sleeps until something happens, and deals with it."""
        timeout = min(until - time.monotonic(), self._clock.due_in())
        ready = self._reaper.wait(timeout, (self._signal_pipe, self._notify.fileno()), self._journal.flush())
        if self._reaper.parent_gone:
            raise _RunnerGone
        for pid, message in self._notify.take():
            if notify.STOP in message:
                with contextlib.suppress(ValueError):
                    self._request_stop(signal.SIGTERM, "`slabwatch stop`", parse_time(message[notify.STOP]))
            elif pid == self._attempt.pid and message.get(notify.SIGNAL, "").isdecimal():
                self._on_caught(int(message[notify.SIGNAL]))
            elif notify.WARN in message:
                ranks = {int(word) for word in message[notify.WARN].split() if word.isdecimal()}
                if pid == self._attempt.pid:
                    self._warned_at = time.monotonic()
                self._warn(ranks.intersection(linux.descendants(os.getpid())))
            elif notify.TURNED_AWAY in message:
                self._attempt.turned_away = True
            elif self._watchdog is not None:
                self._watchdog.notify(pid, message)
        if self._signal_pipe in ready:
            if not (signal_pipe := os.read(self._signal_pipe, 512)):
                raise _RunnerGone
            for signum, from_terminal in zip(signal_pipe[::2], signal_pipe[1::2], strict=True):
                if signum == MARKER:
                    self._markers_out -= 1
                else:
                    self._on_signal(signum, bool(from_terminal))
        self._reap()
        if self._clock.due_in() <= 0:
            self._check(self._clock.tick())

    def _reap(self) -> None:
        for pid, status in self._reaper.reap():
            if self._attempt.running and pid == self._attempt.pid and core.has_ended(status):
                self._attempt.running, self._attempt.status = False, status

    def _warn(self, pids: Iterable[int] = ()) -> None:
        """Also serves those that were not ready for an earlier warning."""
        self._relay.add(pids)
        if terminated := self._relay.deliver(may_terminate=not self._stop and not self._attempt.hang):
            self._warned_at = time.monotonic()
            names = ", ".join(map(core.describe_process, terminated))
            warning = core.signal_name(self._options.warning_signal)
            self._journal.log(f"no handler for {warning}, so SIGTERM has gone to {names}")

    def _check(self, elapsed: float) -> None:
        self._warn()
        if self._watchdog is not None and self._attempt.running:
            paused = linux.is_stopped(self._runner.pid)  # Ctrl-Z stops the runner too.
            self._watchdog.ending = ending = self._attempt.kill_at != math.inf
            hang = self._watchdog.check(0.0 if paused else elapsed)
            saving = time.monotonic() <= max(self._interrupted_at, self._warned_at) + self._options.grace
            if hang and not ending and not saving:
                self._on_hang(hang, self._watchdog)
        self._publish()

    def _publish(self) -> None:
        journal, watchdog, timeout = self._journal, self._watchdog, self._timeout
        journal.publish(
            time=time.monotonic(),
            hang=self._attempt.hang,
            heartbeat_timeout_s=timeout.seconds,
            heartbeat_timeout_auto=timeout.auto,
            **(watchdog.view() if watchdog else {}),
        )
        if timeout.seconds != self._logged_timeout:
            self._logged_timeout = timeout.seconds
            journal.event("timeout", heartbeat_timeout_s=timeout.seconds)

    def _on_hang(self, hang: Hang, watchdog: Watchdog) -> None:
        from slabwatch.job import report

        text = report.stacks_below(os.getpid())
        # Without a terminal nobody can answer a forgotten breakpoint, so there it is a hang.
        if os.isatty(0) and report.shows_debugger_prompt(text) and watchdog.reset_deadlines():
            self._clock.tick()  # Taking the stacks is not the job's time.
            return
        self._attempt.hang, journal = hang.reason, self._journal
        self._attempt.unequal_batches = unequal = watchdog.unequal_batches()
        cause = f"The likely cause is that {unequal}. Give every rank as many.\n" if unequal else ""
        path = journal.save_stacks(cause + text)
        journal.log(f"the job hangs: {hang.reason}. {cause}Its stacks:\n\n{text}\n")
        journal.log("stopping the job" + (f". The stacks are in {printable(path)}" if path else ""))
        details = {"unequal_batches": unequal} if unequal else {}
        journal.event("hang", reason=hang.reason, stacks=path, **details)
        if hang.silence:
            self._timeout.after_strike()
        self._publish()
        self._terminate(signal.SIGTERM, self._options.grace)

    def _on_signal(self, signum: int, from_terminal: bool) -> None:
        if signum in (signal.SIGTERM, signal.SIGHUP):
            self._request_stop(signum, core.signal_name(signum), self._options.grace)
            return
        since = time.monotonic() - self._interrupted_at
        if signum == signal.SIGINT and since < _ECHO_S and not from_terminal:
            return
        self._journal.event("signal", signal=core.signal_name(signum))
        if signum == self._options.warning_signal:
            self._warned_at = time.monotonic()
            self._warn([self._attempt.pid] if self._attempt.running else [])
            return
        if signum in (signal.SIGINT, signal.SIGQUIT):
            who = "Ctrl-C" if from_terminal and signum == signal.SIGINT else core.signal_name(signum)
            self._stop = self._stop or (signum, who)
        if signum == signal.SIGINT:
            self._interrupted_at = time.monotonic()
            if since < _SECOND_INTERRUPT_S:
                self._attempt.kill_at = 0.0
                return
        if self._attempt.running:
            group = os.getpgid(self._attempt.pid)
            if signum in (signal.SIGINT, signal.SIGQUIT) and group == self._attempt.pid:
                core.send_signal(-group, signum)  # A terminal would signal the whole group.
            elif not from_terminal or group != self._runner.group:  # Otherwise it has had it already.
                core.send_signal(self._attempt.pid, signum)

    def _on_caught(self, signum: int) -> None:
        """torchrun turns every signal into exit code 1, so it reports them, also those that we sent."""
        if self._attempt.kill_at == math.inf:
            self._attempt.caught = signum
            if signum in (signal.SIGTERM, signal.SIGHUP):
                self._attempt.kill_at = time.monotonic() + self._options.grace
                self._journal.update(state="stopping")

    def _request_stop(self, signum: int, who: str, grace: float) -> None:
        self._stop = self._stop or (signum, who)
        self._journal.event("stop", by=who, grace_s=grace)
        self._terminate(signum, grace)

    def _terminate(self, signum: int, grace: float) -> None:
        # A second signal could break into the handler that is saving.
        first = self._attempt.kill_at == math.inf
        self._attempt.kill_at = min(self._attempt.kill_at, time.monotonic() + grace)
        if first and self._attempt.running:
            core.send_signal(self._attempt.pid, signum)
            for pid in (self._runner.pid, *linux.descendants(os.getpid())):
                if linux.is_stopped(pid):
                    core.send_signal(pid, signal.SIGCONT)
            self._journal.update(state="stopping")


def _is_program_of_wrapper(pid: int, group: int) -> bool:
    """A daemon is none, and shows by having left the job's process group."""
    try:
        if os.getpgid(pid) == group:
            return True
    except ProcessLookupError:  # Without subreapers, init may have reaped it.
        return False
    return "LOCAL_RANK" in linux.environment_of(pid) and "LOCAL_RANK" not in os.environ
