"""Saved at any batch, and resumed any number of times, a run equals an unbroken one."""

import contextlib
import io
import itertools
import json
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from slabloader import DataLoader
from tests.collate.helpers import assert_same
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, StatefulSampler, StatefulStream, Stream, Trouble, Troubled
from tests.loader.helpers import (
    MODES,
    as_rank,
    every_mode,
    indices_of,
    logged,
    seed_all,
    seeded,
    with_and_without_workers,
)

EPOCHS = 2


class EagerSampler:
    def __iter__(self):
        return iter(np.random.permutation(14).tolist())


class OwnGenerators:
    def __init__(self):
        self.generator, self.legacy, self.python = (
            np.random.default_rng(0),
            np.random.RandomState(0),
            random.Random(0),
        )

    def __iter__(self):
        return iter(self.generator.permutation(14) + self.legacy.randint(9) + self.python.randrange(9))


def with_a_bad_one(index):
    return None if index in (3, 12) else datasets.augmented(index)


CASES = {
    "own generator": lambda: (Augmented(12), {"shuffle": True, "generator": seeded()}),
    "global generator": lambda: (Augmented(14), {"shuffle": True}),
    "distributed": lambda: (Augmented(28), {"sampler": DistributedSampler(range(28), 2, 1)}),
    "replacement": lambda: (Augmented(), {"sampler": RandomSampler(range(40), True, 14, seeded())}),
    "eager sampler": lambda: (Augmented(), {"sampler": EagerSampler()}),
    "sampler's generators": lambda: (Augmented(), {"sampler": OwnGenerators()}),
    "sampler that rewinds": lambda: (Augmented(), {"sampler": StatefulSampler(True)}),
    "sampler that stays": lambda: (Augmented(), {"sampler": StatefulSampler(False)}),
    "stream that rewinds": lambda: (StatefulStream(10), {}),
    "stream that stays": lambda: (StatefulStream(12, rewinds=False), {}),
    "stream with no state": lambda: (Stream(10), {}),
    "stream that shuffles": lambda: (datasets.ShuffledStream(10), {}),
    "stream that shuffles, stateful": lambda: (datasets.ShuffledStatefulStream(10), {}),
    "stream that counts": lambda: (datasets.CountingStream(10), {}),
    "replace": lambda: (
        Calls(with_a_bad_one, 14),
        {"shuffle": True, "on_error": "replace", "max_bad_fraction": 0.2, "generator": seeded()},
    ),
    "replace, stateful": lambda: (
        Calls(with_a_bad_one, 14),
        {"sampler": StatefulSampler(True), "on_error": "replace", "max_bad_fraction": 0.2},
    ),
}


