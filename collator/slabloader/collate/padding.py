"""Says what to pad, and with what. The rows themselves are written by the compiled collator."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from slabloader.collate.fallback import Labels, Path, field_name, quoted, sample_name
from slabloader.errors import CollateError


@dataclasses.dataclass(frozen=True)
class Pad:
    """How to pad one field: along a row's first axis, as `pad_sequence(batch_first=True)` does, or others.

    Args:
        value: The filler. One that does not fit an integer or bool field raises `CollateError`.
        axes: The axes of a row that may differ in size, such as `(1, 2)` for images of `[C, H, W]`.
        side: Where the filler goes, on each of those axes.
        multiple_of: Round each of those sizes up to a multiple of this.
        mask: The name of a new key beside the field: a bool tensor that is true for real entries. It has the
            batch's axis and the padded ones, such as `[B, H, W]`.
        lengths: The name of a new key beside the field: an int64 tensor of the sizes before padding. With
            several axes it has a column for each, in the order of a row's axes.

    Mixed dtypes are promoted, and lists get the dtype that `torch.tensor` gives them. An empty row takes the
    other rows' dtype and trailing axes. A field that is `[]` in every sample becomes `[batch, 0]`, so return
    an array of shape `(0, 4)` for an image without boxes. Gradients flow back to the rows, which
    takes `num_workers=0`.
    """

    __module__ = "slabloader"  # Pickles name it so, wherever it moves.

    value: Any = 0
    _: dataclasses.KW_ONLY
    axes: int | Sequence[int] = (0,)
    side: Literal["left", "right"] = "right"
    multiple_of: int = 1
    mask: Any = None
    lengths: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.value, np.generic | torch.Tensor):
            object.__setattr__(self, "value", self.value.item())
        if not isinstance(self.value, numbers.Number):
            raise TypeError(f"A pad value must be a number, such as 0, but got {self.value!r}.")
        axes: Any = tuple(self.axes) if isinstance(self.axes, list | tuple | range) else (self.axes,)
        if not axes or not all(type(it) is int or isinstance(it, np.integer) for it in axes):
            raise TypeError(f"Pad's axes must be whole numbers, such as (1, 2), but got {self.axes!r}.")
        object.__setattr__(self, "axes", tuple(map(operator.index, axes)))
        if self.side not in ("left", "right"):
            raise ValueError(f'Pad\'s side must be "left" or "right", but got {self.side!r}.')
        if not isinstance(self.multiple_of, numbers.Integral) or self.multiple_of < 1:
            raise ValueError(f"Pad's multiple_of must be a positive integer, but got {self.multiple_of!r}.")
        if isinstance(self.mask, bool) or isinstance(self.lengths, bool):
            raise TypeError('Pad\'s mask and lengths are the names of new keys, as in mask="mask".')

    @property
    def new_keys(self) -> list[Any]:
        return [key for key in (self.mask, self.lengths) if key is not None]


PadTree = Pad | dict[Any, Any]


def pad_tree(pad: Mapping[Any, Any] | None) -> PadTree | None:
    """Turns the `pad` argument into nested dicts that follow the structure of a sample."""
    if pad is None:
        return None
    if not isinstance(pad, Mapping):
        raise TypeError(f'pad must map fields to values, as in pad={{"tokens": 0}}, but got {pad!r}.')
    top: dict[Any, Any] = {}
    for field, value in pad.items():
        *parents, last = ("sample", *field) if isinstance(field, tuple) else ("sample", field)
        branch = top
        for key in parents:
            branch = branch.setdefault(key, {}) if isinstance(branch, dict) else branch
        if not isinstance(branch, dict) or last in branch:
            raise ValueError(f"pad names {field!r} twice, or both a field and a part of it. Keep one.")
        branch[last] = value if isinstance(value, Pad) else Pad(value)
    tree: PadTree | None = top.get("sample")
    if isinstance(tree, Pad) and tree.new_keys:
        raise ValueError("mask and lengths are new keys beside a field, so samples must be dicts.")
    return tree


def resolve(tree: dict[Any, Any], container: Any, path: Path) -> dict[Any, Any]:
    """Checks one level of the tree against the first sample, and gives positions in their plain form."""
    if isinstance(container, Mapping):
        known = {key: key for key in container}
    elif isinstance(container, Sequence) and not isinstance(container, str | bytes):
        size = len(container)
        known = {position: position % size for position in range(-size, size)}
        known |= {name: position for position, name in enumerate(getattr(container, "_fields", ()))}
    else:
        known = {}
    taken = set(known)
    for key, pad in tree.items():
        where = field_name((*path, key))
        if key not in known:
            fields = ", ".join(map(quoted, list(dict.fromkeys(known.values()))[:20])) or "none"
            raise CollateError(f"pad names {where}, which the samples lack. The fields there are: {fields}.")
        for new in pad.new_keys if isinstance(pad, Pad) else ():
            if not isinstance(container, Mapping):
                raise CollateError(
                    f"{where}: mask and lengths are new keys, so return this sample as a dict."
                )
            if new in taken:
                raise CollateError(
                    f"{where}: the key {quoted(new)} for its mask or lengths is already in use. "
                    "Choose another name, or pad the existing field instead."
                )
            taken.add(new)
    return {known[key]: pad for key, pad in tree.items()}


def is_whole(value: Any) -> bool:
    return not isinstance(value, float) or value.is_integer()


def filler(value: Any, dtype: torch.dtype, path: Path) -> bytes:
    """Returns the bytes of one padding item."""
    return _filler(value, repr(value), dtype, path)


@functools.lru_cache(maxsize=256)
def _filler(value: Any, spelling: str, dtype: torch.dtype, path: Path) -> bytes:
    """`spelling` keeps apart the values that compare equal, such as 0.0 and -0.0."""
    try:
        item = torch.tensor([value], dtype=dtype, device="cpu")
        fits = dtype.is_floating_point or dtype.is_complex or item.item() == value
    except (RuntimeError, TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise CollateError(
            f"{field_name(path)}: the pad value {value!r} does not fit {dtype}. "
            "Choose another value, or a wider dtype for the samples."
        )
    return item.view(torch.uint8).numpy().tobytes()


def cannot_pad(row: torch.Tensor, path: Path) -> CollateError:
    return CollateError(
        f"{field_name(path)}: rows of {row.dtype} with {row.ndim} axes cannot be padded. "
        "Pad this field in a function of your own, with Collator(fn)."
    )


def _holds_tensors(item: Any) -> bool:
    kinds = set(map(type, item))  # This is far quicker than asking each number.
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        return True
    return (
        kinds <= {list, tuple} and _holds_tensors([part for row in item for part in row]) if item else False
    )


def _converted(item: Any) -> torch.Tensor:
    if isinstance(item, np.ndarray):  # Torch refuses negative strides and foreign byte order.
        item = np.array(item, item.dtype.newbyteorder("="))
    elif isinstance(item, list | tuple) and _holds_tensors(item):  # as_tensor would detach them.
        return torch.stack(list(map(_converted, item)))
    tensor = torch.as_tensor(item, device="cpu")
    if not tensor.numel() and isinstance(item, list | tuple):
        np.array(item)  # This refuses [[], [1]], whose second part torch drops.
    return tensor


def _as_tensor(item: Any, where: str) -> torch.Tensor:
    try:
        tensor = _converted(item)
    except (RuntimeError, TypeError, ValueError) as error:
        raise CollateError(
            f"{where} is not an array or a list of numbers, so it cannot be padded: {error}"
        ) from None
    if tensor.ndim == 0 or tensor.layout is not torch.strided or tensor.is_quantized:
        raise CollateError(f"{where} has no plain first axis to pad. Take this field out of pad.")
    return tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()


def _fits(row: torch.Tensor, shape: list[int], axes: list[int]) -> bool:
    return row.ndim == len(shape) and all(
        axis in axes or row.shape[axis] == size for axis, size in enumerate(shape)
    )


def as_uniform_tensors(items: list[Any], pad: Pad, path: Path, labels: Labels) -> list[torch.Tensor]:
    """Makes plain tensors of one dtype. An empty row, such as `[]`, takes the others' dtype and columns."""
    name = field_name(path)
    tensors = [_as_tensor(item, f"{name}: {sample_name(labels, row)}") for row, item in enumerate(items)]
    rows = [row for row, tensor in enumerate(tensors) if len(tensor)]
    rows = rows or [max(range(len(tensors)), key=lambda row: tensors[row].ndim)]
    model = tensors[rows[0]]
    axes = _padded_axes(pad, model.ndim, name)
    emptied = [0 if axis in axes else size for axis, size in enumerate(model.shape)]
    for row in rows:
        if not _fits(tensors[row], emptied, axes):
            raise CollateError(
                f"{name}: {sample_name(labels, row)} has shape {tuple(tensors[row].shape)}, but "
                f"{sample_name(labels, rows[0])} has {tuple(model.shape)}. Only axes={pad.axes} may differ "
                "in size. Name any other in Pad(axes=...)."
            )
    dtype = model.dtype
    for row in rows:
        try:
            if tensors[row].dtype is not dtype:
                dtype = torch.promote_types(dtype, tensors[row].dtype)
        except RuntimeError:
            raise CollateError(
                f"{name}: {sample_name(labels, row)} is {tensors[row].dtype}, and torch cannot mix that with "
                f"the {dtype} of the samples before it. Give this field one dtype in every sample."
            ) from None
    nothing = model[tuple(map(slice, emptied))]
    return [
        (tensor if len(tensor) or _fits(tensor, emptied, axes) else nothing).to(dtype) for tensor in tensors
    ]


