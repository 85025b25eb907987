"""Through any chain of kills, saves, loads, looks and other shapes, a run equals an unbroken one.

A stream or sampler that does not repeat itself may end in an error instead, and no other may.

SLABLOADER_CHAINS=100 runs that many chains of each kind, in place of a few.
"""

import collections
import contextlib
import copy
import io
import itertools
import json
import os
import random
import signal

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from slabloader import DataLoader
from tests.collate.helpers import assert_same
from tests.leaks import wait_until
from tests.loader.helpers import MODES, TorchLoader, indices_of, logged, seed_all
from tests.loader.zoo import SAMPLERS, STREAMS, UNREPEATABLE, ZOO

CHAINS = int(os.environ.get("SLABLOADER_CHAINS", 3))
EPOCHS = 3


def stored(state, choose):
    if choose.random() < 0.5:
        with contextlib.suppress(TypeError):  # a tensor
            return json.loads(json.dumps(state))
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def begin(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return iter(loader)


def kill_a_worker(iterator, choose):
    at = choose.randrange(2)
    if iterator._executor.pids() and wait_until(lambda: iterator._executor.pids()[at]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(iterator._executor.pids()[at], signal.SIGKILL)


class Chain:
    def __init__(self, name, seed):
        self.choose = choose = random.Random(f"{name} {seed}")
        self.name, self.mode, self.steps = name, dict([*MODES.values()][seed % 3]), []
        self.own = {"snapshot_every_n_steps": choose.choice([None, None, 0, 1, 3, 1000]), "max_retries": 50}
        if name in STREAMS:
            self.own["stream_resume"] = choose.choice(["auto", "auto", "replay"])
        self.takes = [choose.choice([None, None, 1, 3]) for _ in range(EPOCHS)]
        self.found, self.optimizer = [], torch.optim.SGD([torch.zeros(1)])
        # Another worker count changes the augmentations, and how far ahead an abandoned sampler was drawn.
        self.reshapes = name in SAMPLERS and not any(self.takes) and "goes" not in name

    def make(self, kind=DataLoader):
        dataset, options = (ZOO | UNREPEATABLE)[self.name]()
        own = self.own if kind is DataLoader else {}
        return kind(dataset, **{"batch_size": 4, **options}, **self.mode, **own)

    def unbroken(self):
        # How far torch's persistent workers get in an abandoned stream depends on timing.
        is_timed = self.name in STREAMS and "persistent_workers" in self.mode and any(self.takes)
        seed_all()
        loader = self.make(DataLoader if is_timed else TorchLoader)
        epochs = (itertools.islice(begin(loader, epoch), take) for epoch, take in enumerate(self.takes))
        return [[*map(copy.deepcopy, batches)] for batches in epochs]  # each of torch's holds descriptors

    def resume(self):
        self.steps.append("resume")
        state = stored(self.loader.state_dict(), self.choose)
        self.loader.close()
        if self.reshapes and self.mode.get("num_workers"):
            self.mode["num_workers"] = self.choose.choice([2, 3])
        seed_all(self.choose.getrandbits(16))
        self.loader = self.make()
        self.loader.load_state_dict(state)
        if self.choose.random() < 0.3 and self.name in ZOO and any(self.found):
            left = state["shape"]["batches"] or 0
            # A look that meets the epoch's end has ended it.
            if state["epoch"]["finished"] or state["epoch"]["position"] < max(left, 4) - 2:
                self.steps.append("look")
                list(itertools.islice(self.loader, self.choose.choice([1, 2])))

    def broken(self):
        seed_all()
        self.loader, found = self.make(), self.found
        for epoch, take in enumerate(self.takes):
            found.append([])
            iterator = begin(self.loader, epoch)
            while take is None or len(found[-1]) < take:
                if (luck := self.choose.random()) < 0.25:
                    self.resume()
                    iterator = begin(self.loader, epoch)
                elif luck < 0.4 and self.mode:
                    self.steps.append("kill")
                    kill_a_worker(iterator, self.choose)
                if (batch := next(iterator, None)) is None:
                    break
                self.steps.append(epoch)
                found[-1].append(batch)
                self.optimizer.step()
            has_ended = take is None
            leads_to_next_epoch = has_ended or (hasattr(self.loader.sampler, "set_epoch") and not self.mode)
            if leads_to_next_epoch and self.choose.random() < 0.5:
                self.resume()
        self.loader.close()
        return found


@pytest.mark.parametrize("name", ZOO)
def test_kills_saves_and_loads(name, caplog):
    for seed in range(CHAINS):
        chain = Chain(name, seed)
        expected, found = chain.unbroken(), chain.broken()
        story = f"{seed}: {chain.mode} {chain.own} {chain.takes} {chain.steps}"
        assert [indices_of(epoch) for epoch in found] == [indices_of(epoch) for epoch in expected], story
        if not chain.reshapes:
            print(story)
            assert_same(found, expected)
        harmless = (
            "was killed by SIGKILL",
            "from a loader with num_workers",
            "gives the same numbers in every worker",  # as the generators that the zoo holds do
        )
        assert [line for line in logged(caplog) if not any(text in line for text in harmless)] == [], story


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_does_not_repeat_itself_gives_whole_epochs_or_an_error(name):
    errors = 0
    for seed in range(2 * CHAINS):
        chain = Chain(name, seed)
        chain.takes = [None] * EPOCHS
        whole = sorted(indices_of(chain.unbroken()[0]))
        try:
            chain.broken()
        except RuntimeError as error:
            assert "lose or repeat samples" in str(error)
            chain.loader.close()
            errors, last = errors + 1, indices_of(chain.found.pop())
            assert len(last) == len(set(last)), (seed, chain.steps)
        assert all(sorted(indices_of(epoch)) == whole for epoch in chain.found), (seed, chain.steps)
    assert errors


@pytest.mark.parametrize("kind", [DistributedSampler, StatefulDistributedSampler])
def test_other_numbers_of_ranks(kind):
    for seed in range(10 * CHAINS):
        choose = random.Random(seed)
        size, drop_last, shuffle = choose.randrange(1, 200), choose.random() < 0.2, choose.random() < 0.8
        states, seen, slack, is_over = [{}], collections.Counter(), 0, False
        while not is_over:
            ranks, batch_size = choose.choice([1, 2, 3, 4, 8]), choose.choice([1, 2, 5])
            if states[0] and ranks == states[0]["epoch"]["shard"][0]:
                batch_size = states[0]["shape"]["batch_size"]
            take, slack, loaders = choose.choice([0, 1, 2, 5, None]), slack + ranks - 1, []
            for rank in range(ranks):
                sampler = kind(range(size), ranks, rank, shuffle, seed, drop_last)
                loaders.append(DataLoader(range(size), batch_size, sampler=sampler))
                loaders[-1].load_state_dict(stored(choose.choice(states), choose))
            taken = [list(itertools.islice(begin(loader, 3), take)) for loader in loaders]
            assert len({len(batches) for batches in taken}) == 1
            seen.update(index for batches in taken for batch in batches for index in batch.tolist())
            states, is_over = (
                [loader.state_dict() for loader in loaders],
                take is None or len(taken[0]) < take,
            )
        if drop_last:
            assert max(seen.values(), default=1) == 1 and len(seen) >= size - slack, seed
        else:
            assert set(seen) == set(range(size)) and seen.total() <= size + slack, seed
        loader = DataLoader(
            range(size), batch_size, sampler=kind(range(size), ranks, 0, shuffle, seed, drop_last)
        )
        loader.load_state_dict(states[0])
        whole = DistributedSampler(range(size), ranks, 0, shuffle, seed, drop_last)
        whole.set_epoch(4)
        assert [index for batch in begin(loader, 4) for index in batch.tolist()] == list(whole), seed
