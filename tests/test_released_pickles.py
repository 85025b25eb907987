"""What an earlier release pickled still opens, and works."""

import pickle
from pathlib import Path

import pytest
import torch

import slabloader
from tests import released_objects

FIXTURES = Path(__file__).parent / "fixtures"
since_the_second_release = pytest.mark.parametrize("load", [2, "current"], indirect=True)


@pytest.fixture(params=[1, 2, "current"])
def load(request):
    stored = FIXTURES / f"pickles-{request.param}.pkl"
    pickles = released_objects.make() if request.param == "current" else pickle.loads(stored.read_bytes())
    return lambda name: pickle.loads(pickles[name])


def test_loaders(load):
    loader = load("loader")
    assert [batch.tolist() for batch in loader] == [[0, 0.5], [1], [2, 2.5]]
    assert loader.state_dict()["epoch"]["finished"]
    assert type(load("runtime")) in (type(loader._runtime), type(None))  # it opens, and holds nothing
    expected = torch.utils.data.DataLoader(range(8), 4, True, generator=torch.Generator().manual_seed(3))
    assert torch.equal(torch.cat(list(load("loader with workers"))), torch.cat(list(expected)))


def test_bad_samples_and_errors(load):
    bad = load("bad sample")
    assert (bad.index, type(bad.error), bad.description) == (3, KeyError, "half-3")
    assert "Original Traceback" in str(bad.error)
    errors = [(type(error), str(error)) for error in load("errors")]
    assert errors == [(slabloader.CollateError, "shapes"), (slabloader.WorkerError, "died")]


def test_the_collator(load):
    batch = load("collator")([{"ids": [1]}, {"ids": [2, 3]}])
    assert batch["ids"].tolist() == [[-1, 1], [2, 3]]
    assert batch["mask"].tolist() == [[False, True], [True, True]]


def test_datasets(load):
    ((images, labels),) = slabloader.DataLoader(load("arrays"), 4)
    assert torch.equal(images, torch.arange(24.0).reshape(4, 2, 3) / 255)
    assert labels.tolist() == [0, 1, 2, 3]
    assert [load("cache")[index] for index in (1, 2)] == [0.5, 1.0]
    assert list(load("list")) == ["a", {"b": 2}]


@since_the_second_release
def test_images_and_sample_seeding_draw_what_they_drew(load):
    drawn = pickle.loads((FIXTURES / "pickles-2-batches.pkl").read_bytes())
    for name in ("images", "two views"):
        torch.manual_seed(0)
        (batch,) = slabloader.DataLoader(load(name), 4)
        assert [field.tolist() for field in batch] == drawn[name]
    with load("seeded loader") as loader:
        assert [torch.cat(list(loader)).tolist() for _ in range(2)] == drawn["seeded loader"]
