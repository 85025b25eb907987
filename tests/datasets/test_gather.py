import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, random_split

import slabloader
from slabloader.datasets import ArrayDataset, Convert
from slabloader.datasets.arrays.dtypes import TORCH_DTYPES
from slabloader.known.gather import plan_gather
from slabloader.known.plan import Needs
from slabloader.known.planning import plan_for
from tests.datasets.helpers import Field, assert_gathers_like_torch, assert_same, gathered

INDICES = [3, 0, -1, 3, 7, -10]
BLOCK = np.arange(10 * 4 * 5 * 6, dtype=np.float32).reshape(10, 4, 5, 6)


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
@pytest.mark.native
def test_every_numpy_dtype(dtype):
    assert_gathers_like_torch(ArrayDataset(BLOCK.astype(dtype), BLOCK[:, 0, 0, :1].astype(dtype)), INDICES)
    if dtype != np.uint64:
        assert_gathers_like_torch(ArrayDataset(label=np.arange(10).astype(dtype)), INDICES)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.uint64, torch.cfloat]
)
def test_tensor_dtypes(dtype):
    block = torch.from_numpy(BLOCK).to(dtype)
    assert_gathers_like_torch(TensorDataset(block, block[:, 0, 0, 0], block.transpose(1, 3)), INDICES)


@pytest.mark.parametrize(
    "column",
    [
        np.asfortranarray(BLOCK),
        BLOCK[::-1, ::-1, :, ::-2],
        BLOCK[:, :1][:, ::-1],
        BLOCK[:, 1:3, ::2],
        BLOCK[:, :0],
        BLOCK.transpose(0, 3, 1, 2),
        BLOCK.reshape(10, 2, 2, 5, 6)[..., :3],
        np.broadcast_to(BLOCK[0, 0, 0], (10, 3, 6)),
        np.rec.fromarrays([BLOCK[:, 0, 0, 0], BLOCK[:, 0, 0]], "u1,6f4").view(np.ndarray)["f1"],
        torch.arange(10).expand(3, 10).T,
        torch.empty(10, 0),
    ],
)
@pytest.mark.native
def test_any_strides(column):
    assert_gathers_like_torch(ArrayDataset(column), INDICES)


def is_gathered(dataset):
    return plan_for(dataset, Needs()).has_batches


def test_whatever_is_gathered_has_torchs_layout():
    planned = 0
    for shape in [(3, 2, 3, 4, 5), (3, 1, 3, 1, 5), (3, 2, 1, 4, 5), (3, 2, 3, 1, 1), (3, 1, 2, 3, 1, 2)]:
        for axes in itertools.permutations(range(1, len(shape))):
            dataset = TensorDataset(torch.rand(shape).permute(0, *axes))
            if is_gathered(dataset):
                assert_gathers_like_torch(dataset, [2, 0, 1])
                planned += 1
    assert planned > 5


