"""A process's part in `slabloader run`. slabwatch/boot/sitecustomize.py calls join() after torch's import."""

import contextlib
import json
import multiprocessing.util
import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from slabloader import messages
from slabloader.cli import no_loader
from slabloader.integrations import registry
from slabloader.integrations.closing_report import closing_report
from slabloader.integrations.install import DEFAULTS, install

_OLDEST_TORCH = "2.6"
_REPORT_VERSION = 1


def check_torch() -> None:
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(
            f"slabloader needs torch {_OLDEST_TORCH} or later, but this is {torch.__version__}."
        )


def join(text: str) -> None:
    """`text` is the JSON that run.py puts in the environment."""
    check_torch()
    settings = json.loads(text)
    DEFAULTS.update(settings["options"])
    registry.ON_RECORD[:] = [_ReportAtExit(settings["report"], settings["quiet"]).arrange]
    if settings["watcher"]:
        registry.ON_RECORD.append(lambda: no_loader.cancel(settings["watcher"]))
    install()


class _ReportAtExit:
    def __init__(self, path: str | None, is_quiet: bool) -> None:
        self._path, self._is_quiet = path, is_quiet
        self._arranged: tuple[int, Any] = 0, None

    def arrange(self) -> None:
        """The children of multiprocessing skip atexit, but every process runs these finalizers."""
        pid, finalizer = self._arranged
        if (pid != os.getpid() or not finalizer.still_active()) and get_worker_info() is None:
            self._arranged = os.getpid(), multiprocessing.util.Finalize(None, self._report, exitpriority=100)

    def _report(self) -> None:
        records = registry.records()
        if self._path is not None:
            try:
                _append(self._path, records)
            except OSError as error:
                messages.warn(f"The report of process {os.getpid()} could not be written: {error}")
        if not self._is_quiet:
            with contextlib.suppress(OSError):  # sys.stderr may have been closed or replaced by now.
                os.write(2, closing_report(records).encode(errors="backslashreplace"))


def _append(path: str, records: list[registry.Record]) -> None:
    """It takes one write, so that the lines of several processes do not mix."""
    rows = (
        {"version": _REPORT_VERSION, "pid": os.getpid(), "rank": record.rank or 0, **record.as_dict()}
        for record in records
    )
    with open(path, "ab") as file:
        file.write("".join(json.dumps(row, default=repr) + "\n" for row in rows).encode())
