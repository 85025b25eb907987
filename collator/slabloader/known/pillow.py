"""What we know of Pillow: which of its calls can wait for their pixels, and which have a kernel.

An image stays a plain one. Only its private `_im` holds a Picture, and the property `im`, through which all
of Pillow's code reaches the pixels, turns that into real ones. So a call that we do not know just works.
"""

import functools
import io
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from slabloader import pixels
from slabloader.introspect.code import discards_result
from slabloader.known.calls import CALLS, Call, Scope, call, current_scope, replacement, settle
from slabloader.known.guard import Guard
from slabloader.known.pictures import DECODING
from slabloader.known.plan import Declined
from slabloader.known.registry import Library
from slabloader.known.sources import guard_jpeg, through_cache
from slabloader.pixels import plan
from slabloader.pixels.backend import planes
from slabloader.pixels.deferred import Encoded, Picture
from slabloader.pixels.operations import operation

PILLOW = Library("PIL", (11, 0), (13, 0))  # Before 11, `im` was no property.
_IMAGES, _JPEGS = "PIL.Image", "PIL.JpegImagePlugin"
_CLASSES = {(_IMAGES, "Image"), (_JPEGS, "JpegImageFile"), ("PIL.PngImagePlugin", "PngImageFile")}
_USUAL = "RGB", "L"
_FILTERS: dict[Any, Any] = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_FLIPS = {0: plan.MIRROR, 1: plan.UPSIDE_DOWN}
_FEWEST_PIXELS = 48 * 48  # With fewer, copying them out of Pillow costs more than a kernel saves.
_FEWEST_DEFERRED = 96 * 96  # With fewer, looking through the file costs more than a crop saves.
MOST_COPIED = 4  # An image is copied out of Pillow for a result that is at most so many times smaller.
_LARGEST_FILE = 64 << 20
_AFFINE = 0


def is_pillows(image: Any) -> bool:
    return (type(image).__module__, type(image).__qualname__) in _CLASSES


def deferred(scope: Scope, image: Any, modes: tuple[str, ...] = _USUAL) -> Picture | None:
    """Its Picture, if it has one or is a JPEG that can get one in place of being loaded."""
    if not is_pillows(image) or image.mode not in modes:
        return None
    if image._im is None and type(image).__module__ == _JPEGS:
        _defer(scope, image)
    picture = image._im
    return (
        picture
        if type(picture) is Picture and (picture.mode, picture.size) == (image.mode, image.size)
        else None
    )


def taken(scope: Scope, image: Any, modes: tuple[str, ...] = _USUAL, fewest: int = _FEWEST_PIXELS) -> Picture:
    """Its Picture, or one with a copy of its pixels. Raises Declined."""
    if (picture := deferred(scope, image, modes)) is not None:
        return picture
    if not is_pillows(image) or image.mode not in modes:
        raise Declined("it gets images that are not plain ones in RGB or L")
    width, height = image.size
    if getattr(image, "tile", None) or width * height < fewest or max(width, height) > planes.LONGEST_SIDE:
        raise Declined("its images are very small or very large, or have yet to be loaded")
    scope.make_room()
    return Picture(
        np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1), image.mode, image.size
    )


def made(scope: Scope, like: Any, picture: Picture) -> Any:
    image = like._new(picture)
    scope.deferred.append(weakref.ref(image))
    return image


