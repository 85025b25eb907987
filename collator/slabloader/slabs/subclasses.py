"""Takes a tensor subclass apart into a plain tensor, a type and attributes, and puts it together again."""

import functools
from typing import Any

import torch


@functools.lru_cache(maxsize=256)
def is_ordinary_subclass(kind: type[torch.Tensor]) -> bool:
    """Tells whether a plain tensor, the type and the attributes are all there is to its instances."""
    hooks = "__reduce_ex__", "__torch_dispatch__", "__setstate__", "__getstate__"
    return (
        kind is not torch.Tensor
        and all(getattr(kind, name, None) is getattr(torch.Tensor, name, None) for name in hooks)
        and not getattr(kind, "__slots__", ())
    )


def as_subclass(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
