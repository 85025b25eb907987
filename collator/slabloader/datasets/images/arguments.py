"""Checks the arguments of Images, and brings each into one form."""

import contextlib
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch

from slabloader.datasets.cache.shared_list import SharedList
from slabloader.datasets.images.decode import Reading
from slabloader.datasets.images.geometry import Geometry, Size
from slabloader.datasets.images.rendering import Rendering
from slabloader.datasets.images.sources import ENCODED, EncodedFiles, PixelArray
from slabloader.datasets.images.values import Values

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_CROPS = ("center", "random", "random_resized")
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest")
_DTYPES = ("uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
# Above these, a number was measured from 0 to 255. A deviation of a little over 1 may be a chosen scale.
_LARGEST = {"mean": 1, "std": 8}
_LONGEST = 1 << 20  # No sum or product of such lengths overflows.
_SOURCES = "a uint8 array of shape [N, H, W, C] or [N, H, W], or a sequence of paths or of encoded bytes"


def checked_source(source: Any, reading: Reading) -> PixelArray | EncodedFiles:
    if torch.is_tensor(source) or (isinstance(source, np.ndarray) and source.dtype.kind not in "OSTU"):
        return _array_source(source, reading.keeps_labels)
    if isinstance(source, (str, os.PathLike, *ENCODED)):
        raise TypeError(
            f"Images: source is one {type(source).__name__}, but must be {_SOURCES}. "
            'For a folder, list its files, as in sorted(Path(folder).rglob("*.jpg")).'
        )
    if isinstance(source, Mapping | Set):
        raise TypeError(f"Images: source is a {type(source).__name__}, which has no rows. Give a list.")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or hasattr(source, "iloc"):
        if not isinstance(source, Iterable):
            raise TypeError(f"Images: source must be {_SOURCES}, not {source!r}.")
        source = list(source)  # pandas would index by label.
    if len(source) and not _is_encoded(source[0]):
        _path(0, source[0])
        # Each forked worker would slowly copy a list.
        if not isinstance(source, SharedList) or isinstance(source[0], bytes):
            source = SharedList(_paths(source))
    return EncodedFiles(source, reading)


def _is_encoded(item: Any) -> bool:
    """NumPy's byte strings are paths. They cannot hold a file, since they lose the zeros at its end."""
    return isinstance(item, ENCODED) and not (isinstance(item, np.bytes_) and 0 not in bytes(item))


def _paths(source: Any) -> Iterator[Any]:
    return (_path(index, source[index]) for index in range(len(source)))


def _path(index: int, item: Any) -> Any:
    if _is_encoded(item):
        return bytes(item)
    if isinstance(item, str | bytes | os.PathLike):
        return str(os.fsdecode(item))
    advice = ""
    if isinstance(item, tuple):
        advice = " Give the paths alone, and the labels as another column."
    elif hasattr(item, "__array_interface__") or torch.is_tensor(item):
        advice = " For pixels, give one array, as np.stack makes."
    raise TypeError(
        f"Images: item {index} of source is a {type(item).__name__}. "
        f"Expected a path or encoded bytes.{advice}"
    )


def _array_source(source: Any, keeps_labels: bool) -> PixelArray:
    is_whole = str(source.dtype).removeprefix("torch.").startswith(("int", "uint", "bool"))
    if source.dtype not in (np.uint8, torch.uint8) and not (keeps_labels and is_whole):
        raise TypeError(
            f"Images: source holds {source.dtype}, but pixels must be uint8, from 0 to 255. "
            'For labels, give interpolation="nearest" and an integer dtype. For other numbers, use Convert.'
        )
    if isinstance(source, torch.Tensor) and not (source.is_cpu and source.layout is torch.strided):
        raise TypeError("Images: a tensor must be dense and on the CPU. Use source.to_dense().cpu().")
    shape = tuple(source.shape)
    if len(shape) not in (3, 4) or 0 in shape[1:]:
        raise ValueError(f"Images: source has shape {shape}, but must be {_SOURCES}.")
    if len(shape) == 3 and shape[2] == 3 and shape[1] > 4:
        raise ValueError(
            f"Images: source has shape {shape}, which looks like one colour image. For that, give "
            "source[None]. For grey images that are 3 pixels wide, give source[..., None]."
        )
    if len(shape) == 4 and shape[1] <= 4 < shape[3]:
        move = "permute" if isinstance(source, torch.Tensor) else "transpose"
        raise ValueError(
            f"Images: source has shape {shape}, which looks channel first. Channels must come last: "
            f"give source.{move}(0, 2, 3, 1), which copies nothing."
        )
    return PixelArray(source)


def checked_geometry(
    size: Any, crop: Any, resize: Any, padding: Any, scale: Any, ratio: Any, flip: Any
) -> Geometry:
    if crop is not None and not (isinstance(crop, str) and crop in _CROPS):
        raise ValueError(f"Images: crop must be None or one of {', '.join(map(repr, _CROPS))}, not {crop!r}.")
    if crop is not None and size is None:
        raise ValueError(f"Images: crop={crop!r} needs a size, as in size=224.")
    if resize is not None:
        resize = _lengths("resize", resize, (1, 2), 1, "the shorter side's length, or (height, width)")
    sides = _lengths("padding", padding, (1, 2, 4), 0, "a number of pixels, or (left, top, right, bottom)")
    left, top, right, bottom = sides * (4 // len(sides))
    geometry = Geometry(
        crop,
        None if size is None else _size(size),
        resize[0] if resize and len(resize) == 1 else resize,
        (left, top, right, bottom),
        _bounds("scale", scale, SCALE),
        _bounds("ratio", ratio, RATIO),
        _chance(flip),
    )
    if any(sides) and crop != "random":
        raise ValueError(f'Images: padding is for crop="random", and would do nothing with crop={crop!r}.')
    if (geometry.scale, geometry.ratio) != (SCALE, RATIO) and crop != "random_resized":
        raise ValueError(
            f'Images: scale and ratio are for crop="random_resized", and would do nothing with crop={crop!r}.'
        )
    return geometry


def checked_interpolation(interpolation: Any) -> str:
    if not (isinstance(interpolation, str) and interpolation in _INTERPOLATIONS):
        choices = ", ".join(map(repr, _INTERPOLATIONS))
        raise ValueError(f"Images: interpolation must be one of {choices}, not {interpolation!r}.")
    return interpolation


def check_not_labels(dtype: torch.dtype, interpolation: str) -> None:
    """Shades from 0 to 255 need no wider integers, so a follower that asks for them is a mask."""
    if not dtype.is_floating_point and dtype != torch.uint8:
        raise ValueError(
            f"Images: a column of {dtype} that follows another looks like a mask, and {interpolation} "
            'interpolation blends labels. Give interpolation="nearest", or for a picture dtype="uint8".'
        )


def followed(leader: Rendering, source: PixelArray | EncodedFiles, arguments: tuple[Any, ...]) -> Geometry:
    """The leader's geometry. The arguments are those of `checked_geometry`, and may repeat it."""
    if len(source) != len(leader.source):
        raise ValueError(
            f"Images: source has {len(source)} rows, but the column that it follows has {len(leader.source)}."
        )
    if source.size and leader.source.size not in (None, source.size):
        raise ValueError(
            f"Images: each image has height and width {source.size}, but follows one of "
            f"{leader.source.size}. They must be the same."
        )
    geometry = leader.geometry
    given = dict(zip(("size", "crop", "resize", "padding", "scale", "ratio", "flip"), arguments, strict=True))
    defaults = {"padding": 0, "scale": SCALE, "ratio": RATIO, "flip": 0}
    for name, value in given.items():
        if _listed(value) == _listed(defaults.get(name)):
            continue
        with contextlib.suppress(ValueError):
            repeated = {key: getattr(geometry, key) for key in given} | {name: value}
            if fitted(checked_geometry(**repeated), leader.source)[: len(given)] == geometry[: len(given)]:
                continue
        raise ValueError(
            f"Images: {name}={value!r}, but the column that it follows has {getattr(geometry, name)!r}. "
            f"Leave {name} out, and it is taken from there."
        )
    return geometry


def fitted(geometry: Geometry, source: PixelArray | EncodedFiles) -> Geometry:
    """Checks what can be known before any file is read."""
    known = geometry.known_after_resize(source.size)
    if known and (misfit := geometry.misfit(*known)):
        raise ValueError(f"Images: each image {misfit}")
    if geometry.crop is None and geometry.size not in (None, known):
        raise ValueError(
            f'Images: size={geometry.size} is that of a crop, but crop is None. Add crop="center", "random" '
            f'or "random_resized". To scale whole images instead, use resize={geometry.size}.'
        )
    return geometry if geometry.crop else geometry._replace(size=None)


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _lengths(name: str, value: Any, counts: tuple[int, ...], least: int, expected: str) -> tuple[int, ...]:
    items = _listed(value)
    if len(items) not in counts or not all(hasattr(x, "__index__") and type(x) is not bool for x in items):
        raise TypeError(f"Images: {name} must be {expected}, in whole numbers, not {value!r}.")
    if not all(least <= item <= _LONGEST for item in items):
        raise ValueError(f"Images: {name} must be from {least} to {_LONGEST:,}, not {value!r}.")
    return tuple(map(operator.index, items))


def _size(size: Any) -> Size:
    lengths = _lengths("size", size, (1, 2), 1, "one length or (height, width)")
    return lengths[0], lengths[-1]


def _numbers(name: str, value: Any) -> list[float]:
    numbers = np.array(_listed(value), object).ravel().tolist()
    if not all(hasattr(number, "__float__") and not isinstance(number, str) for number in numbers):
        raise TypeError(f"Images: {name} must be made of numbers, not {value!r}.")
    return list(map(float, numbers))


def _bounds(name: str, value: Any, example: tuple[float, float]) -> tuple[float, float]:
    bounds = _numbers(name, value)
    is_share = name == "scale"  # A share of the area may start at 0.
    if len(bounds) == 2 and 0 <= bounds[0] <= bounds[1] < math.inf and bounds[is_share] > 0:
        return bounds[0], bounds[1]
    raise ValueError(
        f"Images: {name} must be a positive range (least, most), "
        f"such as ({example[0]:.3g}, {example[1]:.3g}), not {value!r}."
    )


def _chance(flip: Any) -> float:
    chance = _numbers("flip", flip)
    if flip is True or len(chance) != 1 or not 0 <= chance[0] <= 1:  # True might mean always, or at random
        raise ValueError(f"Images: flip is a chance from 0 to 1, such as 0.5, not {flip!r}.")
    return chance[0]


def checked_dtype(dtype: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        name = np.dtype(dtype).name
    if name not in _DTYPES:
        raise TypeError(f"Images: dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    chosen: torch.dtype = getattr(torch, name)
    return chosen


def channels_of(source: PixelArray | EncodedFiles, geometry: Geometry) -> int:
    """Files of labels are taken to be like the first. One that is not gives a row of its own kind."""
    if isinstance(source, PixelArray):
        return int(source.images().shape[3])
    if not source.reading.keeps_labels:
        return 3
    with contextlib.suppress(OSError, ValueError, IndexError):  # A bad file is reported when it is read.
        return source.open(0, geometry).channels
    return 1


def checked_values(
    channels: int, dtype: torch.dtype, mean: Any, std: Any, fill: Any, keeps_labels: bool
) -> Values:
    if not dtype.is_floating_point and (mean is not None or std is not None):
        raise ValueError(f'Images: mean and std need a floating-point dtype such as "float32", not {dtype}.')
    operands = _operand("mean", mean, channels), _operand("std", std, channels)
    fills = _per_channel("fill", fill, channels)
    limits = torch.iinfo(dtype if keeps_labels else torch.uint8)
    if not all(limits.min <= number <= limits.max and number.is_integer() for number in fills):
        raise ValueError(
            f"Images: fill must be whole numbers from {limits.min} to {limits.max}, not {fill!r}. "
            "It is the value of a pixel as it is stored, before any division."
        )
    return Values(channels, dtype, *operands, tuple(map(int, fills)), keeps_labels)


def _per_channel(name: str, value: Any, channels: int) -> tuple[float, ...]:
    numbers = _numbers(name, value)
    if len(numbers) not in (1, channels):
        raise ValueError(
            f"Images: {name} has {len(numbers)} numbers, but the images have {channels} "
            f"channel{'s' * (channels != 1)}. Give one number, or one for each channel."
        )
    return tuple(numbers * (channels // len(numbers)))


def _operand(name: str, value: Any, channels: int) -> tuple[float, ...] | None:
    if value is None:
        return None
    numbers = _per_channel(name, value, channels)
    with np.errstate(over="ignore"):
        rounded = np.array(numbers, np.float32)
    if not np.isfinite(rounded).all() or (name == "std" and not rounded.all()):
        wanted = "finite" if name == "mean" else "finite and not zero"
        raise ValueError(f"Images: {name} must be {wanted}, but is {value!r}.")
    if max(numbers) > _LARGEST[name]:
        raise ValueError(
            f"Images: {name}={value!r} looks measured from 0 to 255, but is applied to pixels from 0 to 1. "
            "Divide mean and std by 255, or by 65535 if they were measured on 16-bit files."
        )
    return numbers
