"""Whether two samples hold the same data. Their classes need no `__eq__`: pickle's view of them is used."""

import copyreg
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.dtypes import as_array

# Of the largest value. A sum in several threads differs from one in a worker's single thread by far less.
_ROUNDING_STEPS = 128
_MOST_ROUNDING = 0.01  # for 16 bits, where those steps would pass almost anything


def are_equal(one: Any, other: Any, *, but_for_rounding: bool = False) -> bool:
    """NaN equals NaN, and a dict's order does not count. Raises for what cannot be pickled."""
    pending, seen = [(one, other)], {}
    while pending:
        one, other = pending.pop()
        if one is other or (id(one), id(other)) in seen:
            continue
        seen[id(one), id(other)] = one, other  # kept, so that their ids stay their own
        # Without the module, which is `__main__` in one process and has a name in the next.
        if type(one).__qualname__ != type(other).__qualname__:
            return False
        if (parts := _parts(one, other, but_for_rounding)) is None:
            return False
        pending.extend(parts)
    return True


def _parts(one: Any, other: Any, rounding: bool) -> list[tuple[Any, Any]] | None:
    """The pairs that are left to compare, or None if these two differ."""
    kind = type(one)
    if kind in (str, bytes, bytearray, int, bool, set, frozenset):
        return [] if one == other else None
    if kind in (list, tuple):
        return list(zip(one, other, strict=True)) if len(one) == len(other) else None
    if kind is dict:
        return [(one[key], other[key]) for key in one] if one.keys() == other.keys() else None
    if kind in (float, complex, np.ndarray, np.memmap) or isinstance(one, np.generic):
        return _array_parts(np.asarray(one), np.asarray(other), rounding)
    if isinstance(one, torch.Tensor):
        return _tensor_parts(one, other, rounding)
    if isinstance(one, type | types.FunctionType):
        return [(one.__qualname__, other.__qualname__)]
    return [(_reduced(one), _reduced(other))]


def _array_parts(one: NDArray[Any], other: NDArray[Any], rounding: bool) -> list[tuple[Any, Any]] | None:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return None
    if one.dtype.names:  # the padding between fields can hold anything
        return [(one[name], other[name]) for name in one.dtype.names]
    if one.dtype.hasobject:
        return list(zip(one.flat, other.flat, strict=True))
    if one.dtype.kind not in "fc":
        return [] if one.tobytes() == other.tobytes() else None
    return [] if _are_close(one, other, float(np.finfo(one.dtype).eps) if rounding else 0) else None


def _are_close(one: NDArray[Any], other: NDArray[Any], step: float) -> bool:
    if not step:
        return one.tobytes() == other.tobytes() or np.array_equal(one, other, equal_nan=True)
    with np.errstate(all="ignore"):
        largest = float(np.abs(one[np.isfinite(one)]).max(initial=0))
        tolerance = min(_ROUNDING_STEPS * step, _MOST_ROUNDING) * largest
        return np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)


def _tensor_parts(one: torch.Tensor, other: torch.Tensor, rounding: bool) -> list[tuple[Any, Any]] | None:
    if one.dtype is not other.dtype or one.layout is not other.layout or one.is_nested != other.is_nested:
        return None
    if rounding and one.dtype is torch.bfloat16 and one.layout is torch.strided and not one.is_nested:
        close = one.shape == other.shape and _are_close(_values(one.float()), _values(other.float()), 1)
        return [(vars(one), vars(other))] if close else None
    return [(_values(one), _values(other)), (vars(one), vars(other))]


def _values(tensor: torch.Tensor) -> Any:
    """Torch's own pickle of a tensor holds an address, and all the memory that it is a view of."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is not torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return tuple(tensor.shape), sparse.indices(), sparse.values()
    plain = tensor.dequantize() if tensor.is_quantized else tensor.as_subclass(torch.Tensor)
    return as_array(plain.detach().cpu().resolve_conj().resolve_neg())


def _reduced(value: Any) -> Any:
    reducer = copyreg.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):
        return reduction
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]
