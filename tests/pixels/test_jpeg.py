"""Whatever the decoder delivers, Pillow delivers too, and without an error."""

import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from slabloader import pixels
from tests.pixels.helpers import FUZZ, cropped, decoded, encoded, photo, random_box

pytestmark = pytest.mark.native
PHOTO = photo(np.random.default_rng(0), 70, 90)
PLAIN = encoded(PHOTO)


def segment(kind, body):
    return bytes([0xFF, kind]) + (len(body) + 2).to_bytes(2, "big") + body


def with_segment(kind, body):
    return PLAIN[:2] + segment(kind, body) + PLAIN[2:]


def with_frame(data, sampling, size):
    """Pillow writes few subsamplings. A scan also fits another one with as many blocks in as many units."""
    at = data.index(b"\xff\xc0") + 5
    sides = b"".join(side.to_bytes(2, "big") for side in size)
    return data[:at] + sides + data[at + 4 : at + 6] + bytes([sampling]) + data[at + 7 :]


def with_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation
    return encoded(image, exif=exif, icc_profile=b"a profile")


def with_restarts(image):
    data = encoded(image, restart_marker_blocks=3)
    return data if b"\xff\xdd\x00\x04" in data else pytest.skip("this Pillow writes no restart markers")


def as_411(image):
    size = -(-image.height // 16) * 8, -(-image.width // 16) * 32
    return with_frame(encoded(image, subsampling="4:2:0"), 0x41, size)


KINDS = {
    "4:2:0": lambda image: encoded(image, subsampling="4:2:0"),
    "4:2:2": lambda image: encoded(image, subsampling="4:2:2"),
    "4:4:4": lambda image: encoded(image, subsampling="4:4:4", quality=98),
    "4:4:0": lambda image: with_frame(encoded(image, subsampling="4:2:2"), 0x12, image.size),
    "4:1:1": as_411,
    "grey": lambda image: encoded(image.convert("L")),
    "grey in large units": lambda image: with_frame(encoded(image.convert("L")), 0x22, image.size[::-1]),
    "progressive": lambda image: encoded(image, progressive=True),
    "own tables": lambda image: encoded(image, optimize=True, quality=20),
    "stored as RGB": lambda image: encoded(image, keep_rgb=True),
    "restarts": with_restarts,
    "metadata": with_exif,
    "two pictures": lambda image: encoded(image, "MPO", save_all=True, append_images=[image.rotate(180)]),
    "more after the end": lambda image: encoded(image) + b"\xff\xd8 and more",
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_box_has_pillows_pixels(kind):
    rng = np.random.default_rng(0)
    for _ in range(12 * FUZZ):
        data = KINDS[kind](photo(rng, *(int(rng.integers(1, rng.choice([6, 40, 150]))) for _ in range(2))))
        jpeg, expected = pixels.open_jpeg(data), decoded(data)
        assert (jpeg.height, jpeg.width, jpeg.channels) == expected.shape
        assert np.array_equal(jpeg.decode(), expected)
        for _ in range(15):
            box = random_box(rng, jpeg.height, jpeg.width)
            assert np.array_equal(jpeg.decode(box), cropped(expected, box)), (expected.shape, box)


@pytest.mark.parametrize("kind", ["4:2:0", "4:4:0"])
def test_every_edge_of_a_box(kind):
    """Where colours are interpolated between lines, skipping depends on the place within a unit of blocks."""
    data = KINDS[kind](PHOTO)
    jpeg, expected = pixels.open_jpeg(data), decoded(data)
    boxes = [(top, 0, 1, jpeg.width) for top in range(jpeg.height)]
    boxes += [(20, left, 3, width) for width in (1, 16, 17) for left in range(jpeg.width - width + 1)]
    assert [box for box in boxes if not np.array_equal(jpeg.decode(box), cropped(expected, box))] == []


@pytest.mark.parametrize("loads_truncated", [False, True])
def test_other_files_are_left_to_pillow(monkeypatch, loads_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    files = {
        "PNG": encoded(PHOTO, "PNG"),
        "CMYK": encoded(PHOTO.convert("CMYK")),
        "arithmetic codes": PLAIN.replace(b"\xff\xc0", b"\xff\xc9", 1),
        "no height": with_frame(PLAIN, 0x22, (0, 90)),
        "a foreign marker below any crop": PLAIN[:-20] + b"\xff\xc4" + PLAIN[-20:],
        "junk between segments": PLAIN.replace(b"\xff\xc0", b"junk\xff\xc0", 1),
        "a JFIF segment that Pillow fails on": with_segment(0xE0, b"JFIF\0"),
        "a profile that Pillow fails on": with_segment(0xE2, b"ICC_PROFILE\0"),
    }
    files |= {f"the first {size} bytes": PLAIN[:size] for size in range(len(PLAIN))}
    assert [name for name, data in files.items() if pixels.open_jpeg(data) is not None] == []
    assert np.array_equal(pixels.open_jpeg(PLAIN).decode(), decoded(PLAIN))


def test_a_truncated_progressive_file_is_noticed_in_its_first_line():
    assert pixels.open_jpeg(KINDS["progressive"](PHOTO)[:-2]).decode((0, 0, 1, 1)) is None


def test_pillows_limit_on_pixels_holds(monkeypatch):
    for limit, is_taken in [(70 * 90 - 1, False), (70 * 90, True), (None, True)]:
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert (pixels.open_jpeg(PLAIN) is not None) == is_taken


def test_pillows_warning_about_metadata_is_kept():
    data = with_segment(0xE1, b"Exif\0\0II*\0\x08\0\0\0\x05\0")  # It promises five tags, and has none.
    with pytest.warns(UserWarning, match="EXIF") as stock:
        expected = decoded(data)
    with pytest.warns(UserWarning, match="EXIF") as ours:
        jpeg = pixels.open_jpeg(data)
    assert [str(each.message) for each in ours] == [str(each.message) for each in stock]
    assert jpeg.has_metadata and np.array_equal(jpeg.decode(), expected)
    assert not pixels.open_jpeg(PLAIN).has_metadata


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.integers(min(len(data), rng.choice([200, 700, len(data)])))
        marker = bytes([0xFF, rng.choice([0x00, 0xFF, 0xD9, rng.integers(0xC0, 0xFF)])])
        flipped = bytes([data[at] ^ 1 << rng.integers(8)])
        new = [flipped, flipped, rng.bytes(1), rng.bytes(rng.integers(20)), marker, b""][rng.integers(6)]
        data[at : at + (len(new) if rng.random() < 0.8 else rng.integers(30))] = new
    return bytes(data)


@pytest.mark.parametrize("kind", ["4:2:0", "4:4:4", "grey", "progressive", "restarts", "metadata"])
def test_a_damaged_file_gives_pillows_pixels_or_none(kind, monkeypatch):
    """The file is long enough for the library's quick Huffman loop, which warns of less damage."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)
    rng, delivered = np.random.default_rng(1), 0
    original = KINDS[kind](photo(rng, 120, 150))
    for _ in range(cases := 300 * FUZZ):
        data = damaged(rng, original)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if (jpeg := pixels.open_jpeg(data)) is None:
                continue
            if (ours := jpeg.decode(box := random_box(rng, jpeg.height, jpeg.width))) is not None:
                delivered += 1
                assert np.array_equal(ours, cropped(decoded(data), box))
    assert cases * 0.05 < delivered < cases * 0.95


def test_a_box_outside_the_image_is_refused():
    for box in [(0, 0, 71, 1), (-1, 0, 2, 2), (0, 90, 1, 1), (3, 3, 0, 1)]:
        with pytest.raises(ValueError, match=r"is not inside an image of \(70, 90\)"):
            pixels.open_jpeg(PLAIN).decode(box)


@pytest.mark.skipif(not Path("/usr/include/jpeglib.h").exists(), reason="needs the package libjpeg-dev")
@pytest.mark.parametrize("version", [62, 80])
def test_our_declarations_are_those_of_the_real_header(version):
    here = Path(__file__).parent
    command = [
        "cc",
        "-fsyntax-only",
        f"-DVERSION={version}",
        f"-I{here.parents[1]}/csrc",
        here / "declarations.c",
    ]
    subprocess.run(command, check=True)
