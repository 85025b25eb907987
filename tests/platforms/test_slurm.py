"""The recipe of docs/long-jobs.md under a real SLURM. It takes minutes, the unit of SLURM's time limits."""

import os
import re
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.frameworks.ranks import run_in_ranks
from tests.platforms.slurm import Cluster
from tests.supervisor.conftest import programs  # noqa: F401
from tests.supervisor.programs import REPOSITORY

EXAMPLE = REPOSITORY / "examples" / "resumable_training.py"
# There is no regular checkpoint, so a job gets anywhere only by saving when it is signalled.
SIZES = {"epochs": 25, "samples": 384, "save_every": 10**6}

# The example, so slow that a run cannot finish before it is ended, except for the third. The second
# ignores the warning. A save takes a while.
PACED = """
import runpy, slabwatch

def progress(step, report=slabwatch.progress):
    report(step)
    if (run := int(os.environ.get("SLURM_RESTART_COUNT", 0))) < 2:
        if run:
            signal.signal(signal.SIGUSR1, lambda *_: None)
        open(f"training-{run}", "w").close()
        time.sleep(2)

def fsync(fd, fsync=os.fsync):
    time.sleep(2)
    fsync(fd)

slabwatch.progress, os.fsync = progress, fsync
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def cluster(programs, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cluster = Cluster(programs)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.mark.timeout(600)
def test_a_job_that_is_warned_and_then_runs_out_of_time_ends_with_the_same_weights(programs, cluster):  # noqa: F811
    folder = programs.folder
    (folder / "calm").mkdir()
    train = runpy.run_path(str(EXAMPLE))["train"]
    run_in_ranks(2, lambda: train(folder / "calm", **SIZES))

    (folder / "examples").symlink_to(EXAMPLE.parent)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    script = [programs.python(PACED)[1], EXAMPLE, "rough", *flags]
    job = cluster.ask("sbatch", "--parsable", "examples/train.sbatch", *script)

    def said():
        path = folder / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for(condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert time.monotonic() < deadline and cluster.state(job) != "FAILED", said() + cluster.logs()
            time.sleep(0.5)

    def limit(minutes):
        cluster.ask("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")

    # The limit comes near only once the ranks train, however long they took to start.
    wait_for((folder / "training-0").exists)
    limit(5)
    wait_for(lambda: "saved step" in said())
    limit(240)
    wait_for((folder / "training-1").exists)  # the hook has queued it again
    limit(1)
    wait_for(lambda: cluster.state(job) == "TIMEOUT")
    cluster.ask("scontrol", "requeuehold", job)
    limit(240)
    cluster.ask("scontrol", "release", job)
    wait_for(lambda: cluster.state(job) == "COMPLETED")

    events = programs.events(f"logs/{job}")
    ends = [(each["state"], each.get("after_warning")) for each in events if each["event"] == "end"]
    assert ends == [("stopped", True), ("stopped", None), ("finished", None)], said()
    assert not {"restart", "kill", "hang"} & {each["event"] for each in events}
    starts = [int(step) for step in re.findall(r"rank 0 \(pid \d+\) starts after step (\d+)", said())]
    assert 0 == starts[0] < starts[1] < starts[2], said()
    found, expected = (
        torch.load(folder / run / "weights.pt", weights_only=True) for run in ("rough", "calm")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
