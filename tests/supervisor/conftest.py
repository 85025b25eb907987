import contextlib
import os
import shutil
import signal
import tempfile

import pytest

from slabwatch import cli
from slabwatch.workers import WorkerGroup
from tests.supervisor import targets
from tests.supervisor.programs import REPOSITORY, Programs


@pytest.fixture
def programs(monkeypatch):
    """Starts programs, with job records of their own, and ends what a failed test leaves."""
    folder = tempfile.mkdtemp(prefix="slabwatch-test-")  # short enough for a socket's path
    monkeypatch.setenv("SLABWATCH_DIR", f"{folder}/jobs")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each of them compiles slabwatch
    # Under nohup or after a shell's `&` these are ignored. Programs would inherit that, but not a handler.
    inherited = signal.SIGINT, signal.SIGQUIT, signal.SIGHUP
    ignored = [each for each in inherited if signal.getsignal(each) == signal.SIG_IGN]
    for each in ignored:
        signal.signal(each, lambda *_: None)
    started = Programs(folder)
    yield started
    started.end_all()
    shutil.rmtree(folder)
    for each in ignored:
        signal.signal(each, signal.SIG_IGN)


@pytest.fixture
def quick_imports(monkeypatch):
    """For tests whose programs import torch, and do not depend on when garbage is collected."""
    folders = os.environ.get("PYTHONPATH"), str(REPOSITORY / "tests" / "quick_imports")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, folders)))


@pytest.fixture
def ask(programs, capsys):
    def ask(*words):
        return cli.main(words), *capsys.readouterr()

    return ask


@pytest.fixture
def start():
    with contextlib.ExitStack() as groups:

        def start(count=1, method="fork", target=targets.serve, **options):
            group = WorkerGroup(target, count, start_method=method, title="test", **options)
            groups.callback(group.close)
            return group

        yield start
