"""What follows from a worker's death: whose fault it was, and whether to try again."""

import signal
from typing import Any

from slabloader.errors import WorkerError
from slabloader.loader.config import Settings
from slabloader.loader.execution.protocol import decode_indices
from slabloader.loader.execution.tasks import Link, Task
from slabloader.loader.fetch import heartbeat as pulse
from slabloader.loader.fetch.fetcher import Setback
from slabloader.loader.report import failures
from slabloader.loader.sampling.order import is_stateful
from slabwatch.units import format_time
from slabwatch.workers import Exited, Stalled

# On top of max_retries. Something that kills every idle worker must not make a loop without end.
_BLAMELESS_DEATHS = 10
_DESCRIBE_S = 1.0


def _task_in_hand(link: Link, words: tuple[int, ...]) -> Task | None:
    return link.tasks[0] if link.tasks and link.tasks[0].serial == words[pulse.TASK] else None


class _Activity:
    """What a worker was doing, going by its pulse."""

    def __init__(self, settings: Settings, link: Link, event: Exited | Stalled, spares: list[Any]) -> None:
        self.task = _task_in_hand(link, event.pulse)
        self.position = event.pulse[pulse.POSITION]
        self.index: Any = self.position
        self.description: str | None = None
        if self.task is None:
            self.text = "idle" if event.pulse[pulse.PROGRESS] else "starting"
            return
        indices = decode_indices(self.task.indices)
        if self.position == pulse.WHOLE_BATCH:
            self.text = f"preparing {failures.name_batch(settings, indices)}"
            return
        if not settings.is_stream:
            self.index = [*(indices if settings.batched else [indices]), *spares][self.position]
        if isinstance(event, Stalled) or event.cause == "stalled":
            self.description = failures.describe_within(_DESCRIBE_S, settings, self.index)
        else:
            self.description = failures.describe(settings, self.index)
        self.text = f"loading {failures.name_sample(settings, self.index, self.description)}"


def stall_warning(settings: Settings, link: Link, event: Stalled, spares: list[Any]) -> str:
    activity = _Activity(settings, link, event, spares).text
    advice = "" if settings.sample_timeout else " Set sample_timeout to have such a worker replaced."
    return (
        f"DataLoader worker process {link.index} (pid {event.pid}) has made no progress for "
        f"{format_time(event.seconds)} while {activity}.{advice}\n{event.stack}"
    )


class Verdict:
    """Judges one death, and notes on the task what the next try must do differently.

    `error` fails the seat's first task. With `seat_is_lost`, no replacement is started.
    """

    def __init__(self, settings: Settings, link: Link, event: Exited, spares: list[Any]) -> None:
        self._settings, self._link, self._event = settings, link, event
        self.error: WorkerError | None = None
        self.seat_is_lost = False
        if link.retiring:
            self.what = link.retiring
            return
        self._activity = _Activity(settings, link, event, spares)
        self.what = f"{self._fate()} while {self._activity.text}" if event.pid else self._fate()
        task = self._activity.task
        cursor = link.place.cursor
        if settings.is_stream and not cursor.ended and not self._can_replay(task):
            self._lose("Its stream cannot be replayed: give the dataset state_dict() and load_state_dict().")
        elif task is None or event.cause == "supervisor":
            self._judge_blameless()
        else:
            self._judge(task)

    def _fate(self) -> str:
        if self._event.cause == "stalled":
            timeout = format_time(self._settings.sample_timeout or 0)
            return f"made no progress within sample_timeout ({timeout} a sample) and was killed"
        return self._event.describe()

    def _can_replay(self, task: Task | None) -> bool:
        cursor = self._link.place.cursor
        if cursor.consumed:
            return cursor.state is not None
        return task is None or is_stateful(self._settings.dataset)

    def _judge_blameless(self) -> None:
        link, event, retries = self._link, self._event, self._settings.max_retries
        link.blameless_deaths += 1
        if event.pid is None and event.cause == "died":
            self._lose("Raise the limit that was reached (ulimit -n or -u, or memory), or use fewer workers.")
        elif event.cause == "died" and not event.pulse[pulse.PROGRESS]:
            unpickling = link.unpickles and not event.pulse[pulse.PID]
            in_users_code = unpickling or event.pulse[pulse.POSITION] == pulse.INIT_FN
            # Any other failure to start would only happen again.
            from_outside = event.signal == signal.SIGKILL or (event.signal is not None and not in_users_code)
            if not from_outside or link.blameless_deaths > retries:
                self._lose("Check worker_init_fn, and that the dataset can be loaded in a new process.")
        elif link.blameless_deaths > retries + _BLAMELESS_DEATHS:
            self._lose(f"That was the {link.blameless_deaths}th in a row. Find out what keeps killing them.")

    def _judge(self, task: Task) -> None:
        settings, position = self._settings, self._activity.position
        fatal, narrowed = task.setback or Setback({}, False)
        tolerant = settings.on_error != "raise"
        task.deaths += 1
        can_narrow = position == pulse.WHOLE_BATCH and not narrowed and not settings.is_stream
        if task.deaths <= settings.max_retries or (can_narrow and tolerant):
            if can_narrow and task.deaths >= settings.max_retries:
                task.setback = Setback(fatal, True)
            return
        tries = f"That was try {task.deaths} of this batch (max_retries={settings.max_retries})."
        if settings.is_stream:
            self._lose(f"{tries} A stream cannot go on past such a sample.")
        elif position == pulse.WHOLE_BATCH:
            self.error = self._error(tries)
        elif tolerant:
            finding = self._activity.index, failures.freeze(self._error(tries)), self._activity.description
            task.setback, task.deaths = Setback({**fatal, position: finding}, narrowed), 0
        else:
            self.error = self._error(
                f'{tries} To go on without such samples, use on_error="skip" or "replace".'
            )

    def _lose(self, advice: str) -> None:
        self.error, self.seat_is_lost = self._error(advice), True

    def _error(self, advice: str) -> WorkerError:
        event = self._event
        pid = f" (pid {event.pid})" if event.pid else ""
        lines = [f"{failures.name_process(self._settings, event.index)}{pid} {self.what}.", advice]
        if event.oom_killed:
            lines.append("Use fewer workers or a smaller batch, or set worker_memory_limit.")
        elif event.signal == signal.SIGKILL and event.cause == "died":
            lines.append("The kernel counted no out-of-memory kill, and SIGKILL leaves no stack.")
        if event.stack:
            lines.append(f"Its Python stack:\n{event.stack}")
        return WorkerError("\n".join(lines))
