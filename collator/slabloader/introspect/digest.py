"""A digest of what a value holds, which is the same in every process that holds the same.

It reads all the data: containers, arrays, tensors and the attributes of objects. Of the program's own classes
and functions it also reads the code, the closures and the globals that they name, and it calls none of their
methods. A library's code counts by its name, and its objects by what they would pickle.

Random generators and handles are left out, and count as None. Handles are open files, connections, locks,
threads, loggers, values shared through `multiprocessing`, and compiled objects that do not pickle. An
attribute that is None counts as absent, so to open a file on first use changes no digest. A read-only memmap
counts as its file's size and times, since it may be larger than memory.

Its work grows with the data, because what it skipped could change unnoticed. A suspicion therefore uses
`checksum.py`, which reads a bounded part.

A class can stand in for its attributes with a method `__digested__`. Digests guard against accidents, not
against forgery. They are not for storing, since they differ between versions of Python.
"""

import array
import collections
import copyreg
import ctypes
import gc
import hashlib
import io
import itertools
import marshal
import mmap
import operator
import os
import pathlib
import pickle
import random
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from multiprocessing.managers import BaseProxy
from multiprocessing.shared_memory import ShareableList, SharedMemory
from typing import Any, NamedTuple

import numpy as np
import torch

from slabloader.errors import is_from_a_handler
from slabloader.introspect.code import is_library, names_in, uses_in, with_inner
from slabloader.introspect.stored import Memory, attributes_of, closure_of

_NUMBERS = frozenset({type(None), bool, int, float, complex})
_ATOMS = _NUMBERS | {str, bytes}
_PLAIN = _ATOMS | {list, tuple, dict}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_HANDLE_PACKAGES = frozenset(
    {"_io", "_socket", "_thread", "asyncio", "concurrent", "h5py", "logging", "mmap", "multiprocessing"}
    | {"queue", "sqlite3", "subprocess", "tarfile", "tempfile", "threading", "weakref", "zipfile"}
)
# No read of a sample runs these.
_UNUSED_METHODS = ("__init__", "__post_init__", "__del__", "__repr__", "__annotate_func__")
_IS_HEAP_TYPE = 1 << 9

_RUN = 512  # So many items go to marshal at once, if they are plain.
_DEEPEST_PLAIN, _LARGEST_PLAIN = 6, 1 << 20  # Beyond these, data may hold itself or one part many times.
_LONGEST_TEXT = 256  # Shorter text stands for itself.
_CHECKED_BYTES = 1 << 16  # Each block of this size has one checksum.
_BLOCK_BYTES = 1 << 22  # An array that has to be copied to be read is copied in blocks of this size.


class Survey(NamedTuple):
    """A place is a chain of names, such as `dataset.steps[].size`. The items of a container share one."""

    digest: bytes
    parts: dict[str, bytes]  # Each place has its own digest.
    generators: list[Any]
    handles: list[tuple[str, Any]]  # Each comes with its place.
    tables: set[str]  # These places hold mappings with entries, or sequences of more than numbers.


def digest(value: object) -> bytes:
    return survey(value).digest


def survey(value: object, name: str = "", ignored: Collection[str] = ()) -> Survey:
    """Returns the digest without the places that are `ignored`, and what was met on the way."""
    walk = _Walk(ignored)
    whole = _hash(walk.of(value, name))
    parts = {place: hasher.digest() for place, hasher in walk.parts.items()}
    return Survey(whole, parts, walk.generators, walk.handles, walk.tables)


def changed_places(before: Survey, after: Survey) -> set[str]:
    """The innermost places at which two surveys differ."""
    changed = {place for place, _ in before.parts.items() ^ after.parts.items()}
    return changed - {place.rpartition(".")[0].rstrip("[]") for place in changed}