def cases_and_modes(turn):
    """Each case runs without workers, and with one kind of workers. The other turn gives the other kind."""
    alone, *with_workers = MODES
    pairs = [(case, mode) for at, case in enumerate(CASES) for mode in (alone, with_workers[(at + turn) % 2])]
    values = [pytest.param(CASES[case], MODES[mode], id=f"{case}-{mode}") for case, mode in pairs]
    return pytest.mark.parametrize(("case", "mode"), values)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def begin(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return iter(loader)


@cases_and_modes(0)
def test_resumed_before_and_after_every_batch(case, mode):
    def make():
        dataset, options = case()
        return DataLoader(dataset, 4, **options, **mode)

    def resumed(loader):
        state = through_a_file(loader.state_dict())
        loader.close()
        seed_all(random.getrandbits(16))
        loader = make()
        loader.load_state_dict(state)
        return loader

    seed_all()
    loader = make()
    expected = [list(begin(loader, epoch)) for epoch in range(EPOCHS)]
    seed_all()
    loader, found = make(), []
    for epoch in range(EPOCHS):
        found.append([])
        loader = resumed(loader)
        while (batch := next(begin(loader, epoch), None)) is not None:
            found[-1].append(batch)
            loader = resumed(loader)
    assert_same(found, expected)


@cases_and_modes(1)
def test_resumed_once_and_run_to_the_end(case, mode):
    def make():
        dataset, options = case()
        return DataLoader(dataset, 4, **options, **mode)

    seed_all()
    loader = make()
    list(begin(loader, 0))
    iterator = begin(loader, 1)
    next(iterator)
    state = json.loads(json.dumps(loader.state_dict()))
    expected = [list(iterator), list(begin(loader, 2))]
    seed_all(9)
    loader = make()
    loader.load_state_dict(state)
    assert_same([list(begin(loader, epoch)) for epoch in (1, 2)], expected)


def state_after(loader, batches):
    delivered = list(itertools.islice(loader, batches))
    return delivered, loader.state_dict()


@with_and_without_workers
def test_delivered_samples_are_not_loaded_again(workers, tmp_path):
    delivered, state = state_after(DataLoader(Augmented(), 4, True, num_workers=workers), 6)
    dataset = Troubled(Trouble(tmp_path, indices_of(delivered), datasets.fail))
    loader = DataLoader(dataset, 4, True, num_workers=workers)
    loader.load_state_dict(state)
    assert sorted(indices_of([*delivered, *loader])) == list(range(40))


def test_out_of_order():
    go = multiprocessing.get_context("fork").Event()
    dataset = Calls(lambda index: (index or go.wait()) and index, 12)
    loader = DataLoader(dataset, None, num_workers=2, in_order=False)
    iterator = iter(loader)
    early, state = [next(iterator) for _ in range(5)], loader.state_dict()
    go.set()
    for workers in (2, 0):
        loader = DataLoader(dataset, None, num_workers=workers, in_order=False)
        loader.load_state_dict(state)
        assert sorted([*early, *loader]) == list(range(12))


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 2)])
def test_another_worker_count_keeps_the_order_and_warns(before, after, caplog):
    loader = DataLoader(Augmented(), 4, True, num_workers=before, generator=seeded())
    iterator = iter(loader)
    next(iterator)
    state, expected = loader.state_dict(), indices_of([*iterator, *loader])
    loader = DataLoader(Augmented(), 4, True, num_workers=after, generator=seeded(1))
    loader.load_state_dict(state)
    assert indices_of([*loader, *loader]) == expected
    assert [("augmentations will differ" in line) for line in logged(caplog)] == [True]


def test_another_ranks_state_keeps_this_ranks_order(monkeypatch, caplog):
    def make(rank):
        as_rank(monkeypatch, rank)
        return DataLoader(Augmented(), 4, sampler=DistributedSampler(range(40), 2, rank), num_workers=1)

    first = make(0)
    first.sampler.set_epoch(7)
    _, state = state_after(first, 2)
    second = make(1)
    second.load_state_dict(state)
    assert indices_of(second) == list(second.sampler)[8:]
    assert second.sampler.epoch == 7
    assert "another rank" in logged(caplog)[0]


def test_set_epoch_for_a_later_epoch_begins_that_one():
    def make():
        return DataLoader(Augmented(), 4, sampler=DistributedSampler(range(40), 2, 0))

    _, state = state_after(make(), 5)
    loader = make()
    loader.load_state_dict(state)
    assert indices_of(begin(loader, 1)) == list(loader.sampler)


@every_mode
def test_a_live_loader_is_rewound_and_a_second_iter_loses_nothing(mode):
    loader = DataLoader(Augmented(), 4, True, generator=seeded(), **mode)
    iterator = iter(loader)
    next(iterator)
    state, expected = loader.state_dict(), list(iterator)
    next(iter(loader))
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    iter(loader)
    assert_same(list(loader), expected)
    loader.load_state_dict(state)
    loader.load_state_dict({})
    assert loader.state_dict()["epoch"] is None
    assert len(list(loader)) == 10


