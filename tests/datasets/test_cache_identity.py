"""A cache gives a dataset its own samples, or says that it cannot tell."""

import copy
import os
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from slabloader.datasets import SharedCache, audit
from slabloader.datasets.equality import are_equal
from tests.datasets.helpers import Logged
from tests.datasets.test_cache import Meta, odd_samples

DEEP_COPIES = [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]


class Record:
    """It has no __eq__."""

    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Computed:
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Split:
    def __init__(self, name="train", length=8):
        self.settings, self.rows = types.SimpleNamespace(names=[name]), list(range(length))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return f"{self.settings.names[0]} {self.rows[index]}"


def tagged(value):
    tensor = torch.ones(2).as_subclass(Meta)
    tensor.note = value
    return tensor


def cyclic(value):
    record = Record(None)
    record.value = [record, value]
    return record


def filled(dataset, **options):
    return SharedCache(dataset, **options).fill(0, progress=False)


def generator_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


@pytest.mark.parametrize(
    "make",
    [
        Record,
        cyclic,
        tagged,
        lambda value: {"a": [(np.full(9000, value), float("nan"))]},
        lambda value: np.array([Record(value)]),
        lambda value: np.array([(value, 0.5)], np.dtype("u1, f8", align=True)),
        lambda value: np.ma.array([1, 2], mask=[0, value]),
        lambda value: torch.tensor([0, value]).to_sparse(),
        lambda value: torch.full((2,), value, dtype=torch.bfloat16),
        lambda value: torch.tensor([float("nan"), value], requires_grad=True),
        lambda value: [np.float32, np.float64][value](1),
        lambda value: {value: 1},
        lambda value: [0] * value,
    ],
)
def test_samples_are_compared_by_their_data(make):
    for rounding in (False, True):
        assert are_equal(make(0), make(0), but_for_rounding=rounding)
        assert not are_equal(make(0), make(1), but_for_rounding=rounding)


def test_ranks_with_equal_samples_share_in_silence_whatever_their_attributes(key, caplog):
    datasets = [Computed(each.__getitem__, len(each)) for each in (list(odd_samples()), list(odd_samples()))]
    datasets[1].rank = 1
    first, second = (filled(dataset, key=key) for dataset in datasets)
    assert len(list(second)) == first.stats()["cached"] and not caplog.records


def test_a_different_dataset_is_refused(key, tmp_path):
    log = tmp_path / "log"
    cache = SharedCache(Logged(log), key=key)
    early = SharedCache(Logged(log, shift=1), key=key)
    cache[3]
    for other, message in [
        (Logged(log, length=41), "has 40 samples, and this one 41"),
        (list(range(40)), "is not a list"),
        (Logged(log, shift=1), "sample 3 is not the same"),
    ]:
        with pytest.raises(ValueError, match=f"{key}.* different dataset.*{message}"):
            SharedCache(other, key=key)
    for use in (lambda: early[3], lambda: early[4], early.fill):
        with pytest.raises(ValueError, match="sample 3 is not the same"):
            use()
    assert cache.stats()["cached"] == 1


def test_one_that_seeds_the_global_generator_for_each_sample_is_refused_too(key):
    def seeded(offset):
        return Computed(lambda index: Record(random.seed(index + offset) or random.random()))

    with filled(seeded(0), key=key), pytest.raises(ValueError, match="sample 7 is not the same"):
        SharedCache(seeded(1), key=key)


def test_what_a_worker_finds_to_differ_is_refused_everywhere(key):
    other = SharedCache(Computed(lambda index: -1 if index == 37 else index, 40), key=key)
    with SharedCache(Computed(abs, 40), key=key) as first:
        assert first[0] == other[0] == 0
        first.fill(0, progress=False)
        batches = iter(DataLoader(other, None, sampler=[37], num_workers=1))
        with pytest.raises(ValueError, match="sample 37 is not the same"):
            next(batches)
        batches._shutdown_workers()
        with pytest.raises(ValueError, match="sample 37 is not the same"):
            other[0]


def test_a_pickle_is_refused_if_its_key_has_gone_to_another_dataset(key):
    saved = pickle.dumps(SharedCache(Split(), key=key))
    for other in (Split("val"), Split(length=3)):
        with filled(other, key=key), pytest.raises(ValueError, match="different dataset"):
            pickle.loads(saved)[5]


