import fcntl
import os
import re
import runpy
import select
import signal
import sys

import pytest
import torch

from slabloader import Collator, DataLoader
from tests.frameworks.data import Augmented, seed_all
from tests.frameworks.ranks import in_ranks, run_in_ranks
from tests.supervisor.programs import REPOSITORY, job

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
EXAMPLE = REPOSITORY / "examples" / "resumable_training.py"


@pytest.mark.parametrize("workers", [0, 2])
@in_ranks(1)
def test_a_model_ends_with_torchs_weights(workers):
    def train(kind, **arguments):
        seed_all(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        loader = kind(Augmented(50), batch_size=8, shuffle=True, num_workers=workers, **arguments)
        for _ in range(3):
            for batch in loader:
                model.zero_grad()
                (model(batch["x"])[:, 0] - batch["index"] / 50).square().mean().backward()
                for weights in model.parameters():
                    weights.data -= 0.1 * weights.grad
        return [weights.tolist() for weights in model.parameters()]

    expected = train(torch.utils.data.DataLoader)
    assert train(DataLoader) == expected
    assert train(torch.utils.data.DataLoader, collate_fn=Collator()) == expected


class Lockstep:
    """A stdout that holds one write. So the job cannot run more than two lines ahead of its reader."""

    def __init__(self):
        self.read_end, self.write_end = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
        fcntl.fcntl(self.write_end, fcntl.F_SETPIPE_SZ, 1)
        self.pids, self.starts = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.read_end)

    def read_until(self, wanted=None):
        """Or, with None, until every process of the job has ended."""
        while True:
            assert select.select([self.read_end], [], [], 60)[0], "the job says nothing"
            text = os.read(self.read_end, select.PIPE_BUF).decode()
            if started := re.match(r"rank (\d) \(pid (\d+)\) starts after step (\d+)", text):
                rank, self.pids[rank], step = map(int, started.groups())
                self.starts += [step] if rank == 0 else []
            if not text or (wanted and text.startswith(wanted)):
                assert text or not wanted, f"the job ended before {wanted!r}"
                return


@pytest.mark.timeout(240)
def test_the_example_survives_a_killed_rank_and_a_hung_one(programs):
    sizes = {"epochs": 4, "samples": 384, "save_every": 2}  # six steps in an epoch
    sizes["save_timeout"] = "3"  # the stopped rank may still be inside a save
    calm, rough = programs.folder / "calm", programs.folder / "rough"
    calm.mkdir()
    train = runpy.run_path(str(EXAMPLE))["train"]
    run_in_ranks(2, lambda: train(calm, **sizes))

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    with Lockstep() as output:
        with open(output.write_end) as stdout, open(programs.folder / "stderr", "w") as stderr:
            watch = "--name train --restarts 5 --heartbeat-timeout 3 --grace 0.2"
            running = programs.run(watch, [*TORCHRUN, EXAMPLE, rough, *flags], stdout=stdout, stderr=stderr)
        output.read_until("saved step 4,")
        os.kill(output.pids[1], signal.SIGKILL)
        output.read_until("saved step 14,")
        os.kill(output.pids[1], signal.SIGSTOP)
        output.read_until()
    said = (programs.folder / "stderr").read_text()
    assert running.finish().code == 0, said

    crash, hang, *_ = (restart["reason"] for restart in job()["restarts"])
    assert "code 1" in crash
    assert "heartbeat" in hang
    assert EXAMPLE.name in said.partition("the job hangs")[2]  # in the stacks
    assert output.starts[0] == 0
    assert 4 <= output.starts[1] < 14 <= output.starts[2] < 24
    found, expected = (torch.load(folder / "weights.pt", weights_only=True) for folder in (rough, calm))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
