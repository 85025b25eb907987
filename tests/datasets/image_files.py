"""Small image files of the kinds that real folders hold."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def photo(seed, height=48, width=64):
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(200, size=(6, 8, 3), dtype=np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + random.integers(50, size=(height, width, 3), dtype=np.uint8))


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def odd_files(height=53, width=67):
    image, turned = photo(0, height, width), Image.Exif()
    turned[0x0112] = 6  # an orientation, which ImageFolder ignores
    with_alpha = image.copy()
    with_alpha.putalpha(photo(1, height, width).convert("L"))
    return {
        "420.jpg": encoded(image, subsampling=2),
        "422.jpg": encoded(image, subsampling=1),
        "444.jpg": encoded(image, subsampling=0, optimize=True),
        "rgb.jpg": encoded(image, keep_rgb=True),
        "restarts.jpg": encoded(image, restart_marker_blocks=3),
        "progressive.jpg": encoded(image, progressive=True),
        "grey.jpg": encoded(image.convert("L")),
        "cmyk.jpg": encoded(image.convert("CMYK")),
        "turned.jpg": encoded(image, exif=turned),
        "trailer.jpg": encoded(image) + b"more",
        "two frames.jpg": encoded(image, "MPO", save_all=True, append_images=[photo(2)]),
        "really a png.JPEG": encoded(image, "PNG"),
        "palette.png": encoded(image.convert("P"), "PNG", transparency=3),
        "alpha.png": encoded(with_alpha, "PNG"),
        "grey alpha.png": encoded(with_alpha.convert("LA"), "PNG"),
        "one bit.png": encoded(image.convert("1"), "PNG"),
        "cmyk.tif": encoded(image.convert("CMYK"), "TIFF", compression="tiff_lzw"),
        "turned.tif": encoded(image.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=turned),
        "plain.bmp": encoded(image, "BMP"),
        "lossy.webp": encoded(with_alpha, "WEBP"),
    }


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


def photos(folder, count):
    return write(folder, {f"{at}.jpg": encoded(photo(at, 40 + at % 9, 64 - at % 7)) for at in range(count)})


def by_pillow(data):
    """Channel first."""
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).transpose(2, 0, 1)


def png(pixels, bits, colour_type, after=()):
    """Pillow cannot write every kind. `after` holds chunks that follow the pixels."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], bits, colour_type, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in [(b"IHDR", header), (b"IDAT", lines), *after, (b"IEND", b"")]
    )
