"""A cache belongs to its dataset's contents: it gives that dataset's samples, and loads each only once."""

import copy
import logging
import multiprocessing
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from slabloader import DataLoader, SharedCache
from tests.datasets.helpers import memory_files
from tests.datasets.test_cache_draws import Computed

COUNT = 12
TorchLoader = torch.utils.data.DataLoader
EACH_LOADER = pytest.mark.parametrize("kind", [DataLoader, TorchLoader], ids=["ours", "torch's"])


class Labelled:
    """Each load leaves a byte in the log, whichever process makes it."""

    def __init__(self, log, labels=None):
        self.log, self.labels = log, list(range(COUNT)) if labels is None else labels
        log.touch()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        with self.log.open("a") as log:
            log.write(".")
        return self.label(index)

    def label(self, index):
        return int(self.labels[index])

    def loads(self):
        return self.log.stat().st_size


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def costly(monkeypatch):
    """Each digest seems to take a second, as a large dataset's does. The list gains two items for each."""
    readings = []
    monkeypatch.setattr(time, "thread_time", lambda: readings.append(0) or float(len(readings)))
    return readings


def epoch(loader):
    return torch.cat(list(loader)).tolist()


@EACH_LOADER
@pytest.mark.parametrize(("workers", "labels"), [(0, list), (0, torch.tensor), (1, np.array)])
def test_a_label_that_is_edited_in_place_comes_in_the_next_epoch(kind, workers, labels, log, costly):
    """No length is asked of the cache, and no epoch is a full pass."""
    dataset = Labelled(log, labels(range(COUNT)))
    cache, chosen = SharedCache(dataset), [3, 4]
    loader = kind(Subset(cache, chosen), num_workers=workers)
    assert epoch(loader) == epoch(loader) == [3, 4] and dataset.loads() == 2
    dataset.labels[3] = -1
    assert epoch(loader) == epoch(loader) == [-1, 4]
    loads = dataset.loads()
    assert epoch(loader) == [-1, 4] and dataset.loads() == loads
    assert len(memory_files()) == 1


@EACH_LOADER
def test_persistent_workers_see_shared_labels_change(kind, log, costly):
    dataset = Labelled(log, torch.arange(COUNT).share_memory_())
    loader = kind(SharedCache(dataset), 3, num_workers=2, persistent_workers=True)
    epoch(loader)
    dataset.labels += 1
    assert epoch(loader) == epoch(loader) == dataset.labels.tolist() and dataset.loads() == 2 * COUNT


def test_a_worker_that_is_not_forked_joins_the_changed_datasets_cache(log, costly):
    cache = SharedCache(dataset := Labelled(log)).fill(0, progress=False)
    dataset.labels[0] = -1
    assert epoch(TorchLoader(cache, 4, num_workers=1, multiprocessing_context="forkserver")) == dataset.labels
    assert cache.stats()["cached"] == COUNT


def test_outside_a_loader_each_full_pass_sees_a_change(log, costly, caplog):
    cache = SharedCache(dataset := Labelled(log))
    for dataset.labels[5] in range(4):
        assert [cache[index] for index in range(COUNT)] == dataset.labels
    assert ["dataset.labels changed" in message for message in caplog.messages] == [True]
    dataset.labels.append(99)
    assert (cache[COUNT], len(cache)) == (99, COUNT + 1)


def test_a_look_at_one_sample_sees_a_change(log):
    cache = SharedCache(dataset := Labelled(log))
    for dataset.labels[0] in range(3):
        assert cache[0] == dataset.labels[0]


def test_asking_for_the_length_at_each_step_takes_no_more_digests(log, costly):
    loader = DataLoader(SharedCache(Labelled(log)).fill(0, progress=False), shuffle=True)
    costly.clear()
    assert [len(loader) for _ in range(2) for _ in loader] == [COUNT] * 2 * COUNT
    assert len(costly) == 2 * 2


def test_one_key_for_other_contents_gives_each_its_own_samples(key, log, caplog):
    first = SharedCache(Labelled(log), key=key).fill(0, progress=False)
    others = [Labelled(log, [*range(COUNT - 1), -1]), Labelled(log, [0]), Computed(abs), Computed(str)]
    caches = [SharedCache(other, key=key) for other in others]
    assert [list(cache) for cache in caches] == [[it[at] for at in range(len(it))] for it in others]
    assert list(first) == list(range(COUNT))
    assert ["other contents" in message for message in caplog.messages] == [True] * len(others)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_that_is_changed_gets_a_cache_of_its_own(duplicate, keyed, key, log, caplog):
    train = SharedCache(Labelled(log), key=key if keyed else None).fill(0, progress=False)
    validation, replaced = duplicate(train), copy.copy(train)
    validation.dataset.labels[-1], replaced.dataset = -1, [7]
    assert list(validation) == validation.dataset.labels and list(replaced) == [7]
    assert list(train) == list(range(COUNT)) and train.dataset.loads() == 2 * COUNT and not caplog.records


class Lazy(Labelled):
    """It opens its file on first use in each process."""

    def __init__(self, log, how="file"):
        super().__init__(log)
        self.path, self.how, self.calls, self.generator = log.with_name("data"), how, 0, random.Random()
        if not self.path.exists():
            self.path.write_bytes(bytes(range(COUNT)))

    def label(self, index):
        if self.how == "file":
            self.file = getattr(self, "file", None) or self.path.open("rb", buffering=0)
            return os.pread(self.file.fileno(), 1, index)[0]
        if getattr(self, "pid", None) != os.getpid():
            self.pid, self.table = os.getpid(), np.memmap(self.path, mode="r")
        if self.how == "counting":
            self.calls, self.last = self.calls + 1, index
        return int(self.table[index])

    def __del__(self):
        if hasattr(self, "file"):
            self.file.close()


