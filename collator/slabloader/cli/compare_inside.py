"""A process's part in `compare`. slabwatch/boot/sitecustomize.py calls join() once torch is imported.

At the training loader's iter(), one process compares and the others stand still. None returns to the script.
"""

import contextlib
import functools
import itertools
import json
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info

from slabloader.cli.compare_command import CLAIM, MESSAGES
from slabloader.cli.comparison import Comparison, Loader
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.options import command_line
from slabloader.cli.run_inside import check_torch
from slabloader.integrations import registry
from slabloader.integrations.evaluation import shuffles
from slabloader.integrations.install import install

_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation|test)(set|loader|data)?(?![a-z])")


def join(text: str) -> None:
    """`text` is the JSON that compare.py puts in the environment."""
    check_torch()
    settings = json.loads(text)
    name = settings["loader"]
    compare_at_iter(settings, (lambda _, record: record.is_named(name)) if name else is_for_training)


def compare_at_iter(settings: dict[str, Any], is_wanted: Callable[[Loader, registry.Record], bool]) -> None:
    passed: list[Loader] = []

    def at_iter(loader: Loader, record: registry.Record) -> None:
        if get_worker_info() is not None:
            return
        if is_wanted(loader, record):
            take(loader)
        passed[:] = [loader]
        with contextlib.suppress(OSError):
            _send(settings, passed=record.name)

    def before_training(*_: Any) -> None:
        """The script is about to train, whatever its loaders looked like. So the last one was for that."""
        living = registry.living_loaders()
        wanted = [each for each in living if is_wanted(each, registry.record_of(each))]
        take(next(iter(wanted if settings.get("loader") else passed or wanted or living), None))

    def take(loader: Loader | None) -> NoReturn:
        try:
            registry.ON_ITER.clear()
            guard.remove()
            for (owner, name), function in stock.items():
                setattr(owner, name, function)
            for stream in (sys.stdout, sys.stderr):  # A kill would lose what the script has printed.
                with contextlib.suppress(Exception):
                    stream.flush()
            with contextlib.suppress(FileExistsError):
                Path(settings["folder"], CLAIM).touch(exist_ok=False)
                with reporting_errors(settings, "the comparison"):
                    _compare(settings, loader, passed)
            psutil.Process(settings["pid"]).wait()  # It kills us, unless it has been killed itself.
        finally:
            os._exit(1)

    def guarded(function: Callable[..., Any], is_training: Callable[[], bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def first_stop(*arguments: Any, **keywords: Any) -> Any:
            if get_worker_info() is None and is_training():
                before_training()
            return function(*arguments, **keywords)

        return first_stop

    # A script may update its weights by hand. Before it has a loader, one pass may be a trial of the model,
    # and what it saves may be its data.
    passes = itertools.count()
    rules: dict[tuple[Any, str], Callable[[], bool]] = {(torch, "save"): lambda: bool(passed)}
    for name in ("backward", "grad"):
        rules[torch.autograd, name] = lambda: bool(passed or registry.living_loaders()) or next(passes) > 0
    stock = {place: getattr(*place) for place in rules}
    for place, rule in rules.items():
        setattr(*place, guarded(stock[place], rule))
    registry.ON_ITER[:] = [at_iter]
    guard = register_optimizer_step_pre_hook(before_training)
    install()


@contextlib.contextmanager
def reporting_errors(settings: dict[str, Any], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_foreseen = isinstance(error, BadInput | CheckFailed)
        cause = error.__cause__ if is_foreseen else error
        _send(
            settings,
            end=str(error) if is_foreseen else f"{what} raised the {type(error).__name__} above.",
            is_check=isinstance(error, CheckFailed),
            traceback="".join(traceback.format_exception(cause)) if cause else "",
        )


def _compare(settings: dict[str, Any], loader: Loader | None, passed: list[Loader]) -> None:
    if loader is None:
        last = "".join(f" Its last loader was {registry.record_of(each).name}." for each in passed)
        raise BadInput(f"the script was about to train, and had not made the loader to compare.{last}")
    record, other = registry.record_of(loader), "To compare another, give its name with --loader."
    _send(settings, show=f"Comparing the {record.loader} of {record.dataset} at {record.name}. {other}")
    if record.reason is not None:
        _send(
            settings, show=f"It stays on its own iterator, because {record.reason}. Only fast samples apply."
        )
    several = {"loader": record.name} if len(registry.living_loaders()) > 1 else {}

    def command(flags: dict[str, Any]) -> str:
        return command_line(flags and several | flags, settings.get("command", "..."))

    batches, seconds = settings["limits"]
    for block in Comparison(loader, record.reason is not None, command).run(
        batches, seconds, settings["rounds"]
    ):
        _send(settings, show=block)
    _send(settings, end=None)


def _send(settings: dict[str, Any], **message: Any) -> None:
    with open(Path(settings["folder"], MESSAGES), "ab", buffering=0) as file:
        file.write(json.dumps(message).encode() + b"\n")


def is_for_training(loader: Loader, record: registry.Record) -> bool:
    """Scripts and frameworks often evaluate before they train, or take the training set's mean."""
    variable, line = _uses_named_at(record.source)
    if variable is not None or line is False:
        return bool(variable)
    if shuffles(loader):
        return True
    rivals = (each for each in registry.living_loaders() if shuffles(each))
    if any(False not in _uses_named_at(registry.record_of(each).source) for each in rivals):
        return False
    return line or torch.is_grad_enabled()


def _uses_named_at(source: str) -> tuple[bool | None, bool | None]:
    """Whether a line's variable says training or evaluation, and whether the whole line does."""
    path, _, number = source.rpartition(":")
    line = linecache.getline(path, int(number)).lower().partition("#")[0]
    line = re.sub(r"train\s*=\s*false", "test", line)
    line = re.sub(
        r"\b(shuffle|drop_last)\s*=[^,]*", "", line
    )  # As in `shuffle=not args.eval`, it names no use.
    variable = re.match(r"[^=(]*=", line)
    return _says_training(variable[0]) if variable else None, _says_training(line)


def _says_training(text: str) -> bool | None:
    says_training = "train" in text
    return None if says_training == bool(_EVALUATION.search(text)) else says_training
