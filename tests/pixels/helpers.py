import ctypes
import io
import mmap
import os

import numpy as np
from PIL import Image

FILTERS = ["bilinear", "bicubic"]
FUZZ = int(os.environ.get("SLABLOADER_FUZZ", "1"))  # It multiplies the number of random cases.
_libc = ctypes.CDLL(None)


def photo(rng, height, width):
    """Smooth with grain, so that neighbouring pixels differ in colour and a JPEG stays small."""
    coarse = Image.fromarray(rng.integers(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC), np.int16)
    return Image.fromarray((smooth + rng.integers(-20, 21, smooth.shape)).clip(0, 255).astype(np.uint8))


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decoded(data):
    return np.atleast_3d(Image.open(io.BytesIO(data)))


def resized_by_pillow(pixels, size, filter):
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in pixels.transpose(2, 0, 1)]
    images = [Image.merge("RGB", planes)] if len(planes) == 3 else planes
    return np.dstack([image.resize(size[::-1], Image.Resampling[filter.upper()]) for image in images])


def random_box(rng, height, width):
    top, bottom = sorted(rng.choice(height + 1, 2, replace=False).tolist())
    left, right = sorted(rng.choice(width + 1, 2, replace=False).tolist())
    return top, left, bottom - top, right - left


def cropped(pixels, box):
    top, left, height, width = box
    return pixels[top : top + height, left : left + width]


def fenced(size, at_the_end):
    """Bytes next to a page that may not be touched, so that a stray access fails without a sanitizer too."""
    room = -(-int(size) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    for fence in (0, mmap.PAGESIZE + room):
        assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + fence), mmap.PAGESIZE, 0)
    start = mmap.PAGESIZE + (room - size if at_the_end else 0)
    return memory[start : start + size]
