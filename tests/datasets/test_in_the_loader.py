"""The datasets through slabloader's DataLoader, against torch's."""

import sys

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from slabloader import ArrayDataset, Convert, DataLoader, SharedCache, SharedList
from tests.collate.helpers import assert_same

IMAGES = np.random.default_rng(0).integers(0, 256, (100, 28, 28, 3), dtype=np.uint8)
LABELS = np.arange(100)
DATASETS = {
    "Convert": lambda: ArrayDataset(x=Convert(IMAGES, dtype="f4", permute=(2, 0, 1), divide=255), y=LABELS),
    "Subset": lambda: Subset(TensorDataset(torch.from_numpy(IMAGES), torch.from_numpy(LABELS)), range(9, 99)),
    "SharedList": lambda: ArrayDataset(IMAGES, SharedList(map(str, LABELS))),
    "SharedCache": lambda: SharedCache(ArrayDataset(IMAGES, LABELS), transform=lambda it: it[0] + it[1]),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_the_batches_are_torchs(name, workers):
    def epoch(loader_class, workers):
        generator = torch.Generator().manual_seed(0)
        return list(loader_class(DATASETS[name](), 32, True, num_workers=workers, generator=generator))

    assert_same(epoch(DataLoader, workers), epoch(torch.utils.data.DataLoader, 0))


def test_a_gather_reads_no_single_sample():
    loader, called = DataLoader(DATASETS["Convert"](), 32, shuffle=True), set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code))
    try:
        assert sum(len(batch["y"]) for batch in loader) == 100
    finally:
        sys.setprofile(None)
    assert called and ArrayDataset.__getitem__.__code__ not in called
