"""What must hold on a real GPU. Each check gets a function that makes a loader for a dataset.

A check of late work is run a second time with the safeguard taken away, and must then see wrong batches.
Without that, it could pass on a GPU that never fell behind.
"""

import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from slabloader.loader.device import _side_stream
from slabloader.slabs import cuda
from slabloader.slabs.pinning import pinner

from .loaders import BATCHES, Ramp, changed, drop_in, on_device, plug_in

Load = Callable[..., Any]
STALL_CYCLES = 600_000_000  # about a third of a second, in which a loader could rewrite every slab
LARGE_ROW = 1 << 18  # for batches of 16 MiB, since a pool keeps small slabs in any case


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
    for rows, labels in load(Ramp()):
        require(rows.is_pinned() and labels.is_pinned(), "is_pinned() is false")
        require(hasattr(rows.untyped_storage(), "slab_field"), "the batch was copied, not pinned in its slab")


def late_copies(loader: Any, stream: Any) -> None:
    """The stream is current only while work is queued, so that the loader cannot know of it."""

    def epoch() -> list[torch.Tensor]:
        results = []
        for number, (rows, _) in enumerate(loader):
            with torch.cuda.stream(stream):
                stall_now_and_then(number)
                results.append(rows.to(stream.device, non_blocking=True))
        stream.synchronize()
        return results

    # Pinning a slab or taking device memory may wait for the GPU, which would hide a missing fence.
    require(len(list(loader)) == len(epoch()) == BATCHES, "an epoch came short")
    require_safeguard(epoch, mock.patch.object(cuda.driver, "fence", list))


def late_copies_on_the_default_stream(load: Load) -> None:
    late_copies(load(Ramp()), torch.cuda.default_stream())


def late_copies_on_a_side_stream(load: Load) -> None:
    late_copies(load(Ramp()), torch.cuda.Stream())


def late_copies_to_a_second_gpu(load: Load) -> None:
    late_copies(load(Ramp()), torch.cuda.Stream(1))


def a_warm_loop_unpins_nothing(load: Load) -> None:
    with mock.patch.object(cuda.driver, "unregister", wraps=cuda.driver.unregister) as unregister:
        for number, (rows, _) in enumerate(loader := load(Ramp(LARGE_ROW))):
            if number == 0:
                pinner.collect(wait=True)  # the slabs of earlier checks
                unregister.reset_mock()
            stall_now_and_then(number)
            copied(rows)
            if number % 16 == 15:
                torch.cuda.synchronize()
        require(not unregister.call_count, f"{unregister.call_count} slabs were unpinned")
    del loader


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


def a_checkpoint_is_exact(load: Load) -> None:
    first, second = load(Ramp()), load(Ramp())
    batches = iter(first)
    results = [next(batches)[0].clone() for _ in range(10)]
    second.load_state_dict(first.state_dict())
    require_unchanged(results + [rows.clone() for rows, _ in second])


def a_fetch_during_a_capture(load: Load) -> None:
    """Batches are released in the middle of a capture, which a fence would invalidate."""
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
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    return child.exitcode == 0


def a_child_can_use_cuda_after_a_loader_was_made(load: Load) -> None:
    """Only in a process that has not used CUDA yet."""
    loader = load(Ramp())
    is_right = in_a_forked_child(lambda: require_unchanged([copied(rows) for rows, _ in loader]))
    require(is_right, "the child failed")


def a_second_gpu_leaves_the_first_unused(load: Load) -> None:
    """Only in a process that has not used CUDA yet."""

    def epoch() -> None:
        if torch.cuda.device_count() < 2:
            print("With one GPU there is nothing to check in the next line.", flush=True)
            return
        require_unchanged([rows for rows, _ in load(Ramp(), device="cuda:1")])
        require(not torch._C._cuda_hasPrimaryContext(0), "a context was made on the first GPU")

    require(in_a_forked_child(epoch), "the child failed")


def a_fork_leaves_pinned_batches_alone(load: Load) -> None:
    held = [rows for rows, _ in load(Ramp())]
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
    """Only the fence's asks CUDA anything here, since that of forks must begin without it."""
    pinned, ours = [plug_in, drop_in], [plug_in, drop_in, on_device]
    match group:
        case "fence":
            checks = [batches_are_pinned_in_their_slabs, a_warm_loop_unpins_nothing]
            checks += [late_copies_on_the_default_stream, late_copies_on_a_side_stream]
            return each_way(checks + [late_copies_to_a_second_gpu] * (torch.cuda.device_count() > 1), pinned)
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
