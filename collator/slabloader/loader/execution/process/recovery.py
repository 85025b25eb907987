"""Judges a worker's death or stall, and its replacement's deadline, and puts them into words.

A Decision only reads. The Crew acts on it inside the signal gate, so an interrupt in here loses nothing.
"""

import signal
from typing import Any

from slabloader import messages
from slabloader.errors import WorkerError
from slabloader.loader.checks.hangs import explain_deadlock, explain_stall
from slabloader.loader.config import Config
from slabloader.loader.execution.process.protocol import (
    TRIAL_IS_OVER,
    Job,
    WorkerHandle,
    decode_indices,
    decode_spares,
)
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.report import failures
from slabwatch import stacks
from slabwatch.units import format_time
from slabwatch.workers import Exited, Stalled

# These come on top of max_retries. Something that kills every idle worker must not make an endless loop.
_BLAMELESS_DEATHS = 10
_DESCRIBE_S = 1.0
_STUCK = ("stalled", "deadlocked")
_LEAST_S = 8.0
_TIMES_THE_SLOWEST = 10
_LONGEST_STEP_S = 1.0  # A longer wait was a stop of the whole job.


def _activity(
    config: Config, event: Exited | Stalled, job: Job | None, spares: list[Any]
) -> tuple[str, str | None]:
    """Says what a worker was doing, going by its heartbeat, and how the dataset describes that sample."""
    if event.heartbeat[heartbeat.TASK] == heartbeat.PROVING:
        return "loading again what an earlier worker had delivered", None
    if job is None:
        is_in_init_fn = event.heartbeat[heartbeat.POSITION] == heartbeat.INIT_FN
        starting = "starting, in worker_init_fn" if is_in_init_fn else "starting"
        return "idle" if event.heartbeat[heartbeat.PROGRESS] else starting, None
    indices, index = decode_indices(job.indices), event.heartbeat[heartbeat.POSITION]
    if index == heartbeat.WHOLE_BATCH:
        return f"preparing {failures.name_batch(config, indices)}", None
    if not config.is_stream:
        index = [*(indices if config.batched else [indices]), *decode_spares(job.spares, spares)][index]
    if isinstance(event, Stalled) or event.cause in _STUCK:
        description = failures.describe_within(_DESCRIBE_S, config, index)
    else:
        description = failures.describe(config, index)
    return f"loading {failures.name_sample(config, index, description)}", description


def stall_warning(config: Config, event: Stalled, job: Job | None, spares: list[Any]) -> str:
    activity, _ = _activity(config, event, job, spares)
    who = f"DataLoader worker process {event.index} (pid {event.pid})"
    if explained := explain_stall(config, event, who, activity):
        return explained
    advice = "" if config.sample_timeout else " Set sample_timeout to have such a worker replaced."
    seconds = format_time(event.seconds)
    return f"{who} has made no progress for {seconds} while {activity}.{advice}\n{event.stack}"


