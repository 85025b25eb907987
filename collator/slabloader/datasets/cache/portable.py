"""What stands in for linux.py elsewhere."""

from typing import Any


class MemoryFile:
    """Private to its process, and only ever written at its end."""

    def __init__(self) -> None:
        self._data = bytearray()

    @classmethod
    def create(cls, name: str) -> "MemoryFile":
        return cls()

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size])

    def write(self, offset: int, buffer: Any) -> int:
        self._data[offset:] = memoryview(buffer).cast("B")
        return len(self._data)
