"""Pillow is the oracle for the kernels of colours and neighbours."""

import math
import random

import numpy as np
import pytest
from PIL import Image, ImageFilter

from slabloader.pixels import Unproven, operations
from slabloader.pixels.backend import planes


def planes_of(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def random_image(rng):
    """Flat patches make the ties on which a last bit decides."""
    height, width, grain = rng.randint(1, 90), rng.randint(1, 90), rng.choice([1, 1, 3, 8])
    values = np.random.default_rng(rng.getrandbits(32)).integers(
        0, rng.choice([2, 256]), (90, 90, 3), np.uint8
    )
    values = (values * rng.choice([1, 255])).repeat(grain, 0).repeat(grain, 1)[:height, :width]
    return Image.fromarray(values).convert(rng.choice(["RGB", "L"]))


@pytest.mark.parametrize(
    ("kernel", "before", "after"),
    [("grey", "RGB", "L"), ("to_hsv", "RGB", "HSV"), ("from_hsv", "HSV", "RGB")],
)
def test_every_colour(kernel, before, after):
    for top in range(0, 1 << 24, 1 << 20):
        colours = np.arange(top, top + (1 << 20), dtype="<u4").view(np.uint8).reshape(-1, 4)[:, :3]
        image = Image.frombytes(before, (1024, 1024), colours.tobytes())
        assert np.array_equal(getattr(planes, kernel)(planes_of(image)), planes_of(image.convert(after)))


@pytest.mark.native
def test_random_images():
    for seed in range(250):
        ours = planes_of(image := random_image(rng := random.Random(seed)))
        other, alpha = image.transpose(Image.Transpose.ROTATE_180), rng.choice([0, 1, rng.uniform(-1, 3)])
        radius, table = rng.choice([1e-30, 1, 16, rng.uniform(0, 4)]), rng.randbytes(256 * len(ours))
        pairs = [
            (planes.blend(ours, planes_of(other), alpha), Image.blend(image, other, alpha)),
            (planes.smooth(ours), image.filter(ImageFilter.SMOOTH)),
            (planes.blur(ours, radius), image.filter(ImageFilter.GaussianBlur(radius))),
            (planes.look_up(ours, table), image.point(list(table))),
        ]
        if image.mode == "RGB":
            hsv = image.convert("HSV")
            pairs += [(planes.to_hsv(ours), hsv), (planes.from_hsv(planes_of(hsv)), hsv.convert("RGB"))]
            pairs += [(planes.grey(ours), image.convert("L"))]
        assert [np.array_equal(mine, planes_of(theirs)) for mine, theirs in pairs] == [True] * len(pairs), (
            seed
        )
        assert planes.histogram(ours) == image.histogram()


@pytest.mark.native
def test_random_affine_transforms():
    for seed in range(400):
        image, angle = random_image(rng := random.Random(seed)), rng.uniform(-4, 4)
        turn = [math.cos(angle), math.sin(angle), rng.uniform(-20, 60), -math.sin(angle), math.cos(angle), 30]
        matrix = rng.choice([turn, [1, 0, 0, 0, 1, 0]])
        matrix[rng.randrange(6)] = rng.choice([0, 0.5, -1, 1e8, -1e8, rng.uniform(-3, 3), rng.uniform(-3, 3)])
        size, is_bicubic = (rng.randint(1, 140), rng.randint(1, 70)), rng.random() < 0.5
        fill = tuple(rng.randbytes(len(image.getbands())))
        theirs = image.transform(size, Image.Transform.AFFINE, matrix, 2 + is_bicubic, fillcolor=fill)
        ours = planes.affine(planes_of(image), size[::-1], matrix, is_bicubic, fill)
        assert np.array_equal(ours, planes_of(theirs)), seed


@pytest.mark.parametrize("name", ["grey", "to_hsv", "from_hsv", "blend", "smooth", "blur", "affine"])
def test_a_kernel_that_differs_is_not_handed_out(name, monkeypatch):
    kernel = getattr(planes, name)
    assert operations.operation(name) is kernel
    monkeypatch.setattr(operations, "_prove", operations._prove.__wrapped__)  # without its memory
    monkeypatch.setattr(planes, name, lambda *arguments: kernel(*arguments) | 1)
    with pytest.raises(Unproven, match=f"our {name} differs"):
        operations.operation(name)


@pytest.mark.native
def test_arrays_that_do_not_fit_are_refused():
    good = np.zeros((3, 4, 5), np.uint8)
    for bad in (good[:1], good[:, :, ::2], good.astype(np.int8), good[0], good[:, :0]):
        with pytest.raises(ValueError, match="planes"):
            planes.to_hsv(bad)
        with pytest.raises(ValueError, match="planes"):
            planes.blend(good, bad, 0.5)
