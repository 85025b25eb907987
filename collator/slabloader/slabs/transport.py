"""How a batch crosses processes: its structure by pickle, its tensors and arrays by slab.

A tensor that already lies in a slab is sent as a reference. Any other is copied into one, and only
its own bytes are, however large the storage that it views.
"""

import io
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from slabloader.slabs._field import (
    DTYPES,
    SMALL_BYTES,
    Field,
    allocate,
    copy_of_tensor,
    received,
    received_tensor,
)
from slabloader.slabs._pool import Pool
from slabloader.torch_internals import forking_reducers

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]
Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape, strides

_kept_fields: ContextVar[list[Field]] = ContextVar("kept_fields")


class _FieldReference:
    """A Field that arrives as a Field. One that is pickled bare arrives as its tensor."""

    def __init__(self, field: Field) -> None:
        self.field = field


class Reducer:
    """Reduces the tensors and arrays of one pickle."""

    def __init__(self, pool: Pool | None) -> None:
        self._pool = pool
        self._references: dict[int, _FieldReference] = {}  # so that two views of one slab still share it
        self.nbytes = 0

    def reduce(self, value: Any) -> Any:
        if type(value) is _FieldReference:
            self.nbytes += value.field.nbytes
            return self._reduce_field(value.field)
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if type(value) is np.ndarray and value.nbytes > SMALL_BYTES and not value.dtype.hasobject:
            order = "F" if np.isfortran(value) else "C"
            if (field := _field_filled_by(value)) is None:
                field = allocate(self._pool, (value.nbytes,), torch.uint8)
                _array(field, value.shape, value.dtype, order)[...] = value
            return _array, (_FieldReference(field), value.shape, value.dtype, order)
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":  # torch reduced its tensor
            return _storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value),)
        return NotImplemented

    def _reduce_field(self, field: Field) -> Reduction:
        return received, field.travel(self._pool)

    def _reduce_as_tensor(self, field: Field) -> Reduction:
        return received_tensor, field.travel(self._pool)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind is not torch.Tensor:
            ordinary = (
                kind.__reduce_ex__ is torch.Tensor.__reduce_ex__
                and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
                and kind.__setstate__ is torch.Tensor.__setstate__
                and getattr(kind, "__getstate__", None) is getattr(torch.Tensor, "__getstate__", None)
                and not getattr(kind, "__slots__", ())
            )
            if not ordinary:
                return NotImplemented
            plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
            return _subclass, (plain, kind, vars(tensor))
        if tensor.is_quantized:
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if (
            not tensor.is_cpu
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.dtype not in DTYPES
        ):
            return NotImplemented
        found = self._in_place(tensor)
        if found is None and _is_simple(tensor):
            field = copy_of_tensor(self._pool, tensor)
            self.nbytes += field.nbytes
            return self._reduce_as_tensor(field)
        field, layout = found or self._copied(tensor)
        reference = self._references.setdefault(id(field), _FieldReference(field))
        return _tensor, (reference, tensor.dtype, layout, tensor.requires_grad)

    def _in_place(self, tensor: torch.Tensor) -> tuple[Field, Layout] | None:
        storage = tensor.untyped_storage()
        field = getattr(storage, "slab_field", None)
        if field is None or storage.data_ptr() != field.address or tensor.is_conj() or tensor.is_neg():
            return None
        if 2 * tensor.nbytes < field.nbytes:
            return None
        return field, (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _copied(self, tensor: torch.Tensor) -> tuple[Field, Layout]:
        field = allocate(self._pool, tensor.shape, tensor.dtype)
        # A dense tensor keeps its strides, as channels-last images need.
        strides = (
            tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        )
        field.tensor().as_strided(tensor.shape, strides).copy_(tensor.detach())
        return field, (0, field.shape, strides)


def _is_simple(tensor: torch.Tensor) -> bool:
    """Whether its bytes, its shape and its dtype are all there is to it."""
    flagged = tensor.requires_grad or tensor.is_neg() or tensor.is_conj()
    # With an axis of size 1, contiguous strides can still tell of a memory format.
    return (
        not flagged
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
        and (tensor.ndim < 4 or 1 not in tensor.shape)
    )


def _field_filled_by(array: np.ndarray[Any, Any]) -> Field | None:
    """Finds the field under what `_array` returned, so that an array in a slab is not copied again."""
    field = getattr(array.base, "base", None)
    fills = type(field) is Field and (field.address, field.nbytes) == (array.ctypes.data, array.nbytes)
    return field if fills and array.flags.forc else None


def _tensor(field: Field, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> torch.Tensor:
    tensor = field.tensor()
    if tensor.dtype != dtype or layout != (0, field.shape, tensor.stride()):
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(tensor.untyped_storage(), *layout)
    return tensor.requires_grad_() if requires_grad else tensor


def _subclass(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _array(field: Field, shape: tuple[int, ...], dtype: np.dtype[Any], order: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, field.array(), order=order)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducer: Reducer) -> None:
        self.dispatch_table = forking_reducers()  # read by the constructor, so set before it
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.reducer_override = reducer.reduce  # type: ignore[method-assign]


def _dumps(value: Any, reducer: Reducer) -> bytes:
    file = io.BytesIO()
    _Pickler(file, reducer).dump(value)
    return file.getvalue()


def pack(value: Any, pool: Pool | None) -> bytes:
    """A pickle that the pool's owner can load once. With no pool, it holds all the bytes itself."""
    reducer = Reducer(pool)
    payload = _dumps(value, reducer)
    if pool is not None:
        pool.note_batch(reducer.nbytes)
    return payload


class _LocalReducer(Reducer):
    """Keeps the fields in this process, and pickles their positions."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self.fields: list[Field] = []

    def _reduce_field(self, field: Field) -> Reduction:
        self.fields.append(field)
        return _kept_field, (len(self.fields) - 1,)

    def _reduce_as_tensor(self, field: Field) -> Reduction:
        return _kept_tensor, self._reduce_field(field)[1]


def _kept_field(position: int) -> Field:
    return _kept_fields.get()[position]


def _kept_tensor(position: int) -> torch.Tensor:
    return _kept_field(position).tensor()


def copy_to_slabs(value: Any, pool: Pool) -> tuple[Any, int]:
    """A copy of `value` whose tensors lie in slabs, in this same process, and their size in bytes."""
    reducer = _LocalReducer(pool)
    token = _kept_fields.set(reducer.fields)
    try:
        return pickle.loads(_dumps(value, reducer)), reducer.nbytes
    finally:
        _kept_fields.reset(token)
        pool.note_batch(reducer.nbytes)
