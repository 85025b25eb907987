"""device=, against simulated streams whose copies or steps finish late. tools/gpu_check.py uses real ones."""

import collections
import contextlib
import copy
import dataclasses
import pickle
import select
import signal
import threading
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from slabloader import DataLoader
from slabloader.loader.batch_tensors import Tree
from tests.leaks import wait_until
from tests.slabs.helpers import BATCH, BATCH_BYTES, Ramp, drop_in, is_batch
from tests.slabs.test_pinning import Fatal

SETTINGS = {
    "alone": {},
    "workers": {"num_workers": 2},
    "sample seeding": {"num_workers": 2, "seeding": "sample"},
}
each_setting = pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)


def let_the_workers_finish(iterator):
    """Until the next three batches are answered."""
    executor = iterator._executor

    if executor.takes_tasks_ahead:
        wait_until(lambda: len(executor.answered(3)) == min(len(executor._tasks), 3))


def in_order(results, first=0):
    return [is_batch(rows.cpu(), at) for at, rows in enumerate(results, first)]


@each_setting
@pytest.mark.parametrize("late", ["copies", "steps", "both"])
def test_each_step_reads_its_own_batch(device, options, late):
    device.copies_are_late, results = late != "steps", []
    with drop_in(Ramp(30), device="cuda", **options) as loader:
        batches = iter(loader)
        for rows, labels in batches:
            assert device.block_of(rows) and device.block_of(labels)
            if late != "copies":
                device.default.stall()
            results.append(rows.clone())
            del rows, labels
            let_the_workers_finish(batches)
        assert loader.stats()["pinned"]
    assert in_order(results) == [True] * 30
    assert device.default not in device.copies and len(device.copies) == 60
    assert device.staged_bytes == 30 * BATCH * 8  # the labels alone


@pytest.mark.parametrize("options", [*SETTINGS.values(), {"num_workers": 2, "in_order": False}])
def test_two_batches_are_copied_ahead_and_no_more(device, options):
    ahead, seen = [], []
    with drop_in(Ramp(30), device="cuda", **options) as loader:
        batches = iter(loader)
        for rows, _ in batches:
            device.default.stall()  # the trainer never waits for the device by itself
            ahead.append(device.batches_on_the_device(BATCH_BYTES) - 1)
            seen.append(rows.clone())
            let_the_workers_finish(batches)
    assert max(ahead) == (2 if options else 0) and ahead[-1] == 0
    assert sum(block.memory.size == BATCH_BYTES for block in device.blocks) <= 6
    assert sorted(int(rows.cpu()[0, 0]) for rows in seen) == list(range(0, 30 * BATCH, BATCH))


def test_where_slabs_cannot_be_pinned_the_thread_copies_ahead(device):
    device.missing, device.copies_are_late, results = "the driver is old", True, []
    with drop_in(Ramp(30), device="cuda", num_workers=2) as loader:
        batches = iter(loader)
        let_the_workers_finish(batches)
        for rows, _ in batches:
            assert device.batches_on_the_device(BATCH_BYTES) <= 3
            results.append(rows.clone())
            let_the_workers_finish(batches)
    assert in_order(results) == [True] * 30 and len(device.staged_on) == 60
    assert sum(thread is threading.main_thread() for thread, _ in device.staged_on) == 2  # the first batch


def test_fields_that_shared_memory_are_apart_on_the_device(device):
    (batch,) = DataLoader([torch.ones(2)], None, collate_fn=lambda x: {"a": x, "b": [x]}, device="cuda")
    assert batch["a"].data_ptr() != batch["b"][0].data_ptr() and batch["b"][0].cpu().tolist() == [1, 1]


def test_replies_that_have_come_are_copied_ahead(device):
    with drop_in(Ramp(), device="cuda", num_workers=3, prefetch_factor=1) as loader:
        batches = iter(loader)
        for worker in batches._executor._crew.workers:
            assert select.select([worker.channel.fd], [], [], 60)[0]
        held = next(batches)
        assert is_batch(held[0].cpu(), 0) and device.batches_on_the_device(BATCH_BYTES) == 3
        loader.close()
        assert device.batches_on_the_device(BATCH_BYTES) == 1


