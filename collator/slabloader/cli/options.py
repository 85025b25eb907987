"""The flags of `slabloader run` that are keywords of install(), and the command line that advice gives."""

import os
import re
import shlex
from typing import Any

from slabwatch.command import count, option, seconds, size

_SWITCHES = {"on": True, "off": False}
_SECRET = re.compile(r"token(?![a-z])|secret|passw|credential|api.?key|access.?key", re.IGNORECASE)
_LONGEST_COMMAND = 2000


def _mode(text: str, *modes: str) -> dict[str, Any]:
    return {"metavar": "MODE", "type": lambda word: word.strip().lower(), "choices": modes, "help": text}


def _value(metavar: str, kind: Any, text: str) -> dict[str, Any]:
    return {"metavar": metavar, "type": kind, "help": text}


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "default": None, "help": text}


@option
def _timeout(text: str) -> float:
    if not (found := seconds(text)):
        raise ValueError("it must be more than zero. For no limit, leave the option out.")
    return found


@option
def _limit(text: str) -> str:
    if text.strip().isdecimal() or not size(text):
        raise ValueError(f"expected a size above zero with its unit, such as 4GiB, but got {text!r}")
    return text.strip()


@option
def _workers(text: str) -> int | str:
    if (word := text.strip().lower()) != "auto" and not word.isdecimal():
        raise ValueError(f"expected a number or auto, but got {text!r}")
    return word if word == "auto" else int(word)


@option
def loader_name(text: str) -> str:
    if not (match := re.fullmatch(r"(?:(.*):)?(\d+(?:#\d+)?):?", text.strip())):
        raise ValueError(f"expected a line, as in train.py:41 or 41, but got {text!r}")
    return f"{os.path.normpath(os.path.expanduser(match[1]))}:{match[2]}" if match[1] else match[2]


SAME_BATCHES: dict[str, dict[str, Any]] = {
    "fast_samples": _mode(
        "on (the default) runs known datasets and steps natively, with the same bytes, "
        "off leaves them to their libraries, and verify loads every sample both ways",
        *("on", "off", "verify"),
    ),
    "cache": _value(
        "SIZE", size, "keep up to SIZE of decoded image files, such as 8GiB, once for each machine"
    ),
    "prefetch_factor": _value("N", count(1), "have each worker load N batches ahead"),
    "prefetch_memory": _value("SIZE", _limit, "load at most SIZE of batches ahead"),
    "worker_threads": _value("N", count(1), "allow BLAS, OpenMP and OpenCV at most N threads in each worker"),
    "worker_memory_limit": _value("SIZE", _limit, "replace a worker that has grown to SIZE"),
    "sample_timeout": _value("T", _timeout, "replace a worker that spends T on a sample"),
    "on_worker_death": _mode(
        "verify (the default) goes on only if a new worker loads what the dead one did, "
        "replace takes the new worker on trust, and raise stops as torch does",
        *("verify", "replace", "raise"),
    ),
    "pin": _mode(
        "for pin_memory=True: copy (the default) on a background thread as torch does, "
        "or pin the slabs in-place",
        *("copy", "in-place"),
    ),
    "profile": _switch("add a table of where the time goes to the closing report"),
    "trace": _value("FILE", str, "write a timeline of the trainer and the workers, for Perfetto"),
    "loader": _value(
        "NAME", loader_name, "apply the options to this loader alone, named as the report names it"
    ),
}
OTHER_BATCHES: dict[str, dict[str, Any]] = {
    "workers": _value(
        "N|auto", _workers, "use N workers. auto finds the number, and implies --seeding sample"
    ),
    "persistent_workers": _switch(
        "keep the workers from one epoch to the next. They miss changes to files that they have read"
    ),
    "seeding": _mode(
        "sample seeds each sample by its position, so any worker can load it", "torch", "sample"
    ),
    "prefetch_next_epoch": _switch(
        "read the next epoch's files before this one ends. It implies --persistent-workers and "
        "--seeding sample"
    ),
    "concurrency": _value(
        "N", count(1), "load N samples at once in each worker, on threads. It implies --seeding sample"
    ),
    "on_error": _mode(
        "what a bad sample of a training loader gets: raise (the default), skip or replace",
        *("raise", "skip", "replace"),
    ),
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_in(arguments: Any) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in SAME_BATCHES | OTHER_BATCHES}
    if given["fast_samples"] is not None:
        given["fast_samples"] = _SWITCHES.get(given["fast_samples"], given["fast_samples"])
    return {name: value for name, value in given.items() if value is not None}


def as_shown(words: list[str]) -> str:
    """For a log, so with no value that follows a name such as --hub-token."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if (
            before.startswith("-")
            and "=" not in before
            and _SECRET.search(before)
            and not word.startswith("-")
        ):
            shown.append("...")
        else:
            shown.append(f"{shlex.quote(name)}=..." if equals and _SECRET.search(name) else shlex.quote(word))
    text = " ".join(shown)
    return text if len(text) <= _LONGEST_COMMAND else f"{text[:_LONGEST_COMMAND]} ..."


def command_line(options: dict[str, Any], rest: str) -> str:
    words = ["slabloader", "run"]
    for name, value in options.items():
        if name == "fast_samples" and type(value) is bool:
            value = "on" if value else "off"
        words += [flag_of(name)] if value is True else [flag_of(name), str(value)]
    return f"{shlex.join(words)} {rest}"
