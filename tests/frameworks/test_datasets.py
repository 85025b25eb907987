"""Hugging Face `datasets`."""

import collections
import contextlib
import io
import itertools
import json
import os
import signal

import pytest
import torch

from slabloader import Collator, DataLoader
from tests.frameworks.data import seed_all
from tests.frameworks.ranks import in_ranks

TorchLoader = torch.utils.data.DataLoader
ROWS = 22


def table(datasets):
    return datasets.Dataset.from_dict({"id": range(ROWS), "text": [f"row {row}" for row in range(ROWS)]})


def add_noise(row):
    return {"noise": torch.rand(()).item()}


def stream(datasets, note=add_noise):
    return table(datasets).to_iterable_dataset(num_shards=4).map(note)


def plain(batch):
    return {name: values if isinstance(values, list) else values.tolist() for name, values in batch.items()}


def epochs(loader, first=0, last=3):
    for epoch in range(first, last):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        yield from map(plain, loader)


@pytest.mark.parametrize("workers", [0, 2])
@in_ranks(1)
def test_a_table_equals_torchs_and_resumes(datasets, workers):
    for dataset in (table(datasets).with_format("torch"), *([] if workers else [table(datasets)])):
        assert dataset.__getitems__

        def make(kind, seed=0, dataset=dataset, **arguments):
            seed_all(seed)
            return kind(dataset, batch_size=4, shuffle=True, num_workers=workers, **arguments)

        expected = list(epochs(make(TorchLoader), last=2))
        assert list(epochs(make(TorchLoader, collate_fn=Collator()), last=2)) == expected
        loader = make(DataLoader)
        found, states = zip(*((batch, loader.state_dict()) for batch in epochs(loader, last=2)), strict=True)
        assert list(found) == expected
        resumed = make(DataLoader, seed=9)
        resumed.load_state_dict(states[1])
        assert list(epochs(resumed, last=2)) == expected[2:]


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@in_ranks(1)
def test_a_stream_resumes_through_its_own_state(datasets, arguments, caplog, tmp_path):
    def note(row):
        with open(tmp_path / "read", "a") as file:
            print(row["id"], file=file)
        return add_noise(row)

    def make(kind, seed=0):
        seed_all(seed)
        return kind(stream(datasets, note), batch_size=4, **arguments)

    expected, loader, states = list(epochs(make(TorchLoader))), make(DataLoader), []
    for batch, wanted in zip(epochs(loader), expected, strict=True):
        assert batch == wanted
        torch.save(loader.state_dict(), stored := io.BytesIO())
        states.append(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    length = len(expected) // 3
    for done in (1, 3, length, length + 2):
        resumed, epoch = make(DataLoader, seed=9), (done - 1) // length
        resumed.load_state_dict(states[done - 1])
        (tmp_path / "read").write_text("")
        rest = list(epochs(resumed, epoch, epoch + 1))
        read = sorted(map(int, (tmp_path / "read").read_text().split()))
        assert [*rest, *epochs(resumed, epoch + 1)] == expected[done:], done
        assert read == sorted(row for batch in rest for row in batch["id"])
    assert not caplog.records


@in_ranks(1)
def test_a_stream_is_replayed_after_its_worker_is_killed(datasets, tmp_path, caplog):
    trainer, armed = os.getpid(), tmp_path / "armed"

    def note(row):
        if row["id"] == 14 and os.getpid() != trainer and armed.exists():
            armed.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return add_noise(row)

    def make(kind):
        seed_all(0)
        return kind(stream(datasets, note), batch_size=2, num_workers=2, persistent_workers=True)

    expected = list(epochs(make(TorchLoader)))
    armed.touch()
    with make(DataLoader) as loader:
        assert list(epochs(loader)) == expected
        assert loader.stats()["restarts"] == 1
    assert "SIGKILL" in caplog.text


def killer(armed):
    """A step of a stream that kills its worker, at its twelfth row, if it can remove the file."""
    trainer, counts = os.getpid(), collections.Counter()

    def step(row):
        counts[os.getpid()] += 1
        if os.getpid() != trainer and counts[os.getpid()] == 12:
            with contextlib.suppress(FileNotFoundError):
                armed.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return row

    return step


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@in_ranks(1)
def test_a_shuffled_stream_loses_no_row(datasets, arguments, tmp_path, caplog):
    armed = tmp_path / "armed"

    def make(kind, seed=0):
        seed_all(seed)
        rows = datasets.Dataset.from_dict({"id": range(64)}).to_iterable_dataset(num_shards=8)
        shuffled = rows.shuffle(seed=1, buffer_size=10, max_buffer_input_shards=2)
        return kind(shuffled.map(add_noise).map(killer(armed)), batch_size=4, **arguments)

    expected, loader = list(epochs(make(TorchLoader), last=2)), make(DataLoader)
    armed.touch()
    found, states = zip(*((batch, loader.state_dict()) for batch in epochs(loader, last=2)), strict=True)
    assert (list(found), loader.stats()["restarts"]) == (expected, bool(arguments))
    caplog.clear()
    for done in (5, 16, 19):
        resumed = make(DataLoader, seed=9)
        resumed.load_state_dict(json.loads(json.dumps(states[done - 1])))
        assert list(epochs(resumed, (done - 1) // 16, 2)) == expected[done:], done
    assert not caplog.records


@in_ranks(1)
def test_a_shuffled_stream_under_a_memory_limit_and_by_its_state(datasets, caplog):
    def make(**options):
        return DataLoader(stream(datasets, dict).shuffle(seed=1, buffer_size=8), 2, num_workers=1, **options)

    loader = make(worker_memory_limit="1 B")
    assert list(map(plain, loader)) == list(map(plain, make()))
    assert loader.stats()["restarts"] and "only when its stream ends" in caplog.text
    next(iter(loader := make(stream_resume="state")))
    loader.load_state_dict(loader.state_dict())
    list(loader)
    assert 'stream_resume="state" loses rows' in caplog.text


class Mixture(torch.utils.data.IterableDataset):
    """Every fifth row is from the second stream. Both are made on first use, and read twice in each epoch."""

    def __init__(self, make):
        self.make, self.streams, self.loaded, self.count = make, {}, None, 0

    def __iter__(self):
        self.streams = self.streams or {"often": self.make(0, 16), "rare": self.make(100, 4)}
        states, self.count = self.loaded or ({}, 0)
        self.loaded = None
        for name, state in states.items():
            self.streams[name].load_state_dict(state)
        rows = {name: itertools.chain(each, each) for name, each in self.streams.items()}
        while self.count < 40:
            self.count += 1
            yield next(rows["often" if self.count % 5 else "rare"])

    def state_dict(self):
        return {name: each.state_dict() for name, each in self.streams.items()}, self.count

    def load_state_dict(self, state):
        self.loaded = state


@in_ranks(1)
def test_streams_inside_the_users_own_go_on_and_then_start_over(datasets, caplog):
    def make():
        def rows(first, count):
            return datasets.Dataset.from_dict({"id": range(first, first + count)}).to_iterable_dataset()

        return DataLoader(Mixture(rows), 2)

    expected, loader = list(epochs(make(), last=2)), make()
    for done, wanted in enumerate(expected):
        if done == 20:
            assert list(loader) == []
        assert plain(next(iter(loader))) == wanted, done
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert not caplog.records


@in_ranks(1)
def test_a_state_that_datasets_cannot_load_is_passed_over_for_a_replay(datasets):
    def make():
        parts = [datasets.Dataset.from_dict({"id": range(at, at + 12)}) for at in (0, 50)]
        joined = datasets.concatenate_datasets([part.to_iterable_dataset(num_shards=3) for part in parts])
        return DataLoader(joined, 2, num_workers=2)

    loader = make()
    found, states = zip(*((batch, loader.state_dict()) for batch in epochs(loader, 1, 2)), strict=True)
    for done in (3, 9):
        resumed = make()
        resumed.load_state_dict(states[done - 1])
        assert list(epochs(resumed, 1, 2)) == list(found[done:])


@in_ranks(1)
def test_a_peek_does_not_take_over_a_streams_state(datasets):
    loader = DataLoader(stream(datasets, dict), 2)
    iterator = iter(loader)
    next(iterator), next(iterator), next(iter(loader)), next(iterator)
    loader.load_state_dict(loader.state_dict())
    assert [row for batch in loader for row in batch["id"].tolist()] == list(range(6, ROWS))
