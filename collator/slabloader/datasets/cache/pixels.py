"""Decoded pixels, kept once for each machine: for `--cache`, and for `Images`.

The store's slots serve as a hash table with linear probing. An entry's head holds its key and its shape, and
its pixels follow. A key stands for what the pixels were decoded from, so a file that has changed has another
key and nothing is ever stale. Nothing is evicted, since each epoch reads every image once.
"""

import hashlib
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabloader import messages
from slabloader.datasets.backend import Store
from slabloader.system.memory import available_memory
from slabwatch.units import format_size

Pixels = NDArray[Any]  # [H, W, C]

# The key, the shape, the height and width before any resize, and NumPy's code for the type.
_HEAD = struct.Struct("=32s5Ic")
_BYTES_PER_SLOT = 2048  # so that even images of 32 by 32 pixels fill the memory before the table
_SPARE_SLOTS = 16
_WORTH_MAPPING = 1 << 17  # less is copied in the time that a mapping takes


def key_of_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class PixelCache:
    """One process's handle. The memory lives until the last handle on the machine is dropped."""

    def __init__(self, store: "Store") -> None:
        self._store = store

    @classmethod
    def of_machine(cls, max_bytes: int) -> "PixelCache | None":
        """The one cache of all who give this size, which includes the table."""
        slots = min(max_bytes, available_memory()) // _BYTES_PER_SLOT + _SPARE_SLOTS
        return cls._join(max_bytes, slots, max(0, max_bytes - Store.table_bytes(slots)) if Store else 0)

    @classmethod
    def of_column(cls, identity: object, length: int, max_bytes: int | None) -> "PixelCache | None":
        """A cache for `length` images, which all who give this identity share."""
        return cls._join((identity, length), 2 * length + _SPARE_SLOTS, max_bytes)

    @classmethod
    def _join(cls, identity: object, slots: int, max_bytes: int | None) -> "PixelCache | None":
        if Store is None:
            messages.warn("A cache of pixels needs Linux. Files are decoded at every read.")
            return None
        try:
            import PIL

            # Another installation of Pillow may decode the same bytes to other pixels.
            name = key_of_bytes(ascii((identity, PIL.__version__, PIL.__file__)).encode()).hex()[:32]
            return cls(Store.join(f"pixels-{name}", slots, max_bytes))
        except (OSError, MemoryError, ImportError) as error:
            messages.warn(f"No cache of pixels could be made ({error}). Files are decoded at every read.")
            return None

    def __digested__(self) -> dict[str, object]:
        return {}

    def get(self, key: bytes) -> Pixels | None:
        """Read-only pixels. Large ones are a view of the shared memory, so a crop touches only its part."""
        return found[0] if (found := self.get_with_origin(key)) else None

    def get_with_origin(self, key: bytes) -> tuple[Pixels, tuple[int, int]] | None:
        """The pixels, and the height and width that the image had before it was resized."""
        if (entry := self._find(key)[1]) is None:
            return None
        head, offset = entry
        _, height, width, channels, first_height, first_width, code = _HEAD.unpack(head)
        dtype, file = np.dtype(code), self._store.file
        size = height * width * channels * dtype.itemsize
        try:
            data = file.view(offset, size) if size >= _WORTH_MAPPING else file.read(offset, size)
        except OSError:  # The process may map no more.
            return None
        return np.ndarray((height, width, channels), dtype, data), (first_height, first_width)

    def _find(self, key: bytes) -> tuple[int | None, tuple[bytes, int] | None]:
        """The key's slot with its entry, or else the first free slot, if there is one."""
        store, start = self._store, int.from_bytes(key[:8], "little")
        for step in range(store.length):
            entry = store.entry(slot := (start + step) % store.length)
            if entry is None or entry[0].startswith(key):
                return slot, entry
        return None, None

    def has_room(self, size: int) -> bool:
        """Without room, a caller should not decode more of an image than it needs."""
        store = self._store
        # Probing gets slow in a table that is nearly full.
        if 4 * store.count < 3 * store.length and store.has_room(_HEAD.size + size):
            return True
        self._report_full()
        return False

    def put(self, key: bytes, pixels: Pixels, origin: tuple[int, int] | None = None) -> None:
        slot, entry = self._find(key)
        if slot is None or entry is not None:
            return
        head = _HEAD.pack(key, *pixels.shape, *(origin or pixels.shape[:2]), pixels.dtype.char.encode())
        if (written := self._store.append(head, [np.ascontiguousarray(pixels).data.cast("B")])) is None:
            return self._report_full()
        while slot is not None and entry is None and not self._store.publish(slot, written):
            slot, entry = self._find(key)  # Another process has taken that slot meanwhile.

    def _report_full(self) -> None:
        if (store := self._store).is_first_to_notice("full"):
            messages.warn(
                f"The cache of pixels has no more room, with {store.count} images in "
                f"{format_size(store.used)}. The others are decoded at every read. Give the cache a larger "
                "size if memory allows, or keep smaller images."
            )

    def stats(self) -> dict[str, int]:
        return self._store.stats()