class Decision:
    """Judges one death. `error` fails the job in hand. With `is_lost`, no replacement is started.

    With `stops_all` the error is that of every batch that is still to come, since other workers may be stuck.
    """

    error: failures.Frozen | None = None
    is_lost = stops_all = False
    next_try: tuple[int, RetryPlan | None] | None = None  # The job gets these deaths and this plan.

    def __init__(
        self, config: Config, worker: WorkerHandle, out: dict[int, Job], spares: list[Any], unpickles: bool
    ) -> None:
        assert worker.exited is not None
        self._config, self.worker, self.event = config, worker, (event := worker.exited)
        self.blameless_deaths = worker.blameless_deaths
        self.job = None if worker.retiring else out.get(event.heartbeat[heartbeat.TASK])
        self.is_routine = worker.retiring == TRIAL_IS_OVER
        activity, description = ("", None) if worker.retiring else _activity(config, event, self.job, spares)
        self.what = worker.retiring or (f"{self._fate()} while {activity}" if event.pid else self._fate())
        is_hopeless = event.cause == "deadlocked" and config.sample_timeout is None
        if is_hopeless:  # A replacement would inherit the same lock.
            self._lose(explain_deadlock(config, event.stack))
        elif config.on_worker_death == "raise":
            self._lose('It is not replaced, since on_worker_death="raise". The default is "verify".')
        elif worker.retiring:
            return
        elif self.job is None or event.cause == "supervisor":
            self._judge_blameless(unpickles)
        else:
            self._judge(self.job, description)
        is_final = is_hopeless or config.on_worker_death == "raise" or worker.proof is not None
        self.stops_all = self.is_lost and is_final

    def _fate(self) -> str:
        if self.event.cause == "stalled":
            timeout = format_time(self._config.sample_timeout or 0)
            return f"made no progress within sample_timeout ({timeout} a sample) and was killed"
        return self.event.describe()

    def _judge_blameless(self, unpickles: bool) -> None:
        event, retries = self.event, self._config.max_retries
        self.blameless_deaths += 1
        if event.pid is None and event.cause == "died":
            self._lose("Raise the limit that was reached (ulimit -n or -u, or memory), or use fewer workers.")
        elif event.cause == "died" and not event.heartbeat[heartbeat.PROGRESS]:
            unpickling = unpickles and not event.heartbeat[heartbeat.PID]
            in_users_code = unpickling or event.heartbeat[heartbeat.POSITION] == heartbeat.INIT_FN
            # Any other failure to start would only happen again.
            from_outside = event.signal == signal.SIGKILL or (event.signal is not None and not in_users_code)
            if not from_outside or self.blameless_deaths > retries:
                self._lose("Check worker_init_fn, and that the dataset can be loaded in a new process.")
        elif event.cause in _STUCK and not event.heartbeat[heartbeat.PROGRESS]:
            if self.blameless_deaths > retries:
                self._lose("sample_timeout also bounds worker_init_fn. Raise it if that needs longer.")
        elif event.cause in _STUCK and event.heartbeat[heartbeat.TASK] == heartbeat.PROVING:
            if self.blameless_deaths > retries:
                self._lose("It may have waited for a lock that the earlier one held. Start the job again.")
        elif self.blameless_deaths > retries + _BLAMELESS_DEATHS:
            self._lose(f"That was the {self.blameless_deaths}th in a row. Find out what keeps killing them.")

    def _judge(self, job: Job, description: str | None) -> None:
        config, position = self._config, self.event.heartbeat[heartbeat.POSITION]
        fatal, narrowed = job.retry or RetryPlan({}, False)
        tolerant, deaths = config.on_error != "raise", job.deaths + 1
        can_narrow = position == heartbeat.WHOLE_BATCH and not narrowed and not config.is_stream
        tries = f"That was try {deaths} of this batch (max_retries={config.max_retries})."
        if config.concurrency > 1 and job.retry is None:  # Any sample in flight may be to blame.
            self.what += ", among others"
            self.next_try = job.deaths, RetryPlan({}, False)
        elif deaths <= config.max_retries or (can_narrow and tolerant):
            narrows = can_narrow and deaths >= config.max_retries
            self.next_try = deaths, RetryPlan(fatal, True) if narrows else job.retry
        elif config.is_stream:
            self._lose(f"{tries} A stream cannot go on past such a sample.")
        elif position == heartbeat.WHOLE_BATCH:
            self.error = self.error_with(tries)
        elif tolerant:
            self.next_try = 0, RetryPlan({**fatal, position: (self.error_with(tries), description)}, narrowed)
        else:
            self.error = self.error_with(
                f'{tries} To go on without such samples, use on_error="skip" or "replace".'
            )

    def refusal(self, objection: str) -> failures.Frozen:
        """Returns the error for a replacement that has failed its proof."""
        return self.error_with(
            f"Its replacement cannot go on for it: {objection}.\nTo go on could change or lose samples. If "
            'that does no harm, as with a mosaic buffer or unseeded noise, use on_worker_death="replace" '
            "(--on-worker-death replace). Otherwise start the job again, or give the dataset a state_dict()."
        )

    def _lose(self, advice: str) -> None:
        self.error, self.is_lost = self.error_with(advice), True

    def error_with(self, advice: str) -> failures.Frozen:
        event = self.event
        pid = f" (pid {event.pid})" if event.pid else ""
        lines = [f"{failures.name_process(self._config, event.index)}{pid} {self.what}.", advice]
        if event.oom_killed:
            lines.append("Use fewer workers or a smaller batch, or set worker_memory_limit.")
        elif event.signal == signal.SIGKILL and event.cause == "died":
            lines.append("The kernel counted no out-of-memory kill, and SIGKILL leaves no stack.")
        if event.pid and event.cause == "died":
            lines.append(_in_torchs_words(event))
        if event.stack:
            lines.append(f"Its Python stack:\n{event.stack}")
        return failures.freeze(WorkerError("\n".join(lines)))


