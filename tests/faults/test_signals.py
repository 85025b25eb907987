"""Ctrl-C, a scheduler's signals, and kill -9 of the trainer."""

import contextlib
import logging
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

from slabloader import DataLoader
from slabloader.system.native import gate
from tests.collate.helpers import assert_same
from tests.faults.helpers import FORK, Trainer, is_gone, titled
from tests.leaks import resources, wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, StatefulStream, Trouble, Troubled
from tests.loader.helpers import TorchLoader, every_mode, indices_of, seeded, with_and_without_workers


@pytest.fixture
def handler():
    """Sets a handler for SIGUSR1 until the test ends."""
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda function: signal.signal(signal.SIGUSR1, lambda *_: function())
    signal.signal(signal.SIGUSR1, before)


def interrupt(kind=KeyboardInterrupt):
    raise kind


@pytest.mark.native
def test_the_gate_holds_a_signal_back_whichever_thread_gets_it(handler):
    events = []
    handler(lambda: events.append("handled"))
    with gate:
        thread = threading.Thread(target=signal.raise_signal, args=[signal.SIGUSR1])
        thread.start()
        thread.join()
        with gate:
            events.append("inside")
        events.append("still inside")
    assert events == ["inside", "still inside", "handled"]


@with_and_without_workers
def test_an_interrupted_wait_gives_the_batch_that_was_due(workers, handler):
    trainer, asked, go = os.getpid(), FORK.Event(), FORK.Event()

    def load(index):
        if index == 3 and not go.is_set():
            asked.wait()
            os.kill(trainer, signal.SIGUSR1)
            go.wait()
        return index

    handler(interrupt)
    iterator = iter(DataLoader(Calls(load), 2, num_workers=workers))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(KeyboardInterrupt):
        asked.set()
        next(iterator)
    go.set()
    assert [batch.tolist() for batch in iterator] == [[2, 3], [4, 5], [6, 7]]


@every_mode
def test_a_handler_inside_next_can_save_and_is_refused_a_batch(mode, handler):
    trainer, asked, handled, states = os.getpid(), FORK.Event(), FORK.Event(), []

    def load(index):
        if index == 3 and not handled.is_set():
            asked.wait()
            os.kill(trainer, signal.SIGUSR1)
            handled.wait()
        return index

    def handle():
        states.append(loader.state_dict())
        handled.set()
        with pytest.raises(RuntimeError, match="as by a signal handler"):
            next(iterator)
        if loader.persistent_workers:
            with pytest.raises(RuntimeError, match="as by a signal handler"):
                iter(loader)

    class Asks(list):
        """The signal comes only once the second next() runs this, or else loads the sample."""

        def __iter__(self):
            for number, indices in enumerate(super().__iter__()):
                if number == 1 + (loader.prefetch_factor or 0) * loader.num_workers:
                    asked.set()
                yield indices

    loader = DataLoader(Calls(load, 16), batch_sampler=Asks(torch.arange(16).view(8, 2).tolist()), **mode)
    handler(handle)
    iterator = iter(loader)
    assert torch.cat(list(iterator)).tolist() == list(range(16))
    loader.load_state_dict(*states)
    assert torch.cat(list(loader)).tolist() == list(range(2, 16))


