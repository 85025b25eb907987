"""The demo's data and datasets, which the benchmark uses too.

An IDX file has two zero bytes, a type code, the number of axes, each axis's size as a big-endian 32-bit
number, and then the values.
"""

import dataclasses
import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from slabloader.cli.errors import BadInput
from slabloader.datasets import ArrayDataset, Convert

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_UNSIGNED_BYTE = 0x08


@dataclasses.dataclass(frozen=True)
class Mnist:
    images: NDArray[np.uint8]  # The shape is [samples, height, width, 1].
    labels: NDArray[np.int64]
    source: Path | None  # It is None if the data was generated.

    def first(self, count: int) -> "Mnist":
        return Mnist(self.images[:count], self.labels[:count], self.source)

    def fused(self) -> ArrayDataset:
        """Gives the same samples as Transformed."""
        converted = Convert(self.images, dtype=np.float32, permute=(2, 0, 1), divide=255)
        return ArrayDataset(converted, self.labels)

    def save_for_torchvision(self, root: Path) -> None:
        """Writes what its FashionMNIST(root) would download. That also wants a test set."""
        (folder := root / "FashionMNIST" / "raw").mkdir(parents=True, exist_ok=True)
        for part, data in (("train", self), ("t10k", self.first(1))):
            for kind, array in (("images", data.images[..., 0]), ("labels", data.labels.astype(np.uint8))):
                header = struct.pack(f">HBB{array.ndim}I", 0, _UNSIGNED_BYTE, array.ndim, *array.shape)
                (folder / f"{part}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())


def load(path: Path | None = None) -> Mnist:
    """Reads a folder or one of its files, or else Debian's package. Without that, it generates the data."""
    if path is None and not DEBIAN_FOLDER.is_dir():
        random = np.random.default_rng(0)
        pixels = random.integers(256, size=(60_000, 28, 28, 1), dtype=np.uint8)
        return Mnist(pixels, random.integers(10, size=len(pixels)), None)
    images_path, labels_path = _find_pair(path or DEBIAN_FOLDER)
    images, labels = _read(images_path, axes=3), _read(labels_path, axes=1)
    if len(images) != len(labels):
        raise BadInput(f"{images_path} has {len(images):,} images, but {labels_path} {len(labels):,} labels.")
    return Mnist(images[..., None], labels.astype(np.int64), images_path)


def _find_pair(path: Path) -> tuple[Path, Path]:
    """The training set goes first. Two folders down reaches torchvision's FashionMNIST/raw from its root."""
    found = [each for depth in range(3) for each in sorted(path.glob("*/" * depth + "[!.]*images?idx3*"))]
    if path.is_file():
        found = [path.with_name(path.name.replace("labels", "images").replace("idx1", "idx3"))]
    for images in sorted(filter(Path.is_file, found), key=lambda each: "train" not in each.name):
        labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
        if labels.is_file() and labels != images:
            return images, labels
    raise BadInput(
        f"found no pair of IDX files at {path}. Expected a folder with train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte, gzipped or not. Unpack a zip or tar archive first."
    )


def _read(path: Path, axes: int) -> NDArray[np.uint8]:
    data, start = path.read_bytes(), 4 + 4 * axes
    try:
        if data.startswith(b"\x1f\x8b"):  # A browser may unpack a .gz file and keep its name.
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is a damaged gzip file ({error}). Download it again.") from None
    if len(data) < start or data[:4] != bytes((0, 0, _UNSIGNED_BYTE, axes)):
        raise BadInput(f"{path} is not an IDX file of bytes with {axes} axes: it starts with {data[:40]!r}.")
    shape = struct.unpack_from(f">{axes}I", data, 4)
    if not 0 < math.prod(shape) == len(data) - start:
        raise BadInput(f"{path} has {len(data) - start:,} values for the shape {shape}. Download it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape).copy()


class Rows(Dataset[Any]):
    """Samples that need no work."""

    def __init__(self, images: NDArray[Any], labels: NDArray[np.int64]) -> None:
        self.images, self.labels = images, labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        return self.images[index], self.labels[index]


class Transformed(Rows):
    """Each sample is made channel first and float32, and is divided by 255."""

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        return self.images[index].transpose(2, 0, 1).astype(np.float32) / 255, self.labels[index]


class Spectra(Rows):
    """A Fourier transform of each image: the sample costs far more than its loading."""

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        spectrum = np.fft.rfft2(self.images[index, :, :, 0])
        return np.log1p(np.abs(spectrum)).astype(np.float32), self.labels[index]
