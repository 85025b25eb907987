"""Where pictures come from: an array of pixels, or encoded files."""

import os
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from slabloader.datasets.cache.pixels import PixelCache, key_of_bytes
from slabloader.datasets.images.decode import Reading, check_pixel_limit, open_encoded, pillow
from slabloader.datasets.images.geometry import Geometry, Size
from slabloader.datasets.images.picture import Picture, Pixels
from slabloader.pixels import why_no_decoder

ENCODED = (bytes, bytearray, memoryview)
_IDENTIFYING_ITEMS = 64
# A file that is written twice within one tick of its file system's clock keeps its times. So it is cached
# only once it is older than that: a tick of the kernel's, or two seconds where times have no fractions.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class PixelArray:
    cache = None

    def __init__(self, array: Pixels | torch.Tensor) -> None:
        self.items = array

    @property
    def size(self) -> Size:
        return self.items.shape[1], self.items.shape[2]

    def __len__(self) -> int:
        return len(self.items)

    def images(self) -> Pixels:
        """[N, H, W, C]. It is made anew each time, since a tensor's memory can move."""
        array = self.items.numpy() if isinstance(self.items, torch.Tensor) else np.asarray(self.items)
        return array if array.ndim == 4 else array[..., None]

    def path(self, index: int) -> str | None:
        return None

    def open(self, index: int, geometry: Geometry) -> Picture:
        pixels = self.images()[index]
        return Picture(pixels.shape[:2], pixels.shape[2], lambda: pixels, pixels.shape[:2])


class EncodedFiles:
    """Each item is a path or encoded bytes."""

    size = None  # Each file has its own.

    def __init__(self, items: Sequence[Any], reading: Reading) -> None:
        pillow()  # If it is missing, that is reported now.
        why_no_decoder()  # Forked workers then need not repeat the decoder's self-check.
        self.items, self._length, self.reading = items, len(items), reading
        self.cache: PixelCache | None = None

    def __len__(self) -> int:
        return self._length

    def use_cache(self, geometry: Geometry, max_bytes: int | None) -> None:
        """Ranks that list the same items meet in one cache, with no key to agree on."""
        spread = np.linspace(0, len(self) - 1, min(len(self), _IDENTIFYING_ITEMS)).astype(int).tolist()
        items = [self.items[index] for index in spread]
        marks = [zlib.crc32(item) if isinstance(item, ENCODED) else os.path.abspath(item) for item in items]
        resizing = geometry.resize and (geometry.resize, geometry.interpolation)
        self.cache = PixelCache.of_column((marks, resizing, self.reading), len(self), max_bytes)

    def path(self, index: int) -> str | None:
        item = self.items[index]
        return os.fsdecode(item) if isinstance(item, str | os.PathLike) else None

    def open(self, index: int, geometry: Geometry) -> Picture:
        """With a cache, the picture comes as it is after `resize`."""
        item = self.items[index]
        is_encoded = isinstance(item, ENCODED)
        if not is_encoded and not isinstance(item, str | os.PathLike):
            raise TypeError(f"Image {index} is a {type(item).__name__}. Expected a path or encoded bytes.")
        name = f"Image {index}" if is_encoded else os.fsdecode(item)
        # The key is taken first, so that a change during the read voids it.
        cache, key = self.cache, self.cache and _key(index, item)
        if cache and key and (entry := cache.entry(key)):
            channels = entry.shape[2] if self.reading.keeps_labels else 3
            return Picture(entry.shape[:2], channels, entry.pixels, entry.size_before_resize)
        picture = open_encoded(bytes(item) if is_encoded else _read(item), name, self.reading)
        size = geometry.after_resize(*picture.size)
        if size != picture.size:
            check_pixel_limit(*size, f"{name}, after resize,")
        if cache and key and cache.has_room(size[0] * size[1] * picture.channels):
            pixels = picture.resized(size, geometry.interpolation).pixels()
            cache.put(key, pixels, picture.size)
            return Picture(size, picture.channels, lambda: pixels, picture.size)
        return picture


def _read(path: Any) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _key(index: int, item: Any) -> bytes | None:
    """None while a file could still change unseen.

    A path is keyed by its file's times, so that a cached photo is not even read. Unlike the modification
    time, ctime cannot be set back.
    """
    if isinstance(item, ENCODED):
        return key_of_bytes(b"%d %d %d" % (index, len(item), zlib.crc32(item)))
    now, facts = time.time_ns(), os.stat(item)
    if abs(now - facts.st_ctime_ns) <= (_TICK_NS if facts.st_ctime_ns % 10**9 else _COARSE_TICK_NS):
        return None
    state = index, facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
    return key_of_bytes(b"%d %d %d %d %d %d" % state)
