"""LitData's loader has its own iterator, which beats all the same."""

import importlib.util
import sys

import pytest

from tests.supervisor.conftest import programs  # noqa: F401
from tests.supervisor.programs import job

SCRIPT = """
import litdata
from litdata.streaming.cache import Cache

cache = Cache("data", chunk_size=4)
for index in range(16):
    cache[index] = index
cache.done()
cache.merge()
loader = litdata.StreamingDataLoader(litdata.StreamingDataset("data"), batch_size=2)
for batch in loader:
    say(*batch.tolist(), loader.state_dict()["num_samples_yielded"])
    time.sleep(0.5)  # the whole epoch takes longer than the timeout
rest()
"""


@pytest.mark.skipif(not importlib.util.find_spec("litdata"), reason="needs litdata")
def test_a_healthy_epoch_is_left_alone_and_a_hang_after_it_is_noticed(programs, monkeypatch):  # noqa: F811
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")  # which would ask PyPI
    command = [sys.executable, "-m", "slabloader", "run", programs.python(SCRIPT)[1]]
    done = programs.run("--name train --heartbeat-timeout 2 --grace 0", command).finish(timeout=100)
    assert done.out.splitlines() == [f"{at} {at + 1} {at + 2}" for at in range(0, 16, 2)], done.err
    assert (done.code, job()["state"]) == (124, "hung")
