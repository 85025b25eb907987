"""Modes, and hooks for all modules, can make code do more than it says."""

from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from slabloader.torch_internals.lookup import private

_LEFT_ALONE = "the transforms of torchvision and timm are left to those libraries"
_HOOKS = [
    private(f"nn.modules.module._global_{kind}_hooks", _LEFT_ALONE)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_count_dispatch_modes = private(
    "_C._len_torch_dispatch_stack", f"install() does not notice a dispatch mode, and {_LEFT_ALONE}"
)
_CAN_TELL = _count_dispatch_modes is not None and None not in _HOOKS


def global_module_hooks() -> list[dict[Any, Any]]:
    return _HOOKS if _CAN_TELL else []


def has_torch_modes() -> bool:
    """Tells whether a mode sees each tensor being made, as that of torch.set_default_device does."""
    return has_torch_function_unary(None) or bool(_count_dispatch_modes and _count_dispatch_modes())


def why_torch_is_not_plain() -> str | None:
    """Returns None if operators do in this thread what they do by default."""
    if not _CAN_TELL:
        return "this torch does not tell of its hooks and modes"
    if has_torch_modes():
        return "a mode of torch is active, such as a default device"
    if torch.get_default_dtype() is not torch.float32:
        return f"torch's default dtype is {torch.get_default_dtype()}"
    return None
