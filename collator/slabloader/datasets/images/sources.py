"""Where pictures come from: an array of pixels, or encoded files. Both give them after `resize`."""

import hashlib
import os
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from slabloader.datasets.arrays.pickling import pack_column, unpack_column
from slabloader.datasets.images.decode import Reading, check_pixel_limit, libraries, open_encoded
from slabloader.datasets.images.geometry import Geometry
from slabloader.datasets.images.picture import Picture, Pixels, resized
from slabloader.datasets.images.pixel_cache import PixelCache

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


class ArraySource:
    def __init__(self, array: Pixels | torch.Tensor) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def images(self) -> Pixels:
        """[N, H, W, C]. It is made anew each time, since a tensor's memory can move."""
        array = self._array.numpy() if isinstance(self._array, torch.Tensor) else np.asarray(self._array)
        return array if array.ndim == 4 else array[..., None]

    def path(self, index: int) -> str | None:
        return None

    def open(self, index: int, geometry: Geometry) -> Picture:
        return _after_resize(Picture.of(self.images()[index]), geometry)

    def __getstate__(self) -> dict[str, Any]:
        return {"array": pack_column(self._array)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._array = unpack_column(state["array"])


class FileSource:
    """Each item is a path or encoded bytes."""

    reading = Reading()  # for pickles that have none

    def __init__(self, items: Sequence[Any], reading: Reading) -> None:
        libraries()  # a missing one is reported now, and forked workers need not import them
        self._items, self._length, self.reading = items, len(items), reading
        self.cache: PixelCache | None = None

    def __len__(self) -> int:
        return self._length

    def use_cache(self, geometry: Geometry, max_bytes: int | None) -> None:
        """Ranks that list the same items meet in one cache, with no key to agree on."""
        spread = np.linspace(0, len(self) - 1, min(len(self), _IDENTIFYING_ITEMS)).astype(int).tolist()
        items = [self._items[index] for index in spread]
        marks = [zlib.crc32(item) if isinstance(item, ENCODED) else os.path.abspath(item) for item in items]
        resizing = geometry.resize and (geometry.resize, geometry.interpolation)
        self.cache = PixelCache.open((marks, resizing, self.reading), len(self), max_bytes)

    def path(self, index: int) -> str | None:
        item = self._items[index]
        return os.fsdecode(item) if isinstance(item, str | os.PathLike) else None

    def open(self, index: int, geometry: Geometry) -> Picture:
        item = self._items[index]
        is_encoded = isinstance(item, ENCODED)
        if not is_encoded and not isinstance(item, str | os.PathLike):
            raise TypeError(f"Image {index} is a {type(item).__name__}. Expected a path or encoded bytes.")
        name = f"Image {index}" if is_encoded else os.fsdecode(item)
        stamp, is_settled = 0, False
        if self.cache is not None:  # the stamp is taken first, so that a change during the read voids it
            stamp, is_settled = (len(item) << 32 | zlib.crc32(item), True) if is_encoded else _stamp(item)
            if (cached := self.cache.get(index, stamp, name)) is not None:
                return _croppable(cached, geometry, name)
        picture = open_encoded(bytes(item) if is_encoded else _read(item), name, self.reading)
        if geometry.resize is not None:
            size = geometry.after_resize(picture.height, picture.width)
            check_pixel_limit(*size, f"{name}, after resize,")
            picture = _after_resize(picture, geometry)
        if self.cache is not None and is_settled:
            picture = self.cache.through(index, stamp, picture)
        return _croppable(picture, geometry, name)


def _croppable(picture: Picture, geometry: Geometry, name: str) -> Picture:
    if misfit := geometry.misfit(picture.height, picture.width):
        raise ValueError(f"{name} {misfit}")
    return picture


def _read(path: Any) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _stamp(path: Any) -> tuple[int, bool]:
    """And whether any later change would alter it. Unlike the modification time, ctime cannot be set back."""
    now, facts = time.time_ns(), os.stat(path)
    state = facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
    stamp = int.from_bytes(hashlib.blake2b(b"%d %d %d %d %d" % state, digest_size=8).digest(), "little")
    tick = _TICK_NS if facts.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    return stamp, abs(now - facts.st_ctime_ns) > tick
