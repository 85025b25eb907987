"""Times loading to the device, and a small training step, beside torch's pin_memory=True.

The ways take turns, an epoch each, after one that is not timed. Each figure is the median of the rounds.
The trainer's CPU is that of all its threads, torch's pin thread included, and not that of the workers.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .loaders import drop_in, on_device, plug_in, stock

WAYS = [stock, plug_in, drop_in, on_device]
WORKERS, ROUNDS, CLASSES = 4, 5, 10
SECONDS = 35  # after which no further round begins
BATCH, BATCHES, SIDE = 128, 100, 128  # batches of 24 MiB


class Pictures(torch.utils.data.Dataset[Any]):
    """Made beforehand, so that all the time goes into collating and moving them."""

    def __init__(self) -> None:
        self.pixels = np.random.default_rng(0).random((2 * BATCH, 3, SIDE, SIDE), np.float32)

    def __len__(self) -> int:
        return BATCH * BATCHES

    def __getitem__(self, index: int) -> Any:
        return self.pixels[index % len(self.pixels)], index % CLASSES


def training_step() -> Callable[[torch.Tensor, torch.Tensor], None]:
    widths, layers = (3, 32, 64, 128, 256), list[nn.Module]()
    for before, after in itertools.pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES))
    optimizer = torch.optim.SGD(model.to("cuda").parameters(), lr=0.01)

    def step(pictures: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        optimizer.step()

    return step


def timed_epoch(loader: Any, step: Callable[..., None]) -> tuple[float, float]:
    torch.cuda.synchronize()
    began, cpu_before = time.perf_counter(), time.process_time()
    for batch in loader:
        step(*(tensor.to("cuda", non_blocking=True) for tensor in batch))
    torch.cuda.synchronize()
    return time.perf_counter() - began, time.process_time() - cpu_before


def report(title: str, loaders: dict[str, Any], step: Callable[..., None]) -> None:
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in loaders}
    deadline = time.monotonic() + SECONDS
    for number in range(1 + ROUNDS):
        for name, loader in loaders.items():
            times[name].append(timed_epoch(loader, step))
        print(f"round {number}:", ", ".join(f"{name} {each[-1][0]:.2f} s" for name, each in times.items()))
        if number and time.monotonic() > deadline:
            break
    medians = {name: np.median(rounds[1:], axis=0) for name, rounds in times.items()}
    gibibytes = BATCHES * BATCH * 3 * SIDE * SIDE * 4 / 2**30
    stock_s, stock_cpu_s = medians[stock.__name__]
    print(f"\n{title}\n\n| way | GiB/s | against torch | trainer's CPU a batch | against torch |")
    print("|---" * 5 + "|")
    for name, (seconds, cpu_s) in medians.items():
        print(
            f"| {name} | {gibibytes / seconds:.1f} | {stock_s / seconds:.2f}x "
            f"| {1000 * cpu_s / BATCHES:.2f} ms | {cpu_s / stock_cpu_s:.2f}x |"
        )


def main() -> None:
    pictures = Pictures()
    loaders = {
        way.__name__: way(pictures, BATCH, num_workers=WORKERS, persistent_workers=True) for way in WAYS
    }
    report("Loading alone. The goal is 2x the bytes a second, at 0.5x the CPU.", loaders, lambda *batch: None)
    report("With a small convolutional network's training step.", loaders, training_step())
