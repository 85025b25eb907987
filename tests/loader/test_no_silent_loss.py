"""What cannot be brought back exactly is refused, and state costs nothing until it is saved."""

import functools
import itertools
import json
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset

from slabloader import DataLoader, WorkerError
from slabloader.loader.fetch import stream_replay
from tests.collate.helpers import assert_same
from tests.faults.helpers import FORK
from tests.loader import datasets, zoo
from tests.loader.datasets import Augmented, Calls, StatefulSampler, StatefulStream, Stream, Trouble
from tests.loader.helpers import (
    as_rank,
    every_mode,
    indices_of,
    logged,
    next_draws,
    seed_all,
    seeded,
    with_and_without_workers,
)


def resumed(make, batches, make_again=None):
    """The indices before a save, and a new loader that has been given the state."""
    first = make()
    head = indices_of(itertools.islice(first, batches))
    state, second = first.state_dict(), (make_again or make)()
    second.load_state_dict(state)
    return head, second


class Dies(zoo.NeverRepeats):
    def __init__(self, folder):
        self.trouble = Trouble(folder, [20], datasets.kill)

    def __iter__(self):
        for position, sample in enumerate(super().__iter__()):
            self.trouble(position)
            yield sample


@with_and_without_workers
def test_a_stream_that_never_repeats_is_refused_until_it_starts_afresh(workers):
    _, loader = resumed(lambda: DataLoader(zoo.NeverRepeats(), 4, num_workers=workers), 3)
    with loader:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r'other samples when it was read again.*"restart"'):
                next(iter(loader))
        loader.load_state_dict({})
        assert len(indices_of(loader)) == 40 * max(workers, 1)


def test_a_stream_that_never_repeats_does_not_outlive_its_worker(tmp_path):
    with pytest.raises(WorkerError, match="other samples when it was read again"):
        list(DataLoader(Dies(tmp_path), 4, num_workers=1))


def test_a_restart_begins_afresh_with_new_random_numbers_and_any_worker_count(caplog):
    class Endless(IterableDataset):
        def __iter__(self):
            return iter(lambda: (random.getrandbits(40),), None)

    def make(workers):
        return lambda: DataLoader(
            Endless(), 4, num_workers=workers, stream_resume="restart", generator=seeded()
        )

    for workers in (2, 3):
        head, loader = resumed(make(2), 4, make(workers))
        assert len({*head, *indices_of(itertools.islice(loader, 4))}) == 32
    assert ["num_workers=2" in line for line in logged(caplog)] == [True]


def test_by_state_nothing_is_read_again_and_a_stream_needs_one(tmp_path):
    def make(bad=()):
        stream = datasets.TroubledStatefulStream(Trouble(tmp_path, bad, datasets.fail))
        return DataLoader(stream, 4, stream_resume="state", snapshot_every_n_steps=1)

    head, loader = resumed(make, 3, lambda: make(range(12)))
    assert head + indices_of(loader) == list(range(23))
    _, loader = resumed(lambda: DataLoader(Stream(), 4, stream_resume="state"), 1)
    with pytest.raises(RuntimeError, match="has no state_dict"):
        list(loader)


class ShufflesFromEntropy(zoo.ShufflesInItsBody):
    def items(self):
        return random.Random().sample(range(40), 40)


def test_a_position_in_an_order_that_never_repeats_is_refused():
    class Streamed(ShufflesFromEntropy, IterableDataset):
        load = staticmethod(lambda index: (index,))

    for make in (
        lambda: DataLoader(Streamed(), 4),
        lambda: DataLoader(Augmented(), 4, sampler=ShufflesFromEntropy()),
    ):
        with pytest.raises(RuntimeError, match="its order or its seed"):
            next(iter(resumed(make, 3)[1]))


@with_and_without_workers
def test_an_order_from_entropy_is_resumed_if_it_is_in_the_state(workers, caplog):
    class Remembers(zoo.GoesOn):
        def __iter__(self):
            if not self.position:
                random.Random().shuffle(self.order)
            return super().__iter__()

    class Streamed(Remembers, IterableDataset):
        def __iter__(self):
            return zip(super().__iter__())

    def sampled():
        return DataLoader(Augmented(), 2, sampler=Remembers(), num_workers=workers)

    def streamed(**options):
        return DataLoader(Streamed(), 2, num_workers=min(workers, 1), **options)

    # A stream's first snapshot has none before it, from which it could be confirmed.
    _, loader = resumed(streamed, 1)
    with loader, pytest.raises(RuntimeError, match='stream_resume="state"'):
        next(iter(loader))
    trusted = resumed(streamed, 1, lambda: streamed(stream_resume="state"))
    for head, loader in (resumed(sampled, 1), resumed(sampled, 3), resumed(streamed, 3), trusted):
        assert sorted(head + indices_of(loader)) == list(range(zoo.SIZE))
    assert logged(caplog) == []


