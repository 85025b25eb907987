"""Decoded pixels, kept once for each machine: for `--cache`, and for `Images`.

The store's slots serve as a hash table with linear probing. An entry's head holds its key and its shape, and
its pixels follow. A key stands for what the pixels were decoded from, so a file that has changed has another
key and nothing is ever stale. Nothing is evicted, since each epoch reads every image once.
"""

import contextlib
import hashlib
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabloader import messages
from slabloader.datasets.backend import Store
from slabloader.system.memory import available_memory
from slabwatch.units import format_size

Pixels = NDArray[Any]  # [H, W, C].

# The key, the shape, the height and width before any resize, and NumPy's code for the type.
_HEAD = struct.Struct("=32s5Ic")
_BYTES_PER_SLOT = 2048  # Even images of 32 by 32 pixels then fill the memory before the table.
_SPARE_SLOTS = 16
_WORTH_MAPPING = 384 << 10  # Less is copied in the time that its page faults would take.


class Entry(NamedTuple):
    shape: tuple[int, int, int]
    size_before_resize: tuple[int, int]
    pixels: Callable[[], Pixels]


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
        table = 0 if Store is None else Store.table_bytes(slots)
        return cls._join(max_bytes, slots, max(0, max_bytes - table))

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
        return entry.pixels() if (entry := self.entry(key)) else None

    def entry(self, key: bytes) -> Entry | None:
        if (found := self._find(key)[1]) is None:
            return None
        (head, offset), file = found, self._store.file
        _, height, width, channels, first_height, first_width, code = _HEAD.unpack(head)
        shape, dtype = (height, width, channels), np.dtype(code)

        def pixels() -> Pixels:
            if (size := height * width * channels * dtype.itemsize) >= _WORTH_MAPPING:
                with contextlib.suppress(OSError):  # The process may be allowed no more mappings.
                    return np.ndarray(shape, dtype, file.view(offset, size))
            return np.ndarray(shape, dtype, file.read(offset, size))

        return Entry(shape, (first_height, first_width), pixels)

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
