"""Puts kernels of ours before torch's, for one thread and for the length of a `with` block.

They hang on a dispatch key that torch keeps free, and that only such a block switches on. So they run below
every `__torch_function__`, however the program has imported the operator, and cost nothing elsewhere.
Replacing `torch.cat` itself would mislead subclasses that ask whether `func is torch.cat`.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from slabloader.torch_internals.lookup import private

_COPIES = "what a collate function or a tensor subclass makes is copied once more"
_parse_key = private("_C._parse_dispatch_key", _COPIES)
_including = private("_C._IncludeDispatchKeyGuard", _COPIES)
_key_set = private("_C.DispatchKeySet", _COPIES)
_without_subclasses = private("_C.DisableTorchFunctionSubclass", _COPIES)
_new_shared = private("UntypedStorage._new_shared", _COPIES)
_KEY = "TESTING_ONLY_GenericMode"
without_subclasses = _without_subclasses or contextlib.nullcontext


class Interception:
    """`kernels` maps an operator to a function with its arguments, which gives None to leave it to torch.

    A kernel sees only dense CPU tensors, outside autocast, vmap and the like, and must itself refuse those
    that require grad. Subclasses' `__torch_function__` is off while it runs.
    """

    def __init__(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        self._key = None
        with contextlib.suppress(RuntimeError, TypeError, AttributeError):  # Such a torch goes without.
            self._register(kernels)

    def _register(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        key = _parse_key(_KEY)
        names = _KEY, "CPU", "AutogradCPU", "ADInplaceOrView", "BackendSelect"
        plain = functools.reduce(operator.or_, (_key_set(_parse_key(name)).raw_repr() for name in names))

        def call(torchs: Any, kernel: Any, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if not keys.raw_repr() & ~plain:
                with _without_subclasses():
                    if (result := kernel(*arguments, **keywords)) is not None:
                        return result
            return torchs.redispatch(keys.remove(key), *arguments, **keywords)

        others, ours = self._libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
        others.fallback(torch.library.fallthrough_kernel, _KEY)
        for name, kernel in kernels.items():
            torchs = getattr(torch.ops.aten, name).default
            ours.impl(name, functools.partial(call, torchs, kernel), _KEY, with_keyset=True)
        with _including(key):
            torch.zeros(0, device="cpu")  # A torch that calls kernels in another way fails here.
        self._key = key

    def active(self) -> Any:
        return contextlib.nullcontext() if self._key is None else _including(self._key)


def replace_shared_allocator(allocate: Callable[[int], torch.UntypedStorage | None]) -> None:
    """Only workers call this. Collate functions ask for memory in this way, after torch's example."""

    def new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        storage = allocate(size) if str(device) == "cpu" else None
        return _new_shared(size, device=device) if storage is None else storage

    if _new_shared is not None:
        torch.UntypedStorage._new_shared = classmethod(new_shared)  # type: ignore[assignment]
