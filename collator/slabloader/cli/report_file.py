"""The file of `run --report`. Where its name was forgotten, the next word is the user's script or program."""

import json
import os
import shutil
from typing import Any

from slabloader.cli.errors import BadInput

_EXAMPLE = "as in --report loaders.jsonl"
_LONGEST_LINE = 1 << 20


def report_path(text: str, is_before_dashes: bool) -> str:
    """Refuses what is unlikely to be meant. It changes nothing."""
    path = os.path.abspath(os.path.expanduser(text))
    if text == "-":
        raise BadInput(f"--report needs a file to write, {_EXAMPLE}. For the output, give /dev/stdout.")
    is_program = not is_before_dashes and not os.path.exists(path) and shutil.which(text) is not None
    if not text.strip() or text.endswith(".py") or is_program:
        hint = f", which is a program. For a file of that name, give ./{text}" if is_program else ""
        raise BadInput(f"--report needs a file to write, {_EXAMPLE}, but got {text!r}{hint}.")
    if not is_a_stream(path) and os.path.isfile(path) and not _is_a_report(path):
        raise BadInput(
            f"--report would empty {text!r}, which is not an earlier report. Give it a file of its own, "
            f"{_EXAMPLE}, or remove that one."
        )
    return path


def empty(path: str) -> None:
    """This comes before the training, so a path that cannot be written does not come to light after it."""
    try:
        if not is_a_stream(path):
            open(path, "wb").close()
    except OSError as error:
        raise BadInput(f"--report {path!r} cannot be written: {error.strerror}.") from None


def update(path: str, rows: list[dict[str, Any]]) -> None:
    """Puts one process's rows in the place of its earlier ones. A kill at any moment leaves whole lines."""
    lines = [json.dumps(row, default=repr).encode() + b"\n" for row in rows]
    if is_a_stream(path) or os.name != "posix":
        with open(path, "ab") as file:
            file.write(b"".join(lines))
        return
    own, path = tuple({line.partition(b', "loader": ')[0] + b"," for line in lines}), os.path.realpath(path)
    while True:
        with open(path, "a+b") as file:
            file.seek(0)
            os.lockf(file.fileno(), os.F_LOCK, 0)
            if not os.path.samestat(
                os.fstat(file.fileno()), os.stat(path)
            ):  # Another process has replaced it.
                continue
            # Without a buffer, a fork of the trainer has nothing to write a second time.
            with open(spare := f"{path}.new", "wb", buffering=0) as new:
                text = b"".join([*(line for line in file if not line.startswith(own)), *lines])
                if new.write(text) < len(text):
                    raise OSError("the disk is full")
            shutil.copymode(path, spare)
            os.replace(spare, path)
            return


def is_a_stream(path: str) -> bool:
    """/dev/stdout is one even where it leads to a file."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or (path.startswith("/dev/") and not path.startswith("/dev/shm/"))


def _is_a_report(path: str) -> bool:
    """A run that iterated no loader leaves an empty one, and one that was killed may leave half a line."""
    with open(path, "rb") as file:
        while line := file.readline(_LONGEST_LINE):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                return line.startswith(b'{"version": 1, "pid": ') and not file.read(1)
            if not (isinstance(row, dict) and row.keys() >= {"version", "pid", "loader", "accelerated"}):
                return False
    return True
