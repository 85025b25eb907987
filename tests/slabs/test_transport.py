"""What a user's collate function returns arrives equal, with its types, and by slab."""

import collections
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
import torch

from slabloader.slabs._field import allocate
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import copy_to_slabs, pack
from tests.collate.helpers import assert_same
from tests.slabs.helpers import in_child, in_shared_slab, pool_bytes

LARGE = 20_000
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor
    edges: np.ndarray
    name: str


class Tagged(torch.Tensor):
    pass


class Stateful(torch.Tensor):
    def __getstate__(self):
        return {"note": "from __getstate__"}


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def through(way, make, batches=1):
    return list(way(range(batches), 1, num_workers=1, collate_fn=lambda samples: make(), timeout=20))


def large_things():
    return {
        "ragged": [ramp(LARGE + extra) for extra in range(3)],
        "namedtuple": Pair(ramp(LARGE), ramp(LARGE).numpy()),
        "dataclass": Graph(ramp(LARGE, 2), np.arange(LARGE), "a graph"),
        "transposed": ramp(200, 300).T,
        "channels last": ramp(2, 3, 100, 100).contiguous(memory_format=torch.channels_last),
        "bfloat16": ramp(2 * LARGE).bfloat16(),
        "subclass": ramp(LARGE).as_subclass(Tagged),
        "requires_grad": ramp(LARGE).requires_grad_(),
        "Parameter": torch.nn.Parameter(ramp(LARGE)),
        "Fortran order": np.asfortranarray(ramp(200, 300)),
        "reversed": np.arange(LARGE)[::-1],
        "records": np.ones(LARGE, "i4,>f8"),
        "dates": np.arange(LARGE).astype("M8[s]"),
    }


def other_things():
    waves = torch.complex(ramp(LARGE), ramp(LARGE))
    return {
        "empty": [torch.empty(0), torch.empty(3, 0, 2, dtype=torch.int16), np.empty((0, 4)), [], {}],
        "small": (torch.tensor(1.5), torch.tensor([True]), np.arange(3), np.float32(2), None, "text"),
        "conjugate": [waves.conj(), waves.conj().imag.contiguous()],
        "objects": np.array([None, "a"] * LARGE),
        "sparse": ramp(3, 4).to_sparse(),
        "40 axes": torch.ones([1] * 39 + [2]),
    }


