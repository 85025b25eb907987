"""Programs filter torch's warnings and search its errors by their words, so ours hold those too."""

import re
import warnings

import pytest
import torch
from torch.utils.data import IterableDataset

import slabloader
from tests.loader import datasets
from tests.loader.helpers import TorchLoader, with_and_without_workers


class Overlong(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(2))


def first_warning(loader):
    len(loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader)
    return next(each for each in caught if each.category is UserWarning)


@with_and_without_workers
def test_a_stream_that_is_longer_than_it_said(workers):
    stream = Overlong()
    theirs, ours = (
        str(first_warning(kind(stream, None, num_workers=workers)).message).partition(" caused by")[0]
        for kind in (TorchLoader, slabloader.DataLoader)
    )
    assert ours == theirs


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch would pin for a GPU that is not there")
def test_the_deprecated_pin_memory_device():
    theirs, ours = (
        re.split("as the device", str(first_warning(loader).message))[0]
        for kind in (TorchLoader, slabloader.DataLoader)
        for loader in [kind(range(2), pin_memory=True, pin_memory_device="cuda")]
    )
    if not theirs.startswith("pin_memory_device"):
        pytest.skip("this torch has not deprecated it")
    assert ours == theirs


@pytest.mark.parametrize(
    ("act", "fate"),
    [
        (datasets.segfault, "is killed by signal: Segmentation fault"),
        (datasets.kill, "is killed by signal: Killed"),
        (datasets.exit_at_once, "exited unexpectedly with exit code 3"),
    ],
)
def test_a_workers_death(act, fate):
    iterator = iter(slabloader.DataLoader(range(1), num_workers=1, collate_fn=lambda _: act(), max_retries=0))
    with pytest.raises(RuntimeError) as caught:
        next(iterator)
    (pid,) = re.findall(r"worker process 0 \(pid (\d+)\)", str(caught.value))
    assert f"DataLoader worker (pid {pid}) {fate}" in str(caught.value)
    assert f"DataLoader worker (pid(s) {pid}) exited unexpectedly" in str(caught.value)