def file_stamp(path: Any) -> tuple[int, ...] | None:
    """It changes when the file is written or replaced. It is None if there is no such file."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "slabloader"


def _hash(*parts: Any) -> bytes:
    """Version 2 of marshal writes equal values alike, whether or not they are one object."""
    return hashlib.sha256(marshal.dumps(parts, 2)).digest()


class _Walk:
    """Each method gives a value's digest, or None for what is left out."""

    def __init__(self, ignored: Collection[str]) -> None:
        self.parts: dict[str, Any] = {}
        self.generators: list[Any] = []
        self.handles: list[tuple[str, Any]] = []
        self.tables: set[str] = set()
        self._ignored = ignored
        self._seen: dict[int, bytes | None] = {}
        self._kept: list[object] = []  # While an object lives, no other gets its id.
        self._readers: dict[type, Callable[[_Walk, Any, str], bytes | None]] = {}

    def of(self, value: Any, place: str) -> bytes | None:
        if (kind := type(value)) in _ATOMS:
            if kind in _NUMBERS or len(value) <= _LONGEST_TEXT:
                return None if value is None else marshal.dumps(value, 2)
            return _hash(
                kind.__name__, _bytes(value.encode("utf-8", "surrogatepass") if kind is str else value)
            )
        if (at := id(value)) not in self._seen:
            self._kept.append(value)
            self._seen[at] = _hash("cycle", place)
            if (read := self._readers.get(kind)) is None:
                read = self._readers[kind] = _reader_for(kind)
            self._seen[at] = read(self, value, place)
        return self._seen[at]

    def generator(self, value: Any, place: str) -> None:
        self.generators.append(value)

    def handle(self, value: Any, place: str) -> None:
        self.handles.append((place, value))

    def fields(self, named: Iterable[tuple[Any, Any]], place: str) -> bytes:
        found = []
        for name, value in named:
            inner = f"{place}.{name}"
            if inner not in self._ignored and (part := self.of(value, inner)) is not None:
                found.append((str(name), part))
                if (hasher := self.parts.get(inner)) is None:
                    hasher = self.parts[inner] = hashlib.sha256()
                hasher.update(part)
        return _hash(sorted(found))

    def items(self, items: Iterable[Any], place: str) -> bytes:
        hasher, rest, inner = hashlib.sha256(), iter(items), f"{place}[]"
        while run := list(itertools.islice(rest, _RUN)):
            if not _is_plain(run):
                parts = [self.of(item, inner) for item in run]
                run = [None if part is None else item for item, part in zip(run, parts, strict=True)]
                if None not in parts or not _is_plain(run):
                    hasher.update(_hash(parts))
                    continue
            hasher.update(marshal.dumps(run, 2))
        return hasher.digest()

    def sequence(self, value: Any, place: str) -> bytes:
        base: Any = list if isinstance(value, list) else tuple
        if type(next(base.__iter__(value), None)) not in _NUMBERS:
            self.tables.add(place)
        return self._typed(value, self.items(base.__iter__(value), place), place)

    def mapping(self, value: Any, place: str) -> bytes:
        """Keys whose values are handles are left out with them, as in a table of files by process id."""
        base: Any = next((each for each in (collections.OrderedDict, dict) if isinstance(value, each)), None)
        pairs = list(base.items(value) if base else value.items())
        if not set(map(type, map(operator.itemgetter(1), pairs))) <= _PLAIN:
            pairs = [pair for pair in pairs if pair[1] is None or self.of(pair[1], f"{place}[]") is not None]
        if pairs:
            self.tables.add(place)
        return self._typed(value, self.items(itertools.chain.from_iterable(pairs), place), place)

    def unordered(self, value: Any, place: str) -> bytes:
        base: Any = set if isinstance(value, set) else frozenset
        parts = filter(None, (self.of(item, f"{place}[]") for item in list(base.__iter__(value))))
        return self._typed(value, _hash(sorted(parts)), place)

    def array(self, value: Any, place: str) -> bytes:
        values = np.asarray(value)
        kind = self._typed(value, None, place) if type(value) not in (np.ndarray, np.memmap) else None
        return _hash(kind, values.shape, self._elements(values, place))

    def _elements(self, values: Any, place: str) -> Any:
        if values.dtype.names:  # The padding between fields can hold anything.
            return [(name, self._elements(values[name], place)) for name in values.dtype.names]
        if values.dtype.hasobject:
            return self.items(values.flat, place)
        return values.dtype.str, _place_in_file(values) or _bytes_of_array(values)

    def tensor(self, value: Any, place: str) -> bytes:
        plain = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
        if plain.is_meta:
            data: Any = tuple(plain.shape)
        elif plain.is_nested:
            data = self.items(plain.unbind(), place)
        elif plain.layout is not torch.strided:
            sparse = plain.detach().to_sparse_coo().coalesce()
            data = tuple(plain.shape), self.items((sparse.indices(), sparse.values()), place)
        else:
            data = tuple(plain.shape), _bytes_of_tensor(plain.dequantize() if plain.is_quantized else plain)
        return self._typed(value, _hash(str(plain.dtype), data), place)

    def function(self, value: Any, place: str) -> bytes:
        code, space = value.__code__, value.__globals__
        named = [("__defaults__", value.__defaults__), ("__kwdefaults__", value.__kwdefaults__)]
        named += closure_of(value)
        if is_library(module := space.get("__name__")):
            return _hash(module, value.__qualname__, code.co_firstlineno, self.fields(named, place))
        # Only real globals count, since `self.labels` must not lead to a script's `labels`.
        of_globals = {use.name for each in with_inner(code) for use in uses_in(each) if use.kind == "global"}
        names = names_in(code)
        named += [(name, space[name]) for name in sorted(of_globals) if name in space]
        # The program's own modules hold settings and helpers, as in `config.SIZE`.
        for name, each in list(named):
            if type(each) is types.ModuleType and not is_library(each.__name__):
                named += [(f"{name}:{inner}", vars(each)[inner]) for inner in names if inner in vars(each)]
        return _hash(self.of(code, place), self.fields(named, place))

    def code(self, value: Any, place: str) -> bytes:
        return _hash(value.co_code, value.co_names, self.items(value.co_consts, place))

    def cls(self, kind: type, place: str) -> bytes:
        """The module of a program's class is left out, since only some processes call it `__main__`."""
        bases = [self.of(base, place) for base in kind.__bases__]
        members = list(vars(kind).items())
        if is_library(kind.__module__):
            self.fields([pair for pair in members if issubclass(type(pair[1]), _GENERATORS)], place)
            return _hash(kind.__module__, kind.__qualname__)
        used = [
            (name, member)
            for name, member in members
            if (not name.startswith("__") or callable(member)) and name not in _UNUSED_METHODS
        ]
        return _hash(kind.__qualname__, bases, self.fields(used, place))

    def instance(self, value: Any, place: str) -> bytes:
        return self._typed(value, None, place)

    def _typed(self, value: Any, data: bytes | None, place: str) -> bytes:
        kind = type(value)
        if kind in _PLAIN:
            return _hash(kind.__name__, data)
        return _hash(self.of(kind, place), data, self.fields(attributes_of(value).items(), place))

    def pickled(self, value: Any, place: str) -> bytes | None:
        kind: Any = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else kind.__reduce_ex__(value, 5)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            if _is_pure_python(kind):
                return self.instance(value, place)
            self.handle(value, place)
            return None
        if isinstance(reduced, str):
            return _hash(reduced, self.of(attributes_of(value).get("__wrapped__"), place))
        maker, arguments, state, items, pairs = [*reduced, None, None, None][:5]
        made = self.items((kind, maker, arguments), place)
        held = self.fields(list(state.items()), place) if type(state) is dict else self.of(state, place)
        return _hash(made, held, self.items(items or (), place), self.items(pairs or (), place))


