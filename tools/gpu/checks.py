"""What must hold on a real GPU. Each check gets a function that makes a loader for a dataset.

A check of late work is run a second time with the safeguard taken away, and must then see wrong batches.
Without that, it could pass on a GPU that never fell behind.
"""

import concurrent.futures
import contextlib
import multiprocessing
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from slabloader.loader.device import _side_stream
from slabloader.slabs import cuda
from slabloader.slabs.pinning import pinner

from .loaders import BATCHES, Ramp, changed, drop_in, fallback, on_device, plug_in, unchanged

Load = Callable[..., Any]
STALL_CYCLES = 600_000_000  # about a third of a second, in which a loader could rewrite every slab
LARGE_ROW = 1 << 18  # for batches of 16 MiB, since a pool keeps small slabs in any case
NOT_RUN = 77  # the exit code of a process in which some check could not run, and none failed


class NotRun(Exception):
    """This machine lacks what the check needs."""


def require_a_second_gpu() -> None:
    if torch.cuda.device_count() < 2:
        raise NotRun("it needs a second GPU")


def require_a_fence() -> None:
    """This starts CUDA."""
    if reason := cuda.driver.why_no_fence():
        raise NotRun(reason)


def in_its_slab(rows: torch.Tensor) -> bool:
    return hasattr(rows.untyped_storage(), "slab_field")


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def require_unchanged(results: list[torch.Tensor]) -> None:
    require(not (wrong := changed(results)), f"batches {wrong} reached the GPU changed")


def require_safeguard(run: Callable[[], list[torch.Tensor]], without_it: Any) -> None:
    require_unchanged(run())
    with without_it:
        wrong = changed(run())
    require(wrong, "the batches are right without the safeguard too, so this check proves nothing")


def copied(rows: torch.Tensor) -> torch.Tensor:
    return rows.to("cuda", non_blocking=True)


def stall_now_and_then(number: int) -> None:
    if number % 16 == 0:
        torch.cuda._sleep(STALL_CYCLES)


def batches_are_pinned_in_their_slabs(load: Load) -> None:
    require_a_fence()
    for rows, labels in load(Ramp()):
        require(rows.is_pinned() and labels.is_pinned(), "is_pinned() is false")
        require(in_its_slab(rows), "the batch was copied, not pinned in its slab")


def copied_late(loader: Any, stream: Any) -> list[torch.Tensor]:
    """The stream is current only while work is queued, so that the loader cannot know of it."""
    results = []
    for number, (rows, _) in enumerate(loader):
        with torch.cuda.stream(stream):
            stall_now_and_then(number)
            results.append(rows.to(stream.device, non_blocking=True))
    stream.synchronize()
    return results


def late_copies(loader: Any, stream: Any) -> None:
    require_a_fence()
    # Pinning a slab or taking device memory may wait for the GPU, which would hide a missing fence.
    require(len(list(loader)) == len(copied_late(loader, stream)) == BATCHES, "an epoch came short")
    require_safeguard(lambda: copied_late(loader, stream), mock.patch.object(cuda.driver, "fence", list))


def late_copies_on_the_default_stream(load: Load) -> None:
    late_copies(load(Ramp()), torch.cuda.default_stream())


def late_copies_on_a_side_stream(load: Load) -> None:
    late_copies(load(Ramp()), torch.cuda.Stream())


def late_copies_to_a_second_gpu(load: Load) -> None:
    require_a_second_gpu()
    late_copies(load(Ramp()), torch.cuda.Stream(1))


def a_warm_loop_unpins_nothing(load: Load) -> None:
    require_a_fence()
    with mock.patch.object(cuda.driver, "unregister", wraps=cuda.driver.unregister) as unregister:
        for number, (rows, _) in enumerate(loader := load(Ramp(LARGE_ROW))):
            if number == 0:
                pinner.collect(wait=True)  # the slabs of earlier checks
                unregister.reset_mock()
            stall_now_and_then(number)
            require(in_its_slab(rows), "the batch was copied, so this check proves nothing")
            copied(rows)
            if number % 16 == 15:
                torch.cuda.synchronize()
        require(not unregister.call_count, f"{unregister.call_count} slabs were unpinned")
    del loader


def dropping_a_loader_waits_for_nothing(load: Load) -> None:
    loader = load(Ramp())
    results = [copied(rows) for rows, _ in loader]
    torch.cuda.synchronize()
    torch.cuda._sleep(8 * STALL_CYCLES)
    del loader
    require(not torch.cuda.current_stream().query(), "the GPU had run dry by the time the loader was gone")
    require_unchanged(results)


def fields_get_their_own_memory(load: Load) -> None:
    def collate(samples: list[Any]) -> Any:
        rows, numbers = torch.utils.data.default_collate(samples)
        return rows, rows if numbers[0] >= len(samples) * BATCHES // 2 else numbers

    results = []
    for rows, labels in load(Ramp(), collate_fn=collate):
        labels.fill_(-100)
        results.append(copied(rows))
    require_unchanged(results)


