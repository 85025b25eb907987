"""What follows from a worker's death: whose fault it was, and whether to try again."""

import signal
from typing import Any

from slabloader.errors import WorkerError
from slabloader.loader.config import Config
from slabloader.loader.execution.protocol import decode_indices
from slabloader.loader.execution.tasks import Task, WorkerHandle
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.report import failures
from slabloader.loader.sampling.order import is_stateful
from slabwatch.units import format_time
from slabwatch.workers import Exited, Stalled

# On top of max_retries. Something that kills every idle worker must not make a loop without end.
_BLAMELESS_DEATHS = 10
_DESCRIBE_S = 1.0


def _task_in_hand(link: WorkerHandle, words: tuple[int, ...]) -> Task | None:
    return link.tasks[0] if link.tasks and link.tasks[0].serial == words[heartbeat.TASK] else None


class _Activity:
    """What a worker was doing, going by its heartbeat."""

    def __init__(
        self, config: Config, link: WorkerHandle, event: Exited | Stalled, spares: list[Any]
    ) -> None:
        self.task = _task_in_hand(link, event.heartbeat)
        self.position = event.heartbeat[heartbeat.POSITION]
        self.index: Any = self.position
        self.description: str | None = None
        if self.task is None:
            self.text = "idle" if event.heartbeat[heartbeat.PROGRESS] else "starting"
            return
        indices = decode_indices(self.task.indices)
        if self.position == heartbeat.WHOLE_BATCH:
            self.text = f"preparing {failures.name_batch(config, indices)}"
            return
        if not config.is_stream:
            self.index = [*(indices if config.batched else [indices]), *spares][self.position]
        if isinstance(event, Stalled) or event.cause == "stalled":
            self.description = failures.describe_within(_DESCRIBE_S, config, self.index)
        else:
            self.description = failures.describe(config, self.index)
        self.text = f"loading {failures.name_sample(config, self.index, self.description)}"


def stall_warning(config: Config, link: WorkerHandle, event: Stalled, spares: list[Any]) -> str:
    activity = _Activity(config, link, event, spares).text
    advice = "" if config.sample_timeout else " Set sample_timeout to have such a worker replaced."
    return (
        f"DataLoader worker process {link.index} (pid {event.pid}) has made no progress for "
        f"{format_time(event.seconds)} while {activity}.{advice}\n{event.stack}"
    )


class RecoveryDecision:
    """Judges one death, and notes on the task what the next try must do differently.

    `error` fails the seat's first task. With `seat_is_lost`, no replacement is started.
    """

    def __init__(self, config: Config, link: WorkerHandle, event: Exited, spares: list[Any]) -> None:
        self._config, self._link, self._event = config, link, event
        self.error: WorkerError | None = None
        self.seat_is_lost = False
        if link.retiring:
            self.what = link.retiring
            return
        self._activity = _Activity(config, link, event, spares)
        self.what = f"{self._fate()} while {self._activity.text}" if event.pid else self._fate()
        task = self._activity.task
        cursor = link.place.cursor
        if config.is_stream and not cursor.ended and not self._can_replay(task):
            self._lose("Its stream cannot be replayed: give the dataset state_dict() and load_state_dict().")
        elif task is None or event.cause == "supervisor":
            self._judge_blameless()
        else:
            self._judge(task)

    def _fate(self) -> str:
        if self._event.cause == "stalled":
            timeout = format_time(self._config.sample_timeout or 0)
            return f"made no progress within sample_timeout ({timeout} a sample) and was killed"
        return self._event.describe()

    def _can_replay(self, task: Task | None) -> bool:
        cursor = self._link.place.cursor
        if cursor.consumed:
            return cursor.state is not None
        return task is None or is_stateful(self._config.dataset)

    def _judge_blameless(self) -> None:
        link, event, retries = self._link, self._event, self._config.max_retries
        link.blameless_deaths += 1
        if event.pid is None and event.cause == "died":
            self._lose("Raise the limit that was reached (ulimit -n or -u, or memory), or use fewer workers.")
        elif event.cause == "died" and not event.heartbeat[heartbeat.PROGRESS]:
            unpickling = link.unpickles and not event.heartbeat[heartbeat.PID]
            in_users_code = unpickling or event.heartbeat[heartbeat.POSITION] == heartbeat.INIT_FN
            # Any other failure to start would only happen again.
            from_outside = event.signal == signal.SIGKILL or (event.signal is not None and not in_users_code)
            if not from_outside or link.blameless_deaths > retries:
                self._lose("Check worker_init_fn, and that the dataset can be loaded in a new process.")
        elif link.blameless_deaths > retries + _BLAMELESS_DEATHS:
            self._lose(f"That was the {link.blameless_deaths}th in a row. Find out what keeps killing them.")

    def _judge(self, task: Task) -> None:
        config, position = self._config, self._activity.position
        fatal, narrowed = task.retry or RetryPlan({}, False)
        tolerant = config.on_error != "raise"
        task.deaths += 1
        can_narrow = position == heartbeat.WHOLE_BATCH and not narrowed and not config.is_stream
        if task.deaths <= config.max_retries or (can_narrow and tolerant):
            if can_narrow and task.deaths >= config.max_retries:
                task.retry = RetryPlan(fatal, True)
            return
        tries = f"That was try {task.deaths} of this batch (max_retries={config.max_retries})."
        if config.is_stream:
            self._lose(f"{tries} A stream cannot go on past such a sample.")
        elif position == heartbeat.WHOLE_BATCH:
            self.error = self._error(tries)
        elif tolerant:
            finding = self._activity.index, failures.freeze(self._error(tries)), self._activity.description
            task.retry, task.deaths = RetryPlan({**fatal, position: finding}, narrowed), 0
        else:
            self.error = self._error(
                f'{tries} To go on without such samples, use on_error="skip" or "replace".'
            )

    def _lose(self, advice: str) -> None:
        self.error, self.seat_is_lost = self._error(advice), True

    def _error(self, advice: str) -> WorkerError:
        event = self._event
        pid = f" (pid {event.pid})" if event.pid else ""
        lines = [f"{failures.name_process(self._config, event.index)}{pid} {self.what}.", advice]
        if event.oom_killed:
            lines.append("Use fewer workers or a smaller batch, or set worker_memory_limit.")
        elif event.signal == signal.SIGKILL and event.cause == "died":
            lines.append("The kernel counted no out-of-memory kill, and SIGKILL leaves no stack.")
        if event.stack:
            lines.append(f"Its Python stack:\n{event.stack}")
        return WorkerError("\n".join(lines))
