"""Finds and reads MNIST-style IDX files.

An IDX file has two zero bytes, a type code, the number of axes, each axis's size as a big-endian
32-bit number, and then the values.
"""

import contextlib
import gzip
import math
import os
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabloader.cli.errors import BadInput

_NAME = re.compile(r"(.*?)(images|labels)[-_. ]?(idx[13]|ubyte)")
_DEPTH = 2  # reaches torchvision's FashionMNIST/raw from its root
_UNSIGNED_BYTE = 0x08
_CHUNK = 1 << 24  # a damaged header may promise terabytes, so memory follows what is really there
_AGAIN = "Download it again."


def find_pair(path: Path) -> tuple[Path, Path]:
    """The images and labels in a folder, or that one of the two files belongs to. Training sets go first."""
    chosen = None if path.is_dir() else path
    found: dict[tuple[Path, str], dict[str, Path]] = {}
    for file in _files_below(path, _DEPTH) if chosen is None else [chosen, *_files_below(path.parent, 0)]:
        if match := _NAME.match(file.name.lower()):
            # Some archives unpack each file into a folder of the same name.
            folder = file.parent.parent if _NAME.match(file.parent.name.lower()) else file.parent
            found.setdefault((folder, match[1].strip("-_. ")), {}).setdefault(match[2], file)
    order = sorted(found, key=lambda key: ("train" not in key[1], len(key[0].parts), key))
    sets = [found[key] for key in order if chosen is None or chosen in found[key].values()]
    for files in sets:
        if len(files) == 2:
            return files["images"], files["labels"]
    if sets:
        ((kind, file),) = sets[0].items()
        raise BadInput(f"{file} has no file of {'labels' if kind == 'images' else 'images'} beside it.")
    raise BadInput(
        f"found no IDX files at {path}. Expected a folder with train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte, gzipped or not. Unpack a zip or tar archive first."
    )


def read_pair(images_path: Path, labels_path: Path) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images, labels = _read(images_path, "images", axes=3), _read(labels_path, "labels", axes=1)
    if len(images) != len(labels):
        raise BadInput(
            f"{images_path} has {len(images):,} images, but {labels_path} has {len(labels):,} labels. "
            "They belong to different sets."
        )
    return images, labels


def _files_below(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise BadInput(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if os.path.isfile(entry):
            if not entry.name.endswith((".md5", ".sha256", ".part", ".crdownload", ":Zone.Identifier")):
                yield entry
        elif depth and os.path.isdir(entry) and os.access(entry, os.R_OK | os.X_OK):
            yield from _files_below(entry, depth - 1)


def _read(path: Path, kind: str, axes: int) -> NDArray[np.uint8]:
    try:
        with contextlib.ExitStack() as files:
            file: Any = files.enter_context(path.open("rb"))
            # By content, not by name: browsers unpack a .gz and keep its name, and servers pack it twice.
            for _ in range(2):
                if file.peek(2)[:2] == b"\x1f\x8b":
                    file = files.enter_context(gzip.open(file))
            shape = _read_header(file, path, kind, axes)
            size, values = math.prod(shape), bytearray()
            while len(values) <= size and (chunk := file.read(_CHUNK)):
                values += chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is a damaged gzip file ({error}). {_AGAIN}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    if len(values) != size:
        found = f"only {len(values):,}" if len(values) < size else "more"
        raise BadInput(f"{path} should have {size:,} bytes of {kind}, but has {found}. {_AGAIN}")
    return np.frombuffer(values, np.uint8).reshape(shape)


def _read_header(file: Any, path: Path, kind: str, axes: int) -> tuple[int, ...]:
    header = file.read(4 + 4 * axes)
    if header.startswith(b"version "):
        raise BadInput(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if len(header) < 4 or header[:2] != b"\0\0":
        start = f"it starts with {header!r}" if header else "it is empty"
        raise BadInput(f"{path} is not an IDX file: {start}. {_AGAIN}")
    if header[2] != _UNSIGNED_BYTE:
        raise BadInput(f"{path} has IDX type {header[2]:#04x}, but only unsigned bytes (0x08) can be read.")
    if header[3] != axes:
        raise BadInput(f"{path} has {header[3]} axes, but {kind} have {axes}. Check the files' names.")
    if len(header) < 4 + 4 * axes:
        raise BadInput(f"{path} ends within its header. {_AGAIN}")
    shape = struct.unpack(f">{axes}I", header[4:])
    if 0 in shape:
        raise BadInput(f"{path} holds no {kind}: its shape is {shape}.")
    return shape