def test_a_long_replay_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(stream_replay, "_FIRST_REPORT_S", 0)
    list(resumed(lambda: DataLoader(Stream(), 4), 4)[1])
    assert ["4 of 16 samples (25%)" in line for line in logged(caplog)] == [True]


@every_mode
def test_a_state_from_before_the_first_batch_holds_the_streams(mode):
    stream = datasets.CountingStream(8)
    stream.rounds, stream.position = 3, 1
    first, second = DataLoader(stream, 4, **mode), DataLoader(datasets.CountingStream(8), 4, **mode)
    second.load_state_dict(first.state_dict())
    assert (found := indices_of(second)) == indices_of(first) and found[0] == 3001


class Sized:
    def __len__(self):
        return 14

    def __iter__(self):
        return zoo.Items(range(14))


@pytest.mark.parametrize("other", [{}, {"shuffle": True}, {"sampler": range(14)}])
@pytest.mark.parametrize("saved", [lambda: StatefulSampler(True), Sized])
def test_a_sampler_that_has_lost_its_state_is_refused(saved, other):
    with pytest.raises(ValueError, match="sampler is another kind"):
        list(
            resumed(
                lambda: DataLoader(Augmented(14), 4, sampler=saved()),
                2,
                lambda: DataLoader(Augmented(14), 4, **other),
            )[1]
        )


@pytest.mark.parametrize("case", ["stream that rewinds", "sampler that goes on"])
def test_another_world_size_is_refused(case, monkeypatch):
    def make(world_size):
        as_rank(monkeypatch, 0, world_size)
        dataset, options = zoo.ZOO[case]()
        return DataLoader(dataset, 4, **options)

    _, same = resumed(lambda: make(4), 2)
    with pytest.raises(ValueError, match="world size of 4, and here it is 2"):
        make(2).load_state_dict(same.state_dict())


@pytest.mark.parametrize(
    ("options", "sampler", "message"),
    [({"in_order": False, "num_workers": 1}, {}, "in_order=False"), ({}, {"seed": 1}, "Give it the seed")],
)
def test_other_ranks_are_refused_where_their_share_is_unknown(options, sampler, message):
    def make(ranks, **sampler):
        return DataLoader(
            Augmented(), 2, sampler=DistributedSampler(range(40), ranks, 0, **sampler), **options
        )

    with pytest.raises(ValueError, match=message):
        resumed(lambda: make(4), 2, lambda: make(2, **sampler))


def test_a_stream_whose_first_batch_was_overtaken_keeps_its_worker_count():
    go = FORK.Event()

    class Late(StatefulStream):
        def load(self, index):
            return (index or (go.wait() and index),)

    loader = DataLoader(Late(), 4, num_workers=2, in_order=False)
    head = indices_of(itertools.islice(iterator := iter(loader), 2))
    state = loader.state_dict()
    go.set()
    with pytest.raises(ValueError, match="num_workers=2"):
        DataLoader(Late(), 4, num_workers=3, in_order=False).load_state_dict(state)
    rest = indices_of(iterator)
    loader.load_state_dict(state)
    assert min(head) == 100 and sorted(indices_of(loader)) == sorted(rest)


@with_and_without_workers
@pytest.mark.parametrize("later_batches", [0, 2])
def test_a_peek_inside_the_loop_does_not_take_over_the_state(later_batches, workers, caplog):
    loader = DataLoader(Augmented(), 4, True, num_workers=workers, generator=seeded())
    iterator = iter(loader)
    next(iterator), next(iterator), next(iter(loader))
    list(itertools.islice(iterator, later_batches))
    state, rest = loader.state_dict(), indices_of(iterator)
    loader.load_state_dict(state)
    assert (indices_of(loader), logged(caplog)) == (rest, [])


@pytest.mark.parametrize("taken", [1, 3])
def test_a_whole_pass_inside_the_loop_cannot_be_saved_until_the_loop_goes_on(taken):
    loader, optimizer = DataLoader(range(10), 2), torch.optim.SGD([torch.zeros(1)])
    iterator = iter(loader)
    list(itertools.islice(iterator, taken)), list(loader), optimizer.step()
    with pytest.raises(RuntimeError, match="earlier iterator"):
        loader.state_dict()
    next(iterator)
    loader.load_state_dict(loader.state_dict())
    assert torch.cat(list(loader)).tolist() == list(range(2 * taken + 2, 10))


