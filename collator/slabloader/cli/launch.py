"""What `run` and `compare` start: the user's command, with an environment that reaches every Python in it."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slabloader.cli.errors import BadInput
from slabwatch import programs

_PYTHON = re.compile(r"python[\d.]*t?")


def existing_path(text: str) -> Path:
    if not text or not (path := Path(os.path.expanduser(text))).exists():
        raise BadInput(f"{text!r} does not exist{'' if os.path.isabs(text) else f' in {os.getcwd()}'}.")
    return path


def command_of(words: list[str], is_module: bool) -> list[str]:
    """SCRIPT.py and -m MODULE are run by this Python, and anything else as a shell would run it."""
    is_explicit = words[:1] == ["--"]
    command = words[is_explicit:]
    if command in ([], ["-m"]) or not command[0]:
        raise BadInput("there is nothing to run. Give a command, as in: -- python train.py")
    if is_module or command[0] == "-m":
        return [sys.executable, *["-m"] * is_module, *command]
    if command[0].endswith(".ipynb"):
        raise BadInput(f"{command[0]} is a notebook. Call slabloader.install() in its first cell.")
    # A program whose name ends in .py has its own interpreter.
    is_program = shutil.which(command[0]) is not None and (
        is_explicit if os.sep in command[0] else not os.path.exists(command[0])
    )
    if command[0].endswith(".py") and not is_program:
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
    """Yields the letters of those that Python takes for itself, and that have no value."""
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


def environment(variable: str, settings: dict[str, Any]) -> dict[str, str]:
    """The variable's name tells slabwatch/boot/sitecustomize.py which module is to read the settings."""
    return {**os.environ, "PYTHONPATH": programs.python_path(), variable: json.dumps(settings)}
