"""Finds the two fields that let a storage over a slab grow, as one from torch's allocator can.

Torch offers no way to wrap foreign memory in a resizable storage. It only takes a flag and an allocator,
though: to grow, torch allocates anew, copies, and drops the old memory through its deleter. Where the two lie
is never assumed. It is found by comparing storages that are known to differ in them.
"""

import ctypes
import sys

import numpy as np
import torch

_LEAST_IMPL_BYTES, _WORD = 88, 8


def _impl(tensor: torch.Tensor) -> bytes:
    return ctypes.string_at(tensor.untyped_storage()._cdata, _LEAST_IMPL_BYTES)


def probe() -> tuple[int, int, int]:
    """Returns where a StorageImpl has the flag and the allocator, and the CPU's allocator, or three zeros."""
    own, other = (torch.empty(size, dtype=torch.uint8, device="cpu") for size in (64, 128))
    foreign = torch.from_numpy(np.empty(64, np.uint8))
    if not hasattr(own.untyped_storage(), "_cdata"):
        return 0, 0, 0
    before = _impl(own)
    own.numpy()  # This clears the flag for good.
    after, others, foreigns = map(_impl, (own, other, foreign))
    flags = [at for at in range(2 * _WORD, len(before)) if before[at] != after[at]]
    if len(flags) != 1 or [each[flags[0]] for each in (before, after, others, foreigns)] != [1, 0, 1, 0]:
        return 0, 0, 0
    # The padding after the flags holds anything, so only whole words count.
    allocators = [
        (at, int.from_bytes(word, sys.byteorder))
        for at in range(flags[0] // _WORD * _WORD + _WORD, len(before), _WORD)
        if (word := before[at : at + _WORD]) == others[at : at + _WORD]
        and any(word[1:-1])
        and not any(foreigns[at : at + _WORD])
    ]
    return (flags[0], *allocators[0]) if len(allocators) == 1 else (0, 0, 0)