def test_a_survey_outlasts_workers_and_what_it_leaves_out_is_no_warning(key, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(audit, "_now_ms", lambda: 1)
    caplog.set_level("INFO", "slabloader.cache")
    dataset = Logged(tmp_path / "second", length=100)
    with filled(Logged(tmp_path / "first", length=100), key=key):
        second = SharedCache(dataset, key=key)
        assert len(list(second)) == 100
        loads = dataset.loads()
        assert sum(DataLoader(second, 50, num_workers=1, collate_fn=len)) == 100
    assert dataset.loads() == loads and len(loads) <= 65
    assert [record.levelname for record in caplog.records] == ["INFO"]


class HoldsGenerators:
    def __init__(self, seed):
        self.steps = [types.SimpleNamespace(generator=np.random.RandomState(seed))]

    def __call__(self, index):
        return self.steps[0].generator.rand() < 1e-9


RANDOM = {
    "python": lambda: lambda index: random.random() < 1e-9,
    "numpy": lambda: lambda index: np.random.rand() < 1e-9,
    "torch": lambda: lambda index: torch.rand(()).item() < 1e-9,
    "held": lambda: HoldsGenerators(0),
    "entropy": lambda: lambda index: os.urandom(1)[0] < 32 and os.urandom(8),
    "torch's seed": lambda: lambda index: torch.initial_seed() + 2,
}


@pytest.mark.parametrize("source", RANDOM)
def test_a_random_dataset_keeps_running_with_a_warning_and_its_generators_untouched(source, key, caplog):
    """The first rank has cached an outcome that the second will hardly ever see."""
    with filled(Computed(lambda index: True), key=key):
        dataset = Computed(RANDOM[source]())
        before = copy.deepcopy((generator_states(), getattr(dataset.function, "steps", None)))
        assert list(SharedCache(dataset, key=key)) == [True] * 8
    assert are_equal(before, (generator_states(), getattr(dataset.function, "steps", None)))
    assert ["cannot tell" in message and "is random" in message for message in caplog.messages] == [True]


def test_a_dataset_that_is_random_by_its_workers_seed_keeps_running(key):
    second = SharedCache(Computed(lambda index: get_worker_info().seed), key=key)
    with filled(Computed(lambda index: -1), key=key):
        collate = lambda sample: (sample, get_worker_info().seed - torch.initial_seed())  # noqa: E731
        assert list(DataLoader(second, None, num_workers=1, collate_fn=collate)) == [(-1, 0)] * 8


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda index: np.float32([1, 1e-7]), "rounding"), (lambda index: 1 / 0, "could not be loaded")],
)
def test_other_doubts_are_said(function, reason, key, caplog):
    with filled(Computed(lambda index: np.float32([1, 0])), key=key):
        assert [row.tolist() for row in SharedCache(Computed(function), key=key)] == [[1, 0]] * 8
    assert [reason in message for message in caplog.messages] == [True]


def rename(cache):
    cache.dataset.settings.names[0] = "val"


def shorten(cache):
    del cache.dataset.rows[:3]


def edit_one(cache):
    cache.dataset.rows[-1] = -1


def replace(cache):
    cache.dataset = Split("val", 5)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("cached_before", [0, 1, 8])
@pytest.mark.parametrize(
    ("duplicate", "change"),
    [
        (DEEP_COPIES[1], rename),
        (copy.copy, replace),
        *((copy.deepcopy, it) for it in (rename, shorten, edit_one)),
    ],
)
def test_a_copy_that_is_changed_gets_a_cache_of_its_own(duplicate, change, cached_before, keyed, key, caplog):
    train = SharedCache(Split(), key=key if keyed else None)
    for index in range(cached_before):
        train[index]
    change(val := duplicate(train))
    assert list(val) == list(val.dataset) != list(Split())
    assert train.stats()["cached"] == cached_before
    assert list(train) == list(Split())
    assert val.fill(0, progress=False).stats()["cached"] == len(val) == len(val.dataset)
    assert not caplog.records


def test_a_changed_copy_takes_nothing_on_trust(caplog):
    val = copy.deepcopy(filled(Split(length=100)))
    edit_one(val)
    assert list(val) == list(val.dataset) and not caplog.records


def test_a_copy_of_a_random_dataset_does_not_read_the_originals_samples():
    train = filled(Computed(lambda index: ("train", random.random())))
    val = copy.deepcopy(train)
    val.dataset.function = lambda index: ("val", random.random())
    assert {name for name, _ in val} == {"val"}


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_the_workers_of_a_changed_copy_share_its_cache(method):
    train = SharedCache(Split())
    train[0]
    rename(val := copy.deepcopy(train))
    assert list(DataLoader(val, None, num_workers=1, multiprocessing_context=method)) == list(Split("val"))
    assert (val.stats()["cached"], train.stats()["cached"]) == (8, 1)
    assert list(train) == list(Split())


