"""From indices and keys to rows. Single rows and whole batches take the same steps, and so are equal."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.draws import Keys, uniforms
from slabloader.datasets.images.geometry import FLIP, Geometry, Size
from slabloader.datasets.images.output import Values, new_cropper
from slabloader.datasets.images.picture import Picture, resized
from slabloader.datasets.images.sources import ArraySource, FileSource
from slabloader.errors import is_from_a_handler


class BadImageInBatch(Exception):
    """The loop over samples must read this batch, since it knows what a bad sample gets."""


class Renderer:
    """`row_shape` is None where each file keeps its own size."""

    def __init__(self, source: ArraySource | FileSource, geometry: Geometry, values: Values) -> None:
        self.source, self.geometry, self._values = source, geometry, values
        self.dtype, self.draws = values.dtype, geometry.is_random
        self.reads_files = isinstance(source, FileSource)
        size = geometry.size or (geometry.resize if isinstance(geometry.resize, tuple) else None)
        self._only_cuts = False  # then no Python runs for single images
        if isinstance(source, ArraySource):
            stored = source.images().shape[1:3]
            size = size or geometry.after_resize(*stored)
            self._only_cuts = geometry.crop != "random_resized" and geometry.after_resize(*stored) == stored
        self.row_shape = None if size is None else (values.channels, *size)
        self._cropper = None if size is None else new_cropper(values, *size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self.source, self.geometry, self._values)

    def row(self, index: int, keys: Keys | None) -> torch.Tensor:
        numbers = self._numbers(keys, 1)[0].tolist()
        picture = self.source.open(index, self.geometry)
        size = self.row_shape[1:] if self.row_shape else picture[:2]
        row = torch.empty((self._values.channels, *size), dtype=self.dtype, device="cpu")
        self._draw(picture, size, numbers, row.data_ptr(), 0)
        return row

    def write_batch(
        self, indices: NDArray[np.int64], address: int, threads: int, keys: Keys | None = None
    ) -> None:
        """The indices are in range, or count from the end."""
        assert self.row_shape is not None and self._cropper is not None
        count, row_bytes = len(indices), math.prod(self.row_shape) * self.dtype.itemsize
        indices, numbers = indices % max(len(self.source), 1), self._numbers(keys, count)
        if self._only_cuts and isinstance(self.source, ArraySource):
            images, windows = self.source.images(), np.empty((count, 4), np.int64)
            windows[:, 0], windows[:, 3] = indices, numbers[:, FLIP] < self.geometry.flip
            windows[:, 1], windows[:, 2] = self.geometry.corner(images.shape[1], images.shape[2], numbers.T)
            return self._cropper.write(images, windows, address, count * row_bytes, threads)
        size = self.row_shape[1:]
        try:
            for row, (index, own) in enumerate(zip(indices.tolist(), numbers.tolist(), strict=True)):
                picture = self.source.open(index, self.geometry)
                self._draw(picture, size, own, address + row * row_bytes, count * row_bytes)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            raise BadImageInBatch from error

    def _numbers(self, keys: Keys | None, count: int) -> NDArray[np.float64]:
        wanted = self.geometry.numbers
        return np.zeros((count, wanted)) if keys is None else uniforms(keys, wanted)

    def _draw(
        self, picture: Picture, size: Size, numbers: Sequence[float], address: int, batch_bytes: int
    ) -> None:
        geometry = self.geometry
        if geometry.crop == "random_resized":
            top, left, tall, wide = geometry.box(picture.height, picture.width, numbers)
            pixels = resized(picture.lines(top, top + tall)[:, left : left + wide], size)
            top = left = 0
        else:
            top, left = map(int, geometry.corner(picture.height, picture.width, numbers))
            first, last = (min(max(line, 0), picture.height) for line in (top, top + size[0]))
            pixels, top = picture.lines(first, last), top - first
        window = np.array([(0, top, left, numbers[FLIP] < geometry.flip)], np.int64)
        cropper = self._cropper or new_cropper(self._values, *size)
        cropper.write(pixels[None], window, address, batch_bytes, 1)
