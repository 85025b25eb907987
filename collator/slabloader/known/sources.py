"""Where a known dataset's pictures and labels come from. An entry of the registry returns one of these.

A source reads the dataset's own containers when it is asked, and only at that index. So it sees edits in
place, and a forked worker copies no more pages than it does under torch.
"""

import collections
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slabloader import pixels
from slabloader.datasets.cache.pixels import PixelCache, key_of_bytes
from slabloader.known.guard import Guard
from slabloader.known.plan import Declined, Indices

# The methods that Pillow's own code calls. Those that a library's code names, the Guard finds by itself.
_OF_A_PICTURE = "convert", "load", "copy", "paste", "tobytes", "__array_interface__"
_OF_A_JPEG = "__init__", "_open", "load", "load_prepare", "load_read", "load_end", "convert"
# The bytes of each JPEG's pixels, since a fetcher last took them for the advice on a cache.
DECODED = collections.deque[int](maxlen=1 << 16)


class Arrays:
    """`pictures` gives uint8 of [N, H, W, C]. With `makes_int`, the dataset calls int() on each label."""

    def __init__(self, pictures: Callable[[], Any], labels: Any, makes_int: bool, guard: Guard) -> None:
        def layout() -> Any:
            try:
                return (found := pictures()).dtype, found.shape[1:]
            except (RuntimeError, TypeError, ValueError, IndexError):
                return None, ()

        dtype, shape = guard.result(layout)
        if dtype != np.uint8 or len(shape) != 3 or shape[2] not in (1, 3) or not all(shape):
            raise Declined("its pictures are not bytes, in one channel or three")
        if type(labels) not in (list, tuple, np.ndarray, torch.Tensor):
            raise Declined("its labels are not a list, an array or a tensor")
        _guard_pillow(guard, "fromarray", "frombuffer", "frombytes", "new")
        self.pictures, self.size, self.channels = pictures, shape[:2], shape[2]
        self._labels, self._makes_int = labels, makes_int

    def picture(self, index: int, cache: PixelCache | None) -> Any:
        return self.pictures()[index]

    def label(self, index: int) -> Any:
        return int(self._labels[index]) if self._makes_int else self._labels[index]

    def labels(self, indices: Indices) -> Any:
        """As `default_collate` would batch them, or None."""
        labels = self._labels
        if type(labels) is torch.Tensor and labels.dtype is torch.int64 and labels.is_cpu:
            labels = labels.numpy()
        if type(labels) is np.ndarray and labels.ndim == 1 and labels.dtype == np.int64:
            return labels[indices]
        read = self.label if self._makes_int else labels.__getitem__
        return as_labels(list(map(read, indices.tolist())))


class Files:
    """`samples` holds a path and a label for each. A file is what Pillow opens and converts to RGB."""

    size, channels = None, 3

    def __init__(self, samples: Any, guard: Guard) -> None:
        if type(samples) not in (list, tuple):
            raise Declined("its `samples` are not a list")
        _guard_pillow(guard, "open", "new")
        factory = guard.name_in(guard_jpeg(guard), "jpeg_factory")
        if guard.item(sys.modules["PIL.Image"].OPEN, "JPEG")[0] is not factory:
            raise Declined("another plugin than Pillow's own opens JPEG files")
        self._samples = samples

    def path(self, index: int) -> str:
        return os.fsdecode(self._samples[index][0])

    def label(self, index: int) -> Any:
        _, label = self._samples[index]
        if label is None:
            raise Declined("datasets differ in what they make of a missing label")
        return label

    def picture(self, index: int, cache: PixelCache | None) -> Any:
        """A Jpeg, of which only what shows will be decoded, or else pixels."""
        with open(self._samples[index][0], "rb", buffering=0) as file:
            data = file.read()
        jpeg = pixels.open_jpeg(data)
        return decode_in_pillow(data, cache) if jpeg is None else through_cache(jpeg, cache)


def through_cache(jpeg: "pixels.Jpeg", cache: PixelCache | None) -> Any:
    """Its pixels if they are kept, or there is room to keep them. Otherwise the Jpeg itself."""
    if cache is None:
        DECODED.append(jpeg.height * jpeg.width * jpeg.channels)
        return jpeg
    kept = cache.get(key := key_of_bytes(jpeg.data))
    is_wanted = kept is None and cache.has_room(jpeg.height * jpeg.width * jpeg.channels)
    if is_wanted and (kept := jpeg.decode()) is not None:
        cache.put(key, kept)
    return jpeg if kept is None else kept


def guard_jpeg(guard: Guard) -> Any:
    """Returns Pillow's plugin."""
    plugin = importlib.import_module("PIL.JpegImagePlugin")
    for name in _OF_A_JPEG:
        guard.method(guard.name_in(plugin, "JpegImageFile"), name)
    return plugin


def decode_in_pillow(data: bytes, cache: PixelCache | None = None) -> Any:
    """A file is opened also if its pixels are kept, since that applies Pillow's limit on their number."""
    picture = sys.modules["PIL.Image"].open(io.BytesIO(data))
    if cache is None or sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES:
        return np.asarray(picture.convert("RGB"))
    if (kept := cache.get(key := key_of_bytes(data))) is None:
        kept = np.asarray(picture.convert("RGB"))
        if cache.has_room(kept.nbytes):
            cache.put(key, kept)
    return kept


def as_labels(labels: list[Any]) -> Any:
    """None unless `default_collate` would make a vector of int64 of them."""
    return np.array(labels, np.int64) if set(map(type, labels)) in ({int}, {np.int64}) else None


def _guard_pillow(guard: Guard, *functions: str) -> None:
    image = sys.modules["PIL.Image"]
    for name in functions:
        guard.name_in(image, name)
    for name in _OF_A_PICTURE:
        guard.method(image.Image, name)
