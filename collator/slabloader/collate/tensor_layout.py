"""Finds the words that csrc/tensor_flags.h reads, by comparing tensors whose flags are known."""

import ctypes

import torch

from slabloader.torch_internals import dispatch_keys, tensor_impl_address

_MOST_IMPL_WORDS = 32


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _find(addresses: list[int], values: list[int], limit: int) -> int:
    """Returns the first word at which each of these objects holds its value, or 0."""
    return next((at for at in range(limit) if [_words(each, at + 1)[at] for each in addresses] == values), 0)


def probe() -> tuple[int, int, int, int]:
    """Returns the fields of a tensor_layout. All are zero unless every word is found."""
    with torch.inference_mode(False):
        plain, tracked = (torch.zeros(2, dtype=torch.complex64, device="cpu") for _ in range(2))
        samples = [plain, plain.conj(), plain.conj().imag, tracked]
        impls, keys = list(map(tensor_impl_address, samples)), list(map(dispatch_keys, samples))
        if not all(impls + keys):
            return 0, 0, 0, 0
        impl_at = _find(list(map(id, samples)), impls, torch.Tensor.__basicsize__ // 8)
        keys_at = _find(impls, keys, _MOST_IMPL_WORDS)  # They come last, so nothing is read past them.
        before = _words(impls[3], keys_at)
        tracked.requires_grad_()
    changed = [at for at, word in enumerate(_words(impls[3], keys_at)) if word and not before[at]]
    if not impl_at or len(set(keys[:3])) != 3 or len(changed) != 1 or _words(impls[0], keys_at)[changed[0]]:
        return 0, 0, 0, 0
    return impl_at, keys_at, changed[0], keys[0]
