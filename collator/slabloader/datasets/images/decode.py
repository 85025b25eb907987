"""Encoded bytes to RGB pixels, equal to Pillow's `Image.open(file).convert("RGB")`.

Three things differ: a photo is turned upright, 16-bit grey keeps its depth, and labels stay as they are.

Pillow decides. simplejpeg takes only complete grey and colour JPEGs, for which both run libjpeg-turbo with
the same settings, and gives back whatever it fails on.

Rejected: decoding at 1/2 or 1/4 of the size. Most of the time is in entropy decoding, which that does not
spare. It would also leave the stated tolerance, and make a cached image differ from an uncached one.
"""

import contextlib
import functools
import io
import logging
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slabloader.datasets.images.picture import Picture, Pixels
from slabloader.errors import is_from_a_handler

_INSTALL = "Install slabloader's `images` extra, or run: pip install pillow simplejpeg"
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_BEFORE_SCAN = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # tables, comments and metadata
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_SCAN, _FIRST_RESTART = 0xDA, 0xD0
_CONTEXT_LINES = 2  # a line's colours are interpolated from the next line of chroma
_UNWRITTEN = np.frombuffer(b"\x00\xff\x01\xfe\x02\xfd\xfc\x03\xfb\x04\xfa\x05", np.uint8).reshape(4, 3)
_METADATA = 0xE1  # the segment for EXIF and for XMP, either of which can hold an orientation
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_KNOW_THEIR_SIZE = ("JPEG", "MPO", "PNG", "BMP", "WEBP")  # some others learn it only as they are decoded
_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 0x0112, 0x0102, 0x0106  # tags of EXIF and TIFF
# For each orientation: whether lines become columns, and then the steps down and across.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Reading(NamedTuple):
    exif: bool = True
    keeps_labels: bool = False


class _Frame(NamedTuple):
    height: int
    width: int
    height_at: int | None  # its place in the file, if lines come in order
    is_grey: bool
    has_metadata: bool = False


@functools.cache
def libraries() -> tuple[Any, Any]:
    """PIL.Image, and simplejpeg or None."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError(f"Images needs Pillow to decode files ({error}). {_INSTALL}") from None
    try:
        import simplejpeg
    except ImportError as error:
        logging.getLogger("slabloader").warning("Images decodes JPEGs more slowly: %s. %s", error, _INSTALL)
        return Image, None
    return Image, simplejpeg


def check_pixel_limit(height: int, width: int, name: str) -> None:
    """The limit is the one at which Pillow refuses a file, so one setting serves both."""
    half = libraries()[0].MAX_IMAGE_PIXELS
    if half is not None and height * width > 2 * half:
        raise _too_large(f"{name} has height and width {height, width}")


def _too_large(what: str) -> ValueError:
    return ValueError(
        f"{what}, over the limit of {2 * libraries()[0].MAX_IMAGE_PIXELS:,} pixels. "
        "If that is meant, raise PIL.Image.MAX_IMAGE_PIXELS, which is half the limit."
    )


def open_encoded(data: bytes, name: str, reading: Reading) -> Picture:
    """Reads the header alone. Errors, now or when the lines are read, begin with `name`."""
    if not data:
        raise OSError(f"{name} is empty.")
    frame = libraries()[1] and _jpeg_frame(data)
    if not frame or (frame.is_grey and reading.keeps_labels):
        image = _open_in_pillow(data, name)
        picture = _from_pillow(image, name, reading.keeps_labels)
        return _upright(picture, _orientation(image, data, name)) if reading.exif else picture
    check_pixel_limit(frame.height, frame.width, name)

    def lines(top: int, bottom: int) -> Pixels:
        if (pixels := _decode_jpeg(data, frame, bottom)) is None:
            pixels = _from_pillow(_open_in_pillow(data, name), name, keeps_labels=False).whole()
        return pixels[top:bottom]

    picture = Picture(frame.height, frame.width, 3, lines, (frame.height, frame.width))
    if reading.exif and frame.has_metadata:
        return _upright(picture, _orientation(_open_in_pillow(data, name), data, name))
    return picture


def _orientation(image: Any, data: bytes, name: str) -> Any:
    if image.format == "TIFF":  # Pillow has turned it
        return None
    if image.format == "PNG":
        if not any(mark in data for mark in _PNG_METADATA):
            return None
        with _naming(name):
            image.load()  # the tags may follow the pixels
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception as error:  # viewers show a photo with damaged tags as it is stored
        if is_from_a_handler(error):
            raise
        return None


def _upright(picture: Picture, orientation: Any) -> Picture:
    if orientation not in _TURNS:
        return picture
    swaps, down, across = _TURNS[orientation]

    def lines(top: int, bottom: int) -> Pixels:
        pixels = picture.whole()
        return (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across][top:bottom]

    size = (picture.width, picture.height) if swaps else (picture.height, picture.width)
    return Picture(*size, picture.channels, lines, size)


def _jpeg_frame(data: bytes) -> _Frame | None:
    """None for all that is unusual. Image data cannot hold the end marker, so a truncated file lacks it."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    at, frame, has_metadata = 2, None, False
    while at + _SEGMENT.size + _FRAME.size <= len(data):
        mark, kind, size = _SEGMENT.unpack_from(data, at)
        if mark != 0xFF:
            return None
        if frame and kind == _SCAN:
            is_usual = frame.height_at is None or _is_one_scan(data, at + 2 + size)
            return frame._replace(has_metadata=has_metadata) if is_usual else None
        if not frame and (kind in _SEQUENTIAL or kind == _PROGRESSIVE):
            bits, height, width, components = _FRAME.unpack_from(data, at + _SEGMENT.size)
            if bits != 8 or components not in (1, 3) or not height or width < len(_UNWRITTEN):
                return None
            frame = _Frame(
                height, width, at + _SEGMENT.size + 1 if kind in _SEQUENTIAL else None, components == 1
            )
        elif kind not in _BEFORE_SCAN:
            return None
        has_metadata |= kind == _METADATA
        at += 2 + size
    return None


