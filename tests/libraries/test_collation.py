"""The libraries' own tensors and collate functions give torch's batches, made in slabs."""

import warnings

import pytest
import torch

import slabloader
from slabloader.cli.fingerprint import fingerprint
from tests.slabs.helpers import place_in_pool

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from monai.data import MetaTensor, list_data_collate
    from torch_geometric.data import Data
    from torch_geometric.loader.dataloader import Collater
    from torchvision import tv_tensors
    from torchvision.transforms import v2


def pixels(number):
    return torch.rand(64, 64, 3, generator=torch.Generator().manual_seed(number)).permute(2, 0, 1)


def volumes():
    return [MetaTensor(pixels(at)[None], torch.eye(4) * (at + 1), {"file": f"{at}.nii"}) for at in range(8)]


def described(batch):
    return [fingerprint([part, vars(part)]) for part in (batch if type(batch) is list else [batch])]


def both_ways(samples, **options):
    found = []
    for kind in (torch.utils.data.DataLoader, slabloader.DataLoader):
        torch.manual_seed(0)
        found.append(list(loader := kind(samples, 4, **options)))
    return *found, loader.stats()["fallbacks"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_tv_tensors(workers, return_type):
    samples = [(tv_tensors.Image(pixels(at)), tv_tensors.Mask(pixels(at)[0] > 0.5)) for at in range(8)]
    with tv_tensors.set_return_type(return_type):
        theirs, ours, fallbacks = both_ways(samples, num_workers=workers)
    assert list(map(described, ours)) == list(map(described, theirs)) and not fallbacks


def test_meta_tensors_keep_their_metadata():
    theirs, ours, _ = both_ways(volumes())
    assert list(map(described, ours)) == list(map(described, theirs))
    assert type(ours[1]) is MetaTensor and "4.nii" in ours[1].meta["file"]


def graphs():
    return [Data(pixels(at).flatten(0, 1), torch.tensor([[0, at], [at, 0]])) for at in range(8)]


def mixed(kind):
    mix = kind(num_classes=8)
    return lambda samples: mix(*torch.utils.data.default_collate(samples))[0]


def images():
    return [(tv_tensors.Image(pixels(at)), at) for at in range(8)]


@pytest.mark.parametrize(
    ("make", "collate", "largest"),
    [
        (volumes, list_data_collate, lambda batch: batch),
        (graphs, Collater([]), lambda batch: batch.x),
        (images, mixed(v2.CutMix), lambda batch: batch),
        (images, mixed(v2.MixUp), lambda batch: batch),
    ],
    ids=["monai", "pyg", "cutmix", "mixup"],
)
def test_the_trainer_gets_the_memory_that_a_collate_function_wrote(make, collate, largest):
    def with_place(samples):
        batch = collate(samples)
        return batch, place_in_pool(largest(batch))

    theirs, ours, _ = both_ways(make(), collate_fn=with_place, num_workers=1)
    for (expected, _), (batch, place) in zip(theirs, ours, strict=True):
        assert described(batch) == described(expected)
        assert place_in_pool(largest(batch)) == place is not None
