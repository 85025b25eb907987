"""Whole plans, against NumPy's padding and Pillow's resize."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from slabloader import pixels
from slabloader.pixels import plan
from tests.pixels.helpers import FILTERS, FUZZ, decoded, encoded, fenced, photo, resized_by_pillow

pytestmark = pytest.mark.native


def window_of(image, top, left, height, width, flips, padding, fill):
    margins = [
        (max(-top, 0), max(top + height - image.shape[0], 0)),
        (max(-left, 0), max(left + width - image.shape[1], 0)),
    ]
    rows, columns = (
        np.pad(np.arange(size), margin, padding, **{"constant_values": -1} if padding == "constant" else {})
        for size, margin in zip(image.shape, margins, strict=False)
    )
    rows, columns = rows[max(top, 0) :][:height], columns[max(left, 0) :][:width]
    window = image[rows][:, columns]
    window[rows < 0], window[:, columns < 0] = fill, fill
    return window[:: -1 if flips & plan.UPSIDE_DOWN else 1, :: -1 if flips & plan.MIRROR else 1]


def expected_row(source, row, shape, filter, *, table, channels_last, padding, fill):
    source = decoded(source.data) if isinstance(source, pixels.Jpeg) else source
    source = np.broadcast_to(source, (*source.shape[:2], shape[0]))
    region = window_of(source, *row[plan.TOP : plan.WIDTH + 1], row[plan.FLIPS] >> 2, padding, fill)
    resized = resized_by_pillow(region, (row[plan.RESIZED_HEIGHT], row[plan.RESIZED_WIDTH]), filter)
    window = window_of(
        resized, row[plan.WINDOW_TOP], row[plan.WINDOW_LEFT], *shape[1:], row[plan.FLIPS], padding, fill
    )
    values = window if table is None else table[np.arange(shape[0]), window]
    return values if channels_last else values.transpose(2, 0, 1)


def side(rng):
    return int(rng.integers(1, rng.choice([4, 40, 100])))


def random_source(rng, channels):
    height, width, channels = side(rng), side(rng), rng.choice([1, channels, channels])
    if channels in (1, 3) and rng.random() < 0.3:
        return pixels.open_jpeg(encoded(photo(rng, height, width).convert("RGB" if channels == 3 else "L")))
    spare = int(rng.random() < 0.2)  # as in RGBX
    order = rng.permutation(3) if rng.random() < 0.4 else np.arange(3)
    shape = np.array([height, width, channels + spare])[order]
    memory = fenced(math.prod(shape), rng.random() < 0.5)
    memory[:] = rng.integers(0, 256, len(memory))
    memory.flags.writeable = False
    source = memory.reshape(shape).transpose(order.argsort())[..., spare:]
    return source[tuple(slice(None, None, -1 if rng.random() < 0.15 else 1) for _ in range(3))]


def random_span(rng, size, length):
    """The start of a span that is mostly inside, and sometimes far outside."""
    if length <= size and rng.random() < 0.6:
        return int(rng.integers(size - length + 1))
    return int(rng.integers(-length - 5, size + 5))


def random_row(rng, at, source, shape):
    sizes = (source.height, source.width) if isinstance(source, pixels.Jpeg) else source.shape[:2]
    region = [int(rng.integers(1, size + 1)) if rng.random() < 0.7 else side(rng) for size in sizes]
    resized = [rng.choice([old, wanted, side(rng)]) for old, wanted in zip(region, shape[1:], strict=True)]
    corner = [random_span(rng, *pair) for pair in zip(sizes, region, strict=True)]
    window = [random_span(rng, *pair) for pair in zip(resized, shape[1:], strict=True)]
    return [at, *corner, *region, *resized, *window, rng.integers(rng.choice([4, 16]))]


@pytest.mark.parametrize("padding", ["constant", "edge", "reflect", "symmetric"])
def test_random_plans(padding):
    rng = np.random.default_rng(list(padding.encode()))
    for _ in range(60 * FUZZ):
        shape, filter = (rng.choice([1, 2, 3, 3, 3, 4, 5]), side(rng), side(rng)), rng.choice(FILTERS)
        item = rng.choice([0, 1, 2, 4, 4, 8])
        options = {
            "table": rng.integers(0, 256, (shape[0], 256 * item), np.uint8).view(f"u{item}")
            if item
            else None,
            "channels_last": rng.random() < 0.3,
            "padding": padding,
            "fill": rng.integers(0, 256, shape[0]),
        }
        renderer = pixels.Renderer(shape, resizer=pixels.resizer(filter, "pillow"), **options)
        sources = [random_source(rng, shape[0]) for _ in range(3)]
        rows = np.array([random_row(rng, at, sources[at], shape) for at in (2, 0, 1)], np.int32)
        out = fenced(3 * renderer.row_bytes, rng.random() < 0.5)
        assert renderer.write(sources, rows, out.ctypes.data, batch_bytes=rng.choice([0, 1 << 30])) == []
        for row, written in zip(rows.tolist(), out.reshape(3, -1), strict=True):
            expected = expected_row(sources[row[plan.SOURCE]], row, shape, filter, **options)
            assert written.tobytes() == expected.tobytes(), (shape, row, filter)


@pytest.mark.parametrize("padding", ["constant", "reflect"])
def test_lines_longer_than_a_tile_and_an_unaligned_destination(padding):
    rng, shape = np.random.default_rng(0), (3, 5, 9000)
    source, table = rng.integers(0, 256, (4, 8000, 3), np.uint8), rng.random((3, 256), np.float32)
    options = {"table": table, "channels_last": False, "padding": padding, "fill": (1, 2, 3)}
    rows = np.array([[0, 0, 0, 4, 8000, 4, 8000, -1, -300, plan.MIRROR]], np.int32)
    out = np.empty(4 * math.prod(shape) + 1, np.uint8)[1:]
    pixels.Renderer(shape, **options).write([source], rows, out.ctypes.data, batch_bytes=1 << 30)
    assert out.tobytes() == expected_row(source, rows[0].tolist(), shape, "bilinear", **options).tobytes()


def test_a_stack_of_images_on_several_threads():
    rng = np.random.default_rng(0)
    stack, table = rng.integers(0, 256, (50, 3, 32, 32), np.uint8), rng.random((3, 256), np.float32)
    indices = rng.integers(50, size=700)
    renderer, out = pixels.Renderer((3, 32, 32), table=table), np.empty((700, 3, 32, 32), np.float32)
    assert not renderer.write(
        stack.transpose(0, 2, 3, 1), plan.whole(indices, 32, 32), out.ctypes.data, threads=4
    )
    assert np.array_equal(out, table[np.arange(3)[:, None, None], stack[indices]])


def test_threads_share_a_renderer_and_a_file():
    data = encoded(photo(np.random.default_rng(0), 90, 120))
    sources, rows = [pixels.open_jpeg(data)], plan.whole([0] * 8, 90, 120)
    rows[:, [plan.RESIZED_HEIGHT, plan.RESIZED_WIDTH]] = 64
    renderer = pixels.Renderer((3, 64, 64), channels_last=True, resizer=pixels.resizer("bicubic", "pillow"))
    out = np.zeros((16, 8, 64, 64, 3), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda batch: renderer.write(sources, rows, batch.ctypes.data), out))
    assert (out == resized_by_pillow(decoded(data), (64, 64), "bicubic")).all()


def test_a_row_that_pillow_must_decode_is_named_and_left_as_it_was():
    good = encoded(photo(np.random.default_rng(0), 40, 40))
    short = good[:-200] + good[-2:]  # The scan ends early, of which the library warns.
    sources, out = [pixels.open_jpeg(good), pixels.open_jpeg(short)], np.full((3, 40, 40, 3), 7, np.uint8)
    renderer = pixels.Renderer((3, 40, 40), channels_last=True)
    assert renderer.write(sources, plan.whole([0, 1, 0], 40, 40), out.ctypes.data) == [1]
    assert (out[::2] == decoded(good)).all() and (out[1] == 7).all()


def test_it_keeps_no_reference_and_copies_its_table():
    source, table = np.zeros((2, 2, 1), np.uint8), np.ones((1, 256), np.uint8)
    rows, out = plan.whole([0], 2, 2), np.zeros(4, np.uint8)
    before = [sys.getrefcount(each) for each in (source, table, rows)]
    renderer = pixels.Renderer((1, 2, 2), table=table)
    table[:] = 9
    renderer.write([source], rows, out.ctypes.data)
    assert [sys.getrefcount(each) for each in (source, table, rows)] == before
    assert out.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (plan.SOURCE, 1, "takes source 1 of 1"),
        (plan.SOURCE, -1, "takes source -1 of 1"),
        (plan.HEIGHT, 0, "out of range"),
        (plan.RESIZED_WIDTH, -4, "out of range"),
        (plan.LEFT, -(2**31), "out of range"),
        (plan.WINDOW_TOP, 2**31 - 1, "out of range"),
        (plan.FLIPS, 16, "out of range"),
        (plan.RESIZED_HEIGHT, 5, "has no resizer"),
    ],
)
def test_a_senseless_plan_is_refused_before_anything_is_written(column, value, message):
    rows, out = plan.whole([0, 0], 4, 4), np.zeros(96, np.uint8)
    rows[1, column] = value
    with pytest.raises(ValueError, match=f"row 1 .*{message}"):
        pixels.Renderer((3, 4, 4)).write(np.ones((1, 4, 4, 3), np.uint8), rows, out.ctypes.data)
    assert not out.any()


def test_wrong_arguments_are_refused():
    rows, image = plan.whole([0], 4, 4), np.ones((4, 4, 3), np.uint8)
    for sources in (image, [image[0]], [image.astype("i1")], [b""], [image[:0]], [image[..., :2]]):
        with pytest.raises(ValueError, match="source"):
            pixels.Renderer((3, 4, 4)).write(sources, rows, 0)
    for other in (rows.astype(np.int64), rows[0], rows[:, 1:]):
        with pytest.raises(ValueError, match="a plan must be int32"):
            pixels.Renderer((3, 4, 4)).write([image], other, 0)
    for name, value in [
        ("shape", (3, 0, 4)),
        ("table", np.zeros((1, 256))),
        ("table", np.zeros((3, 256), object)),
        ("fill", [0]),
        ("padding", "wrap"),
    ]:
        with pytest.raises(ValueError, match=name):
            pixels.Renderer(**{"shape": (3, 4, 4), name: value})


@pytest.mark.skipif("SLABLOADER_KERNELS" in os.environ, reason="the kernels were chosen by hand")
def test_without_vectors_in_our_kernels_and_in_torchs():
    program = (
        "import torch; from tests.pixels import test_render, test_resize\n"
        "assert torch.backends.cpu.get_cpu_capability() == 'DEFAULT'\n"
        "test_render.test_random_plans('constant')\n"
        "for filter in test_render.FILTERS: test_resize.test_random_sizes('torch', filter)"
    )
    environment = os.environ | {"SLABLOADER_KERNELS": "portable", "ATEN_CPU_CAPABILITY": "default"}
    subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2], check=True
    )