def _is_one_scan(data: bytes, start: int) -> bool:
    """At a stray marker the library fills the rest with grey, and the error that follows is hidden."""
    scan = np.frombuffer(data, np.uint8)[start:-1]
    codes = scan[np.flatnonzero(scan[:-1] == 0xFF) + 1]
    return bool((codes[codes != 0] & 0xF8 == _FIRST_RESTART).all())


def _decode_jpeg(data: bytes, frame: _Frame, bottom: int) -> Pixels | None:
    """At least the lines above `bottom`.

    The library cannot stop early, so the header is made to claim fewer lines. It then warns of data left
    over, and must be told to go on. That can hide a later error, so the last line is marked beforehand.
    """
    height = frame.height
    if frame.height_at is not None and bottom + _CONTEXT_LINES < height:
        height, view = bottom + _CONTEXT_LINES, memoryview(data)
        data = b"".join((view[: frame.height_at], height.to_bytes(2, "big"), view[frame.height_at + 2 :]))
    pixels = np.empty((height, frame.width, 3), np.uint8)
    marked = pixels[-1, : len(_UNWRITTEN)]
    marked[:] = _UNWRITTEN
    try:
        shape = libraries()[1].decode_jpeg(data, "RGB", buffer=pixels, strict=frame.height_at is None).shape
    except ValueError as error:
        if is_from_a_handler(error):
            raise
        return None
    return pixels if shape == pixels.shape and marked.tobytes() != _UNWRITTEN.tobytes() else None


def _open_in_pillow(data: bytes, name: str) -> Any:
    with _naming(name):
        image = libraries()[0].open(io.BytesIO(data))
        if image.format not in _KNOW_THEIR_SIZE:
            image.load()
    return image


def _from_pillow(image: Any, name: str, keeps_labels: bool) -> Picture:
    if image.mode == "F":
        raise ValueError(
            f"{name} holds floating-point numbers, which have no range to be scaled by. Save it with 8 or 16 "
            "bits, or read it in a dataset of your own."
        )
    has_labels = keeps_labels and image.getbands()[0] in "1LPI" and image.mode != "LAB"
    # Pillow widens the 16 bits of some formats to 32.
    is_deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    if image.mode == "I" and not (is_deep or has_labels):
        raise ValueError(
            f"{name} holds signed or 32-bit integers, which have no range to be scaled by. Save it with 8 or "
            '16 unsigned bits. If they are labels, give interpolation="nearest" and an integer dtype.'
        )
    convert = _labels if has_labels else _deep_grey if is_deep else _rgb

    def lines(top: int, bottom: int) -> Pixels:
        with _naming(name):
            return convert(image)[top:bottom]

    return Picture(image.height, image.width, 1 if has_labels else 3, lines, (image.height, image.width))


def _rgb(image: Any) -> Pixels:
    image.load()
    image.info.pop("transparency", None)  # RGB has none, and Pillow would warn of that
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _deep_grey(image: Any) -> Pixels:
    grey, tags = np.asarray(image).astype(np.uint16), getattr(image, "tag_v2", {})
    if (bits := tags.get(_BITS_PER_SAMPLE, (16,))[0]) < 16:
        grey = np.rint(grey * (65535 / (2**bits - 1))).astype(np.uint16)
    if tags.get(_PHOTOMETRIC) == 0:  # zero is white, which Pillow undoes only up to 8 bits
        grey = 65535 - grey
    return np.broadcast_to(grey[..., None], (*grey.shape, 3))


def _labels(image: Any) -> Pixels:
    labels = np.atleast_3d(np.asarray(image))[..., :1]  # without alpha
    return labels.astype(np.uint8 if labels.dtype == bool else labels.dtype.newbyteorder("="), copy=False)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Pillow's readers raise errors of many classes, and none knows the file."""
    pillow = libraries()[0]
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or is_from_a_handler(error):
            raise
        if isinstance(error, pillow.DecompressionBombError):
            raise _too_large(f"{name} is too large") from error
        if isinstance(error, pillow.UnidentifiedImageError):
            raise OSError(f"{name} is not an image that Pillow knows, or its header is damaged.") from None
        raise OSError(f"{name} cannot be decoded: {error}") from error