def test_a_sampler_that_does_not_repeat_itself_is_refused():
    _, state = state_after(DataLoader(range(8), 2, sampler=np.arange(8)), 1)
    loader = DataLoader(range(8), 2, sampler=range(7, -1, -1))
    loader.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="did not repeat the order"):
            next(iter(loader))
    loader.load_state_dict({})
    assert len(list(loader)) == 4


@with_and_without_workers
def test_a_sampler_whose_state_is_not_implemented_still_loads_and_resumes(workers, caplog):
    class Odd:
        def __getattr__(self, name):
            raise KeyError(name)

        def __iter__(self):
            return iter(range(8))

        def state_dict(self):
            raise NotImplementedError

        load_state_dict = state_dict

    loader = DataLoader(range(8), 4, sampler=Odd(), num_workers=workers)
    assert (len(next(iter(loader))), logged(caplog)) == (4, [])
    loader.load_state_dict(state_after(loader, 1)[1])
    assert [batch.tolist() for batch in loader] == [[4, 5, 6, 7]]
    assert logged(caplog) == []


def test_a_sampler_whose_state_fails_loads_and_cannot_be_saved():
    class Broken(StatefulSampler):
        def state_dict(self):
            raise KeyError("position")

    loader = DataLoader(range(14), 4, sampler=Broken(True))
    assert len(list(loader)) == 4
    with pytest.raises(KeyError, match="position"):
        loader.state_dict()


@pytest.mark.parametrize("interrupts", [False, True])
def test_without_workers_a_batch_is_saved_or_interrupted_in_its_middle(interrupts, tmp_path):
    states = []

    def handler():
        states.append(loader.state_dict())
        if interrupts:
            raise KeyboardInterrupt

    seed_all()
    expected = list(DataLoader(Augmented(), 4))
    seed_all()
    loader = DataLoader(Troubled(Trouble(tmp_path, [26], handler)), 4)
    iterator, found = iter(loader), []
    while len(found) < 10:
        with contextlib.suppress(KeyboardInterrupt):
            found.append(next(iterator))
    assert_same(found, expected)
    loader.load_state_dict(states[0])
    assert_same(list(loader), expected[6:])


FAILURES = {
    "an exception": (datasets.fail, {}),
    "too many bad samples": (datasets.fail, {"on_error": "skip", "max_bad_fraction": 0}),
}


@with_and_without_workers
@pytest.mark.parametrize("first_bad", [0, 25, 38])
@pytest.mark.parametrize(("trouble", "options"), FAILURES.values(), ids=FAILURES)
def test_a_batch_that_raised_is_loaded_again(trouble, options, first_bad, workers, tmp_path):
    def make(dataset):
        seed_all()
        return DataLoader(dataset, 4, num_workers=workers, **options)

    expected = list(make(Augmented()))
    loader, found = make(Troubled(Trouble(tmp_path, [first_bad, first_bad + 1], trouble))), []
    with pytest.raises((RuntimeError, ValueError), match="corrupt"):
        found.extend(loader)
    state = loader.state_dict()
    assert state["epoch"]["bad_samples"] == 0
    loader = make(Augmented())
    loader.load_state_dict(state)
    assert_same([*found, *loader], expected)


