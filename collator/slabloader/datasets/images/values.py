"""The last step: windows of images become rows, channel first, in the wanted dtype."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.arrays.dtypes import NUMPY_DTYPES, as_array
from slabloader.datasets.backend import Cropper
from slabloader.datasets.images.picture import Pixels


class Values(NamedTuple):
    """What becomes of a pixel's bytes. `mean`, `std` and `fill` have one number for each channel."""

    channels: int
    dtype: torch.dtype
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    fill: tuple[int, ...] | None = None
    keeps_labels: bool = False  # then pixels are not shades, and are never scaled

    @property
    def fills_with_bytes(self) -> bool:
        return all(0 <= number <= 255 for number in self.fill or ())

    def table(self) -> NDArray[Any]:
        """For each channel, the results for the 256 bytes. The kernel's arithmetic must equal it."""
        return self.of(np.tile(np.arange(256, dtype=np.uint8), (self.channels, 1, 1)), 255)[:, 0]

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


class PlainCropper:
    """Cropper in NumPy: for pixels or a fill that are not bytes, and where there is no compiled one."""

    def __init__(self, values: Values, height: int, width: int) -> None:
        self._values, self._shape = values, (values.channels, height, width)

    def write(self, images: Pixels, windows: Any, address: int, batch_bytes: int, threads: int) -> None:
        values, (channels, height, width) = self._values, self._shape
        white = 255 if values.keeps_labels else np.iinfo(images.dtype).max
        row_bytes = math.prod(self._shape) * values.dtype.itemsize
        window = np.empty(self._shape, np.int64 if values.keeps_labels else images.dtype)
        for row, (image, top, left, flip) in enumerate(windows.tolist()):
            inside = images[image, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
            planes = inside.transpose(2, 0, 1)
            window[:] = np.array(values.fill or (0,) * channels)[:, None, None] * (white // 255)
            window[:, max(-top, 0) :, max(-left, 0) :][:, : planes.shape[1], : planes.shape[2]] = planes
            results = np.ascontiguousarray(values.of(window[:, :, :: -1 if flip else 1], white))
            ctypes.memmove(address + row * row_bytes, results.ctypes.data, row_bytes)


def new_cropper(values: Values, height: int, width: int) -> "Cropper | PlainCropper":
    """For images of bytes."""
    if Cropper is None or not values.fills_with_bytes:
        return PlainCropper(values, height, width)
    cropper = Cropper(values.channels, height, width)
    if values.fill is not None:
        cropper.use_fill(np.array(values.fill, np.uint8))
    if values.dtype is torch.float32:
        mean, std = (None if x is None else np.array(x, np.float32) for x in (values.mean, values.std))
        cropper.use_float32(mean, std)
    elif values.dtype is not torch.uint8:
        cropper.use_table(values.table())
    return cropper
