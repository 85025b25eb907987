"""A subclass's own `__torch_function__` decides the batch, and its rows are written once."""

import weakref

import pytest
import torch
from torch.utils.data import default_collate

from slabloader import CollateError
from slabloader.collate._builder import Builder
from slabloader.slabs._pool import Pool
from tests.collate.helpers import assert_like_torch, assert_same

pytestmark = pytest.mark.native


class Described(torch.Tensor):
    """The batch's metadata depends on its samples' attributes and values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.stack:
            result.notes = [(getattr(row, "title", None), row.detach().sum().item()) for row in args[0]]
        return result


class Unwrapping(torch.Tensor):
    """Gives plain tensors, as torchvision's do."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class Reordering(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args = (args[0][::-1], *args[1:]) if func is torch.stack else args
        return super().__torch_function__(func, types, args, kwargs)


def sample(number, kind=Described, shape=(3, 64, 48), change=lambda plain: plain):
    made = change(torch.arange(torch.Size(shape).numel()).reshape(shape).float() % 7 + number).as_subclass(
        kind
    )
    made.title = f"sample {number}"
    return made


@pytest.mark.parametrize("kind", [Described, Unwrapping, Reordering])
@pytest.mark.parametrize("shape", [(), (3,), (0, 4), (3, 64, 48), (2, 3, 64, 48)])
def test_type_values_and_metadata_are_torchs(collate, kind, shape):
    samples = [sample(number, kind, shape) for number in range(4)]
    ours, theirs = collate(samples), default_collate(samples)
    assert_same(ours, theirs)
    assert vars(ours) == vars(theirs)


@pytest.mark.parametrize(
    "odd",
    [
        sample(9, torch.Tensor),
        sample(9, Unwrapping),
        sample(9, change=torch.Tensor.double),
        sample(9, change=torch.Tensor.requires_grad_),
        sample(9, shape=(3, 48, 64), change=lambda plain: plain.mT),
        sample(9, torch.Tensor).numpy(),
        None,
    ],
    ids=["plain", "another", "double", "grad", "strided", "array", "none"],
)
def test_one_sample_differs(collate, odd):
    assert_like_torch(collate, [sample(0), sample(1), odd, sample(3)])


class Boxes(torch.Tensor):
    """Cannot tell its strides, like torchvision's boxes under set_return_type("TVTensor")."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func is not torch.Tensor.stride
        return super().__torch_function__(func, types, args, kwargs)


def test_a_subclass_is_not_asked_for_its_layout(collate):
    assert type(collate([sample(number, Boxes, (2, 4)) for number in range(3)])) is Boxes


def test_channels_last_is_kept(collate):
    def last(plain):
        return plain.contiguous(memory_format=torch.channels_last)

    assert_like_torch(collate, [sample(number, shape=(2, 3, 64, 48), change=last) for number in range(3)])


def test_a_misfit_is_named(collate):
    with pytest.raises(CollateError, match=r"sample 1 has shape \(3, 64, 47\)"):
        collate([sample(0), sample(1, shape=(3, 64, 47))])


def test_a_stream_drops_each_sample_and_fills_one_slab():
    pool = Pool(False)
    builder = Builder(pool, 32, None, True)
    for number in range(32):
        builder.append(made := sample(number))
        alive = weakref.ref(made.untyped_storage())
        del made
        assert alive() is None
    before, batch = pool.total_bytes, builder.finish()
    assert pool.total_bytes == before and batch.untyped_storage().slab_field.nbytes == builder.nbytes
    assert not builder.fallbacks and batch.notes[31][0] == "sample 31"
