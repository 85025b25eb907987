"""Torchvision's changes of colour, each in one piece. As calls of Pillow they make up to nine images."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from slabloader.known.calls import Scope, call
from slabloader.known.draft import as_pillow
from slabloader.known.guard import Guard
from slabloader.known.pillow import made, mean_level, taken
from slabloader.known.plan import Declined
from slabloader.known.torchvision import TORCHVISION
from slabloader.pixels.deferred import Picture, Planes
from slabloader.pixels.operations import operation
from slabloader.pixels.proof import Unproven, noise, once

_MODULE = "torchvision.transforms._functional_pil"
_KEEPS_INFO = "adjust_saturation"
_Change = Callable[[Planes, float], Planes]


def _brightness(planes: Planes, factor: float) -> Any:
    return operation("blend")(np.zeros(planes.shape, np.uint8), planes, factor)


def _contrast(planes: Planes, factor: float) -> Any:
    plain = np.full(planes.shape, mean_level(operation("grey")(planes)), np.uint8)
    return operation("blend")(plain, planes, factor)


def _saturation(planes: Planes, factor: float) -> Any:
    return operation("blend")(operation("grey")(planes).repeat(3, 0), planes, factor)


def _hue(planes: Planes, factor: float) -> Any:
    if not -0.5 <= factor <= 0.5:
        raise Declined("its factor is out of range")
    hsv = operation("to_hsv")(planes)
    hsv[0] += np.uint8(int(factor * 255) % 256)
    return operation("from_hsv")(hsv)


# Each has the factors of its self-check.
_CHANGES: dict[str, tuple[_Change, tuple[float, ...]]] = {
    "adjust_brightness": (_brightness, (0.7, 1.3)),
    "adjust_contrast": (_contrast, (0.7, 1.3)),
    "adjust_saturation": (_saturation, (0.7, 1.3)),
    "adjust_hue": (_hue, (-0.31, 0.11)),
}


@once
def _prove(name: str) -> None:
    (change, factors), pixels = _CHANGES[name], noise(23, 31, 3)
    (image := as_pillow(pixels)).info["dpi"] = 72, 72
    for factor in factors:
        ours = change(pixels.transpose(2, 0, 1).copy(), factor).transpose(1, 2, 0)
        theirs = getattr(sys.modules[_MODULE], name)(image, factor)
        if not np.array_equal(ours, theirs) or bool(theirs.info) != (name == _KEEPS_INFO):
            raise Unproven("it gives other pixels than ours in the self-check")


def _guard_enhancers(guard: Guard) -> None:
    for name in ("Brightness", "Contrast", "Color"):
        for method in ("__init__", "enhance"):
            guard.method(guard.name_in(sys.modules["PIL.ImageEnhance"], name), method)


def _changed(name: str, scope: Scope, img: Any, factor: Any = None, **named: Any) -> Any:
    """All but the saturation start from a new image in the library, and so lose the `info`."""
    if factor is None:  # That is how v2 calls it.
        factor = named.pop(f"{name.removeprefix('adjust_')}_factor", None)
    if named or not isinstance(factor, int | float) or "transparency" in img.info or _prove(name) is not None:
        return NotImplemented
    picture = Picture.of(_CHANGES[name][0](taken(scope, img, ("RGB",)).planes(), factor), "RGB")
    return made(scope, img if name == _KEEPS_INFO else sys.modules["PIL.Image"].Image(), picture)


for _name in _CHANGES:
    call(TORCHVISION, _MODULE, _name, depends_on=_guard_enhancers)(functools.partial(_changed, _name))