@with_and_without_workers
@pytest.mark.parametrize(("bad", "rest"), [(9, range(16, 40)), (39, range(40))])
def test_a_batch_that_raised_stays_behind_once_the_program_goes_on(bad, rest, workers, tmp_path):
    loader = DataLoader(Troubled(Trouble(tmp_path, [bad], datasets.fail)), 4, num_workers=workers)
    iterator = iter(loader)
    with pytest.raises(ValueError, match="corrupt"):
        list(iterator)
    next(iterator, None)
    resumed = DataLoader(Augmented(), 4, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert indices_of(resumed) == list(rest)


def test_without_workers_the_first_batch_after_a_resume_may_fail_again(tmp_path):
    seed_all()
    expected = list(DataLoader(Augmented(), 4))
    seed_all()
    dataset, found, state = Troubled(Trouble(tmp_path, [26], datasets.fail, times=2)), [], {}
    for _ in range(3):
        loader = DataLoader(dataset, 4)
        loader.load_state_dict(state)
        with contextlib.suppress(ValueError):
            found.extend(loader)
        state = loader.state_dict()
    assert_same(found, expected)


@every_mode
def test_a_stream_that_shuffles_is_saved_before_its_first_batch(mode):
    loader = DataLoader(datasets.ShuffledStream(10), 4, **mode)
    iterator = iter(loader)
    state, expected = loader.state_dict(), [*iterator, *loader]
    loader.load_state_dict(state)
    assert_same([*loader, *loader], expected)


@with_and_without_workers
def test_a_stream_that_shuffles_goes_on_after_a_failure(workers, tmp_path):
    def make(bad):
        seed_all()
        stream = datasets.TroubledShuffledStream(Trouble(tmp_path, bad, datasets.fail))
        return DataLoader(stream, 4, num_workers=workers)

    expected = list(make([]))
    loader, found = make(indices_of(expected[4:5])[:1]), []
    with pytest.raises(ValueError, match="corrupt"):
        found.extend(loader)
    loader.load_state_dict(loader.state_dict())
    assert_same([*found, *loader], expected)


@every_mode
@pytest.mark.parametrize("kind", [datasets.CountingStream, StatefulStream, datasets.ShuffledStatefulStream])
def test_a_stream_is_saved_at_the_start_of_an_epoch_after_an_abandoned_one(kind, mode):
    def make():
        return DataLoader(kind(40), 2, **mode)

    loader = make()
    next(iter(loader))
    iterator = iter(loader)
    state, expected = through_a_file(loader.state_dict()), [*iterator, *loader]
    loader = make()
    loader.load_state_dict(state)
    assert_same([*loader, *loader], expected)


def test_set_epoch_holds_against_a_streams_state_from_the_epoch_before():
    class Told(datasets.CountingStream):
        epoch = property(lambda self: self.rounds)

        def set_epoch(self, epoch):
            self.rounds = epoch

    loader, resumed = DataLoader(Told(4), 4), DataLoader(Told(4), 4)
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    resumed.dataset.set_epoch(7)
    assert indices_of(resumed) == [7000, 7001, 7002, 7003]


def test_a_stream_keeps_its_order_when_workers_seed_from_entropy():
    def make():
        return DataLoader(datasets.ShuffledStream(), 4, num_workers=2, worker_init_fn=lambda _: random.seed())

    iterator = iter(loader := make())
    next(iterator), next(iterator)
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(iterator))


def test_the_state_does_not_grow_with_the_dataset():
    sizes = [len(json.dumps(state_after(DataLoader(range(n), 2, True), 2)[1])) for n in (10, 10**6)]
    assert abs(sizes[1] - sizes[0]) < 0.1 * sizes[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["epoch"].update(position=3), "damaged"),
        (lambda state: state.pop("random"), "damaged"),
        (lambda state: state.pop("version"), "damaged"),
        (lambda state: state.update(version=99), "Upgrade"),
        (lambda state: (state.clear(), state.update(_num_yielded=3)), "not the state of a slabloader"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, message):
    loader = DataLoader(range(8), 2)
    _, state = state_after(loader, 1)
    damage(state)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert len(list(loader)) == 4


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        ((range(8), 2), (range(9), 2), "dataset length is 8, but here it is 9"),
        ((range(8), 2), (range(8), 3), "batch_size is 2, but here it is 3"),
        ((range(8), 2), (range(8), 2, False, range(4)), "number of batches"),
        ((Stream(), 2), (Stream(), 2, None, None, None, 2), "num_workers=0"),
    ],
)
def test_another_loaders_state_is_refused(saved, other, message):
    _, state = state_after(DataLoader(*saved), 1)
    with pytest.raises(ValueError, match=message):
        DataLoader(*other).load_state_dict(state)
