"""The demo's data and datasets, which the benchmark uses too."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from slabloader.cli import idx
from slabloader.datasets import ArrayDataset, Convert

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


@dataclasses.dataclass(frozen=True)
class Mnist:
    images: NDArray[np.uint8]  # [samples, height, width, 1]
    labels: NDArray[np.int64]
    source: Path | None  # None if generated

    def fused(self) -> ArrayDataset:
        """The same samples as Transformed."""
        converted = Convert(self.images, dtype=np.float32, permute=(2, 0, 1), divide=255)
        return ArrayDataset(converted, self.labels)


def load(path: Path | None = None) -> Mnist:
    """From `path`, or else from Debian's package, or else generated."""
    if path is None and not DEBIAN_FOLDER.is_dir():
        random = np.random.default_rng(0)
        pixels = random.integers(256, size=(60_000, 28, 28, 1), dtype=np.uint8)
        return Mnist(pixels, random.integers(10, size=len(pixels)), None)
    images_path, labels_path = idx.find_pair(path or DEBIAN_FOLDER)
    images, labels = idx.read_pair(images_path, labels_path)
    return Mnist(images.reshape(*images.shape, 1), labels.astype(np.int64), images_path)


class Rows(Dataset[Any]):
    """Samples that need no work."""

    def __init__(self, images: NDArray[Any], labels: NDArray[np.int64]) -> None:
        self.images, self.labels = images, labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        return self.images[index], self.labels[index]


class Transformed(Rows):
    """Channel first, float32, / 255."""

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        return self.images[index].transpose(2, 0, 1).astype(np.float32) / 255, self.labels[index]


class Spectra(Rows):
    """A Fourier transform of each image: the sample costs far more than its loading."""

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        spectrum = np.fft.rfft2(self.images[index, :, :, 0])
        return np.log1p(np.abs(spectrum)).astype(np.float32), self.labels[index]