@contextlib.contextmanager
def noting_threads(name: str) -> Iterator[list[threading.Thread]]:
    """The thread of each call of this method of the driver."""
    threads, method = list[threading.Thread](), getattr(cuda.driver, name)

    def noted(*arguments: Any) -> Any:
        threads.append(threading.current_thread())
        return method(*arguments)

    with mock.patch.object(cuda.driver, name, noted):
        yield threads


def batches_are_copied_where_torch_copies_them(load: Load) -> None:
    """Which is on a background thread if there are workers. A fallback learns that at its first batch."""
    with noting_threads("pin_copy") as copies, noting_threads("fence") as fences:
        for rows, labels in (loader := load(Ramp())):
            require(rows.is_pinned() and labels.is_pinned(), "is_pinned() is false")
            require(not in_its_slab(rows), "the batch was pinned in its slab")
    require(len(copies) == BATCHES, f"slabloader copied {len(copies)} of {BATCHES} batches")
    on_the_trainer = {thread is threading.main_thread() for thread in copies[1:]}
    require(on_the_trainer == {not loader.num_workers}, "a copy was made on the wrong thread")
    require(not fences, "a fence was put up")


def torch_guards_late_copies(load: Load) -> None:
    stream, results, were_late = torch.cuda.Stream(), [], 0
    require(len(list(loader := load(Ramp()))) == BATCHES, "an epoch came short")
    for number, (rows, _) in enumerate(loader):
        with torch.cuda.stream(stream):
            stall_now_and_then(number)
            results.append(copied(rows))
        were_late += not stream.query()
    stream.synchronize()
    require_unchanged(results)
    require(were_late, "no copy was late, so this check proves nothing")


def a_prefetch_thread_leaves_a_capture_alone(load: Load) -> None:
    """As under torch.compile, whose capture lets other threads work. An epoch has pinned slabs before."""
    require(len(list(loader := load(Ramp()))) == BATCHES, "an epoch came short")
    counter, graph, batches = copied(torch.zeros(1)), torch.cuda.CUDAGraph(), iter(loader)
    counter.add_(0)  # loads the kernel before the capture

    def fetch(count: int) -> list[torch.Tensor]:
        return [torch.from_numpy(next(batches)[0].numpy().copy()) for _ in range(count)]

    with concurrent.futures.ThreadPoolExecutor(1) as prefetcher, noting_threads("fence") as fences:
        results = prefetcher.submit(fetch, 8).result()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            counter.add_(1)
            results += prefetcher.submit(fetch, 8).result()
            counter.add_(1)
        results += prefetcher.submit(fetch, BATCHES - 16).result()
    graph.replay()
    require(counter.item() == 2, "the graph did not replay")
    require(set(fences) <= {threading.main_thread()}, "the prefetch thread put up a fence")
    require_unchanged(results)


def steps(loader: Any, before_each: Callable[[int], None]) -> list[torch.Tensor]:
    results = []
    for number, (rows, _) in enumerate(loader):
        before_each(number)
        results.append(rows.clone())
    torch.cuda.synchronize()
    return results


def late_steps_keep_their_batches(load: Load) -> None:
    def stall(number: int) -> None:  # at every step, since next() lets the trainer get only two ahead
        torch.cuda._sleep(STALL_CYCLES // 16)

    steps(loader := load(Ramp()), stall)
    without_it = mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None)
    require_safeguard(lambda: steps(loader, stall), without_it)


def steps_wait_for_late_copies(load: Load) -> None:
    loader, side = load(Ramp()), _side_stream(torch.cuda, torch.device("cuda", torch.cuda.current_device()))

    def stall_the_copies(number: int) -> None:
        with torch.cuda.stream(side):
            stall_now_and_then(number)

    steps(loader, stall_the_copies)
    without_it = mock.patch.object(type(side), "wait_event", lambda stream, event: None)
    require_safeguard(lambda: steps(loader, stall_the_copies), without_it)


def device_memory_is_bounded(load: Load) -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    held, taken = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for number, (rows, _) in enumerate(load(Ramp(LARGE_ROW))):
        stall_now_and_then(number)
        ahead = (torch.cuda.memory_allocated() - held) // rows.nbytes - 1
        require(ahead <= 2, f"{ahead} batches were on the device ahead of their turn")
        in_all = (torch.cuda.memory_reserved() - taken) // rows.nbytes
        require(in_all <= 6, f"memory for {in_all} batches was taken")
        require(ahead >= 0, "no device memory was counted, so this check proves nothing")


def a_checkpoint_is_exact(load: Load) -> None:
    first, second = load(Ramp()), load(Ramp())
    batches = iter(first)
    results = [next(batches)[0].clone() for _ in range(10)]
    second.load_state_dict(first.state_dict())
    require_unchanged(results + [rows.clone() for rows, _ in second])


