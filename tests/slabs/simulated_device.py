"""Puts a simulated GPU behind torch.cuda's own names: streams that can stall, and a caching allocator.

A stream runs each piece of work at once, unless it has stalled or waits for one that has. Then nothing runs
until the host waits for it. A tensor "on the device" is a CPU tensor over one of the allocator's blocks.
"""

import collections
import contextlib
import ctypes
import types
import weakref

import numpy as np
import torch

from tests.slabs.simulated_gpu import SimulatedGpu

_TO, _CLONE = torch.Tensor.to, torch.Tensor.clone


class Event:
    def __init__(self, blocking=False):
        self.stream, self.position = None, 0

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.stream.run_to(self.position)


class Stream:
    def __init__(self, gpu):
        self.queue, self.done, self.free_blocks = collections.deque(), 0, []
        self.device, self._gpu = torch.device("cuda", 0), gpu
        gpu.streams.append(self)

    def submit(self, work, must_wait=False):
        self._gpu._called("a stream")
        is_idle = not self.queue
        self.queue.append(work)
        if is_idle and not must_wait:
            self.synchronize()

    def stall(self):
        self.submit(lambda: None, must_wait=True)

    def run_to(self, position):
        while self.done < position:
            self.queue.popleft()()
            self.done += 1

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.position = self, self.done + len(self.queue)
        return event

    def wait_event(self, event):
        self.submit(event.synchronize, must_wait=not event.query())

    def query(self):
        return not self.queue

    def synchronize(self):
        self.record_event().synchronize()


class Block:
    """As in torch, a freed block is reused at once on its own stream, unless other streams were recorded."""

    def __init__(self, size, stream):
        self.memory, self.stream, self.other_streams, self.events = (
            np.empty(size, np.uint8),
            stream,
            set(),
            [],
        )

    def free(self):
        self.events, self.other_streams = [each.record_event() for each in self.other_streams], set()
        self.stream.free_blocks.append(self)


class SimulatedDevice(SimulatedGpu):
    def __init__(self):
        super().__init__()
        self.streams, self.blocks, self._by_address = [], [], {}
        self.current = self.default = Stream(self)
        self.copies = []  # the stream of each copy to the device
        self.copies_are_late = False
        self.blocks_allowed = 10_000

    def install(self, monkeypatch):
        super().install(monkeypatch)
        names = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "Event": Event,
            "Stream": lambda device=None: Stream(self),
            "stream": self._stream,
            "set_stream": lambda stream: setattr(self, "current", stream),
            "device": contextlib.nullcontext,
            "current_stream": lambda device=None: self.current,
            "default_stream": lambda: self.default,
            "synchronize": self.synchronize,
            "_sleep": lambda cycles: self.current.stall(),
            "CUDAGraph": lambda: types.SimpleNamespace(replay=lambda: None),
            "graph": self._graph,
            "empty_cache": lambda: None,
            "memory_allocated": lambda: sum(block.memory.size for block in self._blocks_in_use()),
            "memory_reserved": lambda: sum(block.memory.size for block in self.blocks),
        }
        for name, value in names.items():
            monkeypatch.setattr(torch.cuda, name, value)
        for name in ("to", "clone", "cpu", "record_stream", "is_pinned"):
            method = getattr(self, name)
            monkeypatch.setattr(torch.Tensor, name, lambda *a, method=method, **k: method(*a, **k))

    def block_of(self, tensor):
        return self._by_address.get(tensor.data_ptr())

    def batches_on_the_device(self, nbytes):
        return sum(block.memory.size == nbytes for block in self._blocks_in_use())

    def _blocks_in_use(self):
        return set(self.blocks).difference(*(stream.free_blocks for stream in self.streams))

    # torch.cuda

    @contextlib.contextmanager
    def _stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def _graph(self, graph, capture_error_mode="global"):
        self.synchronize()
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()

    # torch.Tensor

    def to(self, tensor, *arguments, **options):
        device = options.get("device", arguments[0] if arguments else None)
        if not isinstance(device, str | torch.device) or torch.device(device).type != "cuda":
            return _TO(tensor, *arguments, **options)
        if self.block_of(tensor):
            return tensor
        self.copies.append(self.current)
        source = tensor.detach().as_subclass(torch.Tensor).contiguous()
        target, address, size = self._empty_like(source), source.data_ptr(), source.nbytes
        destination, in_a_slab = target.data_ptr(), self.in_registered_slab(source)
        kept = None if in_a_slab else source  # CUDA keeps only an address, and torch guards its own memory

        def copy(kept=kept):
            assert not in_a_slab or self._covers(address, size), "a slab was unregistered under a copy"
            ctypes.memmove(destination, address, size)

        self.current.submit(copy, must_wait=self.copies_are_late)
        if not (options.get("non_blocking") and self.is_pinned(source)):
            self.current.synchronize()
        return target.as_subclass(type(tensor)) if type(tensor) is not torch.nn.Parameter else target

    def clone(self, tensor, **options):
        """Stands for a training step, which reads its batch when its stream gets to it."""
        if not self.block_of(tensor):
            return _CLONE(tensor, **options)
        result, address = torch.empty_like(tensor), tensor.data_ptr()
        self.current.submit(lambda: ctypes.memmove(result.data_ptr(), address, result.nbytes))
        return result

    def cpu(self, tensor):
        self.current.synchronize()
        return _CLONE(tensor)

    def record_stream(self, tensor, stream):
        self.block_of(tensor).other_streams.add(stream)

    def _empty_like(self, tensor):
        free = self.current.free_blocks
        fits = [
            each for each in free if each.memory.size == tensor.nbytes and all(map(Event.query, each.events))
        ]
        if fits:
            free.remove(block := fits[-1])
        elif len(self.blocks) >= self.blocks_allowed:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        else:
            self.blocks.append(block := Block(tensor.nbytes, self.current))
            block.memory[:], self._by_address[block.memory.ctypes.data] = 0xFF, block
        weakref.finalize(view := block.memory[:], block.free)
        return torch.from_numpy(view).view(tensor.dtype).view(tensor.shape)

    # The seam

    def fence(self):
        self._called("fence")
        return [stream.record_event() for stream in self.streams]

    def has_passed(self, fence, wait):
        self._called("has_passed")
        for event in fence if wait else ():
            event.synchronize()
        return all(event.query() for event in fence)
