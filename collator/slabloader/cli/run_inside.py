"""A process's part in `slabloader run`. slabwatch/boot/sitecustomize.py calls join() after torch's import."""

import contextlib
import json
import multiprocessing.util
import os
import time
from typing import Any

import torch
from torch.utils.data import get_worker_info

from slabloader import messages
from slabloader.cli import no_loader, report_file
from slabloader.cli.one_summary import Relay, Summary
from slabloader.cli.options import command_line
from slabloader.integrations import registry
from slabloader.integrations.closing_report import closing_report
from slabloader.integrations.install import DEFAULTS, install
from slabloader.loader.hooks import Stats
from slabwatch.units import format_time

_OLDEST_TORCH = "2.6"
_REPORT_VERSION = 1
_EVERY_S, _BETWEEN_EPOCHS_S = 1.0, 0.05
_LEAST_PAUSE = 100  # A slow file system is written to so many times more rarely than a write takes.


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
    registry.ON_RECORD[:] = [_Reporter(settings).arrange]
    if settings["watcher"]:
        registry.ON_RECORD.append(lambda: no_loader.cancel(settings["watcher"]))
    install()


class _Reporter:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._path = settings, settings["report"]
        self._arranged: tuple[int, Any] = 0, None
        self._relay: Relay | None = None
        self._written_at = self._took_s = 0.0
        self._has_failed = False
        if self._path is not None and not report_file.is_a_stream(self._path):
            registry.OBSERVERS["report"] = lambda _: self._keep_current

    def arrange(self) -> None:
        """The children of multiprocessing skip atexit, but every process runs these finalizers."""
        pid, finalizer = self._arranged
        if get_worker_info() is not None:
            return
        if pid != os.getpid() or not finalizer.still_active():
            self._arranged = os.getpid(), multiprocessing.util.Finalize(None, self._report, exitpriority=100)
            self._relay = None
        if self._relay is None and messages.rank() is not None and not self._settings["quiet"]:
            self._relay = Relay(self._settings["token"])

    def _keep_current(self, stats: Stats, is_at_the_end: bool) -> None:
        pause = _BETWEEN_EPOCHS_S if is_at_the_end else max(_EVERY_S, _LEAST_PAUSE * self._took_s)
        if (began := time.monotonic()) > self._written_at + pause and not self._has_failed:
            self._write()
            self._written_at, self._took_s = (now := time.monotonic()), now - began

    def _write(self) -> None:
        rows = [
            {"version": _REPORT_VERSION, "pid": os.getpid(), "rank": record.rank or 0, **record.as_dict()}
            for record in registry.records()
        ]
        try:
            report_file.update(self._path, rows)
        except OSError as error:
            self._has_failed = True
            messages.warn(f"The report of process {os.getpid()} could not be written: {error}")

    def _report(self) -> None:
        if self._path is not None:
            self._write()
        if not self._settings["quiet"]:
            with contextlib.suppress(OSError):  # sys.stderr may have been closed or replaced by now.
                os.write(2, self._text(registry.records()).encode(errors="backslashreplace"))

    def _text(self, records: list[registry.Record]) -> str:
        text = closing_report(records, self._command, DEFAULTS.get("loader"))
        if self._relay is None:
            return text
        rank = next((each.rank for each in records if each.rank is not None), 0)
        wait_s = sum(each.stats.wait_s + each.stats.iter_s for each in records)
        if len(found := self._relay.hand_on(Summary(rank, wait_s, text))) < 2:
            return "".join(each.text for each in found)
        slowest, fastest = found[0], found[-1]
        return (
            f"slabloader: Of {len(found)} ranks, rank {slowest.rank} waited longest for data, "
            f"{format_time(slowest.wait_s)}, and rank {fastest.rank} least, {format_time(fastest.wait_s)}.\n"
            f"{slowest.text}"
        )

    def _command(self, flags: dict[str, Any], name: str | None) -> str:
        """`name` is None for the only loader. Flags that were given for all loaders stay so."""
        given = {key: value for key, value in DEFAULTS.items() if key not in ("profile", "trace")}
        if name is not None and (not given or "loader" in given):
            is_same = given and registry.is_named(name, given["loader"])
            given = given if is_same else {"loader": name}
        return command_line(given | flags, self._settings["command"])
