"""Encoded bytes to RGB pixels, equal to Pillow's `Image.open(file).convert("RGB")`.

Three things differ: a photo is turned upright, 16-bit grey keeps its depth, and labels stay as they are.

Rejected: decoding at 1/2 or 1/4 of the size. Most of the time is in entropy decoding, which that does not
spare. It would also change the pixels.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slabloader.datasets.images.picture import Picture, Pixels
from slabloader.errors import is_from_a_handler
from slabloader.pixels import open_jpeg

_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_KNOW_THEIR_SIZE = ("JPEG", "MPO", "PNG", "BMP", "WEBP")  # Some others learn it only as they are decoded.
_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 0x0112, 0x0102, 0x0106  # These are tags of EXIF and TIFF.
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


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError(
            f"Images needs Pillow to decode files ({error}). Install slabloader's `images` extra, or run: "
            "pip install pillow"
        ) from None
    return Image


def check_pixel_limit(height: int, width: int, name: str) -> None:
    """The limit is the one at which Pillow refuses a file, so one setting serves both."""
    half = pillow().MAX_IMAGE_PIXELS
    if half is not None and height * width > 2 * half:
        raise _too_large(f"{name} has height and width {height, width}")


def _too_large(what: str) -> ValueError:
    return ValueError(
        f"{what}, over the limit of {2 * pillow().MAX_IMAGE_PIXELS:,} pixels. "
        "If that is meant, raise PIL.Image.MAX_IMAGE_PIXELS, which is half the limit."
    )


def open_encoded(data: bytes, name: str, reading: Reading) -> Picture:
    """Reads the header alone. Errors, now or when the pixels are made, begin with `name`."""
    if not data:
        raise OSError(f"{name} is empty.")
    if (jpeg := open_jpeg(data)) is None:
        image = _open_in_pillow(data, name)
        picture = _from_pillow(image, name, reading.keeps_labels)
        return _upright(picture, _orientation(image, data, name)) if reading.exif else picture

    def pixels() -> Pixels:
        if (decoded := jpeg.decode()) is not None:
            return decoded
        return _from_pillow(_open_in_pillow(data, name), name, reading.keeps_labels).pixels()

    size = jpeg.height, jpeg.width
    picture = Picture(size, jpeg.channels if reading.keeps_labels else 3, pixels, size, jpeg)
    if reading.exif and jpeg.has_metadata:
        return _upright(picture, _orientation(_open_in_pillow(data, name), data, name))
    return picture


def _orientation(image: Any, data: bytes, name: str) -> Any:
    if image.format == "TIFF":  # Pillow has turned it
        return None
    if image.format == "PNG":
        if not any(mark in data for mark in _PNG_METADATA):
            return None
        with _naming(name):
            image.load()  # The tags may follow the pixels.
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception as error:  # Viewers show a photo with damaged tags as it is stored.
        if is_from_a_handler(error):
            raise
        return None


def _upright(picture: Picture, orientation: Any) -> Picture:
    if orientation not in _TURNS:
        return picture
    swaps, down, across = _TURNS[orientation]

    def pixels() -> Pixels:
        stored = picture.pixels()
        return (stored.swapaxes(0, 1) if swaps else stored)[::down, ::across]

    size = picture.size[::-1] if swaps else picture.size
    return Picture(size, picture.channels, pixels, size)


def _open_in_pillow(data: bytes, name: str) -> Any:
    with _naming(name):
        image = pillow().open(io.BytesIO(data))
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

    def pixels() -> Pixels:
        with _naming(name):
            return convert(image)

    size = image.height, image.width
    return Picture(size, 1 if has_labels else 3, pixels, size)


def _rgb(image: Any) -> Pixels:
    image.load()
    image.info.pop("transparency", None)  # RGB has none, and Pillow would warn of that
    return np.atleast_3d(np.asarray(image if image.mode in ("RGB", "L") else image.convert("RGB")))


def _deep_grey(image: Any) -> Pixels:
    grey, tags = np.asarray(image).astype(np.uint16), getattr(image, "tag_v2", {})
    if (bits := tags.get(_BITS_PER_SAMPLE, (16,))[0]) < 16:
        grey = np.rint(grey * (65535 / (2**bits - 1))).astype(np.uint16)
    if tags.get(_PHOTOMETRIC) == 0:  # Zero is white, which Pillow undoes only up to 8 bits.
        grey = 65535 - grey
    return grey[..., None]


def _labels(image: Any) -> Pixels:
    labels = np.atleast_3d(np.asarray(image))[..., :1]  # Alpha is dropped.
    return labels.astype(np.uint8 if labels.dtype == bool else labels.dtype.newbyteorder("="), copy=False)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Pillow's readers raise errors of many classes, and none knows the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or is_from_a_handler(error):
            raise
        if isinstance(error, pillow().DecompressionBombError):
            raise _too_large(f"{name} is too large") from error
        if isinstance(error, pillow().UnidentifiedImageError):
            raise OSError(f"{name} is not an image that Pillow knows, or its header is damaged.") from None
        raise OSError(f"{name} cannot be decoded: {error}") from error