def _defer(scope: Scope, image: Any) -> None:
    """Leaves the image and its file as `load` does. Only a file that cannot make that raise is taken."""
    file, (width, height) = image.fp, image.size
    if width * height < _FEWEST_DEFERRED:
        return scope.note(DECODING, "its images are too small to gain")
    if image.tile != [("jpeg", (0, 0, width, height), 0, (image.mode, ""))] or image.decoderconfig:
        return
    if not isinstance(file, io.BytesIO | io.BufferedReader) or file.seek(0, io.SEEK_END) > _LARGEST_FILE:
        return
    file.seek(0)
    jpeg = pixels.infallible_jpeg(file.read())
    if jpeg is not None and jpeg.has_a_tail and not image._exclusive_fp:
        jpeg = None  # Pillow would leave the program's own file somewhere in that tail.
    if jpeg is None or (jpeg.width, jpeg.height) != image.size or max(image.size) > planes.LONGEST_SIDE:
        scope.note(DECODING, pixels.why_no_decoder() or "its files are progressive, damaged or unusual")
        return
    calls, scope.has_decoded = scope.calls, True
    scope.make_room()
    if (source := through_cache(jpeg, calls.cache)) is jpeg:
        source = calls.last_file = Encoded(jpeg, calls.last_file is not None and calls.last_file.uses > 1)
    scope.deferred.append(weakref.ref(image))
    image._im, image.tile, image.readonly, image.map = Picture(source, image.mode, image.size), [], 0, None
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None
    scope.note(DECODING, None)
    if calls.cache is not None:
        scope.note("cache", None)


def _settling(stock: property) -> property:
    get, real = stock.__get__, type(sys.modules[_IMAGES].core.new("L", (1, 1)))

    def im(image: Any) -> Any:
        if type(found := image._im) is real:
            return found
        settle(image)
        return get(image)

    return stock.getter(im)


def _guard_helpers(guard: Guard) -> None:
    guard_jpeg(guard)
    for name in ("_crop", "_new", "frombytes", "getbands"):
        guard.method(sys.modules[_IMAGES].Image, name)
    for name in ("frombuffer", "new"):
        guard.name_in(sys.modules[_IMAGES], name)


CALLS.append(Call(PILLOW, _IMAGES, "Image.im", _settling, _guard_helpers))


def _drops_the_pixels(caller: FrameType) -> bool:
    """One of Image's own methods is one that we do not know, and needs them."""
    return caller.f_globals.get("__name__") != _IMAGES and discards_result(
        caller.f_code, caller.f_lasti, "load"
    )


