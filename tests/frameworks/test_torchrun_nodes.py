"""Two nodes on loopback, each with its own slabwatch, which meet only in torchrun's rendezvous."""

import runpy
import signal
import sys

import pytest
import torch

from tests.frameworks.ranks import run_in_ranks
from tests.frameworks.test_torchrun import EXAMPLE
from tests.supervisor.network import private_network
from tests.supervisor.programs import SLABWATCH, job

SIZES = {"epochs": 4, "samples": 384, "save_every": 2}  # six steps in an epoch

FAULTS = {4: ("guest", signal.SIGKILL), 10: ("guest", signal.SIGSTOP), 18: ("host", signal.SIGKILL)}
WAITING = "for the other nodes to restart"

# The example, with faults. Each strikes once, after its step and before that step's checkpoint.
DISTURBED = """
import pathlib, runpy, slabwatch

def progress(step, report=slabwatch.progress):
    report(step)
    node, fault = FAULTS.get(step, (None, None))
    if node == os.environ["SLABWATCH_NAME"] and not os.path.exists(f"struck-{step}"):
        open(f"struck-{step}", "w").close()
        os.kill(os.getpid(), fault)

slabwatch.progress = progress
del sys.argv[0]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    os._exit(end.code)  # on a busy machine, taking torch apart can outlast the timeout
except RuntimeError:
    if restart_count():
        raise
    # As under NCCL with a long timeout: the host does not notice that its peer died, which comes back first.
    with no_heartbeat():
        while WAITING not in pathlib.Path("output").read_text(errors="replace"):
            time.sleep(0.05)
    rest()
"""


@pytest.mark.timeout(300)
def test_both_nodes_come_back_after_a_rank_dies_or_hangs_on_one(programs):
    calm, rough = programs.folder / "calm", programs.folder / "rough"
    calm.mkdir()
    train = runpy.run_path(str(EXAMPLE))["train"]
    run_in_ranks(2, lambda: train(calm, **SIZES))

    faults = {step: (node, int(signum)) for step, (node, signum) in FAULTS.items()}
    script = programs.python(f"FAULTS, WAITING = {faults}, {WAITING!r}", DISTURBED)[1]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    network, runners = private_network(programs), []
    with open(programs.folder / "output", "a") as output:
        for name in ("host", "guest"):
            watch = f"run --name {name} --restarts 8 --heartbeat-timeout 3 --grace 0.2 --"
            meet = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:29500 --rdzv-id run"
            torchrun = f"-m torch.distributed.run {meet} --rdzv-conf is_host={name == 'host'}"
            command = [*SLABWATCH, *watch.split(), sys.executable, *torchrun.split(), script, EXAMPLE, rough]
            runners.append(programs.start(*network, *command, *flags, stdout=output, stderr=output))
    codes = [each.finish(timeout=250).code for each in runners]
    said = (programs.folder / "output").read_text(errors="replace")
    assert codes == [0, 0], said[-5000:]

    assert WAITING in said and len(list(programs.folder.glob("struck-*"))) == len(FAULTS)
    host, guest = ([each["reason"] for each in job(name)["restarts"]] for name in ("host", "guest"))
    assert host[0].startswith("hung") and guest[0] == "exited with code 1"
    assert not any("closed" in reason for reason in guest)
    found, expected = (torch.load(folder / "weights.pt", weights_only=True) for folder in (rough, calm))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
