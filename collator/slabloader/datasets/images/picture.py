"""An image whose size is known, and whose pixels are fetched only for the lines that are asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# [H, W, C]. Shades are uint8 or uint16, and use that type's whole range. Labels may be any integers.
Pixels = NDArray[Any]


class Picture(NamedTuple):
    height: int
    width: int
    channels: int
    lines: Callable[[int, int], Pixels]  # from the first up to the second. They may be a view of the source.
    size_before_resize: tuple[int, int]

    @classmethod
    def of(cls, pixels: Pixels) -> "Picture":
        height, width, channels = pixels.shape
        return cls(height, width, channels, lambda top, bottom: pixels[top:bottom], (height, width))

    def whole(self) -> Pixels:
        return self.lines(0, self.height)


def resized(pixels: Pixels, size: tuple[int, int], interpolation: str) -> Pixels:
    """With antialiasing. Torch's kernel for uint8 is Pillow's filter, in vector code."""
    if pixels.shape[:2] == size:
        return pixels
    if interpolation == "nearest":
        return pixels.take(_nearest(pixels.shape[0], size[0]), 0).take(_nearest(pixels.shape[1], size[1]), 1)
    if pixels.dtype == np.uint16:
        shades = _filtered(pixels.astype(np.float32, order="C"), size, interpolation)
        return np.asarray(shades.round().clip(0, 65535), np.uint16)
    # Torch is quick only on packed pixels, and warns about read-only ones.
    if not (pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) > 0):
        pixels = np.array(pixels, order="C")
    return _filtered(pixels, size, interpolation)


def _filtered(pixels: Pixels, size: tuple[int, int], mode: str) -> Pixels:
    batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    result: Pixels = torch.nn.functional.interpolate(batch, size, mode=mode, antialias=True).numpy()
    return result.squeeze(0).transpose(1, 2, 0)


def _nearest(old: int, new: int) -> NDArray[np.intp]:
    """Pillow adds up its steps, and a product would break some ties the other way."""
    steps = np.full(new, old / new)
    steps[0] /= 2
    return steps.cumsum().astype(np.intp)
