"""Decoded pixels, once per machine. An entry is an image's shape and type, and then its lines.

The identity only says who shares a store. What keeps pixels right is each entry's stamp, which stands for
the bytes that it was decoded from, and is compared at every read.
"""

import hashlib
import logging
import struct

import numpy as np

from slabloader.datasets.backend import Notice, Store
from slabloader.datasets.images.picture import Picture, Pixels
from slabwatch.units import format_size

_log = logging.getLogger("slabloader.cache")
_HEAD = struct.Struct("=5Qc")  # height, width, channels, the size before resize, and NumPy's type code
_VERSION = 2  # of an entry's layout and meaning


class PixelCache:
    def __init__(self, store: "Store") -> None:
        self.store = store

    def __digested__(self) -> dict[str, object]:
        return {}

    @classmethod
    def open(cls, identity: object, length: int, max_bytes: int | None) -> "PixelCache | None":
        if Store is None:
            _log.warning("Images: shared memory needs Linux. Files are decoded at every read.")
            return None
        digest = hashlib.blake2b(ascii((_VERSION, identity, length)).encode(), digest_size=16).hexdigest()
        try:
            return cls(Store.join(f"images-{digest}", length, max_bytes))
        except (OSError, MemoryError) as error:
            _log.warning("Images: no shared memory could be had (%s). Nothing is cached.", str(error))
            return None

    def get(self, index: int, stamp: int, name: str) -> Picture | None:
        if (entry := self.store.entry(index)) is None:
            return None
        tag, head, start = entry
        if tag != stamp:
            if self.store.is_first_to_notice(Notice.STALE):
                _log.warning(
                    "Images: %s is not what was cached for row %d. Images that have changed are decoded at "
                    "every read, until all that use this cache have ended.",
                    name,
                    index,
                )
            return None
        height, width, channels, first_height, first_width, code = _HEAD.unpack_from(head)

        def lines(top: int, bottom: int) -> Pixels:
            pixels = np.empty((bottom - top, width, channels), code.decode())
            if pixels.size:
                self.store.read_into(start + top * width * channels * pixels.itemsize, pixels)
            return pixels

        return Picture(height, width, channels, lines, (first_height, first_width))

    def through(self, index: int, stamp: int, picture: Picture) -> Picture:
        """Keeps the picture if there is room. Otherwise it stays undecoded, as a crop needs less of it."""
        store = self.store
        if store.holds(index):
            return picture
        if store.used + picture.height * picture.width * picture.channels <= store.limit:
            pixels = np.ascontiguousarray(picture.whole())
            head = _HEAD.pack(*pixels.shape, *picture.size_before_resize, pixels.dtype.char.encode())
            picture = picture._replace(lines=Picture.of(pixels).lines)
            if store.put(index, stamp, head, [pixels.reshape(-1).view(np.uint8)]):
                return picture
        if store.is_first_to_notice(Notice.FULL):
            _log.warning(
                "Images: the cache has no more room, with %d of %d images in %s. The others are decoded at "
                "every read. Give `cache` a larger size, or use `resize` to keep smaller images.",
                store.count,
                store.length,
                format_size(store.used),
            )
        return picture