@each_setting
def test_a_checkpoint_counts_no_batch_that_was_copied_ahead(device, options):
    def make(**where):
        generator = torch.Generator().manual_seed(0)
        return drop_in(Ramp(12), shuffle=True, generator=generator, **options, **where)

    with make() as plain, make(device="cuda") as first, make(device="cuda") as second:
        expected, batches, got = [labels.tolist() for _, labels in plain], iter(first), []
        for _ in range(5):
            let_the_workers_finish(batches)
            got.append(next(batches)[1].cpu().tolist())
        second.load_state_dict(state := first.state_dict())
        plain.load_state_dict(state)
        assert got + [labels.cpu().tolist() for _, labels in second] == expected
        assert [labels.tolist() for _, labels in plain] == expected[5:]


def test_a_discarded_batch_is_not_delivered_from_its_copy(device):
    data = torch.zeros(40, 8192).share_memory_()
    with DataLoader(data, 4, num_workers=2, seeding="sample", device="cuda") as loader:
        batches = iter(loader)
        let_the_workers_finish(batches)
        next(batches)
        data += 1
        loader.discard_prefetched()
        assert [float(rows.cpu().min()) for rows in batches] == [1] * 9


def test_a_worker_dies_among_late_copies(device, tmp_path):
    device.copies_are_late = True
    with drop_in(Fatal(tmp_path / "fuse"), num_workers=2, device="cuda") as loader:
        assert in_order([rows.clone() for rows, _ in loader]) == [True] * 30
        assert loader.stats()["restarts"] == 1


class FailsAt(Ramp):
    def __getitem__(self, index):
        if index == 2 * BATCH:
            raise KeyError(index)
        return super().__getitem__(index)


def test_an_error_comes_in_its_turn(device):
    with drop_in(FailsAt(4), num_workers=2, device="cuda") as loader:
        batches = iter(loader)
        let_the_workers_finish(batches)
        assert in_order([next(batches)[0], next(batches)[0]]) == [True] * 2
        with pytest.raises(KeyError):
            next(batches)
        assert in_order([rows for rows, _ in batches], 3) == [True]


def test_a_full_device_fails_only_the_batch_that_is_due_and_loses_none(device):
    device.blocks_allowed = 2
    with drop_in(Ramp(4), num_workers=2, device="cuda") as loader:
        batches = iter(loader)
        let_the_workers_finish(batches)
        held = next(batches)
        with pytest.raises(torch.OutOfMemoryError):
            next(batches)
        device.blocks_allowed = 100
        assert in_order([held[0], *(rows for rows, _ in batches)]) == [True] * 4


def test_an_interrupt_in_a_copy_loses_no_batch(device, monkeypatch):
    to, calls, results = device.to, iter(range(1000)), []

    def interrupted(*arguments, **options):
        if next(calls) % 5 == 4:
            raise KeyboardInterrupt
        return to(*arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", interrupted)
    with drop_in(Ramp(12), num_workers=2, device="cuda") as loader:
        batches = iter(loader)
        while len(results) < 12:
            with contextlib.suppress(KeyboardInterrupt):
                results.append(next(batches)[0].clone())
            assert device.current is device.default
        assert next(batches, None) is None
    assert in_order(results) == [True] * 12


def test_a_capture_is_refused_and_loses_no_batch(device):
    with drop_in(Ramp(3), device="cuda") as loader:
        batches = iter(loader)
        with torch.cuda.graph(None), pytest.raises(RuntimeError, match="before the capture"):
            next(batches)
        assert in_order([rows for rows, _ in batches]) == [True] * 3


def test_a_pinned_buffer_that_the_dataset_fills_again(device):
    device.copies_are_late, buffer = True, device.pin_copy(torch.zeros(4))
    loader = DataLoader(range(6), None, collate_fn=buffer.fill_, device="cuda")
    assert [float(rows.cpu()[0]) for rows in [rows.clone() for rows in loader]] == list(range(6))


def test_a_batch_copied_during_inference_can_be_trained_on(device):
    with drop_in(Ramp(3), num_workers=2, device="cuda") as loader:
        batches = iter(loader)
        let_the_workers_finish(batches)
        with torch.inference_mode():
            next(batches)
        assert not next(batches)[0].is_inference()


def test_every_epoch_uses_the_same_side_stream(device):
    for _ in range(3):
        collections.deque(drop_in(Ramp(1), device="cuda"), 0)
    assert len(set(device.copies)) == 1


Point = collections.namedtuple("Point", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Subclass(torch.Tensor):
    pass


class MovesInPlace:
    def __init__(self, x):
        self.x, self.stays = x, torch.ones(1)

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device, non_blocking=non_blocking)


class Length:
    def to(self, unit):
        raise ValueError(f"{unit} is no unit")


class Forgetful:
    """As a class that is careful about what it sends between processes."""

    def __init__(self, x):
        self.x = x

    def __getstate__(self):
        return {}


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first + 1, second))


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class MovesItsList:
    def __init__(self, x):
        self.items = [x]

    def to(self, device):
        self.items[0] = self.items[0].to(device)
        return self


