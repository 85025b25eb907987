"""What the drop-in relies on when it writes each sample as it is produced, and reference counts."""

import gc
import pickle
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from slabloader import CollateError, Pad
from slabloader.collate._builder import Builder
from slabloader.collate.padding import pad_tree
from slabloader.slabs._pool import Pool
from tests.collate.helpers import as_list, assert_like_torch, assert_same, outcome

pytestmark = pytest.mark.native


class Tagged(torch.Tensor):
    pass


def streamed(samples, count, pad=None):
    builder = Builder(Pool(False), count, pad_tree(pad), True)
    for sample in samples:
        builder.append(sample)
    return builder.finish()


BUFFERS = {
    "array": lambda: np.zeros(100_000),
    "tensor": lambda: torch.zeros(3),
    "strided": lambda: torch.zeros(3, 2).T,
    "subclass": lambda: torch.zeros(3).as_subclass(Tagged),
}


@pytest.mark.parametrize(
    ("kind", "odd_row"),
    [*((kind, row) for kind in BUFFERS for row in (None, 3)), ("array", 0), ("tensor", 1)],
)
def test_a_reused_buffer_gives_each_samples_own_values(kind, odd_row):
    def samples(fresh):
        buffer, record = BUFFERS[kind](), {}
        for row in range(6):
            if fresh:
                buffer, record = BUFFERS[kind](), {}
            buffer[...] = row
            record.update(x=buffer > 0 if row == odd_row else buffer, row=row)
            yield record

    assert_same(streamed(samples(fresh=False), 6), default_collate(list(samples(fresh=True))))


@pytest.mark.parametrize("lengths", [(2, 3, 1, 4), (0, 3, 1, 4), (2, 0, 0, 4)])
@pytest.mark.parametrize("from_end", [False, True])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_reused_buffer_in_a_padded_field(zeros, from_end, lengths):
    def samples(fresh):
        buffer = zeros(4)
        for row, length in enumerate(lengths):
            buffer = zeros(4) if fresh else buffer
            buffer[...] = row + 1
            yield buffer[4 - length :] if from_end else buffer[:length]

    assert_same(streamed(samples(fresh=False), 4, {(): 0}), as_list(list(samples(fresh=True)), {(): 0}))


def rewritten(buffer, value):
    if type(buffer) is list:
        buffer[0][:] = [value] * 2
    else:
        np.asarray(buffer.detach() if torch.is_tensor(buffer) else buffer)[...] = value
    return buffer


RINGS = {
    "array": lambda: np.zeros((1, 2), np.int64),
    "subclass": lambda: torch.zeros(3, 2).T.as_subclass(Tagged),
    "requires_grad": lambda: torch.zeros(1, 2, requires_grad=True),
    "lists": lambda: [[0, 0]],
}


@pytest.mark.usefixtures("either_reader")
@pytest.mark.parametrize("pad", [None, {(): 0}])
@pytest.mark.parametrize("kind", RINGS)
def test_a_ring_of_buffers(kind, pad):
    def samples(size):
        ring = [RINGS[kind]() for _ in range(size)]
        return (rewritten(ring[row % size], row) for row in range(6))

    for size in (2, 3):
        assert_same(streamed(samples(size), 6, pad), as_list(list(samples(6)), pad))


def test_a_ring_of_buffers_after_a_row_of_another_dtype():
    ring = np.zeros((2, 3), np.float32)
    samples = (rewritten(ring[row % 2], row) if row else np.zeros(3) for row in range(6))
    assert streamed(samples, 6)[:, 0].tolist() == list(range(6))


def test_a_tensor_that_cannot_be_copied_is_not_overwritten_in_silence():
    ring = [torch.zeros(3, device="meta") for _ in range(2)]
    assert streamed((ring[row % 2] for row in range(6)), 6).shape == (6, 3)
    with pytest.raises(CollateError, match="sample 2 was written into the tensor of sample 0"):
        streamed((ring[row % 2].fill_(row) for row in range(6)), 6)


def test_a_reused_list_in_a_padded_field():
    def samples():
        tokens = []
        for token in range(1, 4):
            yield tokens
            tokens.append(token)

    assert streamed(samples(), 3, {(): 0}).tolist() == [[0, 0], [1, 0], [1, 2]]


