"""Lightning, Accelerate and the Trainer call set_epoch themselves, so their loaders get no warning."""

import warnings

import pytest
import torch
from torch.utils.data import DistributedSampler

import slabloader
from tests.checks.conftest import said as said
from tests.frameworks.data import Augmented
from tests.frameworks.ranks import in_ranks

EPOCHS = 4  # The warning would come as the third begins.


def loader_of(dataset, **arguments):
    return torch.utils.data.DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 1, 0), **arguments)


@pytest.fixture
def install():
    """Each test calls it in its own fork, where the frameworks' own warnings are of no interest either."""
    return lambda: (warnings.simplefilter("ignore"), slabloader.install())


@in_ranks(1)
def test_lightning(lit, install, said):
    install()
    loader = loader_of(Augmented(4))
    lit.fit(lambda: loader, lambda: loader_of(Augmented(2)), max_epochs=EPOCHS, val_check_interval=1)
    assert loader.sampler.epoch == EPOCHS - 1 and said() == []


@in_ranks(1)
def test_accelerate(hf, install, said):
    install()
    prepared = hf.accelerator().prepare(loader_of(range(16)))
    assert len({tuple(torch.cat(list(prepared)).tolist()) for _ in range(EPOCHS)}) == EPOCHS
    assert said() == []
    unprepared = loader_of(range(16))
    assert len({tuple(torch.cat(list(unprepared)).tolist()) for _ in range(EPOCHS)}) == len(said()) == 1


@in_ranks(1)
def test_the_trainer(hf, install, said, tmp_path):
    install()
    sampler = DistributedSampler(dataset := hf.Sentences(4), 1, 0)

    class Sharding(hf.Trainer):
        def _get_train_sampler(self, *_):
            return sampler

    settings = {"num_train_epochs": EPOCHS, "dataloader_num_workers": 0}
    hf.trainer(Sharding, tmp_path, dataset, settings=settings).train()
    assert sampler.epoch == EPOCHS - 1 and said() == []
