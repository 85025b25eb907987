"""The ranks' vote on stopping."""

import runpy
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import slabwatch
from tests.frameworks.ranks import in_ranks, run_in_ranks
from tests.frameworks.test_torchrun import EXAMPLE, TORCHRUN, Lockstep
from tests.supervisor.programs import job


@pytest.mark.parametrize("warned_at", [1, 700])
@in_ranks(3)
def test_every_rank_stops_at_the_same_step_and_quick_steps_share_a_vote(warned_at):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as vote:
        for step in range(1000):
            if (dist.get_rank(), step) == (1, warned_at):
                signal.raise_signal(signal.SIGUSR1)
            if slabwatch.should_stop():
                break
        assert slabwatch.should_stop()
    dist.all_gather_object(steps := [None] * 3, step)
    assert steps == [step] * 3 and warned_at <= step <= warned_at + min(warned_at, 64)
    assert vote.call_count < 100


@in_ranks(2)
def test_slow_steps_each_have_a_vote():
    with mock.patch("slabwatch.preemption.LONGEST_PERIOD_S", 0.01):
        for step in range(8):
            if (dist.get_rank(), step) == (0, 5):
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.01)
            assert slabwatch.should_stop() == (step >= 5)


@in_ranks(2)
def test_a_vote_waits_as_long_as_the_jobs_own_collectives():
    dist.distributed_c10d._set_pg_timeout(timedelta(hours=4))
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        assert not slabwatch.should_stop()
    assert new_group.call_args.kwargs["timeout"] == timedelta(hours=4)


@pytest.mark.timeout(240)
def test_the_example_saves_on_the_warning_and_goes_on_to_the_same_weights(programs):
    sizes = {"epochs": 15, "samples": 384, "save_every": 1}
    calm, rough = programs.folder / "calm", programs.folder / "rough"
    calm.mkdir()
    train = runpy.run_path(str(EXAMPLE))["train"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    with Lockstep() as output:
        with open(output.write_end) as stdout:
            runner = programs.run(
                "--name train --restarts 1", [*TORCHRUN, EXAMPLE, rough, *flags], stdout=stdout
            )
        output.read_until("saved step 2,")
        runner.signal(signal.SIGUSR1)
        output.read_until()
    assert (runner.finish().code, job()["state"], job()["restarts"]) == (75, "stopped", []), runner.err
    assert not (rough / "weights.pt").exists()

    run_in_ranks(2, lambda: [train(folder, **sizes | {"save_every": 1000}) for folder in (calm, rough)])
    found, expected = (torch.load(folder / "weights.pt", weights_only=True) for folder in (rough, calm))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
