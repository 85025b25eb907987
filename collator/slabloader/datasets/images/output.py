"""The last step: windows of uint8 images become rows, channel first, in the wanted dtype."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.backend import Cropper
from slabloader.datasets.dtypes import as_array


class Values(NamedTuple):
    """What becomes of a pixel's bytes. `mean` and `std` have one number for each channel."""

    channels: int
    dtype: torch.dtype
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    def table(self) -> NDArray[Any]:
        """For each channel, the results for the 256 bytes. The kernel's arithmetic must equal it."""
        table = np.tile(np.arange(256, dtype=np.uint8), (self.channels, 1))
        if self.dtype is torch.uint8:
            return table
        exact = "float64" if self.dtype is torch.float64 else "float32"  # 16 bits are rounded once, last
        results: Any = table.astype(exact)
        results /= 255
        if self.mean is not None:
            results -= np.array(self.mean, exact)[:, None]
        if self.std is not None:
            results /= np.array(self.std, exact)[:, None]
        return as_array(torch.from_numpy(results).to(self.dtype))


class PlainCropper:
    """Cropper, for platforms that have no compiled one."""

    def __init__(self, table: NDArray[Any], height: int, width: int) -> None:
        self._table, self._shape = table, (len(table), height, width)

    def write(self, images: Any, windows: Any, address: int, batch_bytes: int, threads: int) -> None:
        channels, height, width = self._shape
        size = len(windows) * math.prod(self._shape) * self._table.itemsize
        memory = memoryview((ctypes.c_char * size).from_address(address))
        rows = np.frombuffer(memory, self._table.dtype).reshape(len(windows), *self._shape)
        for row, (image, top, left, flip) in zip(rows, windows.tolist(), strict=True):
            inside = images[image, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
            window = np.zeros((height, width, channels), np.uint8)
            window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
            for channel, table in enumerate(self._table):
                row[channel] = table[window[:, :: -1 if flip else 1, channel]]


def new_cropper(values: Values, height: int, width: int) -> "Cropper | PlainCropper":
    if Cropper is None:
        return PlainCropper(values.table(), height, width)
    cropper = Cropper(values.channels, height, width)
    if values.dtype is torch.float32:
        mean, std = (None if x is None else np.array(x, np.float32) for x in (values.mean, values.std))
        cropper.use_float32(mean, std)
    elif values.dtype is not torch.uint8:
        cropper.use_table(values.table())
    return cropper
