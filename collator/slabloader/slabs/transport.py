"""Carries a batch between processes: its structure by pickle, and its tensors and arrays by slab.

A tensor that already lies in a slab is sent as a reference. Any other is copied into one with its strides,
unless the gaps between its elements would cost far more than they do. Tensors that overlap are copied as one,
and those in memory that the trainer shares are not copied at all. A slab that the worker's own code has kept
hold of is copied too, or its next call could change a batch that the trainer has.

The trainer copies each array out of its slab. Torch's arrive by pickle, so a later fork gets its own.
"""

import io
import operator
import pickle
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from slabloader.errors import HAS_HISTORY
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
from slabloader.slabs.aliases import Span, is_affordable, overlaps, span_of
from slabloader.slabs.shared_tensors import is_shared_with_trainer, reduce_shared
from slabloader.slabs.subclasses import as_subclass, is_ordinary_subclass
from slabloader.torch_internals import forking_reducers

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]
Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # These are the offset, the shape and the strides.

# Torch's queues use this one. Under 5, NumPy would keep an array read-only, or in a foreign byte order.
_PROTOCOL = 4

# The program's own code was given these slabs, and can still write to them. The key is the address.
LENT: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

# The pickle that is being loaded names these by position.
_tensors: ContextVar[list[torch.Tensor]] = ContextVar("tensors")
_kept_by_copy: ContextVar[list[Any]] = ContextVar("kept_by_copy")


class _FieldReference:
    """Makes a Field arrive as a Field. One that is pickled bare arrives as its tensor."""

    def __init__(self, field: Field) -> None:
        self.field = field


