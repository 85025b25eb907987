from typing import Any

import numpy as np
from numpy.typing import NDArray

class Cropper:
    """Writes rows of this shape. They are uint8, padded with zeros, until a `use` method is called."""

    def __init__(self, channels: int, height: int, width: int) -> None: ...
    def use_fill(self, fill: NDArray[np.uint8]) -> None:
        """Each channel's byte outside the image."""

    def use_float32(self, mean: NDArray[np.float32] | None, std: NDArray[np.float32] | None) -> None:
        """Divides by 255, and then normalises with one value for each channel."""

    def use_table(self, table: NDArray[Any]) -> None:
        """`table` is contiguous: for each channel, the results for the 256 bytes."""

    def write(
        self,
        images: NDArray[np.uint8],
        windows: NDArray[np.int64],
        address: int,
        batch_bytes: int,
        threads: int,
    ) -> None:
        """`images` is [N, H, W, C], with any strides. Each window is (image, top, left, flip)."""