def test_a_look_that_is_kept_does_not_hinder_saving_an_epoch_that_was_trained_on(caplog):
    loader, optimizer = DataLoader(range(10), 2), torch.optim.SGD([torch.zeros(1)])
    next(kept := iter(loader))
    for _ in loader:
        optimizer.step()
    assert loader.state_dict()["epoch"]["finished"] and logged(caplog) == []
    del kept


def test_a_generator_that_is_not_made_again_is_refused():
    def load(index):
        if index == 0:
            dataset.generator = random.Random(0)
        return (index,)

    def make():
        nonlocal dataset
        dataset = Calls(load)
        return DataLoader(dataset, 2)

    dataset = None
    with pytest.raises(RuntimeError, match=r"dataset\.generator.* cannot be restored"):
        next(iter(resumed(make, 2)[1]))


class Counted(zoo.GoesOn):
    def __init__(self):
        super().__init__()
        self.taken = FORK.Value("i", 0, lock=False)

    def state_dict(self):
        self.taken.value += 1
        return super().state_dict()


@with_and_without_workers
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("every", "taken"), [(10, 3), (0, 1)])  # One is from the start.
def test_snapshot_every_n_steps(every, taken, is_stream, workers):
    class Streamed(Counted, IterableDataset):
        pass

    counted = Streamed() if is_stream else Counted()
    options = {"dataset": counted} if is_stream else {"dataset": range(zoo.SIZE), "sampler": counted}
    list(DataLoader(**options, num_workers=min(workers, 1), snapshot_every_n_steps=every))
    assert counted.taken.value == taken


def test_a_large_state_is_given_up_before_it_is_copied():
    class Piece:
        copies = 0

        def __reduce__(self):
            Piece.copies += 1
            return bytes, (bytes(1 << 20),)

    class Large(datasets.CountingStream):
        def state_dict(self):
            return {**super().state_dict(), "buffer": [Piece() for _ in range(1000)]}

    assert len(list(DataLoader(Large(200), 2))) == 100
    assert 0 < Piece.copies < 1000


