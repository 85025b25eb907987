"""Opens the JPEGs that we can decode in Pillow's place, with the library that Pillow itself has loaded.

A file is taken only if Pillow would decode it without an error. `ImageFile.LOAD_TRUNCATED_IMAGES` changes
nothing for such a file, so it is not consulted.
"""

import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabloader.errors import is_from_a_handler
from slabloader.pixels.backend import Jpeg, borrow_libjpeg, scan_jpeg
from slabloader.pixels.proof import Unproven, noise, once, pillow, release_of

_OLDEST_LIBRARY = (2, 1)  # Earlier releases of libjpeg-turbo had faults in skipping lines.
# They begin and end on the edges of blocks and beside them, and one is too narrow to be cropped as it is.
_BOXES = [
    (0, 0, 53, 61),
    (16, 16, 16, 16),
    (15, 17, 18, 15),
    (33, 32, 20, 29),
    (1, 47, 31, 1),
    (47, 0, 2, 33),
]


def why_no_decoder() -> str | None:
    """Why `open_jpeg` takes no file in this process, or None if it does."""
    return _prove_decoder()


def open_jpeg(data: bytes) -> "Jpeg | None":
    """Reads the markers of a file. None means that Pillow must open it, and then raises what it raises."""
    if _prove_decoder() is not None or (jpeg := scan_jpeg(data)) is None:
        return None
    images = sys.modules["PIL.Image"]
    if images.MAX_IMAGE_PIXELS is not None and jpeg.height * jpeg.width > images.MAX_IMAGE_PIXELS:
        return None
    return jpeg if not jpeg.has_metadata or _pillow_agrees(images, jpeg) else None


def infallible_jpeg(data: bytes) -> "Jpeg | None":
    """For a file that Pillow has opened, and whose decoding is to be put off."""
    jpeg = scan_jpeg(data) if _prove_decoder() is None else None
    return jpeg if jpeg is not None and jpeg.is_infallible() else None


def _pillow_agrees(images: Any, jpeg: "Jpeg") -> bool:
    """Pillow parses metadata as it opens a file, and each release warns and fails in its own way."""
    try:
        with images.open(io.BytesIO(jpeg.data)) as image:
            return image.format in ("JPEG", "MPO") and image.size == (jpeg.width, jpeg.height)
    except Exception as error:
        if is_from_a_handler(error):
            raise
        return False


@once
def _prove_decoder() -> None:
    images = pillow()
    version = getattr(images.core, "libjpeg_turbo_version", None)
    if version is None or release_of(version) < _OLDEST_LIBRARY:
        raise Unproven("Pillow was not built with libjpeg-turbo 2.1 or later")
    if (fault := borrow_libjpeg(os.fsencode(images.core.__file__))) is not None:
        raise Unproven(f"Pillow's libjpeg {fault}")
    from PIL.JpegImagePlugin import JpegImageFile  # Image.open would import the other formats too.

    for data in _samples(images):
        expected, jpeg = np.atleast_3d(np.asarray(JpegImageFile(io.BytesIO(data)))), scan_jpeg(data)
        for top, left, height, width in _BOXES:
            ours = jpeg and jpeg.decode((top, left, height, width))
            if ours is None or not np.array_equal(ours, expected[top : top + height, left : left + width]):
                raise Unproven(f"a crop decoded by libjpeg-turbo {version} differs from Pillow's pixels")


def _samples(images: Any) -> Iterator[bytes]:
    colour = images.fromarray(noise(53, 61, 3))
    kinds: list[tuple[Any, Any]] = [(colour, {"subsampling": kind}) for kind in ("4:4:4", "4:2:2", "4:2:0")]
    kinds += [(colour, {"progressive": True}), (colour.convert("L"), {})]
    for image, options in kinds:
        file = io.BytesIO()
        file.name = "sample.jpg"  # From a name, Pillow can tell which one plugin to import.
        image.save(file, quality=50, **options)
        yield file.getvalue()
