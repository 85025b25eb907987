"""A process's part in `slabloader run`. slabwatch/boot/sitecustomize.py calls join() after torch's import."""

import contextlib
import json
import multiprocessing.util
import os
import threading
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
from slabloader.integrations.install import DEFAULTS, install, write_trace
from slabloader.loader.hooks import Stats
from slabloader.system.threads import with_signals_blocked
from slabwatch.units import format_time

_OLDEST_TORCH = "2.6"
_REPORT_VERSION = 1
_EVERY_S = 1.0
_LEAST_PAUSE = 50  # A slow file system is written to so many times more rarely than a write takes.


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
        self._has_failed, self._lock = False, threading.RLock()
        self._keeps_current = self._path is not None and not report_file.is_a_stream(self._path)
        if self._keeps_current:
            registry.OBSERVERS["report"] = lambda _: self._at_an_epochs_end

    def arrange(self) -> None:
        """The children of multiprocessing skip atexit, but every process runs these finalizers."""
        pid, finalizer = self._arranged
        if get_worker_info() is not None:
            return
        if pid != os.getpid() or not finalizer.still_active():
            self._arranged = os.getpid(), multiprocessing.util.Finalize(None, self._report, exitpriority=100)
            self._relay, self._lock = None, threading.RLock()
            if pid != os.getpid() and (self._keeps_current or "trace" in DEFAULTS):
                with_signals_blocked(
                    threading.Thread(None, self._tick, "slabloader report", daemon=True).start
                )
        if self._relay is None and messages.rank() is not None and not self._settings["quiet"]:
            self._relay = Relay(self._settings["token"])

    def _tick(self) -> None:
        """A job that hangs makes no call of ours, so a thread writes its last figures."""
        written = None
        while True:
            time.sleep(_EVERY_S)
            write_trace()
            batches = sum(record.stats.batches for record in registry.records())
            with contextlib.suppress(RuntimeError):  # The trainer has changed a table meanwhile.
                if batches != written and self._keep_current():
                    written = batches

    def _at_an_epochs_end(self, stats: Stats, is_at_the_end: bool) -> None:
        if is_at_the_end:
            self._keep_current()

    def _keep_current(self) -> bool:
        with self._lock:
            if (
                (began := time.monotonic()) < self._written_at + _LEAST_PAUSE * self._took_s
                or self._has_failed
                or not self._keeps_current
            ):
                return False
            self._write()
            self._written_at, self._took_s = (now := time.monotonic()), now - began
            return True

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
            with self._lock:
                self._write()
                self._keeps_current = False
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
        """`name` is given where the flags are for one loader. Flags that all had, all keep."""
        given = {key: value for key, value in DEFAULTS.items() if key not in ("profile", "trace")}
        chosen = given.pop("loader", None)
        if name is not None and (not given or (chosen and registry.is_named(name, chosen))):
            given["loader"] = name
        if given.get("seeding") == "torch":
            del given["seeding"]
        return command_line(given | flags, self._settings["command"])
