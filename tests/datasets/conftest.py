import multiprocessing
import uuid

import pytest


@pytest.fixture
def key():
    return f"test {uuid.uuid4()}"


@pytest.fixture
def start():
    """Forks `target(pipe)`, and returns the process with the pipe's other end. All are killed afterwards.

    A process forked before a cache exists inherits nothing of it, so it stands for a separately started rank.
    """
    context, started = multiprocessing.get_context("fork"), []

    def run(target):
        ours, theirs = context.Pipe()
        process = context.Process(target=target, args=(theirs,))
        process.start()
        theirs.close()
        started.append((process, ours))
        return process, ours

    yield run
    for process, _ in started:
        process.kill()
    for process, pipe in started:
        process.join()
        process.close()
        pipe.close()
