"""Pixels that are computed when they are first needed, and only as far as they show.

A Picture never changes, and nothing else can change what it is made from. It notes crops, flips and one
resize, which is what a row of a plan can say. Every other operation starts from its planes.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabloader.pixels import plan
from slabloader.pixels.backend import Jpeg, Renderer, Resizer

Planes = NDArray[np.uint8]  # contiguous, [C, H, W]


class Encoded:
    """A JPEG that cannot fail. Its first use decodes only a region, unless more uses are expected."""

    def __init__(self, jpeg: "Jpeg", is_shared: bool) -> None:
        self.jpeg, self.uses, self._is_shared = jpeg, 0, is_shared
        self._whole: Any = None
        self._image: Any = None  # Nothing ever changes this one's pixels.

    @property
    def nbytes(self) -> int:
        copies = (self._whole is not None) + (self._image is not None)
        return len(self.jpeg.data) + copies * self.jpeg.height * self.jpeg.width * self.jpeg.channels

    def use(self) -> Any:
        self.uses += 1
        return self.whole() if self._is_shared or self.uses > 1 or self._image is not None else self.jpeg

    def whole(self) -> Any:
        if self._whole is None:
            decoded = self.jpeg.decode() if self._image is None else None
            self._whole = np.atleast_3d(np.asarray(self.in_pillow())) if decoded is None else decoded
        return self._whole

    def in_pillow(self) -> Any:
        """The header is not parsed again, since Pillow may warn of its metadata."""
        if self._image is None:
            jpeg, mode = self.jpeg, "L" if self.jpeg.channels == 1 else "RGB"
            image = sys.modules["PIL.Image"].new(mode, (jpeg.width, jpeg.height), None)
            if self._whole is None:
                image.frombytes(jpeg.data, "jpeg", mode, "")
            else:
                image.frombytes(self._whole)
            self._image = image
        return self._image


class Picture:
    """`mode`, `size` and `readonly` are what Pillow's Python code reads of its own pixels."""

    __slots__ = ("_planes", "_recipe", "mode", "size")
    readonly = 0

    def __init__(
        self, source: Any, mode: str, size: tuple[int, int], row: Any = None, resizer: "Resizer | None" = None
    ) -> None:
        """The source is an Encoded, or pixels of [H, W, C]. `row` is None if all of it shows."""
        self._recipe, self.mode, self.size = (source, row, resizer), mode, size
        self._planes: Planes | None = None

    @classmethod
    def of(cls, planes: Planes, mode: str) -> "Picture":
        picture = cls(planes.transpose(1, 2, 0), mode, (planes.shape[2], planes.shape[1]))
        picture._planes = planes
        return picture

    @property
    def channels(self) -> int:
        return 1 if self.mode == "L" else 3

    def _start(self) -> tuple[Any, list[int], "Resizer | None"]:
        """The source, the row and the resizer from which the next operation goes on."""
        (source, row, resizer), (width, height) = self._recipe, self.size
        return source, list(row or (0, 0, 0, height, width, height, width, 0, 0, 0)), resizer

    @property
    def held(self) -> Any:
        """What it keeps alive, which has `nbytes`."""
        return self._recipe[0]

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        """The box lies inside."""
        (source, row, resizer), (width, height) = self._start(), self.size
        row[plan.WINDOW_TOP] += height - bottom if row[plan.FLIPS] & plan.UPSIDE_DOWN else top
        row[plan.WINDOW_LEFT] += width - right if row[plan.FLIPS] & plan.MIRROR else left
        return Picture(source, self.mode, (right - left, bottom - top), row, resizer)

    def flipped(self, flip: int) -> "Picture":
        source, row, resizer = self._start()
        row[plan.FLIPS] ^= flip
        return Picture(source, self.mode, self.size, row, resizer)

    def resized(self, size: tuple[int, int], resizer: "Resizer") -> "Picture":
        if self._recipe[2] is not None:
            self.planes()
        (source, row, _), (width, height) = self._start(), self.size
        flips = row[plan.FLIPS] * plan.MIRROR_REGION // plan.MIRROR
        row = [0, row[plan.WINDOW_TOP], row[plan.WINDOW_LEFT], height, width, size[1], size[0], 0, 0, flips]
        return Picture(source, self.mode, size, row, resizer)

    def repeated(self) -> "Picture":
        """A grey picture in RGB."""
        source, row, resizer = self._start()
        return Picture(source, "RGB", self.size, row, resizer)

    def write(self, address: int, table: Any = None, channels_last: bool = False) -> None:
        source, row, resizer = self._start()
        shape, rows = (self.channels, self.size[1], self.size[0]), np.array([row], np.int32)
        renderer = Renderer(shape, table=table, channels_last=channels_last, resizer=resizer)
        if renderer.write([source.use() if type(source) is Encoded else source], rows, address):
            renderer.write([source.whole()], rows, address)

    def planes(self) -> Planes:
        if self._planes is None:
            planes = np.empty((self.channels, self.size[1], self.size[0]), np.uint8)
            self.write(planes.ctypes.data)
            self._planes, self._recipe = planes, (planes.transpose(1, 2, 0), None, None)
        return self._planes

    def source(self) -> Any:
        """All of it, for a Renderer or as an Encoded."""
        source, row, _ = self._recipe
        return source if row is None else self.planes().transpose(1, 2, 0)

    def tobytes(self) -> bytes:
        if self.channels == 1:
            return self.planes().tobytes()
        pixels = np.empty((self.size[1], self.size[0], 3), np.uint8)
        self.write(pixels.ctypes.data, channels_last=True)
        return pixels.tobytes()

    def core(self) -> Any:
        """A new copy in Pillow's own memory."""
        images, (source, row, _) = sys.modules["PIL.Image"], self._recipe
        if type(source) is Encoded and row is None:
            return source.in_pillow().im.copy()
        bands = [images.frombuffer("L", self.size, plane, "raw", "L", 0, 1).im for plane in self.planes()]
        return images.core.merge(self.mode, *bands)