def _through(view: Callable[[Any], Any]) -> Callable[[_Walk, Any, str], bytes]:
    return lambda walk, value, place: _hash(type(value).__name__, walk.of(view(value), place))


def _of_buffer(walk: _Walk, value: Any, place: str) -> bytes:
    with memoryview(value) as view:
        return _hash(type(value).__name__, view.format, _bytes(view if view.c_contiguous else bytes(view)))


def _of_proxy(walk: _Walk, value: Any, place: str) -> bytes | None:
    """A manager's list or dict is data, wherever it lies."""
    if hasattr(type(value), "__getitem__"):
        return walk.of(value._getvalue(), place)
    walk.handle(value, place)
    return None


_READERS: list[tuple[Any, Callable[[_Walk, Any, str], bytes | None]]] = [
    (type, _Walk.cls),
    ((list, tuple), _Walk.sequence),
    ((dict, types.MappingProxyType), _Walk.mapping),
    ((set, frozenset), _Walk.unordered),
    ((np.ndarray, np.generic), _Walk.array),
    (torch.Tensor, _Walk.tensor),
    ((*_GENERATORS, torch.Generator), _Walk.generator),
    (pathlib.PurePath, _through(os.fspath)),
    ((bytearray, memoryview, array.array, pickle.PickleBuffer, ctypes.Array), _of_buffer),
    ((io.BytesIO, io.StringIO), _through(lambda stream: None if stream.closed else stream.getvalue())),
    (types.FunctionType, _Walk.function),
    (types.CodeType, _Walk.code),
    (types.ModuleType, _through(operator.attrgetter("__name__"))),
    (types.MethodType, _through(operator.attrgetter("__func__", "__self__"))),
    ((staticmethod, classmethod), _through(operator.attrgetter("__func__"))),
    (property, _through(operator.attrgetter("fget"))),
    (BaseProxy, _of_proxy),
    (SharedMemory, _through(operator.attrgetter("buf"))),
    (ShareableList, _through(list)),
]


