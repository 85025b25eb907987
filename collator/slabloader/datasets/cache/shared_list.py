"""SharedList. Its memory holds the items end to end, and then the offsets at which they start."""

import array
import hashlib
import itertools
import operator
import pickle
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from slabloader.datasets.backend import MemoryFile, can_pass_descriptors
from slabloader.datasets.cache import codec

T = TypeVar("T")

# Text is stored bare. Any other item is a pickle, whose first byte never starts UTF-8.
_BOUNDS = struct.Struct("=QQ")
_WRITE_BYTES = 1 << 20
_LAYOUT = ("_file", "_offsets_at", "_length", "_digest")


class SharedList(Sequence[T]):
    """A read-only list packed in shared memory.

    Reading a Python list writes its items' reference counts, so each forked worker ends up with a copy of
    it. Reading this one writes nothing. Each read gives a new object.

    Items may be anything that pickles, and strings take their UTF-8 bytes plus 8. Workers share the list, and
    each rank builds its own. An ordinary pickle holds the items. Each list holds a file descriptor, so make
    one long list and not one for each sample.
    """

    __module__ = "slabloader"

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = MemoryFile.create("slablist")
        offsets = array.array("Q", [0])
        pending, written, hasher = bytearray(), 0, hashlib.sha256()
        for position, item in enumerate(items):
            if isinstance(item, str) and type(item) is str:
                pending += item.encode("utf-8", "surrogatepass")
            else:
                pending += _pack(position, item)
            offsets.append(written + len(pending))
            if len(pending) >= _WRITE_BYTES:
                hasher.update(pending)
                pending, written = bytearray(), self._file.write(written, pending)
        self._offsets_at = self._file.write(written, pending)
        self._length = len(offsets) - 1
        self._file.write(self._offsets_at, offsets)
        hasher.update(pending)
        hasher.update(offsets)
        self._digest = hasher.digest()

    @property
    def nbytes(self) -> int:
        """The size of the packed list in bytes."""
        return self._offsets_at + 8 * (self._length + 1)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(self._length)[index]]
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"index {index} is out of range for a SharedList of length {self._length}")
        start, end = _BOUNDS.unpack(self._file.read(self._offsets_at + 8 * (index % self._length), 16))
        data = self._file.read(start, end - start)
        return pickle.loads(data) if data.startswith(pickle.PROTO) else data.decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        shown = [repr(item) for item in itertools.islice(self, 3)] + ["..."] * (self._length > 3)
        return f"<SharedList of {self._length}: [{', '.join(shown)}]>"

    def __digested__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_file"}

    def __copy__(self) -> "SharedList[T]":
        return self

    def __deepcopy__(self, memo: object) -> "SharedList[T]":
        return self

    def __getstate__(self) -> dict[str, Any]:
        if can_pass_descriptors():
            return vars(self)
        # This pickle may be kept on disk, so it holds the items and not our layout.
        own = {name: value for name, value in vars(self).items() if name not in _LAYOUT}
        return own | {"_items": list(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_items" in state:
            SharedList.__init__(self, vars(self).pop("_items"))


def _pack(position: int, item: object) -> bytes:
    try:
        return codec.dumps(item)
    except Exception as error:
        raise TypeError(
            f"SharedList: item {position} cannot be pickled, so it cannot be shared: {error}"
        ) from error
