import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.resource_sharer
import os
import threading
from pathlib import Path

import pytest
from torch.multiprocessing.reductions import shared_cache

from tests.leaks import resources, wait_until

# These import large libraries, which would make every later fork slow.
HEAVY = ("tests/frameworks/", "tests/cli/", "tests/collate/", "tests/test_docs")


def _other_threads_sleep():
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state != "S" and int(task.name) != threading.get_native_id():
                return False
    return True


# Unlike glibc's, the allocator of GCC 12's AddressSanitizer does not take its locks around a fork. A child
# hangs in malloc if another thread held one, as a thread does while it ends.
if "ASAN_OPTIONS" in os.environ:
    os.register_at_fork(before=lambda: wait_until(_other_threads_sleep, timeout=0.5))


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: next((at for at, name in enumerate(HEAVY) if item.nodeid.startswith(name)), -1)
    )


@pytest.fixture(scope="session", autouse=True)
def lasting_helpers():
    """Starts what multiprocessing keeps for good, so that no test is blamed for it."""
    multiprocessing.set_start_method("fork", force=True)  # torch, our oracle, needs it for closures
    multiprocessing.forkserver.set_forkserver_preload(["torch"])
    multiprocessing.forkserver.ensure_running()
    read, write = os.pipe()
    os.close(multiprocessing.resource_sharer.DupFd(read).detach())
    os.close(read)
    os.close(write)
    multiprocessing.Value("i", 0, lock=False)  # its heap keeps one arena
    gc.collect()
    gc.freeze()  # keeps the collection after each test quick


@pytest.fixture(autouse=True)
def no_leaks(lasting_helpers):
    before = resources()
    yield

    def clean():
        if resources() <= before:
            return True
        shared_cache.free_dead_references()  # older torches keep a storage that was put on a queue there
        gc.collect()  # a caught exception's traceback may still hold a loader
        return False

    assert wait_until(clean, timeout=5), f"leaked: {sorted(resources() - before)}"
