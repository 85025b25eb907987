"""No byte of a batch changes while anything can read it."""

import copy
import gc
import io
import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch

from tests.slabs.helpers import BATCH, BATCH_BYTES, Ramp, churn, forked, is_batch, pool_bytes


def held_by_autograd(rows):
    weights = torch.ones_like(rows, requires_grad=True)
    loss = (weights * rows).sum()
    return lambda: torch.autograd.grad(loss, weights)[0]


def held_as_a_view_of_a_moved_tensor(rows):
    view = rows.numpy()
    rows.share_memory_()
    return lambda: view


def holding(take, read=lambda held: held):
    def hold(rows):
        held = take(rows)
        return lambda: read(held)

    return hold


HOLDERS = {
    "itself": holding(lambda rows: rows),
    "slice": holding(lambda rows: rows[:, 5:9]),
    "detach": holding(torch.Tensor.detach),
    "data": holding(lambda rows: rows.data),
    "numpy": holding(torch.Tensor.numpy),
    "memoryview": holding(lambda rows: memoryview(rows.numpy())),
    "dlpack capsule": holding(torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "dlpack to numpy": holding(np.from_dlpack),
    "storage": holding(torch.Tensor.untyped_storage, lambda it: torch.empty(0).set_(it).view(BATCH, -1)),
    "deepcopy": holding(copy.deepcopy),
    "autograd": held_by_autograd,
    "moved": held_as_a_view_of_a_moved_tensor,
}


@pytest.mark.native
def test_however_it_is_held_across_epochs_and_the_loaders_end(load):
    loader = load(Ramp(len(HOLDERS)))
    readers = [hold(rows) for hold, (rows, _) in zip(HOLDERS.values(), loader, strict=True)]
    gc.collect()
    churn(loader)
    churn(loader)
    if hasattr(loader, "close"):
        loader.close()
    del loader
    churn(load(Ramp()))
    changed = [name for at, name in enumerate(HOLDERS) if not is_batch(readers[at](), at)]
    assert not changed


def test_a_list_of_all_batches(load):
    loader = load(Ramp(40))
    batches = [*loader, *loader]
    assert all(is_batch(rows, at % 40) and is_batch(y, at % 40) for at, (rows, y) in enumerate(batches))


def test_writing_in_place_changes_that_batch_alone(load):
    loader = load(Ramp())
    written = [rows.neg_() for rows, _ in loader]
    assert all(is_batch(rows, at) for at, (rows, _) in enumerate(loader))
    assert all(is_batch(-rows, at) for at, rows in enumerate(written))


def test_after_it_was_put_on_a_queue(load):
    loader, queue = load(Ramp(3)), multiprocessing.get_context("fork").Queue()
    views = []
    for rows, _ in loader:
        views.append(rows.numpy())
        queue.put(rows)
    del rows
    churn(loader)
    received = [queue.get(timeout=20) for _ in views]
    queue.close()
    queue.join_thread()
    churn(loader)
    assert all(is_batch(view, at) and is_batch(received[at], at) for at, view in enumerate(views))


def check_all(batches):
    assert batches
    assert all(is_batch(rows, at) for at, (rows, _) in enumerate(batches))


@pytest.mark.native
@pytest.mark.parametrize("ending", ["goes on", "ends after the fork", "ends before the fork"])
def test_in_a_child_that_was_forked_while_it_was_held(load, ending):
    loader = load(Ramp())
    batches = list(loader)
    if ending == "ends before the fork":
        del loader
    with forked(lambda: check_all(batches)):
        batches.clear()
        if ending == "goes on":
            churn(loader)
            churn(loader)
        elif ending == "ends after the fork":
            del loader
        gc.collect()


def test_in_a_grandchild_that_closed_its_descriptors(way):
    loader = way(Ramp(), num_workers=2)
    batches = list(loader)
    (go, going), (verdict, judged) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            if not os.fork():
                os.dup2(go, 0)
                os.dup2(judged, 1)
                os.closerange(3, 4096)
                os.read(0, 1)
                check_all(batches)
                os.write(1, b"right")
        finally:
            os._exit(0)
    os.close(judged)
    os.waitpid(child, 0)
    batches.clear()
    churn(loader)
    os.write(going, b"!")
    with open(verdict, "rb") as answer, open(go), open(going, "w"):
        assert answer.read() == b"right"


def test_a_child_that_drops_its_batches_and_loader_frees_nothing_of_its_parents(load):
    owned = [load(Ramp())]
    batches = list(owned[0])

    def drop_everything():
        batches.clear()
        if hasattr(owned[0], "close"):
            owned.clear()  # torch's own iterator complains when a child drops it
        gc.collect()

    with forked(drop_everything):
        pass
    churn(owned[0])
    check_all(batches)


def test_slabs_that_a_child_guarded_return_when_it_ends(way):
    loader = way(Ramp(), num_workers=1, persistent_workers=True)
    for _ in range(10):
        batches = list(loader)
        with forked(lambda batches=batches: check_all(batches)):
            batches.clear()
    assert pool_bytes(loader) < 3 * 8 * BATCH_BYTES


def test_batches_released_on_other_threads(load):
    def check_later(rows, number):
        verdicts.append(is_batch(rows, number))

    verdicts, threads = [], []
    for at, (rows, _) in enumerate(load(Ramp(100))):
        threads.append(threading.Thread(target=check_later, args=(rows, at)))
        threads[-1].start()
    for thread in threads:
        thread.join()
    assert verdicts == [True] * 100


def test_each_field_has_a_storage_of_its_own_size(load):
    rows, labels = next(iter(load(Ramp())))
    for tensor in (rows, labels):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert (tensor.storage_offset(), tensor._base, tensor.is_shared()) == (0, None, False)
        assert tensor.data_ptr() % 64 == 0
        torch.save(tensor, file := io.BytesIO())
        assert file.tell() < tensor.nbytes + 4096
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), tensor)


@pytest.mark.native
def test_a_batch_can_grow_and_its_views_follow(load):
    loader = load(Ramp())
    rows, labels = next(iter(loader))
    first = rows[0]
    rows.resize_(2 * BATCH, rows.shape[1])[BATCH:] = -2
    torch.arange(100, out=labels.resize_(0))
    churn(loader)
    assert is_batch(rows[:BATCH], 0) and (rows[BATCH:] == -2).all() and labels.tolist() == list(range(100))
    assert first.data_ptr() == rows.data_ptr()
