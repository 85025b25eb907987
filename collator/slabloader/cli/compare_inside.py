"""A process's part in `compare`. slabwatch/boot/sitecustomize.py calls join() once torch is imported.

At the training loader's iter(), one process compares and the others stand still. None returns to the script.
"""

import contextlib
import json
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import get_worker_info

from slabloader.cli.compare_command import CLAIM, MESSAGES
from slabloader.cli.comparison import Comparison, Loader
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.run_inside import check_torch
from slabloader.integrations import registry
from slabloader.integrations.closing_report import short_source
from slabloader.integrations.evaluation import shuffles
from slabloader.integrations.install import install

_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation|test)(set|loader|data)?(?![a-z])")


def join(text: str) -> None:
    """`text` is the JSON that compare.py puts in the environment."""
    check_torch()
    settings = json.loads(text)
    line = settings["line"]
    compare_at_iter(settings, (lambda _, record: _is_at(record.source, *line)) if line else is_for_training)


def compare_at_iter(settings: dict[str, Any], is_wanted: Callable[[Loader, registry.Record], bool]) -> None:
    def at_iter(loader: Loader, record: registry.Record) -> None:
        if get_worker_info() is not None:
            return
        if not is_wanted(loader, record):
            with contextlib.suppress(OSError):
                _send(settings, passed=short_source(record.source))
            return
        try:
            registry.ON_ITER.clear()
            for stream in (sys.stdout, sys.stderr):  # A kill would lose what the script has printed.
                with contextlib.suppress(Exception):
                    stream.flush()
            with contextlib.suppress(FileExistsError):
                Path(settings["folder"], CLAIM).touch(exist_ok=False)
                with reporting_errors(settings, "the comparison"):
                    _compare(settings, loader, record)
            psutil.Process(settings["pid"]).wait()  # It kills us, unless it has been killed itself.
        finally:
            os._exit(1)

    registry.ON_ITER[:] = [at_iter]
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


def _compare(settings: dict[str, Any], loader: Loader, record: registry.Record) -> None:
    what = f"{record.loader} of {record.dataset} at {short_source(record.source)}"
    other = "To compare another, give its line with --loader."
    if record.reason is not None:
        raise BadInput(f"the {what} stays on torch, so there is nothing to compare: {record.reason}. {other}")
    _send(settings, show=f"Comparing the {what}. {other}")
    install(on_error="raise")  # Torch skips nothing, whatever the script has asked for.
    batches, seconds = settings["limits"]
    for block in Comparison(loader, record.takes_options).run(batches, seconds, settings["rounds"]):
        _send(settings, show=block)
    _send(settings, end=None)


def _send(settings: dict[str, Any], **message: Any) -> None:
    with open(Path(settings["folder"], MESSAGES), "ab", buffering=0) as file:
        file.write(json.dumps(message).encode() + b"\n")


def _is_at(source: str, file: str, line: int) -> bool:
    path, _, number = source.rpartition(":")
    is_file = f"{os.sep}{path}".endswith(f"{os.sep}{file}") or os.path.abspath(file) == os.path.abspath(path)
    return int(number) == line and (not file or is_file)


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
    variable = re.match(r"[^=(]*=", line)
    return _says_training(variable[0]) if variable else None, _says_training(line)


def _says_training(text: str) -> bool | None:
    says_training = "train" in text
    return None if says_training == bool(_EVALUATION.search(text)) else says_training
