"""Where pictures come from: an array of pixels, or encoded files. Both give them after `resize`."""

import os
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from slabloader.datasets.cache.pixels import PixelCache, key_of_bytes
from slabloader.datasets.images.decode import Reading, check_pixel_limit, libraries, open_encoded
from slabloader.datasets.images.geometry import Geometry
from slabloader.datasets.images.picture import Picture, Pixels, resized

ENCODED = (bytes, bytearray, memoryview)
_IDENTIFYING_ITEMS = 64
# A file that is written twice within one tick of its file system's clock keeps its times. So it is cached
# only once it is older than that: a tick of the kernel's, or two seconds where times have no fractions.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


def _after_resize(picture: Picture, geometry: Geometry) -> Picture:
    size = geometry.after_resize(picture.height, picture.width)
    if size == picture[:2]:
        return picture

    def lines(top: int, bottom: int) -> Pixels:
        return resized(picture.whole(), size, geometry.interpolation)[top:bottom]

    return picture._replace(height=size[0], width=size[1], lines=lines)


class PixelArray:
    def __init__(self, array: Pixels | torch.Tensor) -> None:
        self.items = array

    def __len__(self) -> int:
        return len(self.items)

    def images(self) -> Pixels:
        """[N, H, W, C]. It is made anew each time, since a tensor's memory can move."""
        array = self.items.numpy() if isinstance(self.items, torch.Tensor) else np.asarray(self.items)
        return array if array.ndim == 4 else array[..., None]

    def path(self, index: int) -> str | None:
        return None

    def open(self, index: int, geometry: Geometry) -> Picture:
        return _after_resize(Picture.of(self.images()[index]), geometry)


class EncodedFiles:
    """Each item is a path or encoded bytes."""

    def __init__(self, items: Sequence[Any], reading: Reading) -> None:
        libraries()  # a missing one is reported now, and forked workers need not import them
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
        item = self.items[index]
        is_encoded = isinstance(item, ENCODED)
        if not is_encoded and not isinstance(item, str | os.PathLike):
            raise TypeError(f"Image {index} is a {type(item).__name__}. Expected a path or encoded bytes.")
        name = f"Image {index}" if is_encoded else os.fsdecode(item)
        # The key is taken first, so that a change during the read voids it.
        cache, key = self.cache, self.cache and _key(index, item)
        if cache and key and (cached := cache.get_with_origin(key)):
            return _croppable(Picture.of(cached[0])._replace(size_before_resize=cached[1]), geometry, name)
        picture = open_encoded(bytes(item) if is_encoded else _read(item), name, self.reading)
        if geometry.resize is not None:
            size = geometry.after_resize(picture.height, picture.width)
            check_pixel_limit(*size, f"{name}, after resize,")
            picture = _after_resize(picture, geometry)
        if cache and key and cache.has_room(picture.height * picture.width * picture.channels):
            cache.put(key, pixels := picture.whole(), picture.size_before_resize)
            picture = picture._replace(lines=Picture.of(pixels).lines)
        return _croppable(picture, geometry, name)


def _croppable(picture: Picture, geometry: Geometry, name: str) -> Picture:
    if misfit := geometry.misfit(picture.height, picture.width):
        raise ValueError(f"{name} {misfit}")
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
