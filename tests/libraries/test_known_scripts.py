"""Unedited scripts of the usual kinds train to the same weights under `slabloader run`, on fast samples."""

import json
import math
import pickle
import sys

import numpy as np
import pytest
import torch
from torchvision import datasets

from tests.libraries import known
from tests.libraries.conftest import SCRIPTS

# The made-up archive cannot have the checksums of the real one.
WITHOUT_CHECKSUMS = """
import runpy, sys, torchvision
torchvision.datasets.cifar.check_integrity = lambda *_: True
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def train_both_ways(programs, tmp_path):
    def train(script, *launcher):
        """Returns the closing report."""
        run = sys.executable, "-m", "slabloader", "run", "--report", tmp_path / "report.jsonl", "--"
        command = sys.executable, *launcher, SCRIPTS / script, tmp_path
        for program in (
            programs.start(*command, tmp_path / "stock.pt"),
            programs.start(*run, *command, tmp_path / "ours.pt"),
        ):
            ended = program.finish(timeout=200)
            assert ended.code == 0, ended.err
        stock, ours = (torch.load(tmp_path / name) for name in ("stock.pt", "ours.pt"))
        assert ours["losses"] == stock["losses"] and all(map(math.isfinite, ours["losses"]))
        assert [
            name for name, value in stock["weights"].items() if not ours["weights"][name].equal(value)
        ] == []
        loaders = map(json.loads, (tmp_path / "report.jsonl").read_text().splitlines())
        assert [{step["fast"] for step in loader["fast_samples"]} for loader in loaders] == [{True}, {True}]
        return ended.err

    return train


def test_imagenet(train_both_ways, tmp_path):
    for name, count in {"train": 8, "val": 3}.items():
        (tmp_path / name).mkdir()
        known.write_folder(tmp_path / name, count)
    report = train_both_ways("usual_imagenet.py")
    for steps in ("RandomResizedCrop, RandomHorizontalFlip", "Resize, CenterCrop"):
        assert f"Fast: ImageFolder, {steps}, ToTensor, Normalize, JPEG decoding." in report


def test_cifar(train_both_ways, tmp_path):
    kind, rng = datasets.CIFAR10, np.random.default_rng(0)
    (root := tmp_path / kind.base_folder).mkdir()
    (root / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list("abcdefghij")}))
    for name, _ in kind.train_list + kind.test_list:
        part = {
            "data": rng.integers(0, 256, (20, 3072), np.uint8),
            "labels": rng.integers(0, 10, 20).tolist(),
        }
        (root / name).write_bytes(pickle.dumps(part))
    report = train_both_ways("usual_cifar.py", "-c", WITHOUT_CHECKSUMS)
    assert "Fast: CIFAR10, RandomCrop, RandomHorizontalFlip, ToTensor, Normalize." in report
