"""Every loader that `slabloader run` can see beats, and the ranks' batches are compared."""

import gc
import inspect
import itertools
import os
import sys
import weakref

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import slabloader
from slabwatch import beats, heartbeat_table
from slabwatch.job.heartbeat_timeout import HeartbeatTimeout
from slabwatch.job.options import Options
from slabwatch.job.watchdog import Watchdog
from tests.frameworks.ranks import in_ranks, run_in_ranks
from tests.frameworks.test_torchrun import TORCHRUN
from tests.supervisor.programs import job

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def new_watchdog():
    options = Options(**dict.fromkeys(Options._fields))
    return Watchdog(HeartbeatTimeout(options), None, print)


def supervise(watchdog):
    """For a fork, which then has what `slabwatch run -- slabloader run` gives a job."""
    os.environ[heartbeat_table.ENVIRONMENT], beats._silent = watchdog.address, False
    slabloader.install()


def last_beat():
    return beats._row[heartbeat_table.BEAT_NS] if beats._row else 0


def beats_for_each(batches):
    found, before = [], last_beat()
    for batch in batches:
        assert before < (before := last_beat())
        found.append(batch.tolist())
    return found


class Generates(DataLoader):
    def __iter__(self):
        for start in range(0, len(self.dataset), self.batch_size):
            yield torch.tensor(self.dataset[start : start + self.batch_size])


class Chains:
    def __iter__(self):
        return itertools.chain(Generates.__iter__.__wrapped__(self))


class IsItsIterator(DataLoader):
    def __iter__(self):
        self.batches = Generates.__iter__.__wrapped__(self)
        return self

    def __next__(self):
        return next(self.batches)


class StaysOnTorch(DataLoader):
    def peek(self):
        return self._iterator._sampler_iter


def loaders():
    class DefinedLater(Chains, DataLoader):
        pass

    for kind in (Generates, DefinedLater, IsItsIterator, StaysOnTorch, StatefulDataLoader):
        yield kind(range(6), 2)
    for kind in (StaysOnTorch, StatefulDataLoader):
        yield kind(range(6), 2, num_workers=1, persistent_workers=True)


@in_ranks(1)
def test_each_batch_of_each_kind_of_loader_is_a_beat():
    supervise(new_watchdog())
    for loader in loaders():
        for _ in range(2):
            assert beats_for_each(loader) == [[0, 1], [2, 3], [4, 5]]
        gone = weakref.ref(loader)
        del loader
        gc.collect()
        assert gone() is None
    assert list(DataLoader(range(2), None)) == [0, 1] and slabloader.report()[-1]["accelerated"]


@in_ranks(1)
def test_uninstall_gives_every_class_its_methods_back():
    kinds = DataLoader, Generates, Chains, IsItsIterator, StatefulDataLoader
    before = [dict(vars(kind)) for kind in kinds]
    for _ in range(2):
        supervise(new_watchdog())
        for loader in loaders():
            assert len(beats_for_each(loader)) == 3
        slabloader.uninstall()
        assert [dict(vars(kind)) for kind in kinds] == before


@in_ranks(1)
def test_the_program_gets_the_iterator_that_its_loader_made_and_a_replay_beats():
    class Counts(torch.utils.data.IterableDataset):
        def __iter__(self):
            for number in range(6):
                seen.append(last_beat())
                yield number

    seen = []
    supervise(new_watchdog())
    first, second = (StatefulDataLoader(Counts(), 1) for _ in range(2))
    assert (batches := iter(first)) is first._iterator
    assert [int(next(batches)) for _ in range(4)] == [0, 1, 2, 3]
    second.load_state_dict(first.state_dict())
    seen.clear()
    assert [int(batch) for batch in second] == [4, 5]
    assert len(set(seen)) == 6


@in_ranks(1)
def test_a_generator_is_still_sent_to_thrown_into_and_closed():
    class Talks(DataLoader):
        def __iter__(self):
            try:
                yield (yield 1)
            except KeyError:
                yield "caught"
            finally:
                closed.append(True)

    closed = []
    supervise(new_watchdog())
    batches = iter(Talks(()))
    assert inspect.isgenerator(batches)
    assert [next(batches), batches.send(2), batches.throw(KeyError())] == [1, 2, "caught"]
    batches.close()
    assert closed


@in_ranks(1)
def test_outside_slabwatch_nothing_is_replaced():
    before = StatefulDataLoader.__iter__
    slabloader.install()
    assert StatefulDataLoader.__iter__ is before and "__init_subclass__" not in vars(DataLoader)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader, Generates])
@pytest.mark.parametrize(
    ("lengths", "taken", "expected"),
    [
        ((5, 3), (4, 3), "rank 1 had 3; rank 0 had 4 so far"),
        ((5, 3), (5, 3), "rank 1 had 3; rank 0 had 5"),
        ((5, 5), (2, 3), None),  # as in any other hang
        ((5, 5), (4, 5), None),
    ],
)
def test_only_data_that_has_ended_makes_the_counts_unequal(kind, lengths, taken, expected):
    def train():
        supervise(watchdog)
        rank = int(os.environ["RANK"])
        if rank == 0:
            list(DataLoader(list(range(9))))  # a loader that only one rank has
        batches = iter(kind(range(lengths[rank]), 1))
        for _ in range(taken[rank] + (taken[rank] == lengths[rank])):
            next(batches, None)
        list(DataLoader((1, 2)))

    watchdog = new_watchdog()
    try:
        run_in_ranks(2, train)
        found = watchdog.unequal_batches()
    finally:
        watchdog.close()
    assert found == (expected and f"the ranks had unequal numbers of batches: {expected}")


def test_the_report_of_a_hang_gives_the_counts(programs):
    script = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        other = dist.new_group()
        for batch in torch.utils.data.DataLoader(range(5 - 2 * dist.get_rank())):
            dist.all_reduce(batch)
        dist.barrier(other)
    """
    command = [sys.executable, "-m", "slabloader", "run", "--", *TORCHRUN, *programs.python(script)[1:]]
    runner = programs.run("--name train --heartbeat-timeout 3 --grace 0 --log-dir logs", command)
    counts = "the ranks had unequal numbers of batches: rank 1 had 3; rank 0 had 4 so far"
    assert runner.finish(timeout=100).code == 124
    assert counts in runner.err.partition("Its stacks")[0] and counts in job()["outcome"]
    assert [each["unequal_batches"] for each in programs.events() if each["event"] == "hang"] == [counts]