class _Later:
    """Arrives as the result of a reduction."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Reduction:
        return self._reduction


class Reducer:
    """Reduces the tensors and arrays of one pickle."""

    _arrays_leave_slabs = True

    def __init__(self, pool: Pool | None) -> None:
        self._pool = pool
        # Two views of one slab get one, and so still share it.
        self._references: dict[int, _FieldReference] = {}
        # A tensor that overlaps another has the copy of their span here, and where that starts.
        self._aliases: dict[int, tuple[_FieldReference, int]] = {}
        self._storages: dict[torch.UntypedStorage, _Later | None] = {}  # These lie in shared memory.
        self.deferred: list[torch.Tensor] | None = None  # While it is a list, tensors are only put there.
        self.nbytes = 0

    def reduce(self, value: Any) -> Any:
        if type(value) is _FieldReference:
            self.nbytes += value.field.nbytes
            return self._reduce_field(value.field)
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if type(value) is np.ndarray and value.nbytes > SMALL_BYTES and not value.dtype.hasobject:
            order = "F" if np.isfortran(value) else "C"
            dtype = value.dtype if value.dtype.byteorder in "=|" else value.dtype.newbyteorder("=")
            if dtype != value.dtype or (field := _field_filled_by(value)) is None:
                field = allocate(self._pool, (value.nbytes,), torch.uint8)
                _array(field, value.shape, dtype, order)[...] = value
            rebuild = _private_array if self._arrays_leave_slabs else _array
            return rebuild, (_FieldReference(field), value.shape, dtype, order)
        # Torch has reduced its tensor.
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            return _storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value),)
        return NotImplemented

    def _reduce_field(self, field: Field) -> Reduction:
        return received, self._unless_lent(field).travel(self._pool)

    def _unless_lent(self, field: Field) -> Field:
        return copy_of_tensor(self._pool, field.tensor()) if field.address in LENT else field

    def _reduce_as_tensor(self, field: Field) -> Reduction:
        return received_tensor, field.travel(self._pool)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind is not torch.Tensor:
            if not is_ordinary_subclass(kind):
                return NotImplemented
            plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
            if plain.requires_grad:  # Torch lets a subclass pass with any history.
                plain = plain.detach().requires_grad_()
            return as_subclass, (plain, kind, vars(tensor))
        if tensor.is_quantized:
            return tensor.__reduce_ex__(_PROTOCOL)
        if (
            not tensor.is_cpu
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.dtype not in DTYPES
        ):
            return NotImplemented
        if self.deferred is not None:
            self.deferred.append(tensor)
            return _tensor_at, (len(self.deferred) - 1,)
        return self.reduce_plain(tensor)

    def reduce_plain(self, tensor: torch.Tensor) -> Reduction:
        if _has_history(tensor):
            raise RuntimeError(HAS_HISTORY)
        if id(tensor) in self._aliases:
            reference, start = self._aliases[id(tensor)]
            return _alias, (reference, tensor.dtype, _layout(tensor, start), tensor.requires_grad)
        storage = tensor.untyped_storage()
        if (
            storage.is_shared()
            and not (tensor.is_conj() or tensor.is_neg())
            and (shared := self._shared(storage))
        ):
            return _view, (shared, tensor.dtype, _layout(tensor), tensor.requires_grad)
        found = self._in_place(tensor, storage)
        if found is None and _is_simple(tensor):
            field = copy_of_tensor(self._pool, tensor)
            self.nbytes += field.nbytes
            return self._reduce_as_tensor(field)
        field, layout = found or self._copied(tensor)
        return _tensor, (self._reference(field), tensor.dtype, layout, tensor.requires_grad)

    def _reference(self, field: Field) -> _FieldReference:
        return self._references.setdefault(id(field), _FieldReference(field))

    def _shared(self, storage: torch.UntypedStorage) -> _Later | None:
        if self._pool is not None and storage not in self._storages:
            self._storages[storage] = (reduction := reduce_shared(storage)) and _Later(reduction)
        return self._storages.get(storage)

    def keep_together(self, span: Span) -> None:
        storage, start = span.tensors[0].untyped_storage(), span.start
        if self._pool is not None and is_shared_with_trainer(storage):
            return
        if (field := _field_under(storage)) is not None and 2 * (span.stop - start) >= field.nbytes:
            start = 0
        else:
            whole = _view(storage, torch.uint8, (start, (span.stop - start,), (1,)), False)
            field = copy_of_tensor(self._pool, whole)
        self._aliases.update(dict.fromkeys(map(id, span.tensors), (self._reference(field), start)))

    def _in_place(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[Field, Layout] | None:
        if (field := _field_under(storage)) is None or tensor.is_conj() or tensor.is_neg():
            return None
        if 2 * tensor.nbytes < field.nbytes and not hasattr(storage, "has_aliases"):
            return None
        return field, _layout(tensor)

    def _copied(self, tensor: torch.Tensor) -> tuple[Field, Layout]:
        shape, strides = tuple(tensor.shape), tensor.stride()
        if not tensor.numel():
            return allocate(None, (0,), tensor.dtype), (0, shape, strides)
        # An axis that was expanded holds one element.
        sizes = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
        source = tensor.detach().as_strided(sizes, strides)
        has_values = tensor.data_ptr() and not (tensor.is_conj() or tensor.is_neg())
        if has_values and is_affordable(span := span_of(source)):
            whole = source.as_strided(((span.stop - span.start) // tensor.element_size(),), (1,))
            return copy_of_tensor(self._pool, whole), (0, shape, strides)
        field, dense = (
            allocate(self._pool, sizes, tensor.dtype),
            torch.empty_like(source, device="meta").stride(),
        )
        field.tensor().as_strided(sizes, dense).copy_(source)
        return field, (
            0,
            shape,
            tuple([step if stride else 0 for step, stride in zip(dense, strides, strict=True)]),
        )


def _has_history(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and not tensor.is_leaf


def _field_under(storage: torch.UntypedStorage) -> Field | None:
    field = getattr(storage, "slab_field", None)
    return field if field is not None and storage.data_ptr() == field.address else None


def _layout(tensor: torch.Tensor, start: int = 0) -> Layout:
    """Returns its layout within its storage's bytes from `start` on."""
    return int(tensor.storage_offset()) - start // tensor.element_size(), tuple(tensor.shape), tensor.stride()


def _is_simple(tensor: torch.Tensor) -> bool:
    """Tells whether its bytes, its shape and its dtype are all there is to it."""
    flagged = tensor.requires_grad or tensor.is_neg() or tensor.is_conj()
    return not flagged and tensor.is_contiguous() and tensor.data_ptr() != 0 and _has_c_strides(tensor)


def _has_c_strides(tensor: torch.Tensor) -> bool:
    """In a contiguous tensor, an axis of size 1 can still have any stride, which may tell of a format."""
    if 1 not in (shape := tensor.shape):
        return True
    strides = tensor.stride()
    return strides == (*map(operator.mul, shape[1:], strides[1:]), 1)