def arrays_in(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return [value]
    value = vars(value) if dataclasses.is_dataclass(value) else value
    parts = value.values() if isinstance(value, dict) else () if isinstance(value, str) else value
    return [array for part in parts for array in arrays_in(part)]


@pytest.mark.native
def test_large_tensors_stay_in_slabs_and_arrays_are_private(way):
    for batch in through(way, large_things, 3):
        assert_same(batch, large_things())
        assert all(in_shared_slab(each) == torch.is_tensor(each) for each in arrays_in(batch))
        assert batch["Fortran order"].flags.f_contiguous and batch["reversed"].flags.writeable


@pytest.mark.native
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_empty_small_and_odd_things(way):
    assert_same(through(way, other_things), [other_things()])


def test_a_subclass_keeps_its_attributes(way):
    def make():
        tagged = ramp(LARGE).as_subclass(Tagged)
        tagged.spacing = torch.ones(3)
        return tagged, ramp(3).as_subclass(Stateful)

    ((tagged, stateful),) = through(way, make)
    assert tagged.spacing.tolist() == [1, 1, 1]
    assert stateful.note == "from __getstate__"


def test_a_batch_encoding(way):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        encoding = pytest.importorskip("transformers.tokenization_utils_base").BatchEncoding

    def make():
        return encoding({"input_ids": ramp(4, LARGE).long(), "labels": torch.arange(4)})

    (batch,) = through(way, make)
    assert_same(batch, make())
    assert in_shared_slab(batch.input_ids)


def test_a_small_view_of_a_huge_tensor_moves_only_its_own_bytes(way):
    huge = torch.empty(100, 1 << 18)
    huge[:, 7], huge[50, :LARGE] = 3, 3
    loader = way([0], 1, num_workers=1, collate_fn=lambda _: (huge[:, 7], huge[50, :LARGE], huge.numpy()[50]))
    ((column, row, array),) = loader
    assert (column == 3).all() and (row == 3).all() and (array[:LARGE] == 3).all()
    assert [it.untyped_storage().nbytes() for it in (column, row)] == [400, 4 * LARGE]
    assert pool_bytes(loader) < 2 << 20


def views():
    square = ramp(200, 200)
    return {
        "expanded": square.expand(32, 1, 200, 200),
        "expanded row": square[3].expand(500, 200),
        "windows": ramp(LARGE).unfold(0, 100, 1),
        "cropped": square[1:, :150],
        "every other": ramp(10)[::2],
        "one column": ramp(1, 5).T,
        "empty": square[:0].T,
    }


@pytest.mark.native
def test_views_keep_their_strides_and_cost_no_more_than_their_storage(way):
    (batch,) = through(way, lambda: {name: view for name in views() for view in [views()[name]]})
    for name, view in views().items():
        assert_same(batch[name], view)
        assert batch[name].stride() == view.stride()
        assert batch[name].untyped_storage().nbytes() <= view.untyped_storage().nbytes()


def test_an_expanded_column_of_a_huge_tensor_moves_one_column():
    column = ramp(100, 1000)[:, 7].expand(5000, 100)
    arrived = pickle.loads(pack(column, None))
    assert torch.equal(arrived, column) and arrived.untyped_storage().nbytes() == 400


def test_a_later_fork_writes_to_its_own_arrays(way):
    (array,) = through(way, lambda: np.ones(LARGE))
    in_child(lambda: array.fill(0))
    assert array.all()


def test_a_function_that_reuses_its_buffers(way):
    large, small, array = torch.zeros(LARGE), torch.zeros(2), np.zeros(LARGE)

    def make():
        return large.add_(1), small.add_(1), np.add(array, 1, out=array)

    for count, parts in enumerate(through(way, make, 20), 1):
        assert all((part == count).all() for part in parts)


def test_one_tensor_twice_and_views_of_a_collated_one_still_share_memory(way):
    def make():
        tokens, once = torch.utils.data.default_collate([ramp(LARGE)] * 2), ramp(LARGE)
        return tokens[:, :-1], tokens[:, 1:], once, once

    ((inputs, targets, first, second),) = through(way, make)
    assert torch.equal(inputs + 1, targets) and targets.data_ptr() == inputs.data_ptr() + 4
    assert first is second


@pytest.mark.native
def test_without_a_pool_the_pickle_holds_everything():
    payload = pack(large_things(), None)
    for _ in range(2):
        assert_same(pickle.loads(payload), large_things())


@pytest.mark.native
def test_a_slab_is_received_once_and_never_after_it_was_taken_back():
    pool, (near, far) = Pool(True), torch.multiprocessing.Pipe()

    def send(pool):
        pool.sent = []
        payloads = [pack(allocate(pool, (LARGE,), torch.int64).tensor().fill_(7), pool) for _ in range(3)]
        far.send((payloads, pool.sent))

    worker = torch.multiprocessing.get_context("fork").Process(target=send, args=(pool,))
    worker.start()
    (received, discarded, reclaimed), references = near.recv()
    worker.join()
    tensor = pickle.loads(received)
    pool.discard(references[1:2])
    pool.reclaim(worker.pid)
    reused = [allocate(pool, (LARGE,), torch.int64).tensor().fill_(0) for _ in range(2)]
    for payload in (received, discarded, reclaimed):
        with pytest.raises(RuntimeError, match="taken back"):
            pickle.loads(payload)
    assert (tensor == 7).all() and pool.total_bytes < 3.2 * reused[0].nbytes
    del pool
    with pytest.raises(RuntimeError, match="no longer exists"):
        pickle.loads(received)


def test_a_small_view_of_a_slab_does_not_keep_the_slab():
    pool = Pool(True)
    whole = allocate(pool, (10, LARGE), torch.float32).tensor()
    view, _ = copy_to_slabs(whole[3].fill_(3), pool)
    assert view.untyped_storage().nbytes() == view.nbytes and view.tolist() == [3] * LARGE
