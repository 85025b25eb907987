"""A torch that has renamed what we use. tests/platforms does this for each name by itself."""

import subprocess
import sys
from pathlib import Path

from slabloader.torch_internals import lookup

LOOP = "utils.data._utils.worker._worker_loop"


def check_torches(*torches):
    command = [sys.executable, "-m", "tests.renamed_torch", *map(",".join, torches)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr


def names():
    return sorted(path for path in lookup.NEEDED if not path.endswith("__"))


def test_this_torch_has_every_name():
    assert len(names()) > 30
    assert lookup._missing == {}


def test_without_the_workers_loop_and_without_any_name():
    check_torches([LOOP], names())


SHARES = """
from torch.utils.data import IterableDataset
from slabloader import DataLoader

class Shares(IterableDataset):
    def __iter__(self):
        info = held_since_before()
        return iter(range(info.id, 8, info.num_workers))

assert list(DataLoader(Shares(), None, num_workers=2, multiprocessing_context="fork")) == list(range(8))
"""
BEFORE = """
import functools, torch
from torch.utils.data import get_worker_info as held_since_before
from torch.utils.data._utils import worker
"""


def said_by(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_wrapped_get_worker_info_is_not_missing_and_names_with_other_arguments_are():
    changes = """
torch.utils.data.get_worker_info = worker.get_worker_info = functools.partial(held_since_before)
worker.WorkerInfo = lambda *, something_new: None
worker._generate_state = lambda seed, worker: seed.something_new
"""
    said = said_by("-c", BEFORE + changes + SHARES)
    assert said.count("lacks private names") == 1 and "WorkerInfo" in said and "_generate_state" in said
    assert "_worker_info" not in said and "_worker_loop" not in said