def _field_filled_by(array: np.ndarray[Any, Any]) -> Field | None:
    """Finds the field under what `_array` returned, so that an array in a slab is not copied again."""
    field = getattr(array.base, "base", None)
    fills = type(field) is Field and (field.address, field.nbytes) == (array.ctypes.data, array.nbytes)
    return field if fills and array.flags.forc else None


def _tensor(field: Field, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> torch.Tensor:
    tensor = field.tensor()
    if tensor.dtype != dtype or layout != (0, field.shape, tensor.stride()):
        return _view(tensor.untyped_storage(), dtype, layout, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _view(storage: Any, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    return tensor.requires_grad_() if requires_grad else tensor


def _alias(field: Field, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> torch.Tensor:
    tensor = _tensor(field, dtype, layout, requires_grad)
    tensor.untyped_storage().has_aliases = True  # type: ignore[attr-defined]
    return tensor


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _array(field: Field, shape: tuple[int, ...], dtype: np.dtype[Any], order: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, field.array(), order=order)


def _private_array(field: Field, *layout: Any) -> np.ndarray[Any, Any]:
    array = _array(field, *layout)
    return array if field.lease is None else array.copy(order="K")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducer: Reducer) -> None:
        self.dispatch_table = forking_reducers()  # The constructor reads this.
        super().__init__(file, _PROTOCOL)
        self.reducer_override = reducer.reduce  # type: ignore[method-assign]


def _pickled(value: Any, reducer: Reducer) -> bytes:
    file = io.BytesIO()
    _Pickler(file, reducer).dump(value)
    return file.getvalue()


class Parcel:
    """Pickles a value in two steps. Drop the value before `seal`, or whatever is LENT gets copied.

    The structure comes first, since only then is it known which tensors overlap.
    """

    def __init__(self, value: Any, pool: Pool | None, reducer: Reducer | None = None) -> None:
        self._pool, self._reducer = pool, (reducer := reducer or Reducer(pool))
        tensors = reducer.deferred = []
        self._structure = _pickled(value, reducer)
        reducer.deferred = None
        for span in overlaps(tensors) if len(tensors) > 1 else ():
            reducer.keep_together(span)
        self._tensors = [_Later(reducer.reduce_plain(tensor)) for tensor in tensors]

    def seal(self) -> bytes:
        """Returns a pickle that the pool's owner can load once. With no pool, it holds all the bytes."""
        payload = self._structure
        if self._tensors:
            payload = _pickled(_Later((_loads_with, (payload, self._tensors))), self._reducer)
        if self._pool is not None:
            self._pool.note_batch(self._reducer.nbytes)
        return payload


def _loads_with(pickled: bytes, tensors: list[torch.Tensor]) -> Any:
    token = _tensors.set(tensors)
    try:
        return pickle.loads(pickled)
    finally:
        _tensors.reset(token)


def _tensor_at(position: int) -> Any:
    return _tensors.get()[position]


def pack(value: Any, pool: Pool | None) -> bytes:
    return Parcel(value, pool).seal()


class _LocalReducer(Reducer):
    """Keeps the fields in this process, and pickles their positions."""

    _arrays_leave_slabs = False

    def __init__(self, pool: Pool, copies_lent: bool) -> None:
        super().__init__(pool)
        self._copies_lent = copies_lent
        self.kept: list[Any] = []

    def _keep(self, value: Any) -> Reduction:
        self.kept.append(value)
        return _kept_here, (len(self.kept) - 1,)

    def _reduce_field(self, field: Field) -> Reduction:
        return self._keep(self._unless_lent(field) if self._copies_lent else field)

    def _reduce_as_tensor(self, field: Field) -> Reduction:
        return self._keep(field.tensor())

    def reduce_plain(self, tensor: torch.Tensor) -> Reduction:
        stays = _has_history(tensor) or is_shared_with_trainer(tensor.untyped_storage())
        return self._keep(tensor) if stays else super().reduce_plain(tensor)


def _kept_here(position: int) -> Any:
    return _kept_by_copy.get()[position]


def copy_to_slabs(value: Any, pool: Pool, copies_lent: bool = False) -> tuple[Any, int]:
    """Returns a copy of `value` for this same process, whose tensors lie in slabs, and their bytes."""
    reducer = _LocalReducer(pool, copies_lent)
    token = _kept_by_copy.set(reducer.kept)
    try:
        return pickle.loads(Parcel(value, pool, reducer).seal()), reducer.nbytes
    finally:
        _kept_by_copy.reset(token)
