"""Small real datasets, and the comparison of a loader with torch's. Torchvision's own code is the oracle."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import slabloader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture(rng, height, width):
    coarse = rng.integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_folder(root, count=12, scale=1):
    rng = np.random.default_rng(0)
    for at in range(count):
        (root / f"c{at % 3}").mkdir(exist_ok=True)
        size = (20, 110) if at == 5 else (95, 21) if at == 7 else rng.integers(30, 70, 2).tolist()
        picture(rng, *(side * scale for side in size)).save(
            root / f"c{at % 3}/{at:02}.jpg", subsampling=at % 3
        )
    return root


def in_memory(kind, transform, count=12, **attributes):
    """The real class, with noise in place of its download."""
    dataset, rng = object.__new__(kind), np.random.default_rng(1)
    datasets.VisionDataset.__init__(dataset, ".", transform=transform)
    labels = rng.integers(0, 10, count)
    if issubclass(kind, datasets.MNIST):
        dataset.data = torch.from_numpy(rng.integers(0, 256, (count, 28, 28), np.uint8))
        dataset.targets, dataset.compat = torch.from_numpy(labels), True
        if kind is datasets.QMNIST:
            dataset.targets = torch.from_numpy(rng.integers(0, 10, (count, 8)))
    elif kind is datasets.SVHN:
        dataset.data, dataset.labels = rng.integers(0, 256, (count, 3, 32, 32), np.uint8), labels
    else:
        dataset.data, dataset.targets = rng.integers(0, 256, (count, 32, 32, 3), np.uint8), labels.tolist()
    vars(dataset).update(attributes)
    return dataset


def exactly(value):
    if isinstance(value, torch.Tensor):
        flat = value.detach().as_subclass(torch.Tensor).flatten().clone().view(torch.uint8)
        return type(value), value.dtype, tuple(value.shape), value.stride(), flat.numpy().tobytes()
    if isinstance(value, list | tuple):
        return type(value), [*map(exactly, value)]
    return type(value), value.tobytes() if isinstance(value, Image.Image | np.generic) else value


def as_seen(samples):
    """A collate function that shows all that one could see."""
    return [*map(exactly, samples)]


def epoch(loader, seed=0, after_batch=None):
    """Its batches, the type of each error in place of a batch, and the generators afterwards."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    seen, iterator = [], iter(loader)
    while True:
        try:
            seen.append(exactly(next(iterator)))
        except StopIteration:
            return seen, torch.get_rng_state().numpy().tobytes(), random.getstate(), np.random.rand()
        except Exception as error:
            seen.append(RuntimeError if isinstance(error, slabloader.CollateError) else type(error))
        if after_batch is not None:
            after_batch(len(seen))


def compared(dataset, batch_size=4, seed=0, ours=None, **options):
    """Asserts that an epoch equals torch's. Returns why each step is not fast, by its name."""
    theirs = epoch(torch.utils.data.DataLoader(dataset, batch_size, **options), seed)
    with slabloader.DataLoader(dataset, batch_size, **options, **ours or {}) as loader:
        mine = epoch(loader, seed)
        if mine != theirs:  # Pytest would take minutes to show how the bytes differ.
            raise AssertionError(f"other batches or draws than torch's, for {vars(dataset).get('transform')}")
        return reasons(loader)


def reasons(loader):
    return {step["name"]: step["reason"] for step in loader.stats()["fast_samples"]}


def is_fast(found):
    return bool(found) and not any(found.values())


def usual(library=transforms, tensor_first=False):
    steps = [library.RandomResizedCrop(24), library.RandomHorizontalFlip()]
    if library is transforms:
        return library.Compose([*steps, library.ToTensor(), library.Normalize(list(MEAN), STD)])
    steps.insert(0 if tensor_first else 2, library.ToImage())
    return library.Compose([*steps, library.ToDtype(torch.float32, scale=True), library.Normalize(MEAN, STD)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("folder"))


@pytest.fixture(autouse=True)
def one_thread():
    """Torch's threads spin longer than these small pictures take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
