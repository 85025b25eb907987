"""Small image files of the kinds that real folders hold."""

import io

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
    deep = Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 2)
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
        "sixteen bits.png": encoded(deep, "PNG"),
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