@pytest.mark.parametrize("keyed", [False, True])
def test_a_dataset_that_is_changed_after_use_loads_uncached_until_it_is_changed_back(keyed, key, caplog):
    inner = Split()
    cache = SharedCache(Subset(inner, range(8)), key=key if keyed else None)
    cache[0]
    for name in ["val", "train"] * 2:
        inner.settings.names[0] = name
        assert list(cache) == list(Split(name))
        assert name == "val" or cache.stats()["cached"] == 8
    assert sum("no longer the one that was cached" in message for message in caplog.messages) == 1


def test_a_change_before_the_first_use_or_by_a_load_costs_nothing(tmp_path, caplog):
    dataset = Logged(tmp_path / "log")
    cache = SharedCache(dataset)
    dataset.before_load = lambda index: setattr(dataset, "last", [index])
    assert len([*cache, *cache]) == 80
    assert dataset.loads() == list(range(40)) and not caplog.records


def test_a_change_that_no_attribute_shows_is_found_by_a_routine_check(caplog, monkeypatch):
    values = np.zeros(8)
    cache = filled(Computed(values.__getitem__))
    values += 1
    later = audit._now_ms() + 60_000
    monkeypatch.setattr(audit, "_now_ms", lambda: later)
    assert list(cache) == [1] * 8
    assert "Recent reads may have given its old samples" in caplog.text


def test_a_dataset_may_read_the_cache_while_it_is_compared(key, caplog):
    def mixing():
        caches.append(SharedCache(Computed(lambda index: index and caches[-1][index - 1] + 1), key=key))

    caches = []
    mixing()
    mixing()
    caches[0].dataset.function(7)
    assert list(caches[0]) == list(caches[1]) == list(range(8)) and not caplog.records


def test_a_sample_is_stored_as_it_was_loaded_though_a_comparison_reuses_its_buffer(key):
    def reusing(index):
        if index == 1:
            first[0]  # the other rank caches its first sample while this one loads
        buffer[:] = index
        return buffer

    buffer = np.zeros(5000)
    first = SharedCache(Computed(lambda index: np.full(5000, float(index))), key=key)
    assert SharedCache(Computed(reusing), key=key)[1][0] == first[1][0] == 1


def test_a_changed_dataset_stores_nothing_among_the_samples_that_appear_while_it_loads(key):
    first, second = SharedCache(Computed(abs), key=key), SharedCache(Computed(abs), key=key)
    second.dataset.function = lambda index: first[0] - 1
    assert second[1] == -1
    second.dataset.function = lambda index: pytest.fail("fill() has nothing to do") if index else -1
    assert second.fill(0, progress=False).stats()["cached"] == 1
    assert list(first) == list(range(8))


def test_a_dataset_of_another_length_gets_a_new_cache(caplog):
    cache = filled(Split())
    shorten(cache)
    assert list(cache) == list(cache.dataset) and cache.stats()["cached"] == 5 and not caplog.records


def test_attributes_that_are_set_all_the_time_do_not_undo_the_cache(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(audit, "_now_ms", lambda: 1)
    monkeypatch.setattr(audit, "_LEAST_COST_MS", audit._BURST_MS // 12)
    dataset = Logged(tmp_path / "log", length=1)
    cache = SharedCache(dataset)
    for dataset.step in range(200):
        cache[0]
    assert len(dataset.loads()) <= 14 and not caplog.records


def test_each_epochs_workers_do_not_compare_the_first_sample_again(key, tmp_path):
    dataset = Logged(tmp_path / "second")
    second = SharedCache(dataset, key=key)
    with SharedCache(Logged(tmp_path / "first"), key=key) as first:
        first[0]
        for index in (1, 2):
            assert len(list(DataLoader(second, None, sampler=[index], num_workers=1, collate_fn=len))) == 1
    assert dataset.loads() == [0, 1, 2]


def test_a_worker_that_is_not_forked_learns_of_a_change_that_no_read_has_seen():
    rename(cache := filled(Split()))
    loader = DataLoader(cache, None, sampler=[2], num_workers=1, multiprocessing_context="forkserver")
    assert list(loader) == ["val 2"]