@pytest.mark.parametrize("how", ["file", "table", "counting"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DataLoader, {}),
        (DataLoader, {"num_workers": 2}),
        (TorchLoader, {"num_workers": 2, "persistent_workers": True}),
    ],
    ids=["no workers", "fresh workers", "torch's persistent workers"],
)
def test_what_loads_do_to_their_dataset_does_not_undo_the_cache(kind, how, options, log, caplog):
    loader = kind(SharedCache(dataset := Lazy(log, how)), 3, **options)
    assert [epoch(loader) for _ in range(3)] == [list(range(COUNT))] * 3
    assert dataset.loads() == COUNT and not caplog.records
    assert not (options and vars(dataset).keys() & {"file", "table"})  # the trainer has opened nothing


class Annotated(Labelled):
    """A load writes into the record that holds its label."""

    def label(self, index):
        record = self.labels[index]
        record["image"] = index
        return record["label"]


@pytest.mark.parametrize("table", [list, lambda records: dict(enumerate(records))], ids=["list", "dict"])
def test_records_that_loads_write_into_still_count(table, log, costly):
    dataset = Annotated(log, table({"label": 0} for _ in range(COUNT)))
    loader = DataLoader(SharedCache(dataset), 3)
    assert epoch(loader) == epoch(loader) == [0] * COUNT
    loads = dataset.loads()
    assert epoch(loader) == [0] * COUNT and dataset.loads() == loads
    dataset.labels[0]["label"] = 1
    assert epoch(loader) == [1] + [0] * (COUNT - 1)


def test_what_was_read_on_first_use_still_counts(log, costly):
    cache = SharedCache(ConcatDataset([dataset := Lazy(log, "counting")]))
    epoch(DataLoader(cache))
    dataset.table = np.zeros(COUNT)
    assert epoch(DataLoader(cache)) == [0] * COUNT


def test_ranks_share_though_their_generators_and_open_files_differ(start, key, log, caplog):
    def rank(pipe):
        pipe.recv()
        (dataset := Lazy(log)).label(0)
        cache = SharedCache(dataset, key=key)
        pipe.send((epoch(TorchLoader(cache)), memory_files()))

    _, pipe = start(rank)
    cache = SharedCache(Lazy(log), key=key).fill(1, progress=False)
    pipe.send("go")
    assert pipe.recv() == (list(range(COUNT)), memory_files())
    assert cache.dataset.loads() == COUNT and not caplog.records


def rewrite(path, data):
    path.write_bytes(data)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # the kernel's clock may not have ticked


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_is_kept_open_and_changes_starts_a_new_cache(workers, log):
    loader = DataLoader(SharedCache(dataset := Lazy(log)), 3, num_workers=workers)
    epoch(loader)
    rewrite(dataset.path, bytes(COUNT))
    assert epoch(loader) == epoch(loader) == [0] * COUNT and dataset.loads() == 2 * COUNT


def test_datasets_that_differ_only_in_their_open_file_do_not_share(key, tmp_path):
    def reading(file):
        return SharedCache(Computed(lambda index: os.pread(file.fileno(), 1, 0), 1), key=key)

    for name in "ab":
        (tmp_path / name).write_text(name)
    with (tmp_path / "a").open() as first, (tmp_path / "b").open() as second:
        assert [cache[0] for cache in (reading(first), reading(second))] == [b"a", b"b"]


def test_a_sample_whose_file_has_changed_is_loaded_again(tmp_path, caplog):
    for index in range(3):
        (tmp_path / str(index)).write_text("old")
    cache = SharedCache(Computed(lambda index: (tmp_path / str(index)).read_text(), 3)).fill(
        1, progress=False
    )
    rewrite(tmp_path / "1", b"new")
    (tmp_path / "2").unlink()
    assert list(cache) == list(cache) == ["old", "new", "old"]
    assert [f"{tmp_path / '1'} has changed" in message for message in caplog.messages] == [True]


def test_a_shared_setting_counts_and_a_shared_counter_does_not():
    def load(index):
        loads.value += 1
        return size.value

    size, loads = multiprocessing.Value("i", 128), multiprocessing.Value("i", 0)
    cache = SharedCache(Computed(load))
    assert list(cache) == list(cache) == [128] * 8 and loads.value == 8
    size.value = 224
    assert list(cache) == [224] * 8


def test_workers_that_change_their_datasets_get_their_own_samples_and_say_so(log):
    def shift(worker):
        get_worker_info().dataset.dataset.labels[0] = -1
        logging.getLogger("slabloader").addHandler(logging.FileHandler(log.with_name("said")))

    cache = SharedCache(Labelled(log)).fill(0, progress=False)
    loader = TorchLoader(cache, sampler=[0], num_workers=1, worker_init_fn=shift)
    assert epoch(loader) == epoch(loader) == [-1] and cache[0] == 0
    assert "differs from the trainer's, in dataset.labels" in log.with_name("said").read_text()


def test_contents_that_cannot_be_read_are_not_cached(log, caplog):
    dataset = Labelled(log)
    for _ in range(5000):
        dataset.nested = [getattr(dataset, "nested", None)]
    cache = SharedCache(dataset).fill(0, progress=False)
    assert list(cache) == list(cache) == dataset.labels and dataset.loads() == 2 * COUNT
    assert ["cannot be read" in message for message in caplog.messages] == [True]