CONTAINERS = {
    "own state": (Forgetful, lambda batch: batch.x),
    "wrapper": (Wrapper, lambda batch: batch.inner),
    "tuple with a constructor": (lambda x: Pair(x - 1, 2), lambda batch: batch[0]),
    "its own attributes": (lambda x: Attributes(a=x), lambda batch: batch.a),
    "result of max": (lambda x: torch.return_types.max([x, x]), lambda batch: batch.values),
    "set": (lambda x: {x}, lambda batch: next(iter(batch))),
    "own to, deep": (MovesItsList, lambda batch: batch.items[0]),
    "tuple": (lambda x: (1, ("a", [x])), lambda batch: batch[1][1][0]),
    "named tuple": (lambda x: Point(x, "a"), lambda batch: batch.x),
    "ordered dict": (lambda x: collections.OrderedDict(b=1, a=x), lambda batch: batch["a"]),
    "default dict": (lambda x: collections.defaultdict(lambda: 0, a=x), lambda batch: batch["a"]),
    "user dict": (lambda x: collections.UserDict(a=x), lambda batch: batch["a"]),
    "dotted dict": (lambda x: Dotted(a=x), lambda batch: batch.a),
    "proxy": (lambda x: types.MappingProxyType({"a": x}), lambda batch: batch["a"]),
    "deque": (lambda x: collections.deque([x], 3), lambda batch: batch[0]),
    "dataclass": (lambda x: Record(Record(x)), lambda batch: batch.x.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x, length=Length()), lambda batch: batch.x),
    "subclass": (lambda x: x.as_subclass(Subclass), lambda batch: batch),
    "own to": (MovesInPlace, lambda batch: batch.x),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("name", ["cuda", "meta"])
def test_containers_keep_their_types_and_the_dataset_keeps_its_own(device, name, wrap, unwrap):
    given = wrap(torch.arange(3.0))
    (batch,) = DataLoader([given], None, collate_fn=lambda sample: sample, device=name)
    assert type(batch) is type(given) and type(unwrap(batch)) is type(unwrap(given))
    if name == "cuda":
        assert device.block_of(unwrap(batch)) and unwrap(batch).cpu().tolist() == [0, 1, 2]
    assert unwrap(batch).is_meta == (name == "meta")
    assert unwrap(given).is_cpu and not device.block_of(unwrap(given))


def test_what_must_stay_on_the_cpu_does():
    given = [pack_sequence([torch.ones(2)]), MovesInPlace(torch.ones(1)), np.ones(2), torch.nn.Linear(1, 1)]
    ((packed, own, array, model),) = DataLoader([given], None, collate_fn=list, device="meta")
    assert packed.data.is_meta and packed.batch_sizes.is_cpu and own.x.is_meta and own.stays.is_cpu
    assert array is given[2] and model is given[3] and model.weight.is_cpu