def _loading(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`load` returns an accessor of the pixels, so only a caller that drops that can be kept waiting."""
    put_off = replacement(
        lambda scope, image: None if deferred(scope, image) else NotImplemented, "load", None, stock
    )

    @functools.wraps(stock)
    def load(image: Any) -> Any:
        can_wait = (image._im is None or type(image._im) is Picture) and current_scope() is not None
        # A frame in a variable would make an error from here look like a signal handler's.
        return (put_off if can_wait and _drops_the_pixels(sys._getframe(1)) else stock)(image)

    return load


CALLS.append(Call(PILLOW, _JPEGS, "JpegImageFile.load", _loading, None))


@call(PILLOW, _IMAGES, "Image.copy")
def _copy(scope: Scope, image: Any) -> Any:
    return NotImplemented if (picture := deferred(scope, image)) is None else made(scope, image, picture)


@call(PILLOW, _IMAGES, "Image.convert")
def _convert(scope: Scope, image: Any, mode: Any = None, *more: Any, **options: Any) -> Any:
    change = image.mode, mode or image.mode
    if more or options or "transparency" in image.info:
        return NotImplemented
    if change in (("RGB", "RGB"), ("L", "L")):
        return _copy(scope, image)
    if change in (("RGB", "HSV"), ("HSV", "RGB")):
        kernel = operation("to_hsv" if mode == "HSV" else "from_hsv")
        return made(scope, image, Picture.of(kernel(taken(scope, image, change).planes()), mode))
    if change not in (("RGB", "L"), ("L", "RGB")) or (picture := deferred(scope, image)) is None:
        return NotImplemented
    if mode == "RGB":
        return made(scope, image, picture.repeated())
    return made(scope, image, Picture.of(operation("grey")(picture.planes()), "L"))


def _whole_numbers(values: Any, count: int) -> tuple[int, ...]:
    if type(values) not in (tuple, list) or len(values) != count:
        raise Declined(f"it gets {values!r} in the place of {count} numbers")
    if not all(type(each) is int or isinstance(each, np.integer) for each in values):
        raise Declined("it gets fractions of pixels")
    return tuple(map(int, values))


def _size(values: Any) -> tuple[int, int]:
    width, height = _whole_numbers(values, 2)
    if not (0 < width <= planes.LONGEST_SIDE and 0 < height <= planes.LONGEST_SIDE):
        raise Declined("it makes images that are empty or very large")
    return width, height


@call(PILLOW, _IMAGES, "Image.crop")
def _crop(scope: Scope, image: Any, box: Any) -> Any:
    (left, top, right, bottom), (width, height) = _whole_numbers(box, 4), image.size
    most = sys.modules[_IMAGES].MAX_IMAGE_PIXELS
    if not (0 <= left < right <= width and 0 <= top < bottom <= height) or (
        most is not None and width * height > most
    ):
        return NotImplemented
    picture = deferred(scope, image)
    return (
        NotImplemented if picture is None else made(scope, image, picture.cropped(left, top, right, bottom))
    )


@call(PILLOW, _IMAGES, "Image.transpose")
def _transpose(scope: Scope, image: Any, method: Any) -> Any:
    if not isinstance(method, int) or method not in _FLIPS or (picture := deferred(scope, image)) is None:
        return NotImplemented
    return made(scope, image, picture.flipped(_FLIPS[method]))


def _filter_of(resample: Any) -> Any:
    if not isinstance(resample, int) or resample not in _FILTERS:
        raise Declined("it is neither bilinear nor bicubic")
    return _FILTERS[resample]


@call(PILLOW, _IMAGES, "Image.resize", "Image.resize")
def _resize(
    scope: Scope, image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    if box is not None or reducing_gap is not None:
        raise Declined("it has a `box` or a `reducing_gap`")
    resizer, size = (
        pixels.resizer("bicubic" if resample is None else _filter_of(resample), "pillow"),
        _size(size),
    )
    if size == image.size:
        return _copy(scope, image)
    return made(scope, image, taken(scope, image).resized(size, resizer))


@call(PILLOW, _IMAGES, "Image.transform", "Image.transform")
def _transform(
    scope: Scope,
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = 0,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Any:
    if not isinstance(method, int) or method != _AFFINE:
        raise Declined("it is not affine")
    is_bicubic, (width, height), channels = (
        _filter_of(resample) == "bicubic",
        _size(size),
        len(image.getbands()),
    )
    if type(data) not in (tuple, list) or not all(
        isinstance(it, int | float) and abs(it) < 1e9 for it in data[:6]
    ):
        raise Declined("its matrix is not made of plain numbers")
    if image.width * image.height > MOST_COPIED * width * height:
        raise Declined("it takes a small part of a large image")
    colour = (0,) * channels if fillcolor is None else (fillcolor,) if type(fillcolor) is int else fillcolor
    if (
        type(colour) is not tuple
        or not all(type(it) is int and 0 <= it < 256 for it in colour)
        or len(colour) != channels
    ):
        raise Declined("its `fillcolor` is not a byte for each channel")
    result = operation("affine")(
        taken(scope, image).planes(), (height, width), list(data[:6]), is_bicubic, colour
    )
    return made(scope, image, Picture.of(result, image.mode))


def _guard_filters(guard: Guard) -> None:
    import PIL.ImageFilter

    for name in ("GaussianBlur", "SMOOTH"):
        guard.method(guard.name_in(PIL.ImageFilter, name), "filter")
    if guard.member(PIL.ImageFilter.SMOOTH, "filterargs") != ((3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1)):
        raise Declined("ImageFilter.SMOOTH has been changed")


@call(PILLOW, _IMAGES, "Image.filter", "Image.filter", _guard_filters)
def _filter(scope: Scope, image: Any, filter: Any) -> Any:
    filters = sys.modules["PIL.ImageFilter"]
    if filter is filters.SMOOTH:
        return made(scope, image, Picture.of(operation("smooth")(taken(scope, image).planes()), image.mode))
    if type(filter) is not filters.GaussianBlur or list(vars(filter)) != ["radius"]:
        raise Declined("it is neither GaussianBlur nor SMOOTH")
    if not isinstance(radius := filter.radius, int | float) or not 0 < radius <= planes.LARGEST_RADIUS:
        raise Declined(f"its radius is not one number up to {planes.LARGEST_RADIUS}")
    return made(scope, image, Picture.of(operation("blur")(taken(scope, image).planes(), radius), image.mode))


@call(PILLOW, _IMAGES, "Image.point")
def _point(scope: Scope, image: Any, lut: Any) -> Any:
    if type(lut) not in (list, tuple) or type(image._im) is not Picture:
        return NotImplemented
    if not all(issubclass(kind, int | np.integer) for kind in set(map(type, lut))):
        return NotImplemented
    return made(
        scope, image, Picture.of(planes.look_up(taken(scope, image).planes(), bytes(lut)), image.mode)
    )


@call(PILLOW, _IMAGES, "Image.histogram")
def _histogram(scope: Scope, image: Any, mask: Any = None) -> Any:
    if mask is not None or (picture := deferred(scope, image)) is None:
        return NotImplemented
    return planes.histogram(picture.planes())


@call(PILLOW, _IMAGES, "Image.tobytes")
def _tobytes(scope: Scope, image: Any, *encoder: Any) -> Any:
    """NumPy reads an image through this."""
    return NotImplemented if encoder or (picture := deferred(scope, image)) is None else picture.tobytes()


@call(PILLOW, _IMAGES, "Image.split")
def _split(scope: Scope, image: Any) -> Any:
    if (picture := deferred(scope, image, ("RGB", "HSV"))) is None:
        return NotImplemented
    return tuple(made(scope, image, Picture.of(plane[None], "L")) for plane in picture.planes())


@call(PILLOW, _IMAGES, "merge")
def _merge(scope: Scope, mode: Any, bands: Any) -> Any:
    if mode not in ("RGB", "HSV") or len(bands) != 3 or not any(type(band._im) is Picture for band in bands):
        return NotImplemented
    joined = np.concatenate([taken(scope, band, ("L",), 1).planes() for band in bands])
    return made(scope, bands[0], Picture.of(joined, mode))


@call(PILLOW, _IMAGES, "blend", "Image.blend")
def _blend(scope: Scope, im1: Any, im2: Any, alpha: Any) -> Any:
    if Picture not in (type(im1._im), type(im2._im)) or not isinstance(alpha, int | float):
        raise Declined("its images come from steps that are not fast")
    result = operation("blend")(
        taken(scope, im1, fewest=1).planes(), taken(scope, im2, fewest=1).planes(), alpha
    )
    return made(scope, im1, Picture.of(result, im1.mode))


def mean_level(grey: Any) -> int:
    return int(int(grey.sum(2, np.uint32).sum()) / grey.size + 0.5)


def _fill_in(scope: Scope, enhancer: Any, image: Any, picture: Picture, level: int) -> None:
    plain = np.full((picture.channels, image.height, image.width), level, np.uint8)
    enhancer.image = image
    enhancer.degenerate = made(scope, sys.modules[_IMAGES].Image(), Picture.of(plain, image.mode))


@call(PILLOW, "PIL.ImageEnhance", "Brightness.__init__")
def _brightness(scope: Scope, enhancer: Any, image: Any) -> Any:
    """Pillow's does not load the image, so neither does this."""
    if type(image._im) is not Picture:
        return NotImplemented
    return _fill_in(scope, enhancer, image, taken(scope, image), 0)


@call(PILLOW, "PIL.ImageEnhance", "Contrast.__init__")
def _contrast(scope: Scope, enhancer: Any, image: Any) -> Any:
    if (picture := deferred(scope, image)) is None:
        return NotImplemented
    grey = picture.planes() if picture.mode == "L" else operation("grey")(picture.planes())
    return _fill_in(scope, enhancer, image, picture, mean_level(grey))
