"""A process's part in `compare -- COMMAND`. boot/sitecustomize.py calls join() once torch is imported.

At the training loader's iter(), one process compares and the others stand still. None returns to the script.
"""

import contextlib
import functools
import json
import linecache
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

from slabloader.cli.compare_command import CLAIM, MESSAGES
from slabloader.cli.comparison import WORTHWHILE, YOURS, Comparison, Loader, generators_of
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.run_inside import check_torch
from slabloader.integrations import registry
from slabloader.integrations.closing_report import short_source
from slabloader.integrations.install import install
from slabloader.torch_internals import StockLoader

_ON_SLABS = "loader on slabs"
_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation|test)(set|loader|data)?(?![a-z])")


def join(text: str) -> None:
    """`text` is the JSON that compare_command.py puts in the environment."""
    check_torch()
    registry.ON_ITER[:] = [functools.partial(_at_iter, json.loads(text))]
    install()


def _at_iter(settings: dict[str, Any], loader: Loader, record: registry.Record) -> None:
    if get_worker_info() is not None:
        return
    folder, line = Path(settings["folder"]), settings["line"]
    if not (_is_for_training(loader, record) if line is None else _is_at(record.source, *line)):
        with contextlib.suppress(OSError):
            _send(folder, passed=short_source(record.source))
        return
    try:
        registry.ON_ITER.clear()
        for stream in (sys.stdout, sys.stderr):  # a kill would lose what the script has printed
            with contextlib.suppress(Exception):
                stream.flush()
        with contextlib.suppress(FileExistsError):
            (folder / CLAIM).touch(exist_ok=False)
            _compare(folder, settings, loader, record)
        psutil.Process(settings["pid"]).wait()  # it kills us, unless it has been killed itself
    finally:
        os._exit(1)


def _is_at(source: str, file: str, line: int) -> bool:
    path, _, number = source.rpartition(":")
    is_file = f"{os.sep}{path}".endswith(f"{os.sep}{file}") or os.path.abspath(file) == os.path.abspath(path)
    return int(number) == line and (not file or is_file)


def _is_for_training(loader: Loader, record: registry.Record) -> bool:
    """Scripts and frameworks often evaluate before they train, or take the training set's mean."""
    variable, line = _uses_named_at(record.source)
    if variable is not None or line is False:
        return bool(variable)
    if _shuffles(loader):
        return True
    rivals = (each for each in registry.living_loaders() if _shuffles(each))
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


def _shuffles(loader: Loader) -> bool:
    """As far as the names of its samplers tell, which frameworks nest."""
    samplers = [vars(loader).get("sampler"), vars(loader).get("batch_sampler")]
    for sampler in samplers:
        if getattr(sampler, "shuffle", None) is True or "Random" in type(sampler).__name__:
            return True
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
        samplers += [each for each in inner if each is not None and len(samplers) < 16]
    return False


def _compare(folder: Path, settings: dict[str, Any], loader: Loader, record: registry.Record) -> None:
    what = f"{record.loader} of {record.dataset} at {short_source(record.source)}"
    states = [(generator, generator.get_state()) for generator in generators_of(loader)]

    def copy_as(kind: type[Loader]) -> Loader:
        """What lies under a subclass's own __iter__, which is the part that `run` replaces."""
        for generator, state in states:
            generator.set_state(state)
        copy = object.__new__(kind)
        vars(copy).update(vars(loader), _iterator=None, _own_runtime=None)
        return copy

    makers = {YOURS: lambda: copy_as(StockLoader), _ON_SLABS: lambda: copy_as(DataLoader)}
    try:
        if record.reason is not None:
            raise BadInput(
                f"the {what} stays on torch, so there is nothing to compare: {record.reason}. "
                "To compare another, give its line with --loader."
            )
        _send(folder, show=f"Comparing the {what}. To compare another, give its line with --loader.")
        install(on_error="raise")  # whatever the script has asked for, since torch skips nothing
        batches, seconds = settings["limits"]
        comparison = Comparison(makers, _whether_to_run, record.takes_options)
        for block in comparison.run(batches, seconds, settings["rounds"]):
            _send(folder, show=block)
    except Exception as error:
        is_foreseen = isinstance(error, BadInput | CheckFailed)
        cause = error.__cause__ if is_foreseen else error
        _send(
            folder,
            end=str(error) if is_foreseen else f"the comparison raised the {type(error).__name__} above.",
            is_check=isinstance(error, CheckFailed),
            traceback="".join(traceback.format_exception(cause)) if cause else "",
        )
    else:
        _send(folder, end=None)


def _whether_to_run(speed_ups: dict[str, float]) -> str:
    if speed_ups[_ON_SLABS] < WORTHWHILE:
        return "Changing the loader alone gains no speed here."
    return f"Put `slabloader run` before your command: it loads {speed_ups[_ON_SLABS]:.1f}x as fast."


def _send(folder: Path, **message: Any) -> None:
    with open(folder / MESSAGES, "ab", buffering=0) as file:
        file.write(json.dumps(message).encode() + b"\n")
