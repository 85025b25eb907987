"""Checks pinning on a real GPU: python tools/gpu_check.py

Each check runs through the plug-in and the drop-in, with and without workers. The exit code is 0 if all
passed, 1 if any failed, and 2 if this machine cannot run them. It needs about 3 GiB of memory.
"""

import functools
import gc
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch

import slabloader
from slabloader.slabs import cuda
from slabloader.slabs.pinning import pinner

BATCH, BATCHES = 16, 48
ROW = 1 << 16  # float32s: batches of 4 MiB
SPEED_ROW = 1 << 20  # batches of 64 MiB
STALL_CYCLES = 2_000_000_000  # about a second, in which the loader could rewrite every slab many times


class Ramp(torch.utils.data.Dataset):
    """Sample i is a row that is i throughout, and i. With a `fuse`, it kills one worker halfway."""

    def __init__(self, row=ROW, fuse=None):
        self.row, self.fuse = row, fuse

    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        if self.fuse and index == len(self) // 2 and not self.fuse.exists():
            self.fuse.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(self.row, index, np.float32), index


def stock(dataset, **options):
    return torch.utils.data.DataLoader(dataset, BATCH, pin_memory=True, **options)


def plug_in(dataset, **options):
    collator = slabloader.Collator(pin_memory=True)
    return torch.utils.data.DataLoader(dataset, BATCH, collate_fn=collator, **options)


def drop_in(dataset, **options):
    return slabloader.DataLoader(dataset, BATCH, pin_memory=True, **options)


def require(condition, problem):
    if not condition:
        raise AssertionError(problem)


def require_ramp(copies):
    rows = copies.cpu().view(BATCH * BATCHES, -1)
    wrong = (rows != torch.arange(len(rows))[:, None]).any(1).view(BATCHES, BATCH).any(1)
    require(not wrong.any(), f"batches {wrong.nonzero().flatten().tolist()} reached the GPU changed")


def batches_are_pinned(load):
    for rows, labels in load(Ramp()):
        require(rows.is_pinned() and labels.is_pinned(), "is_pinned() is false")
        require(hasattr(rows.untyped_storage(), "slab_field"), "the batch was copied, not pinned in its slab")


def copy_behind_a_long_kernel(loader, stream):
    """The stream is current only while work is queued, so that the loader cannot know of it."""
    copies = torch.zeros(BATCHES, BATCH, ROW, device=stream.device)
    # Registering a slab may wait for the GPU, which would hide a missing fence. So have plenty first.
    require(len(list(loader)) == BATCHES, "an epoch came short")
    torch.cuda.synchronize(stream.device)
    late = 0
    for number, (rows, _) in enumerate(loader):
        with torch.cuda.stream(stream):
            if number % 16 == 0:
                torch.cuda._sleep(STALL_CYCLES)
            copies[number].copy_(rows, non_blocking=True)
        late += not stream.query()
    stream.synchronize()
    require_ramp(copies)
    require(late > BATCHES // 4, f"only {late} copies were still queued, so this check proves nothing")


def late_copies_on_the_default_stream(load):
    copy_behind_a_long_kernel(load(Ramp()), torch.cuda.default_stream())


def late_copies_on_a_side_stream(load):
    copy_behind_a_long_kernel(load(Ramp()), torch.cuda.Stream())


def late_copies_to_a_second_gpu(load):
    copy_behind_a_long_kernel(load(Ramp()), torch.cuda.Stream(1))


def graph_capture(load):
    """Batches are released and fetched in the middle of a capture, which a fence would invalidate."""
    batches, copies = iter(load(Ramp())), torch.zeros(BATCHES, BATCH, ROW, device="cuda")
    for number in range(8):
        copies[number].copy_(next(batches)[0], non_blocking=True)
    held, counter, graph = [next(batches)[0]], torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    copies[8].copy_(held[0], non_blocking=True)
    counter.add_(0)  # loads the kernel before the capture
    with torch.cuda.graph(graph):
        counter.add_(1)
        held.clear()
        held.append(next(batches)[0])
        counter.add_(1)
    graph.replay()
    require(counter.item() == 2, "the graph did not replay")
    copies[9].copy_(held.pop(), non_blocking=True)
    for number, (rows, _) in enumerate(batches, 10):
        copies[number].copy_(rows, non_blocking=True)
    require_ramp(copies)


def a_worker_replaced_after_registration(load):
    copies = torch.zeros(BATCHES, BATCH, ROW, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        loader = load(Ramp(fuse=Path(folder, "fuse")))
        for number, (rows, _) in enumerate(loader):
            require(rows.is_pinned(), f"batch {number} is not pinned")
            copies[number].copy_(rows, non_blocking=True)
    require(loader.stats()["restarts"] == 1, "no worker was replaced")
    require_ramp(copies)


def passes(check, way, workers):
    try:
        check(functools.partial(way, num_workers=workers))
        passed = True
    except Exception:
        traceback.print_exc()
        passed = False
    gc.collect()
    name = check.__name__.replace("_", " ")
    print(f"{'ok' if passed else 'FAILED':7}{name}: {way.__name__}, {workers} workers", flush=True)
    return passed


def gib_per_second(work, batches):
    def once():
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return batches * BATCH * SPEED_ROW * 4 / 2**30 / (time.perf_counter() - started)

    once()
    return statistics.median(once() for _ in range(3))


def report_speed(way):
    loader = way(Ramp(SPEED_ROW), num_workers=4, persistent_workers=True)
    target, held = torch.empty(BATCH, SPEED_ROW, device="cuda"), next(iter(loader))[0]

    def copy_all(batches):
        for rows in batches:
            target.copy_(rows, non_blocking=True)

    copy = gib_per_second(lambda: copy_all([held] * 20), 20)
    epoch = gib_per_second(lambda: copy_all(rows for rows, _ in loader), BATCHES)
    print(f"{way.__name__:8} {copy:10.1f} {epoch:14.1f}", flush=True)


def main():
    if not torch.cuda.is_available() or torch.version.hip:
        print(f"This check needs an NVIDIA GPU, and torch {torch.__version__} sees none.", file=sys.stderr)
        return 2
    if missing := cuda.driver.why_no_fence():
        print(f"Slabs cannot be pinned here, because {missing}. See docs/pinning.md.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    checks = [batches_are_pinned, late_copies_on_the_default_stream, late_copies_on_a_side_stream]
    if torch.cuda.device_count() > 1:
        checks.append(late_copies_to_a_second_gpu)
    runs = [(check, way, workers) for check in checks for way in (plug_in, drop_in) for workers in (0, 2)]
    runs.append((a_worker_replaced_after_registration, drop_in, 2))
    # Last, because a broken capture can leave CUDA unusable.
    runs += [(graph_capture, way, workers) for way in (plug_in, drop_in) for workers in (0, 2)]
    failures = [passes(*run) for run in runs].count(False)
    if failures or not pinner.registers:
        print(f"FAILED: {failures} of {len(runs)} checks. Slabs pinned where they lie: {pinner.registers}.")
        return 1
    print(f"\n{'GiB/s':8} {'one batch':>10} {'whole epochs':>14}   (to the device, batches of 64 MiB)")
    for way in (stock, plug_in, drop_in):
        report_speed(way)
    print(f"\nAll {len(runs)} checks passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