def _reader_for(kind: type) -> Callable[[_Walk, Any, str], bytes | None]:
    if stand_in := getattr(kind, "__digested__", None):
        return lambda walk, value, place: _hash(
            walk.of(kind, place), walk.fields(stand_in(value).items(), place)
        )
    for kinds, read in _READERS:
        if issubclass(kind, kinds):
            return read
    is_python = _is_pure_python(kind)
    if kind.__module__.partition(".")[0] in _HANDLE_PACKAGES:
        return _Walk.handle
    if _is_ours(kind.__module__) or not is_library(kind.__module__):
        return _Walk.instance if is_python else _Walk.pickled
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    is_handle = packages & _HANDLE_PACKAGES or (issubclass(kind, Iterator) and not is_python)
    return _Walk.handle if is_handle else _Walk.pickled


def _is_pure_python(kind: type) -> bool:
    """Whether its attributes are all that an object holds."""
    return all(
        base.__flags__ & _IS_HEAP_TYPE and type(vars(base).get("__new__")) is not types.BuiltinFunctionType
        for base in kind.__mro__[:-1]
        if base.__basicsize__ > object.__basicsize__
    )


def _is_plain(level: list[Any]) -> bool:
    """Whether marshal can be trusted with it. No Python runs for single items."""
    for _ in range(_DEEPEST_PLAIN):
        kinds = set(map(type, level))
        if kinds <= _NUMBERS:
            return True
        if not kinds <= _PLAIN or sum(map(operator.length_hint, level)) > _LARGEST_PLAIN:
            return False
        level = gc.get_referents(*level)
    return False


def _bytes(data: Any) -> bytes:
    """CRC-32 can be four times as fast as SHA-256, and misses one changed block in 2**32."""
    with memoryview(data) as view:
        if view.nbytes <= _CHECKED_BYTES:
            return hashlib.sha256(view).digest()
        flat, starts = view.cast("B"), range(0, view.nbytes, _CHECKED_BYTES)
        return _hash(view.nbytes, [zlib.crc32(flat[start : start + _CHECKED_BYTES]) for start in starts])


def _bytes_of_array(values: Any) -> bytes:
    if values.nbytes <= _CHECKED_BYTES:
        return _bytes(values.tobytes())
    values = np.atleast_1d(values)
    rows = max(1, _BLOCK_BYTES * len(values) // values.nbytes)
    blocks = (np.ascontiguousarray(values[start : start + rows]) for start in range(0, len(values), rows))
    return _hash([_bytes(block.reshape(-1).view(np.uint8)) for block in blocks])


def _place_in_file(values: Any) -> Any:
    """A file's times do not show each write through a mapping, so one that can be written is read."""
    root = values
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode == "r"):
        return None
    if root.filename is None or (stamp := file_stamp(root.filename)) is None:
        return None
    return stamp, root.offset + values.ctypes.data - root.ctypes.data, values.strides


def _bytes_of_tensor(tensor: torch.Tensor) -> bytes | None:
    dense = tensor.cpu().resolve_conj().resolve_neg()
    if not dense.numel():
        return None
    if not dense.data_ptr():
        raise TypeError(f"a {type(tensor).__name__} has no memory to read")
    memory, item = memoryview(Memory.from_address(dense.data_ptr())), dense.element_size()
    strides = [step * item for step in dense.stride()]
    return _bytes_of_array(np.ndarray(tuple(dense.shape), f"V{item}", memory, 0, strides))
