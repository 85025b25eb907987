"""A sample's random numbers depend on seed, epoch, rank and position alone."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

import slabloader
from slabloader import DataLoader
from slabloader.loader.fetch import dataset_state
from slabloader.loader.sampling.seeds import plain_twister_words, twister_words
from tests.collate.helpers import assert_same
from tests.loader import zoo
from tests.loader.datasets import (
    Augmented,
    Calls,
    Finished,
    OwnDraws,
    StatefulSampler,
    Stream,
    Together,
    unchanged,
)
from tests.loader.helpers import epochs, indices_of, logged, next_draws, seed_all, seeded
from tests.sharing.helpers import always_split, by_sample

WAYS = {
    "one": {"num_workers": 1},
    "three": {"num_workers": 3, "prefetch_factor": 1},
    "auto": {"num_workers": "auto"},
    "ahead": {"num_workers": 2, "persistent_workers": True, "prefetch_next_epoch": True},
    "one at a time": {"num_workers": 2, "prefetch_memory": 1},
}


def noisy(batch):
    return [*batch, torch.rand(2), random.random(), np.random.rand()]


def collate_with_noise(samples):
    return noisy(torch.utils.data.default_collate(samples))


PROGRAMS = {
    "plain": lambda: (Augmented(), {}),
    "rng": lambda: (OwnDraws(), {"drop_last": True, "batch_size": 6}),
    "held generators": lambda: (zoo.HoldsGenerators(), {}),
    "getitems": lambda: (Together(), {}),
    "finished": lambda: (Finished(), {"collate_fn": unchanged}),
    "collate_fn": lambda: (Augmented(), {"collate_fn": collate_with_noise}),
    "transform": lambda: (Augmented(), {"batch_transform": noisy}),
    "unbatched": lambda: (Augmented(9), {"batch_size": None}),
    "weighted": lambda: (Augmented(), {"sampler": WeightedRandomSampler(range(1, 41), 30)}),
    "own sampler": lambda: (Augmented(), {"sampler": StatefulSampler(True)}),
}


def make(program, **options):
    dataset, own = PROGRAMS[program]()
    return by_sample(dataset, **own, **options)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_workers_change_no_bit(program, monkeypatch, caplog):
    always_split(monkeypatch)
    seed_all()
    expected = epochs(make(program))
    for way in WAYS if program in ("plain", "held generators") else ("three", "ahead"):
        seed_all()
        assert_same(epochs(make(program, **WAYS[way])), expected)
    assert [text for text in logged(caplog) if "prefetch_next_epoch has no effect" not in text] == []


def test_nor_does_their_start_method(monkeypatch):
    """Spawned workers get the same pickle as these, and would each import torch."""
    always_split(monkeypatch)
    loader = by_sample(Augmented(width=5000), num_workers=2, multiprocessing_context="forkserver")
    assert_same(list(loader), list(by_sample(Augmented(width=5000))))


def test_nor_does_the_batch_size():
    def column(batch_size):
        return torch.cat([batch[1] for batch in by_sample(Augmented(), batch_size)])

    assert torch.equal(column(3), column(16))


def test_no_two_draws_are_alike():
    def draws(_):
        own = slabloader.rng().random()
        return np.array([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64), own])

    def of(rank, seed):
        sampler = DistributedSampler(range(400), 2, rank, shuffle=False)
        return epochs(by_sample(Calls(draws, 400), 200, sampler=sampler, generator=seeded(seed)))

    found = torch.cat([batch for each in (of(0, 1), of(1, 1), of(0, 2)) for (batch,) in each])
    assert found.unique().numel() == found.numel() == 4800
    assert (found.mean(0) - 0.5).abs().max() < 0.04
    assert (torch.corrcoef(found.T) - torch.eye(4)).abs().max() < 0.12


def test_the_numbers_are_those_that_stored_states_rely_on():
    def draws(index):
        of_torch, own = int(torch.randint(1 << 20, ())), int(slabloader.rng().integers(1 << 20))
        return index, random.getrandbits(20), np.random.randint(1 << 20), of_torch, own

    loader = by_sample(Calls(draws, 8), None)
    assert next(iter(loader)) == [4, 579733, 575110, 209459, 511115]
    assert next(iter(loader)) == [3, 139560, 520155, 466117, 214858]


def test_each_epoch_has_its_own_order_of_all_samples():
    first, second = map(indices_of, epochs(by_sample(Augmented(), num_workers=2)))
    assert first != second and sorted(first) == sorted(second) == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_trainer_and_the_loader_leave_each_others_draws_alone(workers):
    def run(steps_draw):
        seed_all()
        loader, batches = by_sample(Augmented(), num_workers=workers, generator=None), []
        for batch in itertools.chain(loader, loader):
            batches.append([batch, steps_draw and next_draws()][0])
        return batches, next_draws()

    assert_same(run(True)[0], run(False)[0])
    seed_all()
    torch.empty((), dtype=torch.int64).random_()  # the one seed
    expected = next_draws()
    assert_same(run(False)[1], expected)


def test_a_generator_that_is_made_on_first_use_is_seeded_too(caplog):
    class Lazy(torch.utils.data.Dataset):
        generator = None

        def __len__(self):
            return 24

        def __getitem__(self, index):
            self.generator = self.generator or np.random.default_rng(0)
            return self.generator.random()

    def run(workers):
        return epochs(by_sample(Lazy() + Lazy() + Lazy(), shuffle=False, num_workers=workers))

    assert_same(run(2), alone := run(0))
    assert torch.cat([*alone[0], *alone[1]]).unique().numel() == 144 and logged(caplog) == []


def test_one_that_is_found_too_late_is_reported(caplog, monkeypatch):
    monkeypatch.setattr(dataset_state, "_SEARCH_PAUSE", 1e12)  # Only an epoch's first batch gets a search.
    made = [None] * 5  # A container is not watched.
    dataset = Calls(lambda index: index == 3 and len(made) == 5 and made.append(random.Random()) is None, 5)
    epochs(by_sample(dataset, 1, shuffle=False, num_workers=1, persistent_workers=True))
    (warning,) = logged(caplog)
    assert "made.5 (random Random) was made in mid-epoch" in warning


def test_what_a_held_generator_spawns_is_seeded_too():
    generator = np.random.default_rng(0)
    dataset = Calls(lambda index: generator.spawn(1)[0].random(), 16)
    assert_same(epochs(by_sample(dataset, num_workers=2)), epochs(by_sample(dataset)))


def test_ranks_that_agree_through_the_global_generator_still_do():
    class Sharded(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(40).tolist()[rank::2])

    found = []
    for rank in range(2):
        seed_all()
        found += by_sample(range(40), sampler=Sharded(), generator=torch.Generator().manual_seed(rank))
    assert sorted(torch.cat(found).tolist()) == list(range(40))


@pytest.mark.parametrize("taken", [0, 4])
def test_a_samplers_own_generator_does_not_show_how_far_the_prefetch_went(taken):
    def after_a_break(workers, seed=0):
        sampler = RandomSampler(range(400), True, generator=torch.Generator().manual_seed(seed))
        loader = by_sample(range(400), sampler=sampler, num_workers=workers)
        list(itertools.islice(loader, taken))
        return torch.cat(list(loader)).tolist()

    assert after_a_break(2) == after_a_break(0) != after_a_break(0, seed=1)


def test_rng_follows_torchs_generator_under_its_seeding():
    def run(seed):
        return torch.cat(
            [each[2] for each in DataLoader(OwnDraws(8), 2, num_workers=2, generator=seeded(seed))]
        )

    assert torch.equal(run(1), run(1)) and torch.cat([run(1), run(2)]).unique().numel() == 16


@pytest.mark.native
def test_both_halves_fill_a_twister_alike():
    for key, position in [(0, 0), (2**63 - 1, 1), (12345, 2**40)]:
        assert twister_words(key, position) == plain_twister_words(key, position)


@pytest.mark.parametrize("program", ["plain", "held generators", "collate_fn", "weighted", "own sampler"])
def test_a_resume_with_other_workers(program):
    def stream(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    seed_all()
    expected, choose = list(itertools.islice(stream(make(program)), 36)), random.Random(program)
    ways = [{}, *WAYS.values()]
    seed_all()
    loader, found = make(program, **choose.choice(ways)), []
    for steps in (3, 7, 1, 0, 9, 4, 12):
        found += itertools.islice(stream(loader), steps)
        state = json.loads(json.dumps(loader.state_dict()))
        seed_all(steps + 1)
        loader = make(program, generator=seeded(99), **choose.choice(ways))
        loader.load_state_dict(state)
    assert_same(found, expected)


def test_a_state_is_refused_by_the_other_seeding():
    loaders = by_sample(Augmented()), by_sample(Augmented(), seeding="torch")
    for saver, other in itertools.permutations(loaders):
        next(iter(saver))
        with pytest.raises(ValueError, match="seeding"):
            other.load_state_dict(saver.state_dict())
            iter(other)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Stream(), {"seeding": "sample"}, "IterableDataset.*num_workers"),
        (Stream(), {"concurrency": 4}, "concurrency=4 cannot work with an IterableDataset"),
        (zoo.CountsItsLoads(), {"seeding": "sample"}, "has a state_dict"),
        (Augmented(), {"seeding": "torch", "concurrency": 2}, 'concurrency=2 needs seeding="sample"'),
        (Augmented(), {"seeding": "torch", "num_workers": "auto"}, 'auto.* needs seeding="sample"'),
        (Augmented(), {"prefetch_next_epoch": True, "num_workers": 2}, "Set persistent_workers=True"),
        (Together(), {"concurrency": 2}, "__getitems__ = None"),
        (Augmented(), {"concurrency": 2, "batch_size": None}, "Set num_workers=1"),
        (Augmented(), {"concurrency": 0}, "1 or more"),
        (Augmented(), {"seeding": "samples"}, "but got 'samples'"),
        (Augmented(), {"num_workers": "many"}, 'a number or "auto"'),
    ],
)
def test_what_cannot_work_is_refused_at_construction(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(dataset, **options)
