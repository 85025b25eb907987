"""Reaches torch's collate handlers, its pinning, and what a tensor hides."""

import contextlib
import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary
from torch.utils.data import get_worker_info

from slabloader.torch_internals.lookup import OWN_WAY, UTILS, is_torchs_own, look_up, private

_registered = private(
    f"{UTILS}.collate.default_collate_fn_map",
    "a handler that the program registers for tensors, arrays, numbers, text or containers is not used",
)


def _stock_handler(key: Any, name: str) -> Any:
    """Handlers are only compared, so the name can stand for one that is not found."""
    registered = (_registered or {}).get(key)
    return private(f"{UTILS}.collate.{name}", OWN_WAY) or (registered if is_torchs_own(registered) else name)


_NUMPY_SCALARS = np.bool_, np.number, np.object_
TEXT_HANDLER = _stock_handler(str, "collate_str_fn")
_TENSOR_HANDLER = _stock_handler(torch.Tensor, "collate_tensor_fn")
_STOCK_HANDLERS: dict[Any, Any] = {
    torch.Tensor: _TENSOR_HANDLER,
    np.ndarray: _stock_handler(np.ndarray, "collate_numpy_array_fn"),
    _NUMPY_SCALARS: _stock_handler(_NUMPY_SCALARS, "collate_numpy_scalar_fn"),
    float: _stock_handler(float, "collate_float_fn"),
    int: _stock_handler(int, "collate_int_fn"),
    str: TEXT_HANDLER,
    bytes: TEXT_HANDLER,
}
HANDLERS: dict[Any, Any] = dict(_STOCK_HANDLERS) if _registered is None else _registered
_has_levels = private("autograd.forward_ad._current_level", "a batch has no forward-mode tangent") is not None


def handlers_are_stock() -> bool:
    return HANDLERS == _STOCK_HANDLERS


def handlers_are_usual() -> bool:
    """Libraries add handlers for their own classes. Those change nothing for tuples of tensors."""
    if handlers_are_stock():
        return True
    added = [kind for kind in HANDLERS if kind not in _STOCK_HANDLERS]
    return list(HANDLERS.items())[: len(_STOCK_HANDLERS)] == list(_STOCK_HANDLERS.items()) and not any(
        not isinstance(kind, type)
        or issubclass(kind, torch.Tensor | np.generic | int)
        or any(issubclass(container, kind) for container in (tuple, list, dict))
        for kind in added
    )


def active_mode() -> str | None:
    """Names what makes torch's batch more than its samples' bytes on the CPU just now, if anything does."""
    if _has_levels and forward_ad._current_level >= 0:
        return "forward-mode AD"
    # A worker inherits a default device that it cannot use.
    if has_torch_function_unary(None) and get_worker_info() is None:
        return "a torch function mode, such as a default device"
    return None


def is_stock_handler(key: Any) -> bool:
    return key in HANDLERS and HANDLERS[key] is _STOCK_HANDLERS.get(key)


def replace_tensor_handler(handler: Callable[..., Any]) -> None:
    """Only workers call this. A handler that the user has registered stays."""
    if is_stock_handler(torch.Tensor):
        HANDLERS[torch.Tensor] = _STOCK_HANDLERS[torch.Tensor] = handler


def stack_in_torch(batch: Any) -> Any:
    """Gives the result of torch's handler in the main process, or else its error in a worker."""
    first = batch[0]
    if (first.is_nested or "sparse" in str(first.layout)) and callable(_TENSOR_HANDLER):
        return _TENSOR_HANDLER(batch)  # This raises torch's own refusal.
    with contextlib.suppress(TypeError, RuntimeError):
        return torch.stack(batch, 0)
    # A worker of torch's asks each row for its size and stacks into a buffer, which fails in other ways.
    sum([row.numel() for row in batch])
    return torch.stack(batch, 0, out=first.new_empty(0))


_ASKS_FOR_FLAGS = "small tensors are collated more slowly"
_impl_address = private("Tensor._cdata", _ASKS_FOR_FLAGS)
_dispatch_keys = private("_C._dispatch_keys", _ASKS_FOR_FLAGS)
_version = private("Tensor._version", "a dataset that overwrites its samples on a device is not noticed")


def tensor_impl_address(tensor: torch.Tensor) -> int:
    """Returns 0 where this torch does not tell."""
    return int(tensor._cdata) if _impl_address else 0


def dispatch_keys(tensor: torch.Tensor) -> int:
    """Returns 0 where this torch does not tell."""
    return int(getattr(_dispatch_keys(tensor), "raw_repr", int)()) if _dispatch_keys else 0


def tensor_version(tensor: torch.Tensor) -> int:
    """Counts its changes in place. Raises LookupError where this torch does not tell."""
    if _version is None:
        raise LookupError("this torch does not count the changes of a tensor")
    return int(tensor._version)


def _pin_each(batch: Any) -> Any:
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if isinstance(batch, Mapping):
        pinned = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        pinned.update({key: _pin_each(value) for key, value in batch.items()})
        return pinned
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*map(_pin_each, batch))
    return list(map(_pin_each, batch)) if isinstance(batch, list | tuple) else batch


_PIN = f"{UTILS}.pin_memory.pin_memory"
private(_PIN, OWN_WAY)


def pin_in_torch(batch: Any) -> Any:
    """Copies what is not pinned yet into torch's pinned allocator."""
    return (look_up(_PIN) or _pin_each)(batch)
