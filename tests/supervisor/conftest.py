import contextlib
import shutil
import tempfile

import pytest

from slabwatch import cli
from slabwatch.workers import WorkerGroup
from tests.supervisor import targets
from tests.supervisor.programs import Programs


@pytest.fixture
def programs(monkeypatch):
    """Starts programs, with job records of their own, and ends what a failed test leaves."""
    folder = tempfile.mkdtemp(prefix="slabwatch-test-")  # short enough for a socket's path
    monkeypatch.setenv("SLABWATCH_DIR", f"{folder}/jobs")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each of them compiles slabwatch
    started = Programs(folder)
    yield started
    started.end_all()
    shutil.rmtree(folder)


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