def test_a_streamed_sample_is_dropped_at_once():
    builder = Builder(Pool(False), 3, None, True)
    for _ in range(3):
        sample = np.ones(1 << 17)
        alive = weakref.ref(sample)
        builder.append(sample)
        del sample
        assert alive() is None


def test_a_builder_takes_no_more_than_its_capacity_and_finishes_once():
    builder = Builder(None, 1, None, True)
    builder.append(np.ones(3))
    with pytest.raises(IndexError, match="full"):
        builder.append(np.ones(3))
    assert builder.finish().shape == (1, 3)
    for again in (builder.finish, lambda: builder.append(np.ones(3))):
        with pytest.raises(IndexError):
            again()


def test_bare_fields_arrive_as_tensors():
    samples = [{"x": np.full(20_000, row), "y": (row, "text")} for row in range(3)]
    pool = Pool(True)
    builder = Builder(pool, 3, None, True)
    builder.extend(samples)
    payload = pickle.dumps(builder.finish(bare=True))
    assert not builder.holds_tensors
    assert_same(pickle.loads(payload), default_collate(samples))


def paths_through_the_collator():
    array, tensor, text, number = np.ones(1 << 17), torch.ones(3), "".join("text"), 10**10
    tokens, key = [number, number], "".join("key")
    watched = [array, array.dtype, tensor, text, number, tokens, key]
    return watched, [
        ([{key: array, "rest": (tensor, text, number, 2.5, np.float32(1))}] * 2, None),
        ([[array, number], [tensor, 2.5]], None),
        ([[tensor, number], [tensor.double(), 2.5]], None),
        ([{key: tensor}, {}], None),
        ([tokens, [number]], None),
        ([{key: tokens}, {key: []}], {key: Pad(mask="mask", lengths="lengths")}),
        ([tensor, array], {(): 0}),
        ([tokens, [text]], {(): 0}),
    ]


@pytest.mark.usefixtures("either_reader")
def test_no_reference_is_leaked_or_lost(collate):
    watched, batches = paths_through_the_collator()

    def counts_after_a_round():
        for samples, pad in batches:
            outcome(lambda samples, pad=pad: collate(samples, pad), samples)
        gc.collect()
        return [sys.getrefcount(item) for item in watched]

    assert counts_after_a_round() == counts_after_a_round() == counts_after_a_round()


def test_no_python_object_is_leaked():
    pool, batches = Pool(False), paths_through_the_collator()[1]

    def build(samples, pad):
        builder = Builder(pool, len(samples), pad_tree(pad), False)
        builder.extend(samples)
        return builder.finish()

    def traced_after(rounds):
        for samples, pad in batches * rounds:
            outcome(lambda samples, pad=pad: build(samples, pad), samples)
        gc.collect()
        # Python's attribute cache keeps the names that torch's C code makes for each look-up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return len(tracemalloc.take_snapshot().traces)

    tracemalloc.start()
    try:
        before = traced_after(100)
        assert traced_after(200) - before < 200  # a leak is an object or more in every round
    finally:
        tracemalloc.stop()


def test_a_batch_and_its_samples_die_without_the_garbage_collector(collate):
    gc.disable()
    try:
        samples = [{"x": np.ones(1 << 17), "y": [torch.ones(2)]} for _ in range(2)]
        batch = collate(samples)
        alive = [
            weakref.ref(it) for it in (samples[0]["x"], samples[1]["y"][0], batch["x"].untyped_storage())
        ]
        del samples, batch
        assert [it() for it in alive] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.native
@pytest.mark.parametrize("odd", [lambda t: t.requires_grad_(), lambda t: torch.complex(t, t).conj().imag])
def test_a_long_list_with_one_flagged_tensor(odd):
    """Long lists are prefetched, and their tensors' flags are read in place."""
    samples = [{"x": torch.full((2,), float(row)), "y": (row, "a")} for row in range(1100)]
    samples[1050] = {"y": (0, "b"), "x": odd(torch.ones(2))}
    assert_like_torch(as_list, samples)
    assert_like_torch(as_list, [(sample["x"], 1) for sample in samples])
