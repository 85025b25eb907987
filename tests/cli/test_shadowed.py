"""`slabloader run` behind a launcher that puts a sitecustomize of its own first, and calls no other."""

import sys

import pytest

from tests.cli.conftest import QUICK

SCRIPT = """
import {first}, torch

class Rows(list):
    def __getitem__(self, index):
        return 6 // index

say(sys.modules["sitecustomize"].OWNER, len(list(torch.utils.data.DataLoader(Rows(range(40)), 40))))
"""


@pytest.mark.parametrize("first", ["torch", "slabloader"])
def test_it_takes_effect_and_so_does_the_other_file(programs, first):
    (theirs := programs.folder / "theirs").mkdir()
    (theirs / "sitecustomize.py").write_text(QUICK + "OWNER = 'theirs'")
    launcher = ("sh", "-c", 'PYTHONPATH="$0:$PYTHONPATH" exec "$@"', theirs)
    run = (sys.executable, "-m", "slabloader", "run", "--on-error", "skip", "--")
    done = programs.start(*run, *launcher, *programs.python(SCRIPT.format(first=first))).finish(timeout=60)
    assert (done.code, done.out) == (0, "theirs 1\n"), done.err
    assert done.err.count("ran on slabs") == 1
