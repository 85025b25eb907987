"""Samples that wait for a real HTTP server, on threads and on an event loop."""

import asyncio
import contextlib
import http.client
import http.server
import random
import threading
import time

import numpy as np
import pytest
import torch

import slabloader
from slabloader import DataLoader, WorkerError
from tests.collate.helpers import assert_same
from tests.loader import datasets
from tests.loader.datasets import Augmented, OwnDraws, Trouble
from tests.loader.helpers import epochs, indices_of, logged, seeded
from tests.sharing.helpers import FORK, by_sample


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client was killed."""


@contextlib.contextmanager
def serving(before=lambda index: None, failing=()):
    """Gives the port of a server in a process of its own, and the most requests that it has had at once."""
    now, most, lock = [0], FORK.RawValue("i", 0), threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            index = int(self.path[1:])
            with lock:
                now[0] += 1
                most.value = max(most.value, now[0])
            before(index)
            time.sleep(0.002 * (index % 5))
            with lock:
                now[0] -= 1
            self.send_response(503 if index in failing else 200)
            self.end_headers()
            self.wfile.write(b"%d" % index**2)

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        (process := FORK.Process(target=server.serve_forever)).start()
        try:
            yield server.server_port, most
        finally:
            process.kill()
            process.join()
            process.close()


class Remote(Augmented):
    def __init__(self, port):
        super().__init__(32)
        self.port = port

    def __getitem__(self, index):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", f"/{index}")
            with connection.getresponse() as response:
                return self.sample(index, response.status, response.read())

    def sample(self, index, status, body):
        if status != 200:
            raise OSError(f"HTTP {status}")
        return index, int(body), slabloader.rng().random()


class AsyncRemote(Remote):
    async def __getitem__(self, index):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            writer.write(b"GET /%d HTTP/1.0\r\n\r\n" % index)
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        return self.sample(index, int(head.split()[1]), body)


class Local(Remote):
    def __init__(self, failing=()):
        super().__init__(None)
        self.failing = failing

    def __getitem__(self, index):
        return self.sample(index, 503 if index in self.failing else 200, index**2)


both_kinds = pytest.mark.parametrize("kind", [Remote, AsyncRemote])


@both_kinds
@pytest.mark.parametrize(("workers", "batch_size"), [(0, 16), (1, 16), (1, 2), (2, 4)])
def test_so_many_requests_are_in_flight_and_no_more(kind, workers, batch_size, caplog):
    wanted = 8 * max(workers, 1)
    is_full, arrived = threading.Event(), []

    def wait_for_the_others(index):
        arrived.append(index)
        if len(arrived) >= wanted:
            is_full.set()
        is_full.wait(20)

    with serving(wait_for_the_others) as (port, most):
        found = epochs(by_sample(kind(port), batch_size, num_workers=workers, concurrency=8))
    assert_same(found, epochs(by_sample(Local(), batch_size)))
    assert (most.value, logged(caplog)) == (wanted, [])


@both_kinds
@pytest.mark.parametrize("workers", [0, 2])
def test_failing_requests(kind, workers):
    with serving(failing={3, 20}) as (port, _):
        with pytest.raises(OSError, match=r"(?s)HTTP 503.*sample 3 \(file-3.jpg\)"):
            list(by_sample(kind(port), shuffle=False, num_workers=workers, concurrency=4))
        for policy in ("skip", "replace"):
            options = {"on_error": policy, "max_bad_fraction": 0.5}
            loader = by_sample(kind(port), num_workers=workers, concurrency=4, **options)
            assert_same(epochs(loader), epochs(by_sample(Local({3, 20}), **options)))
            assert {each.index for each in loader.bad_samples} == {3, 20}


@both_kinds
def test_a_request_that_hangs_once_is_tried_again(kind, tmp_path, caplog):
    with serving(Trouble(tmp_path, [21], datasets.sleep)) as (port, _):
        found = list(by_sample(kind(port), num_workers=2, concurrency=4, sample_timeout=1))
    assert_same(found, list(by_sample(Local())))
    assert "sample 21 (file-21.jpg)" in logged(caplog)[0]


@both_kinds
def test_a_request_that_always_hangs_is_named_with_its_own_stack(kind):
    options = {"num_workers": 1, "concurrency": 4, "sample_timeout": 0.7, "max_retries": 1}
    with serving(lambda index: index == 21 and datasets.sleep()) as (port, _):
        with pytest.raises(WorkerError, match=r"sample 21 \(file-21.jpg\)") as caught:
            list(by_sample(kind(port), **options))
        found = indices_of(by_sample(kind(port), on_error="skip", **options))
    assert ("getresponse()" if kind is Remote else "await reader.read()") in str(caught.value)
    assert sorted(found) == [index for index in range(32) if index != 21]


def test_a_sample_that_kills_is_told_from_those_in_flight_with_it():
    class Killing(OwnDraws):
        def __getitem__(self, index):
            time.sleep(0.02) if index != 6 else datasets.kill()
            return super().__getitem__(index)

    loader = by_sample(
        Killing(24), 8, shuffle=False, num_workers=1, concurrency=8, on_error="skip", max_retries=0
    )
    assert indices_of(loader) == [index for index in range(24) if index != 6]
    assert [each.index for each in loader.bad_samples] == [6]


@pytest.mark.parametrize("workers", [0, 2])
def test_async_samples_need_no_option(workers):
    with serving() as (port, most):
        batches = list(DataLoader(AsyncRemote(port), 8, num_workers=workers, generator=seeded()))
    assert torch.cat([batch[1] for batch in batches]).tolist() == [index**2 for index in range(32)]
    assert most.value <= max(workers, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_draws_from_a_shared_generator_are_said_once(workers, caplog):
    epochs(by_sample(datasets.Calls(lambda _: random.random(), 16), num_workers=workers, concurrency=2))
    (warning,) = logged(caplog)
    assert "global generator of python" in warning and "slabloader.rng()" in warning


def test_single_samples_of_a_dataset_that_also_reads_batches():
    loader = by_sample(datasets.Together(8), None, shuffle=False, num_workers=1, concurrency=2)
    assert [sample[0] for sample in loader] == list(range(8))


def test_a_spare_that_waits_for_its_turn_is_not_a_stuck_sample():
    def load(index):
        time.sleep(0.05)
        return 1 // (index != 0)

    options = {"concurrency": np.int64(2), "on_error": "replace", "sample_timeout": 1}
    loader = by_sample(datasets.Calls(load, 64), 64, shuffle=False, num_workers=1, **options)
    assert [len(batch) for batch in loader] == [64] and loader.stats()["restarts"] == 0