@with_and_without_workers
def test_threads_that_share_an_iterator_get_each_batch_once(workers):
    iterator, found = (
        iter(DataLoader(Calls(lambda index: time.sleep(0) or index, 300), num_workers=workers)),
        [],
    )
    threads = [threading.Thread(target=lambda: found.extend(map(int, iterator))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == list(range(300))


class Hooked:
    """Calls `Hooked.hook` in the trainer wherever the loader runs its code there."""

    hook = trainer = None

    def __init__(self, index):
        self.index = index

    def called(self, place):
        if os.getpid() == Hooked.trainer:
            Hooked.hook(place)

    def __getstate__(self):
        self.called("pickling")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.called("unpickling")


@pytest.mark.parametrize("place", ["describe", "logging", "pickling", "unpickling"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_the_users_code_is_interrupted_at_once_and_loses_nothing(kind, place, handler, monkeypatch, tmp_path):
    held_back, trouble = [], Trouble(tmp_path, [5], datasets.kill)

    def hook(now):
        if now == place and armed:
            armed.clear()
            signal.raise_signal(signal.SIGUSR1)
            held_back.append(now)

    def load(key):
        trouble(key.index)
        return Hooked(key.index), torch.full((20_000,), key.index)

    armed, dataset = [], Calls(load)
    dataset.describe = lambda _: hook("describe")
    monkeypatch.setattr(Hooked, "hook", hook)
    monkeypatch.setattr(Hooked, "trainer", os.getpid())
    monkeypatch.setattr(logging.getLogger("slabloader"), "filters", [lambda _: hook("logging")])
    handler(lambda: interrupt(kind))
    sampler = [Hooked(index) for index in range(8)]
    iterator, found = iter(DataLoader(dataset, None, sampler=sampler, num_workers=1)), []
    armed.append(True)
    with pytest.raises(kind):
        found.extend(iterator)
    found.extend(iterator)
    assert [(key.index, int(values.sum())) for key, values in found] == [(n, 20_000 * n) for n in range(8)]
    assert held_back == []


def test_an_interrupted_sampler_or_stream_never_ends_an_epoch_in_silence(tmp_path):
    class Sampler:
        def __iter__(self):
            yield from range(9)
            interrupt()

    stream = datasets.TroubledStatefulStream(Trouble(tmp_path, [6], interrupt))
    for loader in (DataLoader(range(20), sampler=Sampler(), num_workers=1), DataLoader(stream, 4)):
        iterator = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            list(iterator)
        with pytest.raises(RuntimeError, match="An interrupt landed"):
            list(iterator)
    loader.load_state_dict(loader.state_dict())
    assert indices_of(loader) == list(range(4, 23))


@every_mode
@pytest.mark.parametrize("dataset", [Augmented(24, 20_000), StatefulStream()], ids=["map", "stream"])
def test_ctrl_c_at_any_instant(mode, dataset, capfd):
    """Each is raised once, whatever the loader was doing, and then it gives a right epoch."""
    rounds = 25

    def program(pipe):
        before, expected = resources(), indices_of(TorchLoader(dataset, 4, **mode))
        loader = DataLoader(dataset, 4, **mode)
        for _ in range(rounds):
            try:
                pipe.send("running")
                while True:
                    list(loader)
                    next(iter(loader))
            except KeyboardInterrupt:
                assert indices_of(loader) == expected
        del loader
        assert wait_until(lambda: resources() <= before), resources() - before
        pipe.send("done")

    delays = random.Random(0)
    with Trainer(program) as trainer:
        for _ in range(rounds):
            assert trainer.hear() == "running"
            time.sleep(delays.random() * 0.03)  # picks the instant
            os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.hear() == "done"
    assert capfd.readouterr() == ("", "")


def test_interrupts_inside_next_lose_no_batch():
    def program(pipe):
        def interrupt_inside_next(_, frame):
            while frame is not None:
                if frame.f_code.co_name == "__next__":
                    interrupts.append(1)
                    raise KeyboardInterrupt
                frame = frame.f_back

        expected = list(TorchLoader(Augmented(1200), 2, True, num_workers=2, generator=seeded()))
        iterator = iter(DataLoader(Augmented(1200), 2, True, num_workers=2, generator=seeded()))
        found, interrupts = [], []
        signal.signal(signal.SIGALRM, interrupt_inside_next)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        while len(found) < len(expected):
            try:
                found.append(next(iterator))
            except KeyboardInterrupt:
                continue
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert_same(found, expected)
        pipe.send(len(interrupts))

    with Trainer(program) as trainer:
        assert trainer.hear() > 0


@pytest.mark.parametrize("dataset", [Augmented(2000), datasets.Stream(2000)], ids=["map", "stream"])
def test_without_workers_a_handlers_next_at_any_instant_is_refused_or_loses_no_batch(dataset):
    def program(pipe):
        def take(*_):
            with contextlib.suppress(RuntimeError, StopIteration):  # It has landed inside next().
                found.append(next(iterator))
            signal.setitimer(signal.ITIMER_REAL, 0.0001)

        iterator, found = iter(DataLoader(dataset)), []
        signal.signal(signal.SIGALRM, take)
        signal.setitimer(signal.ITIMER_REAL, 0.0001)
        found.extend(iterator)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        pipe.send(sorted(indices_of(found)))

    with Trainer(program) as trainer:
        assert trainer.hear() == list(range(2000))


def test_after_ctrl_c_a_stuck_persistent_worker_does_not_hold_up_the_next_epoch(tmp_path, handler):
    trainer = os.getpid()

    def call_for_help():
        while psutil.Process(trainer).status() != psutil.STATUS_SLEEPING:
            pass
        os.kill(trainer, signal.SIGUSR1)
        datasets.sleep()

    handler(interrupt)
    loader = DataLoader(
        Troubled(Trouble(tmp_path, [5], call_for_help)), 4, num_workers=1, persistent_workers=True
    )
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert indices_of(loader) == list(range(40))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_to_every_process_is_the_trainers_alone(signum, tmp_path):
    def program(pipe):
        tries = datasets.Tries(tmp_path)
        signal.signal(signum, lambda *_: tries.add("handled"))
        loader = DataLoader(Augmented(), 4, num_workers=2)
        iterator = iter(loader)
        first = next(iterator)
        pipe.send("running")
        pipe.recv()
        assert indices_of([first, *iterator]) == list(range(40))
        pipe.send((tries.count("handled"), loader.stats()["restarts"]))

    with Trainer(program) as trainer:
        trainer.hear()
        trainer.signal_everyone(signum)
        trainer.pipe.send("go on")
        assert trainer.hear() == (1, 0)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_kill_9_of_the_trainer_leaves_nothing(kill):
    def load(index):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        datasets.hold_the_gil()

    with Trainer(lambda _: list(DataLoader(Calls(load), num_workers=2))) as trainer:
        assert wait_until(lambda: len(titled("sleep 1000", trainer.pid)) == 2)
        family = psutil.Process(trainer.pid).children(recursive=True)
        kill(trainer.pid, signal.SIGKILL)
        assert wait_until(lambda: all(map(is_gone, family)))


def test_an_idle_loader_does_not_wake_its_workers():
    if "ctxt_switches" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel does not count context switches")
    iterator = iter(DataLoader(Augmented(), 4, num_workers=2, persistent_workers=True))
    list(iterator)
    workers = titled("slabloader worker")
    assert len(workers) == 2
    assert wait_until(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
    before = [worker.num_ctx_switches().voluntary for worker in workers]
    time.sleep(0.3)
    assert all(w.num_ctx_switches().voluntary <= n + 1 for w, n in zip(workers, before, strict=True))
