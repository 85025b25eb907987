"""Starts the user's programs as a shell would, for both commands."""

import errno
import os
import re
from collections.abc import Callable
from typing import TypeVar

from slabwatch.errors import CannotRun

_Started = TypeVar("_Started")
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def python_path() -> str:
    """A PYTHONPATH under which every Python runs boot/sitecustomize.py first."""
    return os.pathsep.join(filter(None, (_BOOT, os.environ.get("PYTHONPATH"))))


def start(command: list[str], launch: Callable[[list[str]], _Started]) -> _Started:
    """Calls `launch`, which is an exec or a Popen. A script with no #! line is the shell's to run."""
    try:
        try:
            return launch(command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return launch(["/bin/sh", "-c", 'exec "$0" "$@"', *command])
    except OSError as error:
        raise CannotRun(command[0], error.errno or errno.EINVAL) from None


def check_startable(program: str) -> None:
    """Raises what start() would, for a caller that must know beforehand."""
    import shutil

    if (path := shutil.which(program)) is None:
        exists = os.path.exists(program) if os.sep in program else shutil.which(program, os.F_OK)
        raise CannotRun(program, errno.EACCES if exists else errno.ENOENT)
    if not os.path.isfile(path):
        raise CannotRun(program, errno.EACCES)
    try:
        with open(path, "rb") as file:
            # The kernel takes the carriage return of a Windows line end for a letter of the name.
            interpreter = re.match(rb"#![ \t]*([^ \t\n\0]+)", file.read(256))
    except OSError:  # A program need not be readable.
        return
    if interpreter and not os.access(interpreter[1], os.X_OK):
        raise CannotRun(path, errno.EACCES if os.path.exists(interpreter[1]) else errno.ENOENT)
