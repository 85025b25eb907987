"""Injects random faults into a running loader, and checks every byte against an undisturbed one.

    python -m tools.soak --faults 10000 --seed 0

This process injects. Its child trains in rounds, each with a loader of another shape: it abandons some
epochs, and holds some batches to check them again much later. The seed fixes the rounds and the
sequence of faults, but not the instants at which they land.

The undisturbed loader is torch's. Under sample seeding it is ours without workers, which splits no batch.
"""

import argparse
import asyncio
import collections
import contextlib
import ctypes
import hashlib
import logging
import multiprocessing
import random
import resource
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import psutil
import torch

import slabloader

FORK = multiprocessing.get_context("fork")
HANG_S = 60
BATCHES = 40  # and a short one
SAMPLE_TIMEOUT_S = 0.25
FAULTS = {  # and how often each is chosen
    "kill a worker": 40,
    "segfault a worker": 8,
    "kill the supervisor": 6,
    "stop a worker": 1,
    "stop and continue a worker": 10,
    "stop and continue the trainer": 5,
    "Ctrl-C": 15,
    "signal every process": 15,
}
MODES = {  # and how often each is chosen
    "stream": 3,
    "torch's seeding": 5,
    "sample seeding": 4,
    "concurrency": 2,
}
JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Board(ctypes.Structure):
    """What the injector and the trainer share."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("stop", "batches", "held", "abandoned", "restarts"))


def sample(index: int, width: int) -> dict[str, Any]:
    image = np.random.rand(width).astype(np.float32) + random.gauss(0, 1)
    return {"index": index, "image": image, "noise": torch.rand(3), "name": f"sample {index}"}


class Samples(torch.utils.data.Dataset[Any]):
    """Only samples that take time are shared out."""

    def __init__(self, size: int, width: int, batch_s: float = 0) -> None:
        self.size, self.width, self.sample_s = size, width, batch_s * BATCHES / size

    def __len__(self) -> int:
        return self.size

    def pause(self, index: int) -> float:
        """None where no worker runs, which saves the oracle's time."""
        return self.sample_s * (8 if index % 50 == 0 else 1) * bool(torch.utils.data.get_worker_info())

    def __getitem__(self, index: int) -> Any:
        if self.sample_s:
            time.sleep(self.pause(index))
        return sample(index, self.width)


class Waiting(Samples):
    def drawn(self, index: int) -> dict[str, Any]:
        image, noise = (slabloader.rng().random(width, np.float32) for width in (self.width, 3))
        return {"index": index, "image": image, "noise": noise, "name": f"sample {index}"}

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.pause(index))
        return self.drawn(index)


class Awaiting(Waiting):
    async def __getitem__(self, index: int) -> Any:
        await asyncio.sleep(self.pause(index))
        return self.drawn(index)


class Stream(torch.utils.data.IterableDataset[Any]):
    def __init__(self, size: int, width: int) -> None:
        self.size, self.width, self.position, self.start = size, width, 0, 0

    def __iter__(self) -> Iterator[Any]:
        info: Any = torch.utils.data.get_worker_info()
        self.position, self.start = self.start, 0
        for index in range(info.id, self.size, info.num_workers)[self.position :]:
            self.position += 1
            yield sample(index, self.width)

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.start = state["position"]


def digest(batch: dict[str, Any]) -> bytes:
    state = hashlib.sha1(repr(batch["name"]).encode())
    for key in ("index", "image", "noise"):
        state.update(repr(batch[key].shape).encode())
        state.update(batch[key].numpy())
    return state.digest()


def resources() -> tuple[int, int, int]:
    me = psutil.Process()
    return (
        len(me.children(recursive=True)),
        me.num_fds(),
        Path("/proc/self/maps").read_text().count("memfd:slab"),
    )


