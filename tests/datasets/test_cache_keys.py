"""Separately started processes that give one key, and their deaths."""

import os
import signal
import time

import pytest

from slabloader import SharedCache
from slabloader.datasets.cache import linux
from tests.datasets.helpers import Logged, assert_same, memory_files, sample


def holder(dataset, key, indices):
    def run(pipe):
        cache = SharedCache(dataset, key=key)
        pipe.send([cache[index]["name"] for index in indices])
        pipe.recv()

    return run


def test_the_cache_outlives_its_maker_and_goes_with_its_last_user(start, key, tmp_path):
    dataset = Logged(tmp_path / "log")
    maker, pipe = start(holder(dataset, key, [0]))
    pipe.recv()
    os.kill(maker.pid, signal.SIGSTOP)
    second, pipe = start(holder(dataset, key, [0, 1]))
    pipe.recv()
    maker.kill()
    maker.join()
    with SharedCache(dataset, key=key) as cache:
        assert_same([cache[0], cache[1]], [sample(0), sample(1)])
    assert dataset.loads() == [0, 1]
    second.kill()
    second.join()
    assert SharedCache(dataset, key=key).stats()["cached"] == 0


def test_ranks_that_start_together_make_one_cache_and_load_each_sample_once(start, key, tmp_path):
    dataset = Logged(tmp_path / "log", before_load=lambda index: time.sleep(0.001))

    def rank(pipe):
        def once_all_have_found_nothing(*arguments, allocate=os.posix_fallocate):
            os.posix_fallocate = allocate
            pipe.send("found none")
            pipe.recv()
            allocate(*arguments)

        os.posix_fallocate = once_all_have_found_nothing
        holder(dataset, key, range(40))(pipe)

    ranks = [start(rank) for _ in range(4)]
    assert [pipe.recv() for _, pipe in ranks] == ["found none"] * 4
    for _, pipe in ranks:
        pipe.send("go")
    for _, pipe in ranks:
        assert pipe.recv() == [f"n{index}" for index in range(40)]
    assert len(set().union(*(memory_files(process.pid) for process, _ in ranks))) == 1
    assert len(dataset.loads()) <= 48  # a rank that is held up for a second is not waited for


def test_a_maker_that_stops_before_it_is_chosen_blocks_nobody(start, key):
    def slow_maker(pipe):
        def pause_as_a_candidate(path, listdir=os.listdir):
            if path == "/proc" and memory_files():  # It has built a store, and now looks for rivals.
                os.listdir = listdir
                pipe.send("candidate")
                pipe.recv()
            return listdir(path)

        os.listdir = pause_as_a_candidate
        pipe.send(SharedCache([5], key=key).stats()["cached"])

    _, pipe = start(slow_maker)
    pipe.recv()
    cache = SharedCache([5], key=key)
    assert cache[0] == 5
    pipe.send("go on")
    assert pipe.recv() == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_writer_halted_halfway_tears_nothing_and_blocks_nobody(how, start, key, tmp_path):
    dataset = Logged(tmp_path / "log")
    cache = SharedCache(dataset, key=key)

    def writer(pipe):
        def write_half(fd, buffer, offset, pwrite=os.pwrite):
            pwrite(fd, buffer[: len(buffer) // 2], offset)
            pipe.send("halfway")
            pipe.recv()

        os.pwrite = write_half
        cache[7]

    process, pipe = start(writer)
    pipe.recv()
    os.kill(process.pid, how)
    assert_same([cache[7], cache[7]], [sample(7)] * 2)
    assert dataset.loads() == [7, 7]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
def test_another_user_gets_a_cache_of_their_own(start, key):
    cache = SharedCache(["private"], key=key)
    assert cache[0] == "private"

    def other_user(pipe):
        name = os.path.basename(next(link for link in links() if "slabcache" in link))
        cache.close()
        os.setuid(65534)
        found = list(linux.open_memory_files(name.removeprefix("memfd:").removesuffix(" (deleted)")))
        pipe.send((len(found), SharedCache(["theirs"], key=key)[0]))

    def links():
        return (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))

    assert start(other_user)[1].recv() == (0, "theirs")


def test_any_text_is_a_key(key):
    keys = [key + tail for tail in ("", "/../%s\0\n\ud800", "x" * 1000)]
    caches = [SharedCache([text], key=text) for text in keys]
    assert [cache[0] for cache in caches] == keys
