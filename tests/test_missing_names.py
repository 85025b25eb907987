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
