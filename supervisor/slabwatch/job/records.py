"""Each job's folder and its `record.json`, a stored format that docs/reference/jobs.md defines.

A running job holds a lock on its folder, which keeps the name its own. No record is trusted to be current.
"""

import contextlib
import json
import os
import stat
import time
import unicodedata
from collections.abc import Callable
from typing import Any, TypedDict, cast, get_origin, get_type_hints

from slabwatch import linux
from slabwatch.errors import CommandError

VERSION = 1
ENDED = ("finished", "failed", "hung", "stopped", "lost")
_FILE = "record.json"
_NAME_BYTES = 120


class Restart(TypedDict):
    time: float
    reason: str


class Record(TypedDict):
    version: int
    name: str
    command: list[str]
    cwd: str
    state: str
    started: float
    ended: float | None
    exit_code: int | None
    outcome: str | None
    restarts: list[Restart]
    max_restarts: int
    grace: float
    boot_id: str
    runner_pid: int
    keeper_pid: int  # "Keeper" is the stored name of the job's supervisor.
    keeper_started: int
    job_pid: int | None
    socket: str
    output: str | None
    stacks: str | None


_PIDS = ("runner_pid", "keeper_pid", "job_pid")


def root() -> str:
    # No other place will do: XDG_RUNTIME_DIR goes at logout, a scheduler sets TMPDIR for each job,
    # and a cluster's machines share the home folder.
    path = os.path.abspath(os.environ.get("SLABWATCH_DIR") or f"/tmp/slabwatch-{os.geteuid()}")
    try:
        found = os.lstat(path)
    except OSError:
        return path
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise CommandError(
            f"{path} cannot hold job records: it must be a folder, not a link, that belongs to you and "
            "that nobody else can write to. Fix that, or set SLABWATCH_DIR to another place."
        )
    return path


def checked_name(text: str) -> str:
    name = unicodedata.normalize("NFC", text.strip())
    if not name or name[0] in ".-" or "/" in name or not name.isprintable():
        raise CommandError(
            f"{text!r} cannot be a job's name. Use printable text with no '/' that does not start "
            "with '.' or '-', such as 'resnet-lr0.1'."
        )
    if len(name.encode()) > _NAME_BYTES:
        raise CommandError(
            f"a job's name can have {_NAME_BYTES} bytes, but {name!r} has {len(name.encode())}"
        )
    return name


def default_name(command: list[str]) -> str:
    """The script's name if the command has one, else the program's."""
    scripts = [word[:-3] for word in command if word.endswith((".py", ".sh")) and not word.startswith("-")]
    words = [os.path.basename(word) for word in (*scripts, command[0]) if len(word.split()) == 1]
    for word in words:
        with contextlib.suppress(CommandError):
            return checked_name(word[:24])
    return "job"


def folder(name: str) -> str:
    return os.path.join(root(), checked_name(name))


def claim(name: str) -> int | None:
    """A descriptor that holds the name until it is closed, or None if a running job has the name."""
    os.makedirs(root(), 0o700, exist_ok=True)
    path = folder(name)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.listdir(fd) and not any(
        entry.startswith((_FILE, "socket", "output.log")) for entry in os.listdir(fd)
    ):
        os.close(fd)
        raise CommandError(
            f"{path} holds files that are not a job's. Choose another --name or SLABWATCH_DIR."
        )
    if not linux.lock_file(fd):
        os.close(fd)
        return None
    os.fchmod(fd, 0o700)
    return fd


def reserve(name: str) -> None:
    """Raises OSError if the disk has no room for a record."""
    _write(os.path.join(folder(name), f"{_FILE}.new"), b"\n")


def claimed_folder(lock: int) -> str:
    """The very folder that claim() locked. If that is deleted, its path can come to be another job's."""
    return f"/proc/self/fd/{lock}"


def save(record: Record, lock: int) -> None:
    path = os.path.join(claimed_folder(lock), _FILE)
    data = json.dumps(record, indent=1).encode() + b"\n"
    try:
        _write(f"{path}.new", data)
        os.replace(f"{path}.new", path)
    except OSError:
        if not os.path.exists(path):
            raise
        _write(path, data)  # On a full disk its own block may still take it. load() allows for a torn read.


def _write(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
        file.truncate()


def names() -> list[str]:
    path = root()
    try:
        return sorted(name for name in os.listdir(path) if os.path.isfile(os.path.join(path, name, _FILE)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def load(name: str) -> Record:
    """A job whose supervisor vanished without a word comes back as "lost"."""
    record = _read(name)
    if record["state"] not in ENDED and supervisor_of(record) is None:
        time.sleep(0.01)
        record = _read(name)  # It may have ended, or started anew, since the first look.
        if record["state"] not in ENDED and supervisor_of(record) is None:
            record["state"], record["job_pid"] = "lost", None
            record["outcome"] = "ended unrecorded: the machine went down, or slabwatch was killed with it"
    return record


def supervisor_of(record: Record) -> int | None:
    pid = record["keeper_pid"]
    same = pid > 0 and linux.start_time(pid) == record["keeper_started"]
    return pid if same and record["boot_id"] == linux.boot_id() else None


def _read(name: str) -> Record:
    path = os.path.join(folder(name), _FILE)
    for _ in range(3):
        try:
            with open(path, "rb") as file:
                found = json.load(
                    file, parse_float=_bounded(float), parse_int=_bounded(int), parse_constant=_bounded(float)
                )
        except (FileNotFoundError, NotADirectoryError):
            known = ", ".join(map(repr, names()))
            raise CommandError(
                f"no job is named {name!r}. " + (f"There are: {known}" if known else "There are none.")
            ) from None
        except (ValueError, RecursionError):
            time.sleep(0.01)
            continue
        if isinstance(found, dict) and found.get("version", VERSION) != VERSION:
            raise CommandError(
                f"{path} has format {found['version']!r}, but this slabwatch reads format {VERSION}. "
                "Use the slabwatch that started that job."
            )
        if _is_whole(found):
            return cast(Record, found)
    raise CommandError(f"{path} is damaged. Remove it, or run a new job under that name.")


def _bounded(kind: Callable[[str], float]) -> Callable[[str], float]:
    """Python's JSON also takes NaN, infinities, and integers that no float can hold."""

    def parse(text: str) -> float:
        if not abs(number := kind(text)) < 1e300:
            raise ValueError(text)
        return number

    return parse


def _is_whole(found: Any) -> bool:
    return (
        isinstance(found, dict)
        and all(_is_a(found.get(key, ...), kind) for key, kind in get_type_hints(Record).items())
        and all(0 <= (found[key] or 0) < 1 << 31 for key in _PIDS)
        and all(isinstance(word, str) for word in found["command"])
        and all(isinstance(each, dict) and isinstance(each.get("reason"), str) for each in found["restarts"])
    )


def _is_a(value: object, kind: Any) -> bool:
    """A float may be written as a whole number."""
    kind = list if get_origin(kind) is list else kind
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
