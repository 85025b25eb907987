"""Whichever way the loader reads Images, the crops are those of reading sample by sample."""

import os
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from slabloader import ArrayDataset, CollateError, DataLoader, Images
from slabloader.datasets.images.rendering import Rendering
from tests.datasets.helpers import assert_same
from tests.datasets.image_files import photos

COUNT, BAD = 24, 7


class OneByOne:
    """Hides a dataset from the gather."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.fixture
def paths(tmp_path):
    return photos(tmp_path, COUNT)


def of_files(paths, **options):
    images = Images(paths, size=16, crop="random_resized", flip=0.5, **options)
    return ArrayDataset(images, np.arange(COUNT))


def cached_files(paths):
    return of_files(paths, cache=True)


def views_of_arrays(paths):
    pixels = np.random.default_rng(0).integers(256, size=(COUNT, 16, 16, 3), dtype=np.uint8)
    images = Images(pixels, size=16, crop="random", padding=4, flip=0.5)
    return Subset(ArrayDataset(one=images, label=np.arange(COUNT), other=images), range(COUNT)[::-1])


each_source = pytest.mark.parametrize("build", [cached_files, views_of_arrays])


def epochs(dataset, kind=DataLoader, count=2, **options):
    torch.manual_seed(0)
    loader = kind(dataset, 5, shuffle=True, **options)
    return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
@each_source
def test_batches_are_torchs_and_no_row_is_made_alone(build, paths, workers, monkeypatch):
    dataset = build(paths)
    expected = epochs(dataset, torch.utils.data.DataLoader, num_workers=workers)
    monkeypatch.delattr(Rendering, "row")
    assert_same(epochs(dataset, num_workers=workers), expected)


@each_source
def test_sample_seeding_gives_one_result(build, paths, caplog):
    dataset = build(paths)
    expected = epochs(OneByOne(dataset), seeding="sample")
    for source in (dataset, OneByOne(dataset)):
        for options in ({}, {"num_workers": 2}, {"concurrency": 3}):
            assert_same(epochs(source, seeding="sample", **options), expected)
    assert caplog.text == ""


@pytest.mark.parametrize("options", [{"num_workers": 2}, {}, {"seeding": "sample"}], ids=str)
@each_source
def test_a_resume_repeats_the_crops(build, paths, options):
    dataset = build(paths)
    expected = epochs(dataset, count=1, **options)
    torch.manual_seed(0)
    with DataLoader(dataset, 5, shuffle=True, **options) as loader:
        batches = iter(loader)
        first, state = [next(batches), next(batches)], loader.state_dict()
        generator = torch.get_rng_state()
    torch.manual_seed(1)
    if not options:  # the trainer's own generator is the checkpoint's business
        torch.set_rng_state(generator)
    loader = DataLoader(dataset, 5, shuffle=True, **options)
    loader.load_state_dict(state)
    assert_same([*first, *loader], expected)


def test_other_start_methods(paths):
    pixels = (
        torch.arange(COUNT * 128 * 128 * 3).to(torch.uint8).view(COUNT, 128, 128, 3)
    )  # large enough to share
    files = Images(paths, size=8, crop="random", cache=True)
    dataset = ArrayDataset(files, Images(pixels, size=8, crop="random", follows=False))
    found = epochs(dataset, count=1, num_workers=1, multiprocessing_context="forkserver")
    assert files.stats()["cached"] == COUNT
    assert_same(found, epochs(dataset, count=1, num_workers=1))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"seeding": "sample"}, {"concurrency": 2}], ids=str
)
def test_a_bad_file_leaves_the_other_crops_alone(paths, on_error, options):
    paths[BAD].write_bytes(paths[BAD].read_bytes()[:-100])
    dataset, options = of_files(paths), options | {"on_error": on_error}
    assert_same(epochs(dataset, count=1, **options), epochs(OneByOne(dataset), count=1, **options))
    loader = DataLoader(dataset, 5, **options)
    assert sum(len(labels) for _, labels in loader) == COUNT - (on_error == "skip")
    assert [(bad.index, bad.description) for bad in loader.bad_samples] == [(BAD, str(paths[BAD]))]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_file_is_raised_as_it_is(paths, workers):
    paths[BAD].unlink()
    with pytest.raises(FileNotFoundError, match=r"7\.jpg"):
        epochs(Subset(of_files(paths), [1, BAD]), num_workers=workers)


def test_a_file_that_kills_its_decoder_is_found(paths, monkeypatch):
    def deadly(path, *arguments, stock=open, **options):
        if path == str(paths[BAD]):
            os.kill(os.getpid(), signal.SIGKILL)
        return stock(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", deadly)
    loader = DataLoader(of_files(paths), 5, num_workers=1, on_error="skip")
    assert sum(len(labels) for _, labels in loader) == COUNT - 1
    assert [bad.description for bad in loader.bad_samples] == [str(paths[BAD])]


def test_files_that_keep_their_sizes(paths):
    dataset = ArrayDataset(Images(paths))
    assert [batch[0].shape[2] for batch in DataLoader(dataset)][:3] == [40, 41, 42]
    with pytest.raises(CollateError):
        next(iter(DataLoader(dataset, 2)))
