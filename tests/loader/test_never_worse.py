"""What arrives from a worker can be used as torch's can, in the drop-in, the plug-in and under install()."""

import bdb
import multiprocessing
import os
import signal

import numpy as np
import psutil
import pytest
import torch

import slabloader
from slabloader.torch_internals import StockLoader
from tests.leaks import wait_until
from tests.loader.helpers import TorchLoader, with_and_without_workers
from tests.slabs.helpers import plug_in

SIZES = pytest.mark.parametrize("size", [8, 40_000], ids=["small", "large"])


class Tagged(torch.Tensor):
    pass


class Made:
    def __init__(self, make, length=2):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


@pytest.fixture(params=["drop-in", "plug-in", "installed"])
def ours(request):
    if request.param == "installed":
        slabloader.install()
        request.addfinalizer(slabloader.uninstall)
    return {"drop-in": slabloader.DataLoader, "plug-in": plug_in, "installed": TorchLoader}[request.param]


def first(loader):
    iterator = iter(loader)
    try:
        return next(iterator)
    finally:
        iterator._shutdown_workers()  # left to the collector after an error, torch's takes five seconds


def sent(loader_type, make):
    return first(loader_type([0], 1, num_workers=1, collate_fn=lambda _: make(), timeout=20))


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_samples_with_a_gradient_history_are_refused_as_by_torch(ours, kind):
    weight = torch.ones(3, requires_grad=True)
    dataset = Made(lambda index: (weight * index).as_subclass(kind))
    with pytest.raises(RuntimeError, match=r"non-leaf tensor which requires_grad(.|\n)*num_workers=0"):
        first(ours(dataset, 2, num_workers=1, timeout=20))
    with pytest.raises(RuntimeError, match="requires grad"):
        first(StockLoader(dataset, 2, num_workers=1))
    next(iter(ours(dataset, 2))).sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


@SIZES
def test_a_history_is_refused_wherever_it_lies_in_a_batch(ours, size):
    weight = torch.ones(size, requires_grad=True)
    with pytest.raises(RuntimeError, match="non-leaf tensor"):
        sent(ours, lambda: {"deep": [(1, weight * 2)]})
    leaf, cut, tagged = sent(ours, lambda: (weight, (weight * 2).detach(), weight.as_subclass(Tagged)))
    assert [each.requires_grad for each in (leaf, cut, tagged)] == [True, False, True]


def odd_arrays(size):
    ramp = np.arange(size, dtype=np.int32)
    return [
        np.frombuffer(ramp.tobytes(), np.int32),
        np.broadcast_to(ramp, (2, size)),
        ramp.astype(">f4"),
        np.asfortranarray(ramp.astype(">i2").reshape(2, -1)),
        np.frombuffer(ramp.astype(">u4").tobytes(), ">u4"),
        ramp.astype(">U5"),
        np.ones(size, "i4,>f8"),
        np.ma.masked_equal(np.frombuffer(ramp.tobytes(), np.int32), 3),
    ]


@SIZES
def test_arrays_arrive_writable_and_in_torchs_byte_order(ours, size):
    arrays = sent(ours, lambda: odd_arrays(size))
    for array, expected in zip(arrays, sent(StockLoader, lambda: odd_arrays(size)), strict=True):
        assert type(array) is type(expected) and array.flags.writeable
        assert np.array_equal(array, expected) and array.dtype == expected.dtype.newbyteorder(
            "|" if array.dtype.names else "="
        )


def views(size):
    tokens, stream = torch.arange(2.0 * size).reshape(2, size), torch.arange(50 * size)
    stacked, array = torch.utils.data.default_collate([torch.arange(size)] * 8), np.arange(size)
    return [
        [
            tokens[:, -1],
            tokens[:, 1:],
            tokens,
            tokens.T,
            tokens[1].view(torch.uint8)[3:],
            tokens.as_subclass(Tagged),
        ],
        [stream[7 : size + 7], stream[8 : size + 8], stream[-size:]],
        [stacked, stacked[3], stacked[:, 0]],
        [torch.from_numpy(array), torch.from_numpy(array)],
    ]


@SIZES
def test_a_write_to_one_view_shows_in_the_others_as_with_torch(ours, size):
    batch, expected = sent(ours, lambda: views(size)), sent(StockLoader, lambda: views(size))
    for group, torchs in zip(batch, expected, strict=True):
        for one, torchs_one in zip(group, torchs, strict=True):
            one.add_(1), torchs_one.add_(1)
            assert all(map(torch.equal, group, torchs))
    assert batch[1][0].untyped_storage().nbytes() < 9 * size + 32


def new_bank():
    return torch.zeros(4, 3).share_memory_()


def test_a_shared_tensor_stays_shared(ours):
    bank = new_bank()

    def make():
        return (
            bank[1],
            bank[:, 2],
            torch.nn.Parameter(bank),
            bank[3].as_subclass(Tagged),
            bank.clone().share_memory_(),
        )

    row, column, parameter, tagged, private = sent(ours, make)
    row += 1
    column += 10
    tagged += 100
    private += 5
    assert bank.tolist() == parameter.tolist() == [[0, 0, 10], [1, 1, 11], [0, 0, 10], [100, 100, 110]]


@pytest.mark.native
def test_a_shared_tensor_stays_shared_from_a_new_interpreter():
    bank = new_bank()
    for row in slabloader.DataLoader(bank, None, num_workers=1, multiprocessing_context="forkserver"):
        row += 1
    assert bank.all()


@pytest.mark.native
def test_a_shared_tensor_outlasts_the_worker_that_sent_it():
    bank = new_bank()
    pids, sender = multiprocessing.Pipe(False)  # a queue has a lock, which the worker could die holding

    def row(index):
        if index == 1:
            sender.send(os.getpid())
        return bank[index]

    # The loop changes the bank, so a new worker could not load the same again.
    iterator = iter(slabloader.DataLoader(Made(row, 4), None, num_workers=1, on_worker_death="replace"))
    worker = psutil.Process(pids.recv())
    worker.send_signal(signal.SIGKILL)
    assert wait_until(lambda: not worker.is_running())
    for each in iterator:
        each += 1
    pids.close()
    sender.close()
    assert bank.all()


class Together(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


class Stream(Made, torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(self.make, range(self.length))


def quits_at_three(index):
    if index == 3:
        raise bdb.BdbQuit
    return index


@with_and_without_workers
@pytest.mark.parametrize(("kind", "on_error"), [(Made, "skip"), (Together, "replace"), (Stream, "skip")])
def test_quitting_a_debugger_is_no_bad_sample(kind, on_error, workers):
    loader = slabloader.DataLoader(kind(quits_at_three, 80), 2, num_workers=workers, on_error=on_error)
    with pytest.raises(bdb.BdbQuit) as caught:
        list(loader)
    assert ("num_workers=0" in str(caught.value)) == (workers > 0)
    assert loader.bad_samples == []
