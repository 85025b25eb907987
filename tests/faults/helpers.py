import contextlib
import multiprocessing
import os
import signal
import traceback

import pexpect
import psutil
import pytest
import torch

from tests.leaks import wait_until

FORK = multiprocessing.get_context("fork")


def skip_without_terminals():
    with pexpect.spawn("sh", ["-c", ": </dev/tty"]) as shell:
        if shell.wait():
            pytest.skip("this kernel's pseudo-terminals are incomplete: they have no /dev/tty")


def titled(text, root=None):
    """The descendants of `root`, by default this process, whose title contains `text`."""
    found = []
    for child in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if text in " ".join(child.cmdline()):
                found.append(child)
    return found


def the(text, root=None):
    (process,) = wait_until(lambda: titled(text, root))
    return process


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Trainer:
    """Runs `program(pipe)` in a fork that leads a session of its own, as a job would."""

    def __init__(self, program):
        self.pipe, theirs = FORK.Pipe()
        self._process = FORK.Process(target=self._run, args=(program, theirs))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    @staticmethod
    def _run(program, pipe):
        os.setsid()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            program(pipe)
        except BaseException:
            pipe.send(AssertionError(traceback.format_exc()))
            raise SystemExit(1) from None

    def hear(self):
        if isinstance(message := self.pipe.recv(), AssertionError):
            raise message
        return message

    def signal_everyone(self, signum):
        for process in [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]:
            process.send_signal(signum)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        family = psutil.Process(self.pid).children(recursive=True)
        self._process.kill()
        self._process.join()
        self._process.close()
        self.pipe.close()
        assert wait_until(lambda: all(map(is_gone, family)))
