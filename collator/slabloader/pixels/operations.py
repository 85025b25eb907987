"""Hands out each kernel of planes.h once it has proved itself against the installed library."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from slabloader.pixels.backend import planes
from slabloader.pixels.proof import Unproven, noise, once, pillow

_Cases = Iterator[tuple[tuple[Any, ...], Any]]  # the kernel's arguments, and Pillow's image
# A turn, shears that keep to the lines and to the columns, and a shift by halves, which makes ties.
_MATRICES = (
    (0.9, 0.3, -4.2, -0.3, 0.9, 6.1),
    (1, 0.27, 0, 0, 1, 0),
    (1, 0, 0, -0.1, 1, 0),
    (1, 0, 0.5, 0, 1, -2.5),
)


def operation(name: str) -> Callable[..., Any]:
    """Or raises Unproven."""
    if isinstance(found := _prove(name), str):
        raise Unproven(found)
    return found  # type: ignore[no-any-return]


@once
def _prove(name: str) -> Any:
    kernel = getattr(planes, name)
    for arguments, theirs in _cases(name, pillow()):
        if not np.array_equal(kernel(*arguments), _planes_of(theirs)):
            raise Unproven(f"our {name} differs from that of the installed Pillow")
    return kernel


def _planes_of(image: Any) -> Any:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def _cases(name: str, images: Any) -> _Cases:
    filters = importlib.import_module("PIL.ImageFilter")
    image = images.fromarray(noise(45, 70, 3))
    ours = _planes_of(image)
    if name in ("grey", "to_hsv"):
        yield (ours,), image.convert("L" if name == "grey" else "HSV")
    elif name == "from_hsv":
        yield (ours,), images.frombytes("HSV", image.size, image.tobytes()).convert("RGB")
    elif name == "blend":
        levels = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
        first, second = images.fromarray(levels), images.fromarray(levels.T)
        for alpha in (0.1, 0.7, 1.3, -0.6):  # With these, a fused multiply-add gives other levels.
            yield (_planes_of(first), _planes_of(second), alpha), images.blend(first, second, alpha)
    elif name == "smooth":
        yield (ours,), image.filter(filters.SMOOTH)
    elif name == "blur":
        for radius in (0.3, 1.7, 5):
            yield (ours, radius), image.filter(filters.GaussianBlur(radius))
    elif name == "affine":
        for matrix in _MATRICES:
            for resample in (images.Resampling.BILINEAR, images.Resampling.BICUBIC):
                theirs = image.transform(
                    (66, 47), images.Transform.AFFINE, matrix, resample, fillcolor=(1, 2, 3)
                )
                yield (ours, (47, 66), matrix, resample == images.Resampling.BICUBIC, (1, 2, 3)), theirs
    else:
        raise Unproven(f"{name} has no self-check")
