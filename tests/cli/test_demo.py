import gzip
import os

import numpy as np
import pytest
import torch

from slabloader import Collator, DataLoader
from slabloader.cli import demo, mnist
from slabloader.cli.epochs import Timing
from tests.cli.conftest import write_set


@pytest.mark.skipif(not mnist.DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_on_the_real_fashion_mnist_every_loader_gives_torchs_batches():
    data = mnist.load()
    raw = gzip.decompress((mnist.DEBIAN_FOLDER / "train-images-idx3-ubyte.gz").read_bytes())
    assert data.images.shape == (60_000, 28, 28, 1) and data.images.tobytes() == raw[16:]
    assert np.bincount(data.labels).tolist() == [6000] * 10

    def epoch(kind, dataset, **options):
        torch.manual_seed(7)
        return list(kind(dataset, batch_size=10_000, shuffle=True, num_workers=2, **options))

    def check(batches):
        assert [type(batch) for batch in batches] == [list] * 6
        for batch, wanted in zip(batches, expected, strict=True):
            assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(batch, wanted, strict=True))

    dataset = mnist.Transformed(data.images, data.labels)
    expected = epoch(torch.utils.data.DataLoader, dataset)
    check(epoch(torch.utils.data.DataLoader, dataset, collate_fn=Collator()))
    check(epoch(DataLoader, dataset))
    check(epoch(DataLoader, data.fused()))


def test_the_demo_reads_a_folder_and_shows_its_name_as_text(command, tmp_path):
    write_set(folder := tmp_path / "[bold]x\x1b[2J")
    result = command("demo", "--data", folder)
    assert result.code == 0
    assert "12 images of 5x4" in result.out and "[bold]x\\x1b[2J" in result.out
    assert result.out.count("stock torch") == 3 and "with Convert" in result.out
    assert "exactly torch's batches" in result.out


def test_without_data_the_demo_generates_some_and_says_so(command, monkeypatch, tmp_path):
    monkeypatch.setattr(mnist, "DEBIAN_FOLDER", tmp_path / "absent")
    data = mnist.load()
    assert data.images.shape == (60_000, 28, 28, 1)
    monkeypatch.setattr(mnist, "load", lambda path: data.first(20))
    monkeypatch.setattr(demo, "time_epoch", lambda loader: Timing(1.0, 1.0))
    result = command("demo")
    assert result.code == 0 and "the data is generated: 20 images of 28x28" in result.out


def test_the_demo_fails_if_a_batch_differs(command, monkeypatch, tmp_path):
    write_set(tmp_path)
    monkeypatch.setattr(mnist.Mnist, "fused", lambda data: mnist.Transformed(data.images, data.labels + 1))
    monkeypatch.setattr(demo, "time_epoch", lambda loader: Timing(1.0, 1.0))
    monkeypatch.setattr(demo, "usable_cpus", lambda: 0)
    result = command("demo", "--data", ".")
    assert result.code == 1 and "Convert differs from torch: in batch 0, batch[1]" in result.err


def test_a_folder_without_data_is_refused_and_not_replaced(command):
    result = command("demo", "--data", ".")
    assert (result.code, result.out) == (2, "") and "no pair of IDX files" in result.err


@pytest.mark.parametrize("words", [(), ("dmeo",), ("compare", "a.py:f", "--rounds", "0")])
def test_wrong_usage(command, words):
    result = command(*words)
    assert result.code == 2 and result.err.startswith("usage: slabloader")


def test_a_closed_pipe_ends_the_command_quietly(command, monkeypatch):
    read, write = os.pipe()
    os.close(read)
    with open(write, "w") as closed, monkeypatch.context() as patch:  # To close it flushes, as an exit does.
        patch.setattr("sys.stdout", closed)
        result = command("doctor")
    assert (result.code, result.err) == (141, "")
