"""The checks as a whole: where they run, how they are turned off, and that they change nothing."""

import random
import subprocess
import sys

import pytest
import torch

import slabloader
from slabloader.loader.checks.base import TO_TURN_OFF
from slabloader.torch_internals import StockLoader
from tests.checks.helpers import Rows, Stream

SCRIPT = """
import torch

class Whole(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(40))

loader = torch.utils.data.DataLoader(Whole(), 4, num_workers=2)
print(len([*loader, *loader]))
"""


def noisy():
    return Rows(lambda rows, _: rows.rng.random() + random.random(), rng=random.Random(0))


def test_a_script_under_slabloader_run_is_warned_once(tmp_path, said):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "slabloader", "run", script]
    ended = subprocess.run(command, capture_output=True, text=True, check=True, timeout=100)
    assert ended.stdout == "40\n"
    assert ended.stderr.count(TO_TURN_OFF) == ended.stderr.count("train.py:5) gives every worker") == 1


@pytest.mark.parametrize("setting", ["0", " Off\n"])
def test_they_can_be_turned_off(warnings_of, monkeypatch, setting):
    monkeypatch.setenv("SLABLOADER_CHECKS", setting)
    assert warnings_of(noisy()) == warnings_of(Stream(lambda *_: range(40))) == []


def test_a_warning_changes_no_batch_and_no_draw(said):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(noisy(), 4, shuffle=True, num_workers=2)
        return torch.cat([*loader, *loader, torch.rand(1)])

    assert torch.equal(run(slabloader.DataLoader), run(StockLoader))
    assert len(said()) == 1


def test_a_loader_that_is_made_anew_for_each_epoch_warns_once(warnings_of):
    class Other(Rows):
        pass

    assert [len(warnings_of(noisy(), epochs=1)) for _ in range(2)] == [1, 1]
    assert len(warnings_of(Other(**vars(noisy())), epochs=1)) == 2
