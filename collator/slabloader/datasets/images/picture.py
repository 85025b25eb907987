"""An image whose size is known, and whose pixels are made only when they are asked for."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.images.geometry import Size
from slabloader.pixels import Jpeg, Resizer, Unproven, resizer

# [H, W, C]. Shades are uint8 or uint16, and use that type's whole range. Labels may be any integers.
Pixels = NDArray[Any]


class Picture(NamedTuple):
    size: Size
    channels: int  # The pixels of a grey picture have one channel, which stands for all.
    pixels: Callable[[], Pixels]
    size_before_resize: Size
    jpeg: "Jpeg | None" = None  # From this the engine can decode a part of the same pixels.

    def resized(self, size: Size, interpolation: str) -> "Picture":
        if size == self.size:
            return self
        return self._replace(size=size, pixels=lambda: resized(self.pixels(), size, interpolation), jpeg=None)


@functools.cache
def engines_resizer(interpolation: Any) -> "Resizer | None":
    """The resize of bytes that equals Pillow's, where the engine has one."""
    try:
        return None if interpolation == "nearest" else resizer(interpolation, like="pillow")
    except Unproven:
        return None


def resized(pixels: Pixels, size: Size, interpolation: str) -> Pixels:
    """As Pillow does it, with antialiasing."""
    if pixels.shape[:2] == size:
        return pixels
    if interpolation == "nearest":
        return pixels.take(_nearest(pixels.shape[0], size[0]), 0).take(_nearest(pixels.shape[1], size[1]), 1)
    if pixels.dtype == np.uint16:
        shades = _by_torch(pixels.astype(np.float32), size, interpolation)
        return np.asarray(shades.round().clip(0, 65535), np.uint16)
    if engine := engines_resizer(interpolation):
        return engine.resize(pixels, size)
    return (_by_pillow if importlib.util.find_spec("PIL") else _by_torch)(pixels, size, interpolation)


def _by_pillow(pixels: Pixels, size: Size, interpolation: str) -> Pixels:
    """Unless they are RGB, channels go one by one, since Pillow would take one of them for alpha."""
    from PIL import Image

    parts = [pixels] if pixels.shape[2] == 3 else list(pixels.transpose(2, 0, 1))
    method = Image.Resampling[interpolation.upper()]
    return np.dstack([np.asarray(Image.fromarray(part).resize(size[::-1], method)) for part in parts])


def _by_torch(pixels: Pixels, size: Size, interpolation: str) -> Pixels:
    batch = torch.from_numpy(np.array(pixels[None], order="C").transpose(0, 3, 1, 2))
    result = torch.nn.functional.interpolate(batch, size, mode=interpolation, antialias=True).numpy()
    return np.asarray(result[0].transpose(1, 2, 0))


def _nearest(old: int, new: int) -> NDArray[np.intp]:
    """Pillow adds up its steps, and a product would break some ties the other way."""
    steps = np.full(new, old / new)
    steps[0] /= 2
    return steps.cumsum().astype(np.intp)