class Probation:
    """The deadline of a replacement, from its start to its first batch.

    It may wait for ever where the old worker did not: for a lock that the dead one held, or at a barrier that
    the others have passed. Only time in which the trainer waits counts.
    """

    def __init__(self, death: Decision, slowest_s: float, workers: list[WorkerHandle]) -> None:
        self.death, self._limit_s = death, max(_LEAST_S, _TIMES_THE_SLOWEST * slowest_s)
        self._seen, self._still_s, self._workers = (0, 0), 0.0, workers
        self._progress = [0] * len(workers)  # All workers stood here when this one last moved.

    def overdue(self, waited_s: float) -> failures.Frozen | None:
        """Returns the error, once the worker has stood still for too long."""
        words = self.death.worker.heartbeat
        seen, self._seen = self._seen, (words[heartbeat.PID], words[heartbeat.PROGRESS])
        is_still = seen == self._seen and words[heartbeat.ALLOWANCE] > 0
        self._still_s = self._still_s + min(waited_s, _LONGEST_STEP_S) if is_still else 0.0
        if not is_still:
            self._progress = [each.heartbeat[heartbeat.PROGRESS] for each in self._workers]
        if self._still_s < self._limit_s:
            return None
        stack = stacks.take([pid := seen[0]])[pid]
        return self.death.error_with(
            f"Its replacement has made no progress for {format_time(round(self._limit_s))}. It may wait for "
            "a lock that the old worker held, or at a barrier that the others have passed. Start the job "
            "again. If it was only slow, set sample_timeout, which takes the place of this deadline."
            + f"\nThe replacement's Python stack:\n{stack}"
            * bool(stack)
        )

    def stuck_with_it(self) -> list[int]:
        """Returns the workers that have stood still as long, itself included."""
        return [
            each.index
            for each, progress in zip(self._workers, self._progress, strict=True)
            if each.heartbeat[heartbeat.PROGRESS] == progress and each.heartbeat[heartbeat.ALLOWANCE]
        ]


def _in_torchs_words(event: Exited) -> str:
    """Scripts and log searches look for these. Torch raises either, by what notices the death first."""
    fate = f"exited unexpectedly with exit code {event.exit_code}"
    if event.signal is not None:
        fate = f"is killed by signal: {signal.strsignal(event.signal)}"
    return (
        f'Torch reports this as "DataLoader worker (pid {event.pid}) {fate}" or '
        f'"DataLoader worker (pid(s) {event.pid}) exited unexpectedly".'
    )


def announce(config: Config, decisions: list[Decision], sharing: int) -> None:
    """Gives one warning for all who are replaced for one reason. `sharing` workers can take any job."""
    replaced: dict[str, list[int]] = {}
    for each in (each for each in decisions if not (each.is_lost or each.is_routine)):
        what = "lost the supervisor, which was killed" if each.event.cause == "supervisor" else each.what
        replaced.setdefault(what, []).append(each.worker.index)
    for what, indices in replaced.items():
        many, names = len(indices) > 1, ", ".join(map(str, indices))
        messages.warn(
            f"DataLoader worker process{'es' * many} {names} {what}. "
            f"{'Each replacement' if many else 'A replacement'} starts from a fresh copy of the dataset, and "
            f"{_condition(config)}."
        )
    lost = [each.error for each in decisions if each.is_lost and each.error]
    if 0 < len(lost) < sharing and not any(each.stops_all for each in decisions):
        messages.warn(f"{failures.thaw(lost[0])}\nThe other workers go on without it.")


def _condition(config: Config) -> str:
    """It is said before the replacement has shown anything."""
    if config.is_stream and config.stream_resume == "restart":
        return "reads its stream from the start"
    if config.on_worker_death == "replace" or (config.is_stream and config.stream_resume == "state"):
        return "is taken on trust: what the dataset kept in the worker, outside a state_dict, starts over"
    return "goes on only if it is confirmed to load the same samples"
