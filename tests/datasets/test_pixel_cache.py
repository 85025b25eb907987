"""The machine's cache of decoded pixels, as `--cache` uses it."""

import os
import pickle

import numpy as np
import pytest

from slabloader.datasets.cache.pixels import PixelCache, key_of_bytes
from tests.datasets.helpers import memory_files

pytestmark = pytest.mark.native


@pytest.fixture
def size():
    """Other runs of these tests must not meet this one."""
    return (4 << 20) + os.getpid()


def image(number, side=8):
    pixels = np.random.default_rng(number).integers(256, size=(side, side + 1, 3), dtype=np.uint8)
    return key_of_bytes(pixels.tobytes()), pixels


@pytest.mark.parametrize("side", [1, 400])
def test_pixels_come_back_read_only_and_outlive_the_cache(side, size):
    cache, (key, pixels) = PixelCache.of_machine(size), image(0, side)
    assert cache.get(key) is None
    for _ in range(2):
        cache.put(key, pixels[::-1])
    assert cache.stats()["cached"] == 1 and cache.stats()["bytes"] < pixels.nbytes + 100
    found = cache.get(key)
    del cache
    assert np.array_equal(found, pixels[::-1]) and not found.flags.writeable and not memory_files()


def test_large_pixels_are_not_copied_and_leave_no_mapping(size):
    def mappings():
        with open("/proc/self/maps") as lines:
            return [line.split()[0] for line in lines if "slabcache" in line and " r--s " in line]

    cache, (key, pixels) = PixelCache.of_machine(size), image(0, 400)
    cache.put(key, pixels)
    found = cache.get(key)
    start, end = (int(bound, 16) for bound in mappings()[0].split("-"))
    assert start <= found.ctypes.data < end
    del found
    assert mappings() == []


def test_ranks_that_write_at_once_fill_one_cache_which_ends_with_them(start, size):
    images = [image(number) for number in range(1200)]

    def rank(pipe):
        cache, share = PixelCache.of_machine(size), pipe.recv()
        for key, pixels in images[share::2] + images:
            cache.put(key, pixels)
        pipe.send("done")
        pipe.recv()

    ranks = [start(rank) for _ in range(2)]
    for share, (_, pipe) in enumerate(ranks):
        pipe.send(share)
    assert [pipe.recv() for _, pipe in ranks] == ["done"] * 2
    cache = pickle.loads(pickle.dumps(PixelCache.of_machine(size)))
    assert all(np.array_equal(cache.get(key), pixels) for key, pixels in images)
    assert cache.stats()["cached"] == len(images)
    del cache
    for process, _ in ranks:
        process.kill()
        process.join()
    assert PixelCache.of_machine(size).stats()["cached"] == 0


@pytest.mark.parametrize("side", [1, 100], ids=["the table", "the memory"])
def test_it_stays_within_its_size_and_says_so_once(side, size, caplog):
    cache, kept = PixelCache.of_machine(size := size // 16), []
    for key, pixels in (image(number, side) for number in range(300)):
        if cache.has_room(pixels.nbytes):
            cache.put(key, pixels)
            kept.append((key, pixels))
    assert 0 < len(kept) < 300 and all(np.array_equal(cache.get(key), pixels) for key, pixels in kept)
    (inode,) = memory_files()
    held = [os.stat(entry) for entry in os.scandir("/proc/self/fd") if os.path.exists(entry)]
    assert max(facts.st_size for facts in held if facts.st_ino == inode) <= size
    assert caplog.text.count("no more room") == 1
