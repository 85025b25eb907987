"""From indices and keys to rows. Single rows and whole batches take the same steps, and so are equal."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.draws import Keys, uniforms
from slabloader.datasets.images.geometry import FLIP, Geometry, Size
from slabloader.datasets.images.picture import Picture, Pixels, engines_resizer, resized
from slabloader.datasets.images.sources import EncodedFiles, PixelArray
from slabloader.datasets.images.values import Values, renderer_of, write_in_numpy
from slabloader.errors import is_from_a_handler
from slabloader.pixels import plan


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
        self.last_read = threading.local()  # The columns that follow this one take their keys from it.
        size = geometry.size or geometry.known_after_resize(source.size)
        self.row_shape = None if size is None else (values.channels, *size)
        resizes = geometry.resize is not None or geometry.crop == "random_resized"
        # It checks itself now, so that forked workers need not.
        self._resizer = engines_resizer(geometry.interpolation) if resizes else None
        self._is_one_call = (  # Then no Python runs for single images.
            isinstance(source, PixelArray)
            and source.images().dtype == np.uint8
            and not self.reads_files
            and geometry.crop != "random_resized"
            and (self._resizer is not None or not resizes)
        )

    def row(self, index: int, keys: Keys | None) -> torch.Tensor:
        numbers = self._numbers(keys, 1)[0].tolist()
        picture = self._open(index)
        size = self.row_shape[1:] if self.row_shape else self._after_resize(picture)
        row = torch.empty((picture.channels, *size), dtype=self.dtype, device="cpu")
        self._draw(index, picture, size, numbers, row.data_ptr(), 0)
        return row

    def write_batch(
        self, indices: NDArray[np.int64], address: int, threads: int, keys: Keys | None = None
    ) -> None:
        """The indices are in range, or count from the end."""
        assert self.row_shape is not None
        count, row_bytes = len(indices), math.prod(self.row_shape) * self.dtype.itemsize
        indices, numbers = indices % max(len(self.source), 1), self._numbers(keys, count)
        size = self.row_shape[1:]
        if self._is_one_call and (renderer := renderer_of(self.values, size, self._resizer)):
            assert isinstance(self.source, PixelArray)
            renderer.write(self.source.images(), self._plan(indices, numbers), address, threads=threads)
            return
        try:
            for row, (index, own) in enumerate(zip(indices.tolist(), numbers.tolist(), strict=True)):
                if (picture := self._open(index)).channels != self.row_shape[0]:
                    raise ValueError("the files are of different kinds")
                self._draw(index, picture, size, own, address + row * row_bytes, count * row_bytes)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            raise BadImageInBatch from error

    def _plan(self, indices: NDArray[np.int64], numbers: NDArray[np.float64]) -> plan.Plan:
        """For whole images of one size."""
        assert self.source.size is not None
        scaled = self.geometry.after_resize(*self.source.size)
        steps = np.empty((len(indices), plan.COLUMNS), np.int32)
        steps[:], steps[:, plan.SOURCE] = (0, 0, 0, *self.source.size, *scaled, 0, 0, 0), indices
        steps[:, plan.WINDOW_TOP], steps[:, plan.WINDOW_LEFT] = self.geometry.corner(*scaled, numbers.T)
        steps[:, plan.FLIPS] = numbers[:, FLIP] < self.geometry.flip
        return steps

    def _open(self, index: int) -> Picture:
        picture = self.source.open(index, self.geometry)
        if misfit := self.geometry.misfit(*self._after_resize(picture)):
            raise ValueError(f"{self._name(index)} {misfit}")
        if (leader := self.leader) is not None:
            own, other = picture.size_before_resize, leader._open(index).size_before_resize
            if own != other:
                turned = " If EXIF turns only one of them, give exif=False." if own == other[::-1] else ""
                raise ValueError(
                    f"{self._name(index)} has height and width {own}, but follows "
                    f"{leader.source.path(index) or 'an image'} of {other}. They must be the same.{turned}"
                )
        return picture

    def _after_resize(self, picture: Picture) -> Size:
        return self.geometry.after_resize(*picture.size_before_resize)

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
        geometry, values = self.geometry, self.values
        if picture.channels != values.channels:  # It is a grey file among colour ones, or the reverse.
            values = values._replace(channels=picture.channels, fill=values.fill[:1] * picture.channels)
        scaled = self._after_resize(picture)
        if geometry.crop == "random_resized":
            picture = picture.resized(scaled, geometry.interpolation)
            (top, left, tall, wide), scaled, corner = geometry.box(*scaled, numbers), size, (0, 0)
        else:
            (top, left, tall, wide), corner = (0, 0, *picture.size), geometry.corner(*scaled, numbers)
        step = np.array(
            [[0, top, left, tall, wide, *scaled, *corner, numbers[FLIP] < geometry.flip]], np.int32
        )
        renderer = renderer_of(values, size, self._resizer)
        can_resize = renderer is not None and (self._resizer is not None or (tall, wide) == scaled)
        jpeg = picture.jpeg if can_resize else None
        if renderer and jpeg and not renderer.write([jpeg], step, address, batch_bytes=batch_bytes):
            return  # Otherwise the engine has left the file to Pillow's decoder.
        has_bytes = (pixels := picture.pixels()).dtype == np.uint8
        if not (can_resize and has_bytes):
            pixels = resized(pixels[top : top + tall, left : left + wide], scaled, geometry.interpolation)
            step[0, plan.TOP : plan.WIDTH + 1] = 0, 0, *scaled
        if renderer and has_bytes:
            renderer.write([pixels], step, address, batch_bytes=batch_bytes)
        else:
            self._check_labels(index, pixels)
            write_in_numpy(values, size, pixels, step[0].tolist(), address)

    def _check_labels(self, index: int, pixels: Pixels) -> None:
        if not self.values.keeps_labels:
            return
        limits = torch.iinfo(self.dtype)
        for label in (int(pixels.min()), int(pixels.max())):
            if not limits.min <= label <= limits.max:
                raise ValueError(
                    f"{self._name(index)} holds the label {label}, which {self.dtype} cannot. "
                    'Give dtype="int64".'
                )
