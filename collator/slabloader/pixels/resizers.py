"""Finds the variant of our resize that equals the installed Pillow's, or torch's kernel for uint8.

The libraries differ among their releases in the order of the two passes. Each order is tried on inputs that
tell them all apart.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.pixels.backend import Resizer
from slabloader.pixels.proof import Unproven, noise, once, pillow, require_tested

Filter = Literal["bilinear", "bicubic"]
Library = Literal["pillow", "torch"]
_Pixels = NDArray[np.uint8]
_Size = tuple[int, int]

# Each is the height, width and channels of an image, and its new height and width.
_SHAPES = [
    (47, 61, 3, 36, 33),  # Both sides shrink, the width by more.
    (56, 45, 3, 36, 35),  # It loses twice as many lines as columns,
    (57, 45, 3, 36, 35),  # and here one more, where Pillow 13 changes the order.
    (37, 21, 3, 36, 43),
    (19, 23, 3, 45, 50),
    (19, 50, 1, 45, 37),
    (300, 3, 3, 40, 5),  # It is 100 times as tall as it is wide,
    (301, 3, 3, 40, 5),  # and here more, where Pillow 12 changes the order.
    (33, 200, 3, 33, 9),  # There is only one pass, with many taps.
]


def resizer(filter: Filter, like: Library) -> "Resizer":
    """Equals `Image.resize` on L and RGB, or `interpolate` with antialiasing on uint8. Or raises Unproven.

    Torch's kernel fails for a new width of 1, in a way that depends on the processor. Ours does not.
    """
    if filter not in ("bilinear", "bicubic") or like not in ("pillow", "torch"):
        raise ValueError(f"the engine has no {filter!r} filter like that of {like!r}")
    if isinstance(found := _prove_resizer(filter, like), str):
        raise Unproven(found)
    return found


@once
def _prove_resizer(filter: Filter, like: Library) -> "Resizer":
    stock = _pillows(filter) if like == "pillow" else _torchs(filter)
    probes = [(noise(*shape[:3]), shape[3:]) for shape in _SHAPES]
    cases = [(pixels, size, stock(pixels, size)) for pixels, size in probes]
    for order in ("never", "if shrinking more", "if tall"):
        variant = Resizer(is_bicubic=filter == "bicubic", is_short=like == "torch", vertical_first=order)
        if all(np.array_equal(variant.resize(pixels, size), result) for pixels, size, result in cases):
            return variant
    raise Unproven(f"the {filter} resize of the installed {like} differs from all that we know")


def _pillows(filter: Filter) -> Callable[[_Pixels, _Size], _Pixels]:
    images = pillow()

    def resize(pixels: _Pixels, size: _Size) -> _Pixels:
        image = images.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        resized = image.resize(size[::-1], images.Resampling[filter.upper()])
        return np.asarray(resized, np.uint8).reshape((*size, pixels.shape[2]))

    return resize


def _torchs(filter: Filter) -> Callable[[_Pixels, _Size], _Pixels]:
    require_tested("torch", torch.__version__)

    def resize(pixels: _Pixels, size: _Size) -> _Pixels:
        batch = torch.from_numpy(pixels[None].transpose(0, 3, 1, 2))
        resized = torch.nn.functional.interpolate(batch, size, mode=filter, antialias=True)
        planes: _Pixels = resized.numpy()[0]
        return planes.transpose(1, 2, 0)

    return resize
