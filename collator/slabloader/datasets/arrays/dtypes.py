"""The dtypes that NumPy and torch share. Only native byte order is listed, as torch knows no other."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_NAMES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
_NAMES += ["bool", "float16", "float32", "float64", "complex64", "complex128"]

TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {np.dtype(name): getattr(torch, name) for name in _NAMES}
NUMPY_DTYPES = {ours: theirs for theirs, ours in TORCH_DTYPES.items()}


def is_plain_tensor(value: object) -> bool:
    """Whether the bytes at `data_ptr()`, with dtype, shape and strides, say all there is to say."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
        and not (value.is_conj() or value.is_neg())
        and (value.data_ptr() != 0 or value.numel() == 0)
    )


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of a plain tensor. A dtype that NumPy lacks becomes integers of its size."""
    if tensor.dtype not in NUMPY_DTYPES:
        tensor = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return tensor.numpy()
