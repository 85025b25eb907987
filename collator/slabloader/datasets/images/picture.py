"""An image whose size is known, and whose pixels are fetched only for the lines that are asked for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [H, W, C]


class Picture(NamedTuple):
    height: int
    width: int
    lines: Callable[[int, int], Pixels]  # from the first up to the second. They may be a view of the source.

    @classmethod
    def of(cls, pixels: Pixels) -> "Picture":
        return cls(pixels.shape[0], pixels.shape[1], lambda top, bottom: pixels[top:bottom])

    def whole(self) -> Pixels:
        return self.lines(0, self.height)


def resized(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Bilinear with antialiasing. Torch's kernel for uint8 is Pillow's filter, in vector code."""
    if pixels.shape[:2] == size:
        return pixels
    # Torch is quick only on packed pixels, and warns about read-only ones.
    if not (pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) > 0):
        pixels = np.array(pixels, order="C")
    batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    result: Pixels = torch.nn.functional.interpolate(batch, size, mode="bilinear", antialias=True).numpy()
    return result.squeeze(0).transpose(1, 2, 0)
