"""A collate function's own tensors are made in slabs, and are torch's."""

import threading

import pytest
import torch
from torch import cat
from torch.autograd import forward_ad
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn

from slabloader import ArrayDataset
from tests.collate.helpers import assert_same
from tests.slabs.helpers import drop_in, forked, in_child, in_shared_slab, place_in_pool, plug_in

both = pytest.mark.parametrize("loader_of", [drop_in, plug_in])
SAMPLES = list(torch.rand(12, 3, 64, 48, generator=torch.Generator().manual_seed(0)))


class Counted(torch.Tensor):
    """Knows torch's functions by their identity, as MONAI's and PyG's tensors do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.stack or func is torch.cat:
            result.parts = len(args[0])
        return result


def summed(rows):
    total = torch.zeros((len(rows), *rows[0].shape))
    for at, row in enumerate(rows):
        total[at] += row
    return total


def into_shared(rows):
    out = rows[0].new(rows[0].untyped_storage()._new_shared(sum(row.nbytes for row in rows)))
    return torch.cat(rows, out=out.resize_(3 * len(rows), 64, 48))


def tangent_of(join, rows):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(join([forward_ad.make_dual(row, 2 * row) for row in rows])).tangent


PLACED = {
    "stack": torch.stack,
    "last axis": lambda rows: torch.stack(rows, -1),
    "imported cat": lambda rows: cat(rows, 1),
    "ragged": lambda rows: torch.cat([row[:, at:] for at, row in enumerate(rows)], -2),
    "transposed": lambda rows: torch.stack([row.mT for row in rows]),
    "bfloat16": lambda rows: torch.stack([row.bfloat16() for row in rows]),
    "subclass": lambda rows: default_collate([row.as_subclass(Counted) for row in rows]),
    "torch's handler": collate_tensor_fn,
    "mixed up": lambda rows: (batch := default_collate(rows)).roll(1, 0).mul_(0.25).add_(batch),
    "clone": lambda rows: default_collate(rows).clone(),
    "zeros": summed,
    "shared": into_shared,
}
LEFT_TO_TORCH = {
    "small": lambda rows: torch.stack([row[0, 0] for row in rows]),
    "promoted": lambda rows: torch.stack([rows[0].half(), *rows[1:]]),
    "empty": lambda rows: torch.cat([torch.zeros(0), *rows]),
    "channels last": lambda rows: cat([row[None].to(memory_format=torch.channels_last) for row in rows]),
    "history": lambda rows: torch.tensor(cat([row.clone().requires_grad_() for row in rows]).requires_grad),
    "sparse": lambda rows: torch.cat([row.to_sparse() for row in rows]).to_dense() + 0,
    "grown": lambda rows: torch.stack(rows).resize_(5, 3, 64, 48).index_fill_(0, torch.tensor(4), 0),
    "out": lambda rows: torch.stack(rows, out=torch.zeros(2, 3, 64, 48).resize_(0)),
    "vmap": lambda rows: torch.vmap(lambda row: torch.cat([row, row, row]))(torch.stack(rows)) + 0,
    "tangent": lambda rows: tangent_of(torch.cat, rows),
    "collated tangent": lambda rows: tangent_of(default_collate, rows),
    "meta": lambda rows: torch.tensor(torch.zeros(1 << 20, device="meta").is_meta),
}


def in_every_way(rows):
    made = {name: way(rows) for name, way in (PLACED | LEFT_TO_TORCH).items()}
    return made, {name for name, tensor in made.items() if in_shared_slab(tensor)}


@both
def test_results_are_torchs_and_are_made_in_place(loader_of, monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or the first dual tensor has torch compile for seconds
    batches = list(loader_of(SAMPLES, collate_fn=in_every_way, num_workers=1))
    for number, (made, placed) in enumerate(batches):
        assert_same(made, in_every_way(SAMPLES[4 * number : 4 * number + 4])[0])
        assert placed == set(PLACED) and made["subclass"].parts == 4
    assert len(batches) == 3


@both
def test_the_trainer_gets_the_very_slab(loader_of):
    def collate(rows):
        batch = torch.stack(rows)
        return batch, place_in_pool(batch)

    for batch, place in loader_of(SAMPLES, collate_fn=collate, num_workers=1):
        assert place_in_pool(batch) == place is not None


class Reusing:
    def __init__(self, first, keep):
        self.first, self.keep, self.kept = first, keep, None

    def __call__(self, rows):
        if self.kept is None:
            batch = self.first(rows)
            self.kept = self.keep(batch)
            return batch
        return torch.as_tensor(self.kept).copy_(torch.stack(rows))


@both
@pytest.mark.parametrize("first", [torch.stack, default_collate, summed, collate_tensor_fn])
@pytest.mark.parametrize("keep", [lambda batch: batch, torch.Tensor.numpy], ids=["tensor", "array"])
def test_a_buffer_that_is_kept_and_reused_changes_no_earlier_batch(loader_of, first, keep):
    batches = list(loader_of(SAMPLES, collate_fn=Reusing(first, keep), num_workers=1))
    assert torch.equal(torch.cat(batches), torch.stack(SAMPLES))


SOURCES = {
    "samples": lambda: [(row,) for row in SAMPLES],
    "subclass": lambda: [(row.as_subclass(Counted),) for row in SAMPLES],
    "gathered": lambda: ArrayDataset(torch.stack(SAMPLES), torch.arange(12)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_transform_that_keeps_its_batch_changes_no_earlier_one(source):
    kept = []

    def transform(batch):
        kept.append(batch[0])
        return kept[0].copy_(kept[-1])

    batches = list(drop_in(SOURCES[source](), batch_transform=transform, num_workers=1))
    assert torch.equal(torch.cat(batches), torch.stack(SAMPLES))


@pytest.mark.parametrize("source", SOURCES)
def test_a_transform_that_keeps_nothing_costs_no_copy(source):
    def transform(batch):
        return batch[0], place_in_pool(batch[0])

    for batch, place in drop_in(SOURCES[source](), batch_transform=transform, num_workers=1):
        assert place_in_pool(batch) == place is not None


def test_a_function_that_keeps_everything_is_given_one_slab():
    kept = []

    def collate(rows):
        kept.append(torch.stack(rows))
        return sum(map(in_shared_slab, kept))

    assert list(drop_in(SAMPLES, collate_fn=collate, num_workers=1)) == [1, 1, 1]


@both
def test_a_kept_buffer_can_grow_later(loader_of):
    kept = []

    def collate(rows):
        if not kept:
            kept.append(torch.zeros(2, 3, 64, 48))
            return torch.stack(rows)
        return kept[0].resize_(4, 3, 64, 48).copy_(torch.stack(rows))

    batches = list(loader_of(SAMPLES, collate_fn=collate, num_workers=1))
    assert torch.equal(torch.cat(batches), torch.stack(SAMPLES))


def test_views_follow_a_tensor_that_grows():
    def collate(rows):
        batch = torch.stack(rows)
        first = batch[0]
        batch.resize_(5, 3, 64, 48)[4] = 1
        first.zero_()
        return batch

    assert_same(next(iter(drop_in(SAMPLES, collate_fn=collate, num_workers=1))), collate(SAMPLES[:4]))


def test_an_array_still_views_a_tensor_that_was_emptied():
    def collate(rows):
        batch = torch.zeros(4, 3, 64, 48)
        array = batch.numpy()
        torch.stack(rows, out=batch.resize_(0))
        return torch.from_numpy(array)

    assert_same(next(iter(drop_in(SAMPLES, collate_fn=collate, num_workers=1))), collate(SAMPLES[:4]))


@both
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_grows(loader_of):
    def collate(rows):
        return torch.stack(rows, out=torch.zeros(2, 3, 64, 48))

    assert torch.equal(
        torch.cat(list(loader_of(SAMPLES, collate_fn=collate, num_workers=1))), torch.stack(SAMPLES)
    )


def test_appending_in_a_loop_takes_few_slabs_and_later_none():
    def collate(rows):
        batch, placed = torch.stack(rows), 0
        for row in SAMPLES:
            batch = torch.cat([batch, row[None]])
            placed += in_shared_slab(batch)
        return batch, placed

    (batch, placed), (_, later) = drop_in(SAMPLES[:8], collate_fn=collate, num_workers=1)
    assert torch.equal(batch, torch.stack(SAMPLES[:4] + SAMPLES)) and 0 < placed <= 4 and not later


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_the_function_takes_no_slab():
    def check():
        assert not in_shared_slab(torch.stack(SAMPLES))

    assert list(drop_in(SAMPLES[:4], collate_fn=lambda rows: in_child(check), num_workers=1)) == [None]


@pytest.mark.native
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_the_function_has_its_own_copy():
    def collate(rows):
        batch = torch.stack(rows)

        def check():
            assert torch.equal(batch, torch.stack(rows))
            batch.zero_()

        with forked(check):
            batch += 1
        return batch

    (batch,) = drop_in(SAMPLES[:4], collate_fn=collate, num_workers=1)
    assert torch.equal(batch, torch.stack(SAMPLES[:4]) + 1)


@both
def test_an_array_among_tensors_fails_as_in_torchs_workers(loader_of):
    samples = [SAMPLES[0], SAMPLES[1].numpy()]
    for loader in (torch.utils.data.DataLoader(samples, 2, num_workers=1), loader_of(samples, num_workers=1)):
        batches = iter(loader)
        with pytest.raises(AttributeError, match="has no attribute 'numel'"):
            next(batches)
        assert not list(batches)


def test_torchs_errors_stay():
    def collate(rows):
        return torch.cat([rows[0], *(row[:, 1:] for row in rows)])

    with pytest.raises(RuntimeError, match="Sizes of tensors must match except in dimension 0"):
        list(drop_in(SAMPLES, collate_fn=collate, num_workers=1))


def test_samples_and_other_threads_keep_their_own_memory():
    class Joined(list):
        def __getitem__(self, index):
            return in_shared_slab(torch.cat(SAMPLES))

    def collate(found):
        thread = threading.Thread(target=lambda: found.append(in_shared_slab(torch.cat(SAMPLES))))
        thread.start()
        thread.join()
        return found, get_worker_info() and in_shared_slab(torch.cat(SAMPLES))

    assert list(drop_in(Joined(range(8)), collate_fn=collate, num_workers=1)) == [([False] * 5, True)] * 2