def test_a_dataset_that_a_sample_names_is_not_searched():
    dataset = torch.utils.data.TensorDataset(torch.ones(2))
    (batch,) = DataLoader([0], None, collate_fn=lambda _: [torch.ones(1), dataset], device="meta")
    assert batch[0].is_meta and batch[1] is dataset and dataset.tensors[0].is_cpu


def test_a_container_that_cannot_be_copied_is_named():
    with pytest.raises(TypeError, match="device= cannot move the tensors inside a dict_values"):
        list(DataLoader([0], None, collate_fn=lambda _: {"a": torch.ones(1)}.values(), device="meta"))


def test_an_expanded_tensor(device):
    (batch,) = DataLoader([0], None, collate_fn=lambda _: torch.arange(2.0).expand(3, 2), device="cuda")
    assert batch.cpu().tolist() == [[0, 1]] * 3


def test_no_signal_handler_runs_on_the_side_stream(device, monkeypatch):
    to, streams = device.to, []

    def signalled(*arguments, **options):
        signal.raise_signal(signal.SIGUSR1)
        return to(*arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", signalled)
    before = signal.signal(signal.SIGUSR1, lambda *_: streams.append(device.current))
    try:
        assert in_order([rows for rows, _ in drop_in(Ramp(2), device="cuda")]) == [True] * 2
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert set(streams) == {device.default}


def test_cycles_and_repeats_survive():
    tensor, names, boxed = torch.ones(1), ["a"], np.empty(1, object)
    batch = {"a": tensor, "b": [tensor], "names": names, "boxed": boxed}
    batch["self"], boxed[0] = batch, tensor
    moved = Tree(batch).with_leaves([tensor + 1])
    assert moved["self"] is moved and moved["a"] is moved["b"][0] is moved["boxed"][0]
    assert moved["names"] is names and moved["a"] == 2 and batch["a"] == 1


@pytest.mark.parametrize("name", ["cuda:0", " CUDA ", 0, "0", torch.device("cuda")])
def test_a_device_as_people_type_it(device, name):
    ((rows, _),) = drop_in(Ramp(1), device=name)
    assert device.block_of(rows)


@pytest.mark.parametrize("name", ["cpu", torch.device("cpu"), "cpu:0"])
def test_the_cpu_changes_nothing(name):
    loader = drop_in(Ramp(2), device=name)
    assert in_order(rows for rows, _ in loader) == [True] * 2 and not loader.stats()["pinned"]


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "", -1, 1.5, True, ["cuda"]])
def test_an_unknown_device_is_refused_at_iter(name):
    loader, before = drop_in(Ramp(), shuffle=True, num_workers=1, device=name), torch.get_rng_state()
    with pytest.raises(ValueError, match='Use a name such as "cuda"'):
        iter(loader)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has an accelerator")
@pytest.mark.parametrize("name", ["cuda", "cuda:1", 0, "mps", "xpu", "xla"])
def test_an_absent_device_is_refused_at_iter(name):
    loader = drop_in(Ramp(), num_workers=1, device=name)
    with pytest.raises(RuntimeError, match=f"device={name!r} is not available: torch .* finds no"):
        iter(loader)


@pytest.mark.parametrize("name", ["cuda:1", "cuda:128", "cuda:255", "cuda:256"])
def test_a_device_past_the_last_is_refused(device, name):
    with pytest.raises(RuntimeError, match="the last of which is cuda:0"):
        iter(drop_in(Ramp(), device=name))


def test_copies_of_a_loader_keep_its_device():
    loader = DataLoader(range(2), device="meta")
    for each in (copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert each.device == "meta" and next(iter(each)).is_meta


def test_a_subclass_may_have_a_device_of_its_own():
    class Before(DataLoader):
        def __init__(self):
            self.device = "meta"
            super().__init__(range(2))

    class ReadOnly(DataLoader):
        device = property(lambda self: "meta")

    for loader in (Before(), ReadOnly(range(2))):
        assert loader.device == "meta" and next(iter(loader)).is_cpu
    assert not hasattr(DataLoader(range(2)), "device")
