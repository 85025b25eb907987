"""A batch of dicts, seen column by column. Arrow tables and lists of samples both come to this form."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.known.backend import join, join_ints
from slabloader.known.plan import Declined
from slabloader.slabs.backend import Pool, allocate

Form = Literal["python", "torch", "numpy"]  # what each sample holds: lists and numbers, tensors, or arrays
_NUMBERS: dict[type, tuple[Any, Form]] = {
    int: (np.int64, "python"),
    float: (np.float64, "python"),
    bool: (np.bool_, "python"),
    np.int64: (np.int64, "numpy"),
    np.float32: (np.float32, "numpy"),
}
_IN_TORCH = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}


class Column(NamedTuple):
    values: NDArray[Any]  # The rows lie end to end along the first axis.
    lengths: NDArray[np.int64] | None  # None if each row is one number
    form: Form

    @property
    def kind(self) -> Any:
        """All that a library's code could branch on, apart from lengths and values."""
        return self.form, self.values.dtype, self.values.ndim, self.lengths is None

    def rectangle(self) -> NDArray[Any] | None:
        """The values with an axis for the rows, if those are of one length."""
        if self.lengths is None:
            return self.values
        if len(self.values) != len(self.lengths) * self.lengths.max():
            return None
        return self.values.reshape(len(self.lengths), int(self.lengths[0]), *self.values.shape[1:])

    def stacked(self, pool: "Pool | None", dtype: Any = None) -> torch.Tensor:
        if (values := self.rectangle()) is None or not values.size:
            raise Declined("a column that it does not pad has empty or uneven rows")
        field = allocate(pool, values.shape, _IN_TORCH[np.dtype(dtype or values.dtype)])
        with np.errstate(over="raise"):
            field.array()[...] = values
        return field.tensor()

    def cells(self) -> list[Any]:
        """Each row as Hugging Face's formatters give it. Rows of one length are views of one batch."""
        values, whole = self.values, self.rectangle()
        if whole is not None:
            if self.form == "python":
                return whole.tolist()  # type: ignore[no-any-return]
            batch = torch.tensor(whole) if self.form == "torch" else whole
            return [batch[row] for row in range(len(whole))]
        assert self.lengths is not None
        ends = self.lengths.cumsum().tolist()
        parts = [values[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
        if self.form == "numpy":
            return [part.copy() for part in parts] if values.flags.writeable else parts
        return [torch.tensor(part) if self.form == "torch" else part.tolist() for part in parts]


Columns = dict[str, Column | None]  # None stands for text.


def columns_of(samples: list[Any]) -> Columns:
    """As in the libraries, the first sample says which keys there are."""
    return {key: _column_of(key, [sample[key] for sample in samples]) for key in samples[0]}


def _column_of(key: str, items: list[Any]) -> Column | None:
    kind, *others = set(map(type, items))
    if not others:
        if kind is str:
            return None
        if kind in _NUMBERS:
            return Column(np.array(items, _NUMBERS[kind][0]), None, _NUMBERS[kind][1])
        if kind is list and (ints := join_ints(items)) is not None:
            return Column(*ints, "python")
        is_flat = (kind is torch.Tensor and items[0].ndim < 2) or (kind is np.ndarray and items[0].ndim == 1)
        if is_flat and (joined := join(None, items)) and (values := joined[0].array()).dtype in _IN_TORCH:
            return Column(
                values, joined[1] if items[0].ndim else None, "numpy" if kind is np.ndarray else "torch"
            )
    raise Declined(f"its column {key!r} is not made of numbers or of flat rows of one type")
