"""How a batch crosses processes: its structure by pickle, its tensors and arrays by slab.

A tensor that already lies in a slab is sent as a reference. Any other is copied into one, and only
its own bytes are, however large the storage that it views. Tensors that overlap are copied as one, and
those in memory that the trainer shares are not copied at all.
"""

import io
import pickle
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
from slabloader.slabs.aliases import Span, overlaps
from slabloader.slabs.shared_tensors import is_shared_with_trainer, reduce_shared
from slabloader.torch_internals import forking_reducers

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]
Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape, strides

# That of torch's queues. Under 5, NumPy would keep an array read-only, or in a foreign byte order.
_PROTOCOL = 4

# What the pickle that is being loaded names by position.
_tensors: ContextVar[list[torch.Tensor]] = ContextVar("tensors")
_kept_by_copy: ContextVar[list[Any]] = ContextVar("kept_by_copy")


class _FieldReference:
    """A Field that arrives as a Field. One that is pickled bare arrives as its tensor."""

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

    def __init__(self, pool: Pool | None) -> None:
        self._pool = pool
        self._references: dict[int, _FieldReference] = {}  # so that two views of one slab still share it
        self._aliases: dict[int, tuple[_FieldReference, int]] = {}  # by tensor: its span's copy and start
        self._storages: dict[torch.UntypedStorage, _Later | None] = {}  # those in shared memory
        self.deferred: list[torch.Tensor] | None = None  # while it is a list, tensors are only put there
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
            return _array, (_FieldReference(field), value.shape, dtype, order)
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
            if plain.requires_grad:  # torch lets a subclass pass with any history
                plain = plain.detach().requires_grad_()
            return _subclass, (plain, kind, vars(tensor))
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
        return self._reduce_plain(tensor)

    def _reduce_plain(self, tensor: torch.Tensor) -> Reduction:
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
        field = allocate(self._pool, tensor.shape, tensor.dtype)
        # A dense tensor keeps its strides, as channels-last images need.
        strides = (
            tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        )
        field.tensor().as_strided(tensor.shape, strides).copy_(tensor.detach())
        return field, (0, field.shape, strides)


def _has_history(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and not tensor.is_leaf


def _field_under(storage: torch.UntypedStorage) -> Field | None:
    field = getattr(storage, "slab_field", None)
    return field if field is not None and storage.data_ptr() == field.address else None


def _layout(tensor: torch.Tensor, start: int = 0) -> Layout:
    """Within its storage's bytes from `start` on."""
    return int(tensor.storage_offset()) - start // tensor.element_size(), tuple(tensor.shape), tensor.stride()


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
        return _view(tensor.untyped_storage(), dtype, layout, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _view(storage: Any, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    return tensor.requires_grad_() if requires_grad else tensor


def _alias(field: Field, dtype: torch.dtype, layout: Layout, requires_grad: bool) -> torch.Tensor:
    tensor = _tensor(field, dtype, layout, requires_grad)
    tensor.untyped_storage().has_aliases = True  # type: ignore[attr-defined]  # in case it travels on
    return tensor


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
        super().__init__(file, _PROTOCOL)
        self.reducer_override = reducer.reduce  # type: ignore[method-assign]


def _pickled(value: Any, reducer: Reducer) -> bytes:
    file = io.BytesIO()
    _Pickler(file, reducer).dump(value)
    return file.getvalue()


def _dumps(value: Any, reducer: Reducer) -> bytes:
    """The structure first, since only then is it known which tensors overlap."""
    tensors = reducer.deferred = []
    structure = _pickled(value, reducer)
    reducer.deferred = None
    if not tensors:
        return structure
    for span in overlaps(tensors) if len(tensors) > 1 else ():
        reducer.keep_together(span)
    return _pickled(_Later((_loads_with, (structure, tensors))), reducer)


def _loads_with(pickled: bytes, tensors: list[torch.Tensor]) -> Any:
    token = _tensors.set(tensors)
    try:
        return pickle.loads(pickled)
    finally:
        _tensors.reset(token)


def _tensor_at(position: int) -> Any:
    return _tensors.get()[position]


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
        self.kept: list[Any] = []

    def _keep(self, value: Any) -> Reduction:
        self.kept.append(value)
        return _kept_here, (len(self.kept) - 1,)

    def _reduce_field(self, field: Field) -> Reduction:
        return self._keep(field)

    def _reduce_as_tensor(self, field: Field) -> Reduction:
        return self._keep(field.tensor())

    def _reduce_plain(self, tensor: torch.Tensor) -> Reduction:
        stays = _has_history(tensor) or is_shared_with_trainer(tensor.untyped_storage())
        return self._keep(tensor) if stays else super()._reduce_plain(tensor)


def _kept_here(position: int) -> Any:
    return _kept_by_copy.get()[position]


def copy_to_slabs(value: Any, pool: Pool) -> tuple[Any, int]:
    """A copy of `value` whose tensors lie in slabs, in this same process, and their size in bytes."""
    reducer = _LocalReducer(pool)
    token = _kept_by_copy.set(reducer.kept)
    try:
        return pickle.loads(_dumps(value, reducer)), reducer.nbytes
    finally:
        _kept_by_copy.reset(token)
        pool.note_batch(reducer.nbytes)
