"""`slabloader run` reaches every rank, whatever starts it, and a notebook's kernel."""

import json
import socket
import sys

import pytest

pytestmark = pytest.mark.timeout(600)

TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
ACCELERATE = "-m accelerate.commands.accelerate_cli launch --multi_gpu --num_processes 2"
IN_A_FILE = "--rdzv_backend c10d --rdzv_conf store_type=file"


@pytest.fixture
def unused_port():
    """accelerate tries its port to see if it is taken. This one is ours, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    ("script", "argument", "launcher"),
    [
        ("in_ranks.py", "torchrun", f"{TORCHRUN} {IN_A_FILE}"),
        ("in_ranks.py", "accelerate", f"{ACCELERATE} {IN_A_FILE} --main_process_port {{port}}"),
        ("in_ranks.py", "spawn", ""),
        ("with_lightning.py", "ddp", ""),
    ],
    ids=["torchrun", "accelerate launch", "mp.spawn", "Lightning"],
)
def test_both_ranks_run_on_slabs(compare, unused_port, script, argument, launcher):
    in_slabs, loaders = compare(script, argument, launcher=launcher.format(port=unused_port).split())
    assert in_slabs == [{"ddp": True}] * 2
    assert all(loader["accelerated"] and loader["batches"] for loader in loaders)
    processes = {(loader["rank"], loader["pid"]) for loader in loaders}
    assert sorted(rank for rank, _ in processes) == [0, 1]


NOTEBOOK = """
import json, sys
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(kernel_name="python3")

def show(message):
    if message["msg_type"] == "error" or message["content"].get("name") == "stdout":
        print(message["content"].get("text") or message["content"]["evalue"], end="")

try:
    for cell in json.loads(sys.argv[1]):
        client.execute_interactive(cell, output_hook=show, timeout=200)
finally:
    manager.shutdown_kernel()
"""
CELLS = """
import json, torch
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return index + torch.rand(())
loader = torch.utils.data.DataLoader(Rows(), 2, shuffle=True, num_workers=2)
def epoch():
    torch.manual_seed(0)
    return [batch.tolist() for batch in loader]
first = epoch()
---
import slabloader
before = slabloader.report()
slabloader.uninstall()
stock = epoch()
slabloader.install()
---
print(json.dumps([first, stock, epoch(), before, slabloader.report()]))
"""


def test_a_notebook(programs):
    notebook = (*programs.python(NOTEBOOK, name="notebook"), json.dumps(CELLS.split("---")))
    ended = programs.start(sys.executable, "-m", "slabloader", "run", "--", *notebook).finish(timeout=280)
    assert ended.code == 0, ended.err
    under_run, stock, installed, (before,), (after,) = json.loads(ended.out)
    assert under_run == stock == installed
    assert [(each["accelerated"], each["batches"]) for each in (before, after)] == [(True, 4), (True, 8)]
