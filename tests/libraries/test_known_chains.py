"""Random chains of known steps give torchvision's own bytes, types, strides, errors and draws."""

import os
import random
import subprocess
import sys

import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

import slabloader
from tests.libraries import known
from tests.libraries.known import MEAN, STD, as_seen, compared, epoch, in_memory, is_fast, usual

CHAINS = int(os.environ.get("SLABLOADER_KNOWN_CHAINS", "80"))
folder, one_thread = known.folder, known.one_thread


def geometry(rng, library, channels):
    def size():
        return rng.choice([rng.randint(1, 40), (rng.randint(1, 40), rng.randint(1, 40)), 28, 32])

    def padding():
        sides = [rng.randint(0, 6) for _ in range(rng.choice([1, 2, 4]))]
        fill = rng.choice([0, 0, 77, tuple(rng.sample(range(256), channels))])
        mode = rng.choice(["constant", "constant", "edge", "reflect", "symmetric"])
        return {"padding": rng.choice([sides, sides[0]]), "fill": fill, "padding_mode": mode}

    how = rng.choice([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
    scale, ratio = (
        rng.choice([(0.08, 1.0), (0.9, 1), (1, 1)]),
        rng.choice([(0.75, 4 / 3), (1, 1), (0.2, 0.5)]),
    )
    return rng.choice(
        [
            lambda: library.RandomHorizontalFlip(rng.choice([0.5, 0.3, 0, 1])),
            lambda: library.RandomVerticalFlip(),
            lambda: library.CenterCrop(size()),
            lambda: library.Pad(**padding()),
            lambda: library.RandomCrop(size(), pad_if_needed=rng.random() < 0.7, **padding()),
            lambda: library.RandomCrop(size(), pad_if_needed=rng.random() < 0.5),
            lambda: library.RandomCrop(size(), pad_if_needed=True, **padding() | {"padding": None}),
            lambda: library.Resize(size(), how),
            lambda: library.Resize(rng.randint(8, 30), how, max_size=rng.randint(31, 50)),
            lambda: library.RandomResizedCrop(size(), scale, ratio, how),
        ]
    )()


def chain(rng, channels):
    library = rng.choice([v1, v2])
    steps = [geometry(rng, library, channels) for _ in range(rng.randint(0, 4))]
    dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64])
    to_float = [library.ConvertImageDtype(dtype)]
    if library is v2:
        to_tensor = rng.choice([v2.ToImage(), v2.PILToTensor()])
        to_float = rng.choice([to_float, [v2.ToDtype(dtype, scale=rng.random() < 0.8)]])
    elif rng.random() < 0.6:
        to_tensor, to_float = v1.ToTensor(), []
    else:
        to_tensor = v1.PILToTensor()
    steps.insert(rng.choice([len(steps), len(steps), 0, rng.randint(0, len(steps))]), to_tensor)
    if rng.random() < 0.85:
        steps += to_float
        steps += [library.Normalize(MEAN[:channels], STD[:channels], rng.random() < 0.3)] * rng.randint(0, 1)
    steps += [geometry(rng, library, channels)] * (rng.random() < 0.25)
    steps += [v2.ToPureTensor()] * (library is v2 and rng.random() < 0.3)
    return library.Compose(steps)


def test_random_chains(folder):
    fast = 0
    for seed in range(CHAINS):
        rng = random.Random(seed)
        kind = rng.choice([None, None, datasets.CIFAR10, datasets.MNIST])
        transform = chain(rng, 1 if kind is datasets.MNIST else 3)
        dataset = datasets.ImageFolder(folder, transform) if kind is None else in_memory(kind, transform)
        found = compared(dataset, rng.choice([1, 4]), seed)
        compared(dataset, 4, seed, collate_fn=as_seen)
        assert "other pixels" not in str(found), transform
        fast += is_fast(found)
    assert fast > CHAINS * 0.6


@pytest.mark.parametrize("collate_fn", [None, as_seen])
@pytest.mark.parametrize("transform", [usual(v1), usual(v2)])
def test_the_librarys_code_does_not_run(folder, transform, collate_fn):
    loader = slabloader.DataLoader(datasets.ImageFolder(folder, transform), 4, collate_fn=collate_fn)
    epoch(loader)
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        epoch(loader)
    finally:
        sys.setprofile(None)
    assert not {Image.Image.resize.__code__, datasets.ImageFolder.__getitem__.__code__} & called


def test_many_boxes():
    """About one in a thousand depends on how torch's exp rounds."""
    transform = v1.Compose([v1.RandomResizedCrop(2, ratio=(0.3, 3)), v1.PILToTensor()])
    data = torch.randint(0, 256, (1, 300, 400), dtype=torch.uint8).expand(5000, -1, -1)
    dataset = in_memory(datasets.MNIST, transform, 5000, data=data)
    assert is_fast(compared(dataset, 500))


def test_the_strides_of_v2_follow_the_crop():
    dataset = in_memory(datasets.CIFAR10, usual(v2, tensor_first=True), 300)
    compared(dataset, 300, collate_fn=as_seen)
    torch.manual_seed(0)
    assert len({dataset[at][0].stride() for at in range(300)}) == 2


def test_torchs_kernels_without_vector_instructions():
    """They round uniform numbers twice, and v2 then resizes bytes in floating point."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "random or boxes"],
        env=os.environ | {"ATEN_CPU_CAPABILITY": "default", "SLABLOADER_KNOWN_CHAINS": "25"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in result.stdout, result.stdout
