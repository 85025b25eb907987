"""A library that is not the one we know gives a reason, and never other pixels."""

import ctypes.util
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin

from slabloader import pixels
from slabloader.pixels import jpeg, resizers
from tests.pixels.helpers import FILTERS, encoded

FILE = encoded(Image.new("RGB", (20, 20)))


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    def forget():
        jpeg._prove_decoder.cache_clear()
        resizers._prove_resizer.cache_clear()

    forget()
    yield
    forget()


def test_the_checks_pass_and_draw_no_random_number():
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    assert pixels.why_no_decoder() is None
    found = [pixels.resizer(filter, like) for filter in FILTERS for like in ("pillow", "torch")]
    assert states() == before
    assert pixels.resizer("bilinear", "pillow") is found[0]


def test_the_checks_pass_whatever_the_script_has_set(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert pixels.why_no_decoder() is None
        assert pixels.resizer("bicubic", "torch") and pixels.resizer("bicubic", "pillow")


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize(
    ("is_vertical_first", "is_known"),
    [
        (lambda height, width, new_height, new_width: False, True),
        (lambda height, width, new_height, new_width: height > 100 * width and new_height < height, True),
        (
            lambda height, width, new_height, new_width: (
                height - new_height > max(2 * (width - new_width), 0)
            ),
            True,
        ),
        (
            lambda height, width, new_height, new_width: (
                height - new_height >= max(2 * (width - new_width), 1)
            ),
            False,
        ),
        (lambda height, width, new_height, new_width: height - new_height > 2 * (width - new_width), False),
        (lambda height, width, new_height, new_width: height >= 100 * width, False),
        (lambda height, width, new_height, new_width: True, False),
    ],
)
def test_the_order_of_passes_is_found_or_refused(monkeypatch, filter, is_vertical_first, is_known):
    stock = Image.Image.resize

    def resize(image, size, resample):
        is_first = is_vertical_first(image.height, image.width, size[1], size[0])
        between = (image.width, size[1]) if is_first else (size[0], image.height)
        return stock(stock(image, between, resample), size, resample)

    monkeypatch.setattr(Image.Image, "resize", resize)
    if not is_known:
        with pytest.raises(pixels.Unproven, match=f"the {filter} resize of the installed pillow differs"):
            pixels.resizer(filter, "pillow")
        return
    for shape in [(80, 40, 3), (40, 80, 3), (500, 4, 3)]:
        image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        expected = Image.fromarray(image).resize((30, 30), Image.Resampling[filter.upper()])
        assert np.array_equal(pixels.resizer(filter, "pillow").resize(image, (30, 30)), expected)


@pytest.mark.parametrize("filter", FILTERS)
def test_a_torch_that_resizes_in_floats_is_refused(monkeypatch, filter):
    stock = torch.nn.functional.interpolate

    def interpolate(batch, *arguments, **options):
        return stock(batch.float(), *arguments, **options).round().clamp(0, 255).byte()

    monkeypatch.setattr(torch.nn.functional, "interpolate", interpolate)
    with pytest.raises(pixels.Unproven, match="installed torch differs"):
        pixels.resizer(filter, "torch")


def test_a_check_that_raises_gives_a_reason(monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda *arguments: 1 / 0)
    with pytest.raises(pixels.Unproven, match="self-check raised ZeroDivisionError"):
        pixels.resizer("bilinear", "pillow")


def test_a_pillow_that_decodes_otherwise_keeps_its_files(monkeypatch):
    stock = JpegImagePlugin.JpegImageFile._open

    def open_for_a_quick_decoding(image):
        stock(image)
        image.decoderconfig = (1, 1)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "_open", open_for_a_quick_decoding)
    assert "differs from Pillow's pixels" in pixels.why_no_decoder()
    assert pixels.open_jpeg(FILE) is None


@pytest.mark.parametrize("version", [None, "2.0.3"])
def test_a_pillow_without_a_recent_libjpeg_turbo_keeps_its_files(monkeypatch, version):
    monkeypatch.setattr(Image.core, "libjpeg_turbo_version", version)
    assert "libjpeg-turbo 2.1 or later" in pixels.why_no_decoder()
    assert pixels.open_jpeg(FILE) is None


@pytest.mark.parametrize("version", ["9.5.0.post2", "99.0.0"])
def test_an_untested_release_is_not_trusted(monkeypatch, version):
    monkeypatch.setattr(Image, "__version__", version)
    monkeypatch.setattr(torch, "__version__", version)
    assert f"Pillow {version} is not among the tested releases" in pixels.why_no_decoder()
    for like in ("pillow", "torch"):
        with pytest.raises(pixels.Unproven, match=f"{version} is not among the tested releases"):
            pixels.resizer("bilinear", like)


def test_without_pillow_the_rest_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert pixels.why_no_decoder() == "Pillow is not installed"
    assert pixels.open_jpeg(FILE) is None and pixels.resizer("bilinear", "torch")


@pytest.mark.skipif(not ctypes.util.find_library("jpeg"), reason="needs the system's libjpeg")
def test_a_preloaded_libjpeg_is_not_mixed_with_that_of_pillows_wheel():
    program = "from slabloader import pixels; print(pixels.why_no_decoder())"
    environment = os.environ | {"LD_PRELOAD": ctypes.util.find_library("jpeg")}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "Pillow's libjpeg is overridden by another one, as by LD_PRELOAD\n"


def test_outside_linux_there_is_a_reason():
    program = "from slabloader.pixels import *; print(Renderer, open_jpeg(b''), why_no_decoder())"
    environment = os.environ | {"SLABLOADER_PORTABLE": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "None None the image engine needs Linux\n"