@pytest.mark.parametrize("width", [127, 128, 1001])
@pytest.mark.native
def test_large_batches_stream_on_threads(width):
    column = np.random.default_rng(0).random((500, width), dtype=np.float32)
    indices = np.random.default_rng(1).integers(0, 500, 1_500_000 // width)
    assert_same(gathered(ArrayDataset(column), indices), [torch.from_numpy(column[indices])])


@pytest.mark.parametrize(
    "make", [list, tuple, np.array, torch.tensor, lambda x: np.array(x, np.int8), lambda x: list(np.array(x))]
)
@pytest.mark.native
def test_nested_subsets(make):
    inner = Subset(
        ArrayDataset(x=BLOCK, y=Convert(torch.arange(10), dtype="float32")), make([9, -2, 4, 0, 1])
    )
    assert_gathers_like_torch(Subset(Subset(inner, range(4, 0, -1)), make([2, -1, 0])), [0, -2, 2, 2])


def test_random_split():
    for part in random_split(TensorDataset(torch.arange(10)), [6, 4]):
        assert_gathers_like_torch(part, [3, 0, 1])


@pytest.mark.parametrize("index", [10, -11, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("chosen", [None, list(range(10)), range(10), np.arange(10)])
@pytest.mark.native
def test_a_bad_index_is_refused_before_anything_is_allocated(index, chosen):
    dataset = ArrayDataset(BLOCK) if chosen is None else Subset(ArrayDataset(np.arange(20)), chosen)
    with pytest.raises(IndexError, match=f"index {index} .* length 10"):
        plan_gather(dataset)(np.array([0, index]), None, 1)


def test_a_subset_that_points_outside_its_dataset():
    with pytest.raises(IndexError, match=r"index 12 .* length 10"):
        gathered(Subset(ArrayDataset(BLOCK), [0, 12]), [1])


@pytest.mark.parametrize("indices", [np.zeros(2, np.int32), np.zeros(4, int)[::2], np.zeros(2, ">i8")])
def test_indices_of_another_layout_are_refused(indices):
    with pytest.raises(TypeError, match="int64"):
        plan_gather(ArrayDataset(BLOCK))(indices, Field, 1)


def test_a_plan_follows_a_tensor_that_moves():
    tensor = torch.arange(10)
    gather = plan_gather(ArrayDataset(tensor, Convert(tensor, dtype="float32")))
    tensor.share_memory_().add_(5)
    assert [field.result().tolist() for field in gather(np.array([1, 2]), Field, 1)] == [[6, 7], [6, 7]]
    tensor.set_(torch.arange(3))
    assert not gather.holds()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_tangents_pass_through_a_tensor_dataset():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.zeros(4, 3), torch.ones(4, 3))
        ((batch,),) = slabloader.DataLoader(TensorDataset(dual), 4)
        assert forward_ad.unpack_dual(batch).tangent.eq(1).all()


def relabel_by_a_subclass(dataset):
    dataset.dataset.__class__ = type("Zeros", (TensorDataset,), {"__getitem__": lambda self, index: (0,)})


@pytest.mark.parametrize(
    "change",
    [
        lambda it: setattr(it, "indices", [7, 6, 5, 4, 3, 2]),
        lambda it: it.indices.reverse(),
        lambda it: setattr(it, "dataset", TensorDataset(torch.ones(8), torch.zeros(8, 3))),
        lambda it: setattr(it, "dataset", [(-1,)] * 8),
        lambda it: setattr(it.dataset, "tensors", (-torch.arange(8),)),
        lambda it: setattr(it.dataset.tensors[0], "data", torch.ones(8, 2)),
        lambda it: it.dataset.tensors[0].t_(),
        lambda it: it.dataset.tensors[0].requires_grad_(),
        relabel_by_a_subclass,
    ],
)
def test_a_change_between_two_batches_counts_at_once_as_in_torch(change):
    def epoch(kind):
        dataset = Subset(TensorDataset(torch.arange(64.0).reshape(8, 8)), list(range(6)))
        batches = iter(kind(dataset, 2))
        first = next(batches)
        change(dataset)
        return [[(field.tolist(), field.requires_grad) for field in each] for each in (first, *batches)]

    assert epoch(slabloader.DataLoader) == epoch(torch.utils.data.DataLoader)


class Tagged(torch.Tensor):
    pass


class Shifted(Convert):
    def __getitem__(self, index):
        return super().__getitem__(index) + 1


@pytest.mark.parametrize(
    "column",
    [
        torch.ones(4, 2, requires_grad=True),
        torch.ones(4, 2, dtype=torch.cfloat).conj(),
        torch.ones(4, 2, dtype=torch.cfloat).conj().imag,
        torch.ones(4, 2).as_subclass(Tagged),
        torch.ones(4, 2, device="meta"),
        torch.ones(4, 2).to_sparse(),
        torch.ones(4, 2, 4, 5, 3).permute(0, 1, 4, 2, 3),
        np.array(list("abcd")),
        np.array([{}, 1, 2, 3]),
        np.ones((4, 2), ">f4"),
        np.ones(4, np.uint64),
        np.ma.ones((4, 2)),
        [1, 2, 3, 4],
        Shifted(np.ones(4), dtype="float32"),
    ],
)
def test_columns_that_are_left_to_the_per_sample_path(column):
    ((_, reason),) = plan_for(ArrayDataset(np.arange(4), column), Needs()).steps
    assert "one of its columns" in reason


@pytest.mark.parametrize("base", [ArrayDataset, TensorDataset, Subset])
def test_changing_how_items_are_read_turns_the_gather_off(base, monkeypatch):
    arguments = (TensorDataset(torch.arange(4)), [0, 1]) if base is Subset else (torch.arange(4),)

    def subclass(**methods):
        dataset = base(*arguments)
        dataset.__class__ = type("Mine", (base,), methods)
        return dataset

    assert is_gathered(subclass(describe=str))
    assert not is_gathered(subclass(__getitem__=lambda self, index: 0))
    assert not is_gathered(Subset(subclass(__getitems__=lambda self, indices: []), [0]))
    assert not is_gathered(subclass(**dict.fromkeys(["columns", "tensors", "indices"], property(list))))
    patched = base(*arguments)
    patched.__getitems__ = list
    assert not is_gathered(patched)
    monkeypatch.setattr(base, "__getitem__", lambda self, index: 0)
    assert not is_gathered(base(*arguments))


def test_other_datasets_are_not_gathered():
    tensors = TensorDataset(torch.arange(2))
    masks = [[True, False], np.ones(2, bool), torch.ones(2, dtype=torch.uint8)]
    for dataset in [[1, 2], ConcatDataset([tensors]), Subset([1], [0]), *(Subset(tensors, m) for m in masks)]:
        assert not is_gathered(dataset)


def test_samples():
    assert_same(ArrayDataset(BLOCK, list("abcdefghij"))[-1], (BLOCK[9], "j"))
    assert_same(ArrayDataset(self=BLOCK)[2:4], {"self": BLOCK[2:4]})
    assert len(list(ArrayDataset(BLOCK))) == len(ArrayDataset(BLOCK)) == 10
    assert_same(default_collate([ArrayDataset(BLOCK.astype(">f4"))[0]]), [torch.from_numpy(BLOCK[:1])])


@pytest.mark.parametrize(
    ("columns", "named", "error", "message"),
    [
        ((), {}, TypeError, "at least one column"),
        ((BLOCK,), {"y": BLOCK}, TypeError, "not a mix"),
        ((), {"x": BLOCK, "y": BLOCK[:3]}, ValueError, "column 'y' has 3 rows, but column 'x' has 10"),
        ((BLOCK, np.array(1)), {}, TypeError, "column 1 has no dimensions"),
        (("data.npy",), {}, TypeError, "column 0 is a str"),
        (({"x": BLOCK},), {}, TypeError, "named columns"),
    ],
)
def test_bad_columns(columns, named, error, message):
    with pytest.raises(error, match=message):
        ArrayDataset(*columns, **named)
