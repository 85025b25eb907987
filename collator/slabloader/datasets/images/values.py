"""What becomes of pixels in a row: the arithmetic, as a table for the engine and as a renderer in NumPy."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.arrays.dtypes import NUMPY_DTYPES, as_array
from slabloader.datasets.images.geometry import Size
from slabloader.datasets.images.picture import Pixels
from slabloader.pixels import Renderer, Resizer, plan


class Values(NamedTuple):
    """What becomes of a pixel's bytes. `mean`, `std` and `fill` have one number for each channel."""

    channels: int
    dtype: torch.dtype
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    fill: tuple[int, ...]
    keeps_labels: bool  # Labels are not shades, and are never scaled.

    def of(self, planes: NDArray[Any], white: int) -> NDArray[Any]:
        """The results for `[C, H, W]` pixels."""
        if not self.dtype.is_floating_point:
            levels = planes if white == 255 else np.rint(planes / (white / 255))
            return levels.astype(NUMPY_DTYPES[self.dtype])
        exact = "float64" if self.dtype is torch.float64 else "float32"  # 16 bits are rounded once, last
        results: Any = planes.astype(exact)
        results /= white
        if self.mean is not None:
            results -= np.array(self.mean, exact)[:, None, None]
        if self.std is not None:
            results /= np.array(self.std, exact)[:, None, None]
        return as_array(torch.from_numpy(results).to(self.dtype))


@functools.lru_cache(maxsize=64)
def renderer_of(values: Values, size: Size, resizer: "Resizer | None") -> "Renderer | None":
    """None where there is no engine, or the fill is not a byte."""
    if Renderer is None or not all(0 <= number <= 255 for number in values.fill):
        return None
    every_byte = np.tile(np.arange(256, dtype=np.uint8), (values.channels, 1, 1))
    table = None if values.dtype is torch.uint8 else values.of(every_byte, 255)[:, 0]
    return Renderer((values.channels, *size), table=table, resizer=resizer, fill=values.fill)


def write_in_numpy(values: Values, size: Size, pixels: Pixels, step: list[int], address: int) -> None:
    """The window and the flip of one row of a plan, for pixels or a fill that are not bytes."""
    height, width = size
    top, left = step[plan.WINDOW_TOP], step[plan.WINDOW_LEFT]
    white = 255 if values.keeps_labels else np.iinfo(pixels.dtype).max
    window = np.empty((values.channels, *size), np.int64 if values.keeps_labels else pixels.dtype)
    window[:] = np.array(values.fill)[:, None, None] * (white // 255)
    planes = pixels.transpose(2, 0, 1)
    inside = planes[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    window[:, max(-top, 0) :, max(-left, 0) :][:, : inside.shape[1], : inside.shape[2]] = inside
    results = np.ascontiguousarray(values.of(window[:, :, :: -1 if step[plan.FLIPS] else 1], white))
    ctypes.memmove(address, results.ctypes.data, results.nbytes)