def a_fetch_during_a_capture(load: Load) -> None:
    """Batches are released in the middle of a capture, which a fence would invalidate."""
    require_a_fence()
    batches = iter(loader := load(Ramp()))
    results = [copied(next(batches)[0]) for _ in range(8)]
    held, counter, graph = [next(batches)[0]], copied(torch.zeros(1)), torch.cuda.CUDAGraph()
    results.append(copied(held[0]).clone())
    counter.add_(0)  # loads the kernel before the capture
    with torch.cuda.graph(graph):
        counter.add_(1)
        held.clear()
        try:
            held.append(next(batches)[0])
        except RuntimeError as error:
            require(getattr(loader, "device", None) and "No batch is lost" in str(error), str(error))
        counter.add_(1)
    graph.replay()
    require(counter.item() == 2, "the graph did not replay")
    require_unchanged(results + [copied(rows) for rows in held] + [copied(rows) for rows, _ in batches])


def in_a_forked_child(target: Callable[[], Any]) -> bool:
    def check() -> None:
        try:
            target()
        except NotRun as reason:
            print(f"The next check cannot run: {reason}.", flush=True)
            sys.exit(NOT_RUN)

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    if child.exitcode == NOT_RUN:
        raise NotRun("see above")
    return child.exitcode == 0


def a_child_can_use_cuda_after_a_loader_was_made(load: Load) -> None:
    """Only in a process that has not used CUDA yet."""
    loader = load(Ramp())
    is_right = in_a_forked_child(lambda: require_unchanged([copied(rows) for rows, _ in loader]))
    require(is_right, "the child failed")


def a_second_gpu_leaves_the_first_unused(load: Load) -> None:
    """Only in a process that has not used CUDA yet."""

    def epoch() -> None:
        require_a_second_gpu()
        require_unchanged([rows for rows, _ in load(Ramp(), device="cuda:1")])
        require(not torch._C._cuda_hasPrimaryContext(0), "a context was made on the first GPU")

    require(in_a_forked_child(epoch), "the child failed")


def a_fork_leaves_pinned_batches_alone(load: Load) -> None:
    require_a_fence()
    held = [rows for rows, _ in load(Ramp())]
    require(all(map(in_its_slab, held)), "batches were copied, so this check proves nothing")
    require(in_a_forked_child(lambda: require(held[1].numpy()[0, 0], "changed")), "the child failed")
    for rows in held:
        rows += 1  # after a fork, a write could part a page from the one that is pinned
    require_unchanged([copied(rows).cpu() - 1 for rows in held])


def a_worker_is_replaced_while_cuda_runs(load: Load) -> None:
    with tempfile.TemporaryDirectory() as folder:
        loader = load(Ramp(fuse=Path(folder, "fuse")))
        require_unchanged([copied(rows) for rows, _ in loader])
    require(loader.stats()["restarts"] == 1, "no worker was replaced")


def each_way(checks: list[Any], ways: list[Load], workers: tuple[int, ...] = (0, 2)) -> list[Any]:
    return [(check, way, count) for check in checks for way in ways for count in workers]


def runs_of(group: str) -> list[tuple[Callable[[Load], None], Load, int]]:
    """It asks CUDA nothing, since the group of forks must begin without it."""
    pinned, ours = [plug_in, drop_in], [plug_in, drop_in, on_device]
    like_torch = [
        fields_get_their_own_memory,
        dropping_a_loader_waits_for_nothing,
        a_prefetch_thread_leaves_a_capture_alone,
    ]
    match group:
        case "fence":
            checks = [batches_are_pinned_in_their_slabs, a_warm_loop_unpins_nothing]
            checks += [late_copies_on_the_default_stream, late_copies_on_a_side_stream]
            checks += [late_copies_to_a_second_gpu]
            return each_way(checks, pinned) + each_way(like_torch, [drop_in])
        case "run" | "fallback":
            checks = [batches_are_copied_where_torch_copies_them, torch_guards_late_copies, *like_torch]
            return each_way(checks, [unchanged if group == "run" else fallback])
        case "device":
            checks = [late_steps_keep_their_batches, steps_wait_for_late_copies]
            return each_way([*checks, device_memory_is_bounded, a_checkpoint_is_exact], [on_device])
        case "capture":
            return each_way([a_fetch_during_a_capture], ours)
    return [
        *each_way([a_child_can_use_cuda_after_a_loader_was_made], ours, (2,)),
        *each_way([a_second_gpu_leaves_the_first_unused], [drop_in], (2,)),
        *each_way([a_fork_leaves_pinned_batches_alone], pinned),
        *each_way([a_worker_is_replaced_while_cuda_runs], [drop_in, on_device], (2,)),
    ]
