"""From indices and keys to rows. Single rows and whole batches take the same steps, and so are equal."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.draws import Keys, uniforms
from slabloader.datasets.images.geometry import FLIP, Geometry, Size
from slabloader.datasets.images.picture import Picture, Pixels, resized
from slabloader.datasets.images.sources import EncodedFiles, PixelArray
from slabloader.datasets.images.values import PlainCropper, Values, new_cropper
from slabloader.errors import is_from_a_handler


class BadImageInBatch(Exception):
    """The loop over samples must read this batch, since it knows what a bad sample gets."""


class Rendering:
    """`row_shape` is None where each file keeps its own size. With a `leader`, the keys are the leader's."""

    def __init__(
        self,
        source: PixelArray | EncodedFiles,
        geometry: Geometry,
        values: Values,
        leader: "Rendering | None" = None,
        is_independent: bool = False,
    ) -> None:
        self.source, self.geometry, self.values = source, geometry, values
        self.leader, self.is_independent = leader, is_independent
        self.dtype, self.draws = values.dtype, geometry.is_random
        self.reads_files: bool = isinstance(source, EncodedFiles) or bool(leader and leader.reads_files)
        self.last_read = threading.local()  # its positions and keys, for the columns that follow this one
        size = geometry.size or (geometry.resize if isinstance(geometry.resize, tuple) else None)
        self._only_cuts = False  # then no Python runs for single images
        if isinstance(source, PixelArray):
            stored = source.images().shape[1:3]
            size = size or geometry.after_resize(*stored)
            is_resized = geometry.crop == "random_resized" or geometry.after_resize(*stored) != stored
            self._only_cuts = source.images().dtype == np.uint8 and not (is_resized or self.reads_files)
        self.row_shape = None if size is None else (values.channels, *size)
        self._cropper = None if size is None else new_cropper(values, *size)

    def row(self, index: int, keys: Keys | None) -> torch.Tensor:
        numbers = self._numbers(keys, 1)[0].tolist()
        picture = self._open(index)
        size = self.row_shape[1:] if self.row_shape else picture[:2]
        row = torch.empty((picture.channels, *size), dtype=self.dtype, device="cpu")
        self._draw(index, picture, size, numbers, row.data_ptr(), 0)
        return row

    def write_batch(
        self, indices: NDArray[np.int64], address: int, threads: int, keys: Keys | None = None
    ) -> None:
        """The indices are in range, or count from the end."""
        assert self.row_shape is not None and self._cropper is not None
        count, row_bytes = len(indices), math.prod(self.row_shape) * self.dtype.itemsize
        indices, numbers = indices % max(len(self.source), 1), self._numbers(keys, count)
        if self._only_cuts and isinstance(self.source, PixelArray):
            images, windows = self.source.images(), np.empty((count, 4), np.int64)
            windows[:, 0], windows[:, 3] = indices, numbers[:, FLIP] < self.geometry.flip
            windows[:, 1], windows[:, 2] = self.geometry.corner(images.shape[1], images.shape[2], numbers.T)
            return self._cropper.write(images, windows, address, count * row_bytes, threads)
        size = self.row_shape[1:]
        try:
            for row, (index, own) in enumerate(zip(indices.tolist(), numbers.tolist(), strict=True)):
                if (picture := self._open(index)).channels != self.row_shape[0]:
                    raise ValueError("the files are of different kinds")
                self._draw(index, picture, size, own, address + row * row_bytes, count * row_bytes)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            raise BadImageInBatch from error

    def _open(self, index: int) -> Picture:
        picture = self.source.open(index, self.geometry)
        if (leader := self.leader) is not None:
            own, other = picture.size_before_resize, leader._open(index).size_before_resize
            if own != other:
                turned = " If EXIF turns only one of them, give exif=False." if own == other[::-1] else ""
                raise ValueError(
                    f"{self._name(index)} has height and width {own}, but follows "
                    f"{leader.source.path(index) or 'an image'} of {other}. They must be the same.{turned}"
                )
        return picture

    def _name(self, index: int) -> str:
        return self.source.path(index) or f"Image {index}"

    def _numbers(self, keys: Keys | None, count: int) -> NDArray[np.float64]:
        wanted = self.geometry.numbers
        return np.zeros((count, wanted)) if keys is None else uniforms(keys, wanted)

    def _draw(
        self,
        index: int,
        picture: Picture,
        size: Size,
        numbers: Sequence[float],
        address: int,
        batch_bytes: int,
    ) -> None:
        geometry = self.geometry
        if geometry.crop == "random_resized":
            top, left, tall, wide = geometry.box(picture.height, picture.width, numbers)
            pixels = resized(
                picture.lines(top, top + tall)[:, left : left + wide], size, geometry.interpolation
            )
            top = left = 0
        else:
            top, left = map(int, geometry.corner(picture.height, picture.width, numbers))
            first, last = (min(max(line, 0), picture.height) for line in (top, top + size[0]))
            pixels, top = picture.lines(first, last), top - first
        window = np.array([(0, top, left, numbers[FLIP] < geometry.flip)], np.int64)
        self._cropper_for(index, pixels, size).write(pixels[None], window, address, batch_bytes, 1)

    def _cropper_for(self, index: int, pixels: Pixels, size: Size) -> Any:
        values = self.values
        if (channels := pixels.shape[2]) != values.channels:  # a grey file among colour ones, or the reverse
            values = values._replace(channels=channels, fill=values.fill and values.fill[:1] * channels)
        if pixels.dtype == np.uint8:
            return self._cropper if self._cropper and values is self.values else new_cropper(values, *size)
        if values.keeps_labels and pixels.size:
            limits = torch.iinfo(self.dtype)
            for label in (int(pixels.min()), int(pixels.max())):
                if not limits.min <= label <= limits.max:
                    raise ValueError(
                        f"{self._name(index)} holds the label {label}, which {self.dtype} cannot. "
                        'Give dtype="int64".'
                    )
        return PlainCropper(values, *size)