def _padded_axes(pad: Pad, ndim: int, name: str) -> list[int]:
    given: Any = pad.axes
    axes = sorted({axis % ndim for axis in given if -ndim <= axis < ndim})
    if len(axes) < len(given):
        raise CollateError(
            f"{name}: its rows have the axes 0 to {ndim - 1}, so axes={given} names one twice, or one that "
            "they lack. Count the axes of one sample, without that of the batch."
        )
    return axes


def pad_in_torch(
    rows: list[torch.Tensor], pad: Pad, path: Path, empty: Callable[[Any, Any], torch.Tensor] | None = None
) -> tuple[torch.Tensor, dict[Any, torch.Tensor]]:
    """Returns the batch of uniform rows, and the fields beside it. Without `empty`, autograd sees it all."""
    first, is_left = rows[0], pad.side == "left"
    filler(pad.value, first.dtype, path)
    axes, shape = _padded_axes(pad, first.ndim, field_name(path)), [len(rows), *first.shape]
    sizes = torch.tensor([[row.shape[axis] for axis in axes] for row in rows], device="cpu")
    widths = [most + -most % pad.multiple_of for most in sizes.amax(0).tolist()]
    for axis, width in zip(axes, widths, strict=True):
        shape[axis + 1] = width
    values = (first.new_empty(shape) if empty is None else empty(shape, first.dtype)).fill_(pad.value)
    beside = {}
    if pad.mask is not None:
        mask = beside[pad.mask] = torch.zeros((len(rows), *widths), dtype=torch.bool, device="cpu")
    for at, row in enumerate(rows):
        box = [
            slice(most - size, most) if is_left else slice(size)
            for size, most in zip(row.shape, shape[1:], strict=True)
        ]
        values[at][tuple(box)] = row
        if pad.mask is not None:
            mask[at][tuple(box[axis] for axis in axes)] = True
    if pad.lengths is not None:
        beside[pad.lengths] = sizes if len(axes) > 1 else sizes[:, 0].clone()
    return values, beside
