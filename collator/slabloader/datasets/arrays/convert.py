"""Convert: its checks, and its steps in NumPy, which are the definition that the kernels must equal."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray

from slabloader.datasets.arrays.dtypes import NUMPY_DTYPES, TORCH_DTYPES
from slabloader.datasets.arrays.pickling import pack_column, unpack_column


class Convert:
    """A column of an ArrayDataset that is converted as it is read. `array` itself is never changed.

    Each row has its axes permuted, is cast to `dtype`, divided by `divide`, has `mean` subtracted and is
    divided by `std`. `mean` and `std` are one number, or one for each channel, which is the first axis after
    permuting. All operands are rounded to `dtype` first, and all arithmetic is done in it.

    The result equals that of NumPy, bit for bit. `dtype` is bool, an integer, or a float of 16, 32 or 64
    bits, and the last three steps need a float. For bfloat16, convert to float32 and cast later. Vector code
    does the conversions to float32, float64 and int64, a table the others from single bytes, and NumPy the
    rest.
    """

    __module__ = "slabloader"

    def __init__(
        self,
        array: NDArray[Any] | torch.Tensor,
        *,
        dtype: DTypeLike | torch.dtype,
        permute: Sequence[int] | None = None,
        divide: float | None = None,
        mean: ArrayLike | torch.Tensor | None = None,
        std: ArrayLike | torch.Tensor | None = None,
    ) -> None:
        _check_source(array)
        self.array = array
        self.dtype = _target_dtype(dtype)
        self.permute = _row_axes(permute, tuple(array.shape[1:]))
        self.divide = self._operand("divide", divide, channels=1)
        channels = self.shape[1] if self.permute else 1
        self.mean = self._operand("mean", mean, channels)
        self.std = self._operand("std", std, channels)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.array.shape
        return (sizes[0], *(sizes[1 + axis] for axis in self.permute))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        """One row, or for a slice or an array of indices several. Tensors give tensors."""
        if isinstance(index, tuple):
            raise IndexError(f"Convert is indexed by rows alone, not by {index!r}. Index the row it gives.")
        rows = self.apply_steps(self.permuted()[index.numpy() if torch.is_tensor(index) else index])
        if isinstance(self.array, torch.Tensor):
            return torch.from_numpy(rows)
        # torch collates uint64 as 0-d arrays, but not as scalars.
        return rows if rows.ndim or self.dtype == np.uint64 else rows[()]

    def permuted(self) -> NDArray[Any]:
        # This view of the source after the first step is for the loader's gather, and not for the reference.
        source = self.array.numpy() if isinstance(self.array, torch.Tensor) else np.asarray(self.array)
        return source.transpose(0, *(1 + axis for axis in self.permute))

    def apply_steps(self, permuted_rows: Any) -> NDArray[Any]:
        # It does the steps after the first, on a new array.
        rows: NDArray[Any] = np.asarray(permuted_rows).astype(self.dtype, order="C")
        if self.divide is not None:
            rows /= self.divide
        if self.mean is not None:
            rows -= self.mean
        if self.std is not None:
            rows /= self.std
        return rows

    def _operand(self, name: str, value: Any, channels: int) -> NDArray[Any] | None:
        """One number becomes a 0-d array, and several are shaped to broadcast along a row's first axis."""
        if value is None:
            return None
        if self.dtype.kind != "f":
            raise ValueError(
                f"Convert: {name} needs a floating-point dtype such as float32, not {self.dtype}."
            )
        numbers = np.asarray(value.tolist() if torch.is_tensor(value) else value)
        if numbers.dtype.kind not in "iuf":
            raise TypeError(f"Convert: {name} must be made of numbers, not {value!r}.")
        if numbers.size != 1 and name == "divide":
            raise ValueError(
                f"Convert: divide must be one number, not {value!r}. For one per channel, use std."
            )
        if numbers.size != 1 and not numbers.size == max(numbers.shape) == channels:
            raise ValueError(
                f"Convert: {name} has shape {numbers.shape}, but rows of shape {self.shape[1:]} have "
                f"{channels} channels on their first axis. Give one number, or one per channel. If the "
                "channels come last, move them first, as in permute=(2, 0, 1)."
            )
        with np.errstate(over="ignore"):
            numbers = numbers.astype(self.dtype)
        if not np.isfinite(numbers).all() or (name != "mean" and not numbers.all()):
            wanted = "finite" if name == "mean" else "finite and not zero"
            raise ValueError(f"Convert: {name} must be {wanted} as {self.dtype}, but is {value!r}.")
        return numbers.reshape(() if numbers.size == 1 else (channels,) + (1,) * (len(self.permute) - 1))

    def __repr__(self) -> str:
        return f"<Convert {tuple(self.array.shape)} {self.array.dtype} -> {self.shape} {self.dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": pack_column(self.array)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, array=unpack_column(state["array"]))


def _check_source(array: object) -> None:
    if isinstance(array, torch.Tensor):
        try:
            array = array.numpy()
        except (TypeError, RuntimeError) as error:
            raise TypeError(f"Convert needs a tensor that NumPy can view: {error}") from None
    if not isinstance(array, np.ndarray):
        raise TypeError(f"Convert needs an array, memmap or tensor, not a {type(array).__name__}.")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Convert needs real numbers, but the array holds {array.dtype}.")
    if array.ndim == 0:
        raise ValueError("Convert needs an array with one row per sample, but this one has no dimensions.")


def _target_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found = NUMPY_DTYPES[dtype] if isinstance(dtype, torch.dtype) else np.dtype(dtype)
    except (KeyError, TypeError):
        found = None
    if dtype is None or found is None or found not in TORCH_DTYPES or found.kind == "c":
        raise TypeError(
            f"Convert: dtype must be a real type that both NumPy and torch have, such as float32, "
            f"not {dtype!r}. For bfloat16, convert to float32 and cast in batch_transform."
        )
    return found


def _row_axes(permute: Sequence[int] | None, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    count = len(row_shape)
    if permute is None:
        return tuple(range(count))
    try:
        axes = tuple(axis + count if axis < 0 else axis for axis in map(operator.index, permute))
    except TypeError:
        raise TypeError(
            f"Convert: permute must be a tuple of axes such as (2, 0, 1), not {permute!r}."
        ) from None
    if sorted(axes) != list(range(count)):
        raise ValueError(
            f"Convert: permute={permute!r} must name each axis of one row once, and a row has shape "
            f"{row_shape}. Leave out the axis of the samples."
        )
    return axes
