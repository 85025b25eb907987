from collections.abc import Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

_Pixels = NDArray[np.uint8]  # [H, W, C], with any strides
_Box = tuple[int, int, int, int]  # top, left, height, width

@final
class Jpeg:
    """The bytes of a file that Pillow would open, as RGB or L. `open_jpeg` makes it."""

    data: bytes
    height: int
    width: int
    channels: int  # 1 or 3
    has_a_tail: bool  # Bytes follow the end of its one scan.
    has_metadata: bool  # EXIF, XMP, a colour profile or the like. We never turn an image upright.
    def is_infallible(self) -> bool:
        """Whether Pillow is sure to decode it without an error. Only a file of one scan can be."""

    def decode(self, box: _Box | None = None) -> _Pixels | None:
        """The pixels of a box inside the image, or of all. None if Pillow must decode the file after all."""

@final
class Resizer:
    """A filter, in the arithmetic of one library. `resizer` makes it."""

    def __init__(self, *, is_bicubic: bool, is_short: bool, vertical_first: str) -> None: ...
    def resize(self, pixels: _Pixels, size: tuple[int, int], window: _Box | None = None) -> _Pixels:
        """The image at this height and width. With a window inside that size, only it is computed."""

@final
class Renderer:
    """What is the same for all rows of a batch. It never changes, so threads may share it."""

    row_bytes: int
    def __init__(
        self,
        shape: tuple[int, int, int],
        *,
        table: NDArray[Any] | None = None,
        channels_last: bool = False,
        resizer: Resizer | None = None,
        padding: Literal["constant", "edge", "reflect", "symmetric"] = "constant",
        fill: Sequence[int] | None = None,
    ) -> None:
        """A row has the `shape` [C, H, W], and lies in memory as [H, W, C] if `channels_last`.

        `table` is [C, 256], with items of 1, 2, 4 or 8 bytes, and gives each byte's result. It is copied.
        Without it, rows are uint8. `padding` is as in `numpy.pad`. `fill` has a byte for each channel, which
        goes through the table like any other, and is zero by default.
        """

    def write(
        self,
        sources: Sequence[Jpeg | _Pixels] | _Pixels,
        plan: NDArray[np.int32],
        address: int,
        *,
        batch_bytes: int = 0,
        threads: int = 1,
    ) -> list[int]:
        """Writes one row for each row of `plan`, one after the other from `address`. See `plan.py`.

        `sources` may be one array of [N, H, W, C]. A source has the row's channels, or one, which is then
        repeated. `batch_bytes` is the size of the whole batch, if these rows are only a part of it.

        Returns the rows that were not written, because Pillow must decode their `Jpeg` after all. A plan
        that makes no sense raises ValueError, before anything is written.
        """

def borrow_libjpeg(path: bytes) -> str | None:
    """Takes the library from a loaded shared object that uses it. Returns what is wrong, if anything."""

def scan_jpeg(data: bytes) -> Jpeg | None: ...
