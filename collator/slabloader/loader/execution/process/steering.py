"""How the trainer can change what persistent workers load, and so spoil a guess at the next epoch.

Those workers have their own copy of the dataset, so only shared memory, a server or a file reaches them. The
shared memory that the dataset holds is compared. A file or a server cannot be, so a dataset that looks as if
it were told through one gets no guesses.
"""

import ctypes
import mmap
import zlib
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch

from slabloader.datasets.protocols import is_told_the_epoch
from slabloader.introspect.walk import held
from slabloader.loader.config import Config
from slabloader.torch_internals import tensor_version

_MOST_BYTES = 16 << 20  # These take some milliseconds to read, twice in each epoch.
_BUFFERS = (ctypes.Array.__mro__[1], mmap.mmap, memoryview)  # The base of ctypes' values has no public name.


class Unwatchable(Exception):
    """Its message goes on from "the dataset"."""


def shared_contents(config: Config) -> dict[int, Any]:
    """The result stays equal for as long as nothing is written to the shared memory of the dataset."""
    contents = {}
    for holder in held(config.roots(), _may_steer):
        kind = type(holder)
        if is_told_the_epoch(holder):
            raise Unwatchable(f"is told the epoch by {kind.__name__}.set_epoch")
        if issubclass(kind, BaseProxy):
            raise Unwatchable("reads from a multiprocessing.Manager")
        if (content := _content(holder)) is not None:
            contents[id(holder)] = content
    return contents


def _may_steer(value: Any) -> bool:
    """To want everything would let a long list of records use up the search."""
    kind = type(value)
    return issubclass(kind, (torch.Tensor, np.ndarray, BaseProxy, *_BUFFERS)) or is_told_the_epoch(value)


def _content(value: Any) -> Any:
    """Returns None unless it may be writable shared memory."""
    kind = type(value)
    if kind in (torch.Tensor, torch.nn.Parameter):
        if not (value.is_cpu and value.layout is torch.strided and value.is_shared()):
            return None
        storage = value.untyped_storage()
        # Torch counts its own writes. Those through NumPy show only in the bytes.
        version = value.is_inference() or tensor_version(value)
        size = storage.nbytes() if storage.nbytes() <= _MOST_BYTES else 0
        return version, zlib.crc32(ctypes.string_at(storage.data_ptr(), size))
    if issubclass(kind, np.ndarray):
        while issubclass(type(value), np.ndarray):
            value = value.base
        return _content(value)
    if not issubclass(kind, _BUFFERS):
        return None
    try:
        view = memoryview(value)
    except ValueError:  # It is closed.
        return None
    with view:
        if view.nbytes > _MOST_BYTES and not view.readonly:
            raise Unwatchable(f"holds over {_MOST_BYTES >> 20} MiB of writable shared memory")
        return None if view.readonly else zlib.crc32(view.tobytes())
