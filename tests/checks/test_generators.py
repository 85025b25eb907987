"""A held generator that repeats itself, and the ways to hold one that are right."""

import collections
import os
import random

import numpy as np
import pytest
import torch

from slabloader.introspect.walk import held_generators
from tests.checks.helpers import Rows, Stream, in_each_worker

KINDS = {
    "default_rng": np.random.default_rng,
    "RandomState": lambda seed: np.random.RandomState(seed % 2**32),
    "Random": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def draw(rng):
    return torch.rand((), generator=rng).item() if isinstance(rng, torch.Generator) else rng.random()


def noise(rows, index):
    return index + draw(rows.rng)


def seeding_with(make, seed_of):
    return in_each_worker(lambda rows, info: setattr(rows, "rng", make(seed_of(info))))


@every_kind
def test_one_that_is_copied_to_each_worker(warnings_of, make):
    (warning,) = warnings_of(Rows(noise, rng=make(0)))
    assert "dataset.rng (" in warning and "every worker" in warning and "worker_init_fn" in warning


def test_one_that_each_worker_seeds_alike(warnings_of):
    (warning,) = warnings_of(Rows(noise), worker_init_fn=seeding_with(random.Random, lambda info: 7))
    assert "every worker" in warning


def test_one_that_is_made_alike_on_first_use(warnings_of):
    def read(rows, index):
        rows.rng = rows.rng or np.random.default_rng(0)
        return noise(rows, index)

    assert len(warnings_of(Rows(read, rng=None), epochs=1)) == 1


def test_persistent_workers_with_one_batch_in_each_epoch(warnings_of):
    assert len(warnings_of(Rows(noise, rng=random.Random(0)), 16, persistent_workers=True)) == 1


def test_one_that_a_streams_collate_fn_holds(warnings_of):
    rng = random.Random(0)
    stream = Stream(lambda _, worker, workers: range(worker, 40, workers))
    (warning,) = warnings_of(stream, collate_fn=lambda items: (items, rng.random()))
    assert "collate.rng (" in warning


@every_kind
def test_seeded_in_each_worker(warnings_of, make):
    by_seed = seeding_with(make, lambda info: info.seed)
    assert warnings_of(Rows(noise, rng=make(0)), shuffle=True, worker_init_fn=by_seed) == []


def test_seeded_on_first_use(warnings_of):
    make = random.Random

    def read(rows, index):
        if rows.pid != os.getpid():
            rows.pid, rows.rng = os.getpid(), make(torch.initial_seed())
        return draw(rows.rng)

    assert warnings_of(Rows(read, rng=make(0), pid=0), shuffle=True) == []


def test_seeded_for_each_clip_of_eight_frames(warnings_of):
    make = random.Random

    def read(rows, index):
        rows.rng = make(index // 8)
        return draw(rows.rng)

    assert warnings_of(Rows(read, rng=make(0))) == []


def test_set_to_each_samples_own_place_in_one_sequence(warnings_of):
    def read(rows, index):
        rows.rng.bit_generator.state = rows.origin
        rows.rng.bit_generator.advance((index + 1) * 1000)
        return rows.rng.random()

    rng = np.random.default_rng(0)
    assert warnings_of(Rows(read, rng=rng, origin=rng.bit_generator.state), shuffle=True) == []


class Skipper:
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def at(self, index):
        self.rng.seed(0)
        return self.rng.rand(index + 1)[-1]


def test_seeded_alike_and_then_skipped_ahead_by_a_helper(warnings_of):
    assert warnings_of(Rows(lambda rows, index: rows.helper.at(index), helper=Skipper()), epochs=1) == []


@pytest.mark.parametrize("batch_size", [4, 16])
def test_used_once_for_an_order_that_all_workers_need(warnings_of, batch_size):
    def read(rows, index):
        rows.order = rows.order or rows.rng.sample(range(32), 32)
        return rows.order[index]

    assert warnings_of(Rows(read, rng=random.Random(0), order=None), batch_size, shuffle=True) == []


def test_a_stream_whose_workers_must_draw_alike(warnings_of):
    def mixed(stream, worker, workers):
        return (item for at in range(40) if (item := at + stream.rng.random()) and at % workers == worker)

    assert warnings_of(Stream(mixed, rng=random.Random(0))) == []


def test_an_evaluation_with_one_worker(warnings_of):
    assert warnings_of(Rows(noise, rng=random.Random(0)), 4, 1) == []


def test_made_on_first_use_from_a_fixed_seed_and_the_workers_id(warnings_of):
    def read(rows, index):
        rows.rng = rows.rng or torch.Generator().manual_seed(7 + torch.utils.data.get_worker_info().id)
        return draw(rows.rng)

    assert warnings_of(Rows(read, rng=None), shuffle=True) == []


def test_generators_in_other_sequences_are_kept():
    pair = collections.namedtuple("Pair", "rng other")(random.Random(), collections.deque([random.Random()]))
    assert [name.partition(" ")[0] for name in held_generators({"d": pair})] == ["d.0", "d.1.0"]


class Shadowing:
    rng = random.Random()

    def __init__(self):
        self.rng = random.Random()


@pytest.mark.parametrize(
    "holder",
    [
        Shadowing(),
        {(0, 0): random.Random(), (0, 1): random.Random()},
        {1: random.Random(), "1": random.Random()},
    ],
    ids=["an attribute that hides its class's", "tuple keys", "keys that print alike"],
)
def test_two_generators_with_one_path_are_both_kept(holder):
    assert len(held_generators({"dataset": holder})) == 2