class Trainer:
    def __init__(self, seed: int, board: Any) -> None:
        self.choices, self.board = random.Random(seed), board
        self.held: list[tuple[Any, bytes]] = []
        self.loader: slabloader.DataLoader[Any] | None = None

    def run(self) -> None:
        torch.set_num_threads(1)
        logging.getLogger("slabloader").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        signal.signal(signal.SIGINT, self.interrupt)
        for signum in JOB_SIGNALS:
            signal.signal(signum, lambda *_: self.loader is not None and self.loader.state_dict())
        before = resources()
        while not self.board.stop:
            self.round()
        self.release(keep=0)
        deadline = time.monotonic() + 5  # torch's own queues close in a thread
        while resources() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        if resources() != before:
            sys.exit(f"leak: (processes, descriptors, slabs) went from {before} to {resources()}")

    @staticmethod
    def interrupt(signum: int, frame: FrameType | None) -> None:
        """Ctrl-C inside next(). Anywhere else it would only break this program's own counting."""
        while frame is not None:
            if frame.f_code.co_name == "_next":
                raise KeyboardInterrupt
            frame = frame.f_back

    def setting(self, takes: list[int | None]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """A dataset, the options of both loaders, and those of the disturbed one alone."""
        choose = self.choices
        (mode,), batch_size = choose.choices(list(MODES), list(MODES.values())), choose.choice([2, 8, 32])
        shape = BATCHES * batch_size + 1, choose.choice([10, 3000, 20_000])
        both = {"batch_size": batch_size, "shuffle": mode != "stream"}
        workers: dict[str, Any] = {
            "num_workers": choose.randint(1, 3),
            "prefetch_factor": choose.randint(1, 3),
            # How far torch's persistent workers get in an abandoned stream depends on timing.
            "persistent_workers": choose.random() < 0.6 and not (mode == "stream" and any(takes)),
        }
        if mode in ("stream", "torch's seeding"):
            return (Stream if mode == "stream" else Samples)(*shape), both | workers, {}
        workers |= {"num_workers": choose.randint(2, 4), "prefetch_factor": None}
        workers["prefetch_next_epoch"] = workers["persistent_workers"] and choose.random() < 0.7
        workers["num_workers"] = choose.choice([workers["num_workers"], workers["num_workers"], "auto"])
        both["seeding"] = "sample"
        if mode == "concurrency":
            return choose.choice([Waiting, Awaiting])(*shape, 0.05), both, workers | {"concurrency": 4}
        return Samples(*shape, choose.choice([0, 0.03, 0.03])), both, workers

    def round(self) -> None:
        takes = [self.choices.choice([None, None, self.choices.randrange(1, 30)]) for _ in range(4)]
        seed, (dataset, both, own) = self.choices.getrandbits(32), self.setting(takes)
        options = both | own
        kind = slabloader.DataLoader if own else torch.utils.data.DataLoader
        oracle = kind(dataset, generator=torch.Generator().manual_seed(seed), **both)
        expected = [[digest(batch) for batch in self.epoch(oracle, take)] for take in takes]
        del oracle
        loader = self.loader = slabloader.DataLoader(
            dataset,
            generator=torch.Generator().manual_seed(seed),
            sample_timeout=SAMPLE_TIMEOUT_S,
            max_retries=10**6,
            **options,
        )
        for take, digests in zip(takes, expected, strict=True):
            self.check_epoch(self.epoch(loader, take), digests, f"{type(dataset).__name__}, {options}")
            self.board.abandoned += take is not None
        self.board.restarts += loader.stats()["restarts"]
        self.loader = None

    @staticmethod
    def epoch(loader: Any, take: int | None) -> Iterator[Any]:
        iterator, taken = iter(loader), 0
        while taken != take:
            try:
                batch = next(iterator)
            except KeyboardInterrupt:
                continue
            except StopIteration:
                return
            taken += 1
            yield batch

    def check_epoch(self, batches: Iterator[Any], digests: list[bytes], setting: str) -> None:
        for number, (batch, expected) in enumerate(zip(batches, digests, strict=True)):
            if digest(batch) != expected:
                sys.exit(f"wrong batch {number} with {setting}")
            self.board.batches += 1
            if self.choices.random() < 0.1:
                self.held.append((batch, expected))
                self.release(keep=30)

    def release(self, keep: int) -> None:
        while len(self.held) > keep:
            batch, expected = self.held.pop(self.choices.randrange(len(self.held)))
            if digest(batch) != expected:
                sys.exit("a batch changed while it was held")
            self.board.held += 1


def titled(family: list[psutil.Process], title: str) -> list[psutil.Process]:
    return [process for process in family if " ".join(process.cmdline()).startswith(f"slabloader {title}")]


def inject(fault: str, trainer: psutil.Process, choices: random.Random) -> bool:
    """False if our loader had no workers just then."""
    family = trainer.children(recursive=True)
    workers, supervisors = titled(family, "worker"), titled(family, "supervisor")
    if not workers or not supervisors:
        return False
    worker = choices.choice(workers)
    if fault.startswith("stop and continue"):
        victim = worker if fault.endswith("worker") else trainer
        victim.suspend()
        time.sleep(choices.random() * 0.02)
        victim.resume()
    elif fault == "signal every process":
        signum = choices.choice(JOB_SIGNALS)
        for process in (trainer, *supervisors, *workers):
            process.send_signal(signum)
    else:
        victim, signum = {
            "kill a worker": (worker, signal.SIGKILL),
            "segfault a worker": (worker, signal.SIGSEGV),
            "kill the supervisor": (supervisors[0], signal.SIGKILL),
            "stop a worker": (worker, signal.SIGSTOP),
            "Ctrl-C": (trainer, signal.SIGINT),
        }[fault]
        victim.send_signal(signum)
    return True


def soak(faults: int, seed: int) -> tuple[bool, str]:
    board = FORK.RawValue(Board)
    child = FORK.Process(target=Trainer(seed, board).run)
    child.start()
    trainer, choices, done = psutil.Process(child.pid), random.Random(seed), collections.Counter[str]()
    began = moved = time.monotonic()
    plan, batches = choices.choices(list(FAULTS), list(FAULTS.values()), k=faults), 0
    try:
        while child.is_alive():
            if board.batches != batches:
                batches, moved = board.batches, time.monotonic()
            elif time.monotonic() - moved > HANG_S:
                return False, f"hang: no batch for {HANG_S} s, after {done.total()} faults"
            with contextlib.suppress(psutil.NoSuchProcess):  # the victim ended first
                if plan and inject(plan[-1], trainer, choices):
                    done[plan.pop()] += 1
            board.stop = not plan
            child.join(choices.expovariate(100))
        if child.exitcode:
            return False, f"the trainer failed with code {child.exitcode}, after {done.total()} faults"
    finally:
        child.kill()
        child.join()
        child.close()
    counts = "".join(f"\n  {count:6} {fault}" for fault, count in done.most_common())
    return True, (
        f"{done.total()} faults in {time.monotonic() - began:.0f} s, seed {seed}:{counts}\n"
        f"{board.abandoned} abandoned epochs, {board.restarts} workers replaced, {board.batches} batches "
        f"checked, {board.held} of them again after being held.\n"
        "No wrong, lost or repeated sample, no hang and no leak."
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    passed, report = soak(arguments.faults, arguments.seed)
    print(report)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
