"""What an earlier release pickled still opens, and works."""

import importlib.machinery
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

import slabloader
from slabloader import moved
from tests import released_objects

FIXTURES = Path(__file__).parent / "fixtures"
since_the_second_release = pytest.mark.parametrize("load", [2, "current"], indirect=True)


@pytest.fixture(scope="module")
def current():
    return released_objects.make()


@pytest.fixture(params=[1, 2, "current"])
def load(request, current):
    stored = FIXTURES / f"pickles-{request.param}.pkl"
    pickles = current if request.param == "current" else pickle.loads(stored.read_bytes())
    return lambda name: pickle.loads(pickles[name])


@pytest.mark.parametrize("name", ["arrays", "cache", "list", "errors", "images", "two views"])
def test_a_new_pickle_names_no_private_module(name, current):
    assert private_names(current[name]) == []


def test_nor_does_that_of_a_memmap_or_of_an_error_that_was_raised(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(4))
    dataset = slabloader.ArrayDataset(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    with pytest.raises(slabloader.CollateError) as caught:
        slabloader.Collator()([torch.ones(1), torch.ones(2)])
    assert private_names(stored := pickle.dumps((dataset, caught.value))) == []
    assert str(pickle.loads(stored)[1]) == str(caught.value)


def private_names(stored):
    texts = (text for _, text, _ in pickletools.genops(stored) if isinstance(text, str))
    return [text for text in texts if text.startswith("slabloader.")]


def test_a_memmap_as_both_releases_pickled_it(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(8)))
    place = {"path": str(tmp_path / "rows"), "start": 2, "mode": "r", "size": 3, "first_item": 2}
    state = pickle.dumps(place | {"shape": (3,), "strides": (-1,), "dtype": np.dtype("u1")}, 0)[:-1]
    column = b"cslabloader.datasets.pickling\n_InFile\n)\x81" + state + b"b"
    stored = b"cslabloader.datasets.arrays\nArrayDataset\n)\x81(Vcolumns\n(" + column + b"lVnames\nNdb."
    assert list(pickle.loads(stored)) == [(4,), (3,), (2,)]


# The module huggingface needs accelerate, so tests/frameworks has its turn.
@pytest.mark.parametrize("module", sorted(moved.MOVED.keys() - {"huggingface"}))
def test_each_moved_name_leads_somewhere_and_hides_no_module(module):
    found = importlib.import_module(f"slabloader.{module}")
    assert all(getattr(found, name) is moved.find(module, name) for name in moved.MOVED[module])
    folder = Path(slabloader.__file__).parent.joinpath(*module.split(".")[:-1])
    assert found.__spec__ or not importlib.machinery.PathFinder.find_spec(found.__name__, [str(folder)])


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
