"""PyTorch Geometric's Collater is the oracle for the code that joins graphs."""

import random
import warnings

import pytest
import torch

import slabloader
from tests.collate.helpers import assert_same

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Data, HeteroData, InMemoryDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.loader.dataloader import Collater

ATTRIBUTES = {
    "x": [lambda n: torch.rand(n, 3), lambda n: torch.rand(3, n).t(), lambda n: torch.randint(5, (n,))],
    "pos": [lambda n: torch.rand(n, 2).double()],
    "num_nodes": [lambda n: n + 1],
    "edge_index": [
        lambda n: torch.randint(n or 1, (2, 2 * n)),
        lambda n: torch.randint(n or 1, (n, 2)).t(),
        lambda n: torch.randint(n or 1, (2, n), dtype=torch.int32),
        lambda n: EdgeIndex(torch.randint(n or 1, (2, n)), sparse_size=(n, n)),
    ],
    "face": [lambda n: torch.randint(9, (3, n))],
    "root_index": [
        lambda n: torch.tensor(n),
        lambda n: torch.arange(n),
        int,
        lambda n: torch.ones(2, 2, n).long(),
    ],
    "y": [lambda n: torch.tensor([n]), lambda n: torch.tensor(n / 2), int, float, lambda n: torch.ones(1, n)],
    "mask": [lambda n: torch.rand(n) > 0.5, lambda n: torch.ones(n, dtype=[torch.int8, torch.half][n % 2])],
    "image": [lambda n: torch.rand(n, 2, 3, 4).permute(0, 3, 1, 2), lambda n: torch.rand(n, 2, 2).bfloat16()],
    "name": [str, lambda n: {"a": torch.ones(n)}, lambda n: [torch.ones(n)]],
    "x_batch": [lambda n: torch.zeros(n + 1, dtype=torch.int64)],
    "ptr": [lambda n: torch.tensor([0, n])],
}


def random_graphs(rng):
    keys = rng.sample(list(ATTRIBUTES), rng.randint(1, 5)) + ["x"] * (rng.random() < 0.7)
    makers, least = {key: rng.choice(ATTRIBUTES[key]) for key in keys}, rng.choice([0, 1, 1])
    sizes = [rng.randint(least, 4) for _ in range(rng.randint(1, 5))]
    return [Data(**{key: make(size) for key, make in makers.items()}) for size in sizes], keys


def parts(batch):
    """All that it holds, and the graphs that it comes apart into."""
    try:
        graphs = [graph.to_dict() for graph in batch.to_data_list()]
    except Exception as error:
        graphs = type(error)
    return type(batch), batch.to_dict(), batch._slice_dict, batch._inc_dict, batch.num_graphs, graphs


def outcome(collate, graphs):
    try:
        return parts(collate(graphs))
    except Exception as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_every_batch_is_the_collaters(monkeypatch):
    monkeypatch.setattr(
        "slabloader.known.collation.confirm", lambda *_: None
    )  # which would hide a difference
    taken = 0
    for seed in range(1500):
        torch.manual_seed(seed)
        graphs, keys = random_graphs(rng := random.Random(seed))
        theirs = Collater(graphs, *(rng.sample(keys, 1) if rng.random() < 0.3 else None for _ in range(2)))
        ours = slabloader.Collator(theirs)
        assert_same(outcome(ours, graphs), outcome(theirs, graphs))
        taken += ours.recipe.known.steps == [("Collater", None)]
    assert taken > 800


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return 100 if key == "edge_index" else 0

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "y" else super().__cat_dim__(key, value, *args, **kwargs)


def graphs_of(kind):
    torch.manual_seed(0)
    return [kind(torch.rand(n, 200), torch.randint(n, (2, 3 * n)), y=torch.rand(2)) for n in range(40, 52)]


def in_memory():
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs_of(Data))
    return dataset


def mixed_kinds():
    return [HeteroData(paper={"x": graph.x}) for graph in graphs_of(Data)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "is_fast"),
    [
        (lambda: graphs_of(Data), True),
        (in_memory, True),
        (lambda: graphs_of(Pair), False),
        (lambda: graphs_of(Data)[:1] + [Pair(**graph.to_dict()) for graph in graphs_of(Data)[:3]], False),
        (mixed_kinds, False),
    ],
)
def test_the_librarys_own_loader(make, is_fast, workers):
    def batches():
        return [outcome(lambda batch: batch, each) for each in DataLoader(make(), 4, num_workers=workers)]

    theirs = batches()
    slabloader.install()
    try:
        assert_same(batches(), theirs)
        assert slabloader.report()[-1]["fast_samples"][-1]["fast"] == is_fast
    finally:
        slabloader.uninstall()


def test_a_method_that_is_replaced_later_is_noticed(monkeypatch):
    ours, graphs = slabloader.Collator(Collater([])), graphs_of(Data)
    before = ours(graphs).edge_index
    monkeypatch.setattr(Data, "__inc__", lambda *_: 0)
    assert ours(graphs).edge_index.max() < 52 < before.max()
