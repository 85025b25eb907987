"""Turns this process into the user's command, with boot/sitecustomize.py ahead of every Python in it."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from slabloader.cli.errors import BadInput
from slabloader.cli.paths import existing_path
from slabwatch.errors import CannotRun

_BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "boot")
_PYTHON = re.compile(r"python[\d.]*t?")


def command_of(words: list[str], subcommand: str) -> list[str]:
    """SCRIPT.py and -m MODULE are run by this Python, and anything else as a shell would run it."""
    is_explicit = words[:1] == ["--"]
    command = words[is_explicit:]
    if command in ([], ["-m"]) or not command[0]:
        raise BadInput(f"there is nothing to run. For example: slabloader {subcommand} -- python train.py")
    if command[0] == "-m":
        return [sys.executable, *command]
    if command[0].endswith(".ipynb"):
        raise BadInput(f"{command[0]} is a notebook. Call slabloader.install() in its first cell.")
    is_program = is_explicit and os.sep in command[0] and os.access(command[0], os.X_OK)
    is_on_path = not os.path.exists(command[0]) and shutil.which(command[0]) is not None
    if command[0].strip("'\" ").endswith(".py") and not is_program and not is_on_path:
        script = command[0] if os.path.exists(command[0]) else str(existing_path(command[0]))
        return [sys.executable, script, *command[1:]]
    if _PYTHON.fullmatch(os.path.basename(command[0])):
        for flag in _python_flags(command[1:]):
            if flag in "EIS":
                raise BadInput(
                    f"python -{flag} skips the start-up file by which slabloader reaches it. Leave that flag "
                    "out, or call slabloader.install() in the script."
                )
    return command


def _python_flags(arguments: list[str]) -> Iterator[str]:
    """The letters of those that Python takes for itself, and that have no value."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if not (match := re.fullmatch(r"-(?=[^-])([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)):
            return
        flags, option, value = match.groups()
        yield from flags
        if option in ("c", "m"):
            return
        if option and not value:
            next(words, None)


def check_startable(program: str) -> None:
    """Raises what `become` would, for a caller that has something to destroy first."""
    if (path := shutil.which(program)) is None:
        exists = os.path.exists(program) if os.sep in program else shutil.which(program, os.F_OK)
        raise CannotRun(program, errno.EACCES if exists else errno.ENOENT)
    if not os.path.isfile(path):
        raise CannotRun(program, errno.EACCES)
    try:
        with open(path, "rb") as file:
            interpreter = re.match(rb"#![ \t]*([^ \t\n\0]+)", file.read(256))
    except OSError:  # a program need not be readable
        return
    if interpreter and not os.access(interpreter[1], os.X_OK):
        raise CannotRun(program, errno.EACCES if os.path.exists(interpreter[1]) else errno.ENOENT)


def environment(variable: str, settings: dict[str, Any]) -> dict[str, str]:
    """The variable's name tells boot/sitecustomize.py which module is to read the settings."""
    path = os.pathsep.join(filter(None, (_BOOT, os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, variable: json.dumps(settings)}


def through_the_shell(command: list[str]) -> list[str]:
    """A script with no #! line is the shell's to run."""
    return ["/bin/sh", "-c", 'exec "$0" "$@"', *command]


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    if os.name != "posix":  # where exec would return to the shell at once
        sys.exit(subprocess.call(command, env=variables))
    ignored = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python, and exec would hand that on
    before = [signal.signal(signum, signal.SIG_DFL) for signum in ignored]
    try:
        try:
            os.execvpe(command[0], command, variables)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", through_the_shell(command), variables)
    except OSError as error:
        raise CannotRun(command[0], error.errno or errno.EINVAL) from None
    finally:
        for signum, handler in zip(ignored, before, strict=True):
            signal.signal(signum, handler)