@pytest.mark.parametrize(
    "option", [{"stream_resume": "Replay"}, *({"snapshot_every_n_steps": n} for n in (-1, 1.5, True, "10"))]
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        DataLoader(torch.zeros(2), **option)


def test_a_state_crosses_to_the_trainer_once():
    loader = DataLoader(zoo.LargeStateStream(), 1, num_workers=1, snapshot_every_n_steps=10)
    states = [loader._runtime.epoch.progress.workers[0].cursor.latest for _ in loader]
    assert len({id(each) for each in states if each is not None}) == 2


@pytest.mark.parametrize(("every", "padding"), [(1, 0), (2, 0), (1, 100_000)])
def test_a_buffer_that_the_state_leaves_out_is_noticed_and_replayed(every, padding, caplog):
    class Forgetful(StatefulStream):
        def __iter__(self):
            samples = super().__iter__()
            buffer = list(itertools.islice(samples, 5))
            for sample in samples:
                yield buffer.pop(sample[0] % 5)
                buffer.append(sample)
            yield from buffer

        def state_dict(self):
            return {**super().state_dict(), "shards": "x" * padding}

    head, loader = resumed(lambda: DataLoader(Forgetful(), 2, snapshot_every_n_steps=every), 4)
    assert (sorted(head + indices_of(loader)), logged(caplog)) == (list(range(23)), [])


def test_a_state_that_follows_the_order_but_does_not_fix_it_is_refused():
    class Sums(ShufflesFromEntropy):
        total = 0

        def load(self, index):
            self.total += index
            return index

        def state_dict(self):
            return {**super().state_dict(), "total": self.total}

    class Streamed(Sums, IterableDataset):
        def load(self, index):
            return (super().load(index),)

    for batches in (1, 3):
        for make in (lambda: DataLoader(Streamed(), 8), lambda: DataLoader(Augmented(), 8, sampler=Sums())):
            with pytest.raises(RuntimeError, match="its order or its seed"):
                next(iter(resumed(make, batches)[1]))


def test_samples_that_cannot_be_compared_are_confirmed_by_their_batch_or_refused():
    class Opaque(IterableDataset):
        def __iter__(self):
            return (object() for _ in range(8))

    def rest(collate, **options):
        loader = DataLoader(Opaque(), 2, collate_fn=collate, **options)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        return list(loader)

    assert rest(len) == [2, 2, 2]
    with pytest.raises(RuntimeError, match=r'no checksum.*stream_resume="replay"'):
        rest(list)
    assert len(rest(list, stream_resume="replay")) == 3


def test_a_collate_function_may_share_its_generator_with_the_training_step(caplog):
    class Plain(Stream):
        load = int

    def make():
        return DataLoader(Plain(), 4, collate_fn=lambda samples: [torch.tensor(samples), torch.rand(1)])

    loader = make()
    head = indices_of(batch for batch in itertools.islice(loader, 3) if torch.rand(1) >= 0)
    loader.load_state_dict(loader.state_dict())
    assert (head + indices_of(loader), logged(caplog)) == (list(range(23)), [])


def test_a_stream_may_share_its_generators_with_the_training_step_unless_its_order_does():
    class Buffered(zoo.BufferedStream):
        def __init__(self):
            super().__init__()
            self.generator = random

    def trained(batches):
        return [batch for batch in batches if next_draws()]

    def rest_twice(kind):
        seed_all()
        iterator = iter(first := DataLoader(kind(), 4))
        trained(itertools.islice(iterator, 3))
        state, rest = json.loads(json.dumps(first.state_dict())), trained(iterator)
        (second := DataLoader(kind(), 4)).load_state_dict(state)
        return trained(second), rest

    assert_same(*rest_twice(Stream))
    with pytest.raises(RuntimeError, match="other samples"):
        rest_twice(Buffered)


def test_a_bad_first_sample_does_not_fail_the_trial_of_a_state():
    class BadStart(zoo.StreamThatIsItsOwnIterator):
        def __next__(self):
            sample = super().__next__()
            return sample if sample[0] else datasets.fail()

    def make():
        return DataLoader(BadStart(), 4, on_error="skip")

    head, loader = resumed(make, 99)
    assert indices_of(loader) == head == list(range(1, 23))


@pytest.mark.parametrize("batches", [1, 4])
def test_a_stream_that_counts_its_epochs_is_refused_before_any_worker_delivers(batches):
    def make():
        return DataLoader(zoo.CountsItsEpochs(), 4, num_workers=2, persistent_workers=True)

    with make() as first, make() as second:
        list(first), list(first), list(itertools.islice(first, batches))
        second.load_state_dict(first.state_dict())
        with pytest.raises(RuntimeError, match="any count of epochs"):
            next(iter(second))


def test_a_state_that_is_replayed_between_epochs_is_read_to_its_end():
    def make():
        stream = datasets.CountingStream(8)
        return DataLoader(stream, 4, num_workers=1, persistent_workers=True, stream_resume="replay")

    with make() as first, make() as second:
        list(first), list(first)
        second.load_state_dict(first.state_dict())
        assert indices_of(second) == list(range(2000, 2008))


def test_a_worker_whose_stream_had_ended_counts_that_epoch_too():
    def make():
        return DataLoader(zoo.CountsItsEpochs(short=True), 2, num_workers=2, persistent_workers=True)

    with make() as first, make() as second:
        iterator = iter(first)
        list(itertools.islice(iterator, 6))
        second.load_state_dict(first.state_dict())
        assert [indices_of(second), indices_of(second)] == [indices_of(iterator), indices_of(first)]


@pytest.mark.parametrize(
    "case", ["torch's shuffle", "sampler that rewinds", "dataset with a state", "stream with no state"]
)
def test_another_ranks_state_is_refused_where_it_says_nothing_of_this_rank(case, monkeypatch):
    def make(rank):
        as_rank(monkeypatch, rank)
        dataset, options = zoo.ZOO[case]()
        return DataLoader(dataset, 4, **({} if "dataset" in case else options))

    with pytest.raises(ValueError, match="a state on each rank"):
        resumed(lambda: make(0), 2, lambda: make(1))


def test_another_ranks_state_serves_a_fixed_order_and_no_other(monkeypatch):
    def make(rank, kind=list):
        as_rank(monkeypatch, rank)
        return DataLoader(Augmented(), 4, sampler=kind(range(rank, 40, 2)))

    class Unseeded(list):
        def __iter__(self):
            return iter(random.Random().sample(self[:], len(self)))

    assert indices_of(resumed(lambda: make(0), 2, lambda: make(1))[1]) == list(range(17, 40, 2))
    with pytest.raises(ValueError, match="a state on each rank"):
        resumed(lambda: make(0, Unseeded), 2, lambda: make(1, Unseeded))


class NeverChanges(zoo.CountsItsLoads):
    def __getitem__(self, index):
        return index, index + 1


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [(zoo.CountsItsLoads, 1, 0), (zoo.CountsItsLoads, 0, 1), (NeverChanges, 1, 2)],
)
def test_a_datasets_state_goes_to_other_workers_where_it_has_a_place(kind, before, after):
    _, loader = resumed(
        lambda: DataLoader(kind(), 4, num_workers=before), 3, lambda: DataLoader(kind(), 4, num_workers=after)
    )
    assert [count for batch in loader for count in batch[1].tolist()] == list(range(13, zoo.SIZE + 1))


def test_a_datasets_state_is_refused_where_it_has_no_place_or_is_missing(caplog):
    class Broken(zoo.CountsItsLoads):
        def state_dict(self):
            raise KeyError("position")

    with pytest.raises(ValueError, match="Resume with num_workers=0"):
        resumed(
            lambda: DataLoader(zoo.CountsItsLoads()),
            3,
            lambda: DataLoader(zoo.CountsItsLoads(), num_workers=2),
        )
    with pytest.raises(ValueError, match="had failed with KeyError"):
        resumed(lambda: DataLoader(Broken()), 3)


SEEDS = {"python": random.seed, "numpy": np.random.seed, "torch": torch.manual_seed}


@pytest.mark.parametrize("draws_too", [False, True])
@pytest.mark.parametrize("seeded_one", [None, *SEEDS])
def test_a_seed_that_is_set_after_the_load_stays_and_a_draw_does_not(seeded_one, draws_too):
    def after_a_batch(loader, seed=None):
        if seed is not None:
            SEEDS[seeded_one](seed)
        if draws_too:
            random.randbytes(10_000), np.random.rand(10_000), torch.rand(10_000)
        next(iter(loader))
        return dict(zip(SEEDS, map(float, next_draws()), strict=True))

    first = DataLoader(range(8), 2)
    next(iter(first))
    state, expected = first.state_dict(), dict(zip(SEEDS, map(float, next_draws()), strict=True))
    if seeded_one is not None:
        expected[seeded_one] = after_a_batch(DataLoader(range(8), generator=seeded()), 7)[seeded_one]
    seed_all(3)
    first.load_state_dict(state)
    assert after_a_batch(first, seeded_one and 7) == expected


class Lines(IterableDataset):
    def __init__(self, wrap):
        self.wrap = wrap

    def __iter__(self):
        def lines():
            for number in range(100):
                yield number // (number != 50)

        return self.wrap(lines())


class Wraps:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.inner)


class WrapsInAHelper(Wraps):
    def __next__(self):
        return (lambda: next(self.inner))()


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("wrap", [iter, Wraps, WrapsInAHelper, lambda lines: itertools.chain(lines, [1, 2])])
def test_a_generator_that_has_raised_does_not_end_its_epoch_normally(wrap, on_error):
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.* at its sample 50.*yield None"):
        list(DataLoader(Lines(wrap), 10, on_error=on_error))


def test_a_generator_inside_one_sample_costs_that_sample():
    stream = Lines(lambda _: map(lambda n: sum(n // (n != 50) for _ in "a"), range(100)))  # noqa: C417
    assert len(torch.cat(list(DataLoader(stream, 10, on_error="skip")))) == 99


@pytest.mark.parametrize("wrap", [map, lambda *both: (each for each in map(*both))])
def test_a_signal_handlers_exception_is_no_bad_sample(wrap):
    def preempt(number, frame):
        raise TimeoutError

    stream = Lines(lambda _: wrap(lambda n: signal.raise_signal(signal.SIGUSR1) if n == 7 else n, range(100)))
    before = signal.signal(signal.SIGUSR1, preempt)
    try:
        with pytest.raises(TimeoutError):
            list(DataLoader(stream, 4, on_error="skip"))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_other_ranks_under_another_batch_sampler():
    class Own:
        def __init__(self, sampler, *_):
            self.sampler = sampler

        def __iter__(self):
            return ([index] for index in self.sampler)

    def make(kind, ranks, rank=0):
        return DataLoader(
            Augmented(), batch_sampler=kind(DistributedSampler(range(40), ranks, rank), 3, False)
        )

    with pytest.raises(ValueError, match="world size of 4, and here it is 2"):
        resumed(lambda: make(Own, 4), 2, lambda: make(Own, 2))
    seen, build = [], functools.partial(functools.partial, make, zoo.torchdata.BatchSampler)
    for rank in range(2):
        head, alone = resumed(build(2, rank), 2, build(1))
        seen += head
    assert sorted(seen + indices_of(alone)) == list(range(40))
