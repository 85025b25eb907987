"""Libraries that keep random generators of their own give the same batches after a kill and a resume."""

import itertools
import multiprocessing
import os
import warnings

import numpy as np
import pytest
import torch

from slabloader import DataLoader
from tests.collate.helpers import assert_same
from tests.frameworks.ranks import in_ranks
from tests.loader.datasets import Trouble, kill
from tests.loader.helpers import TorchLoader, logged, seeded


class Transformed:
    def __init__(self, load, trouble):
        self.load, self.trouble = load, trouble

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.trouble(index)
        return self.load(index)


def monai(trouble):
    from monai import data, transforms

    steps = [
        transforms.RandSpatialCrop((4, 4)),
        transforms.RandFlip(0.5),
        transforms.RandShiftIntensity(1, prob=1),
    ]
    plain = transforms.Lambda(lambda image: image.as_tensor())
    images = Transformed(lambda index: torch.arange(64.0).reshape(1, 8, 8) + index, trouble)
    dataset = data.Dataset(images, transforms.Compose([*steps, plain]).set_random_state(0))
    return dataset, {"worker_init_fn": data.utils.worker_init_fn}


def albumentations(trouble):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks a server
    import albumentations as library

    steps = library.Compose(
        [library.RandomCrop(4, 4), library.HorizontalFlip(), library.GaussNoise()], seed=137
    )
    image = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    return Transformed(lambda index: steps(image=image + index)["image"].copy(), trouble), {}


def masked_language_model(trouble):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = {str(word): word for word in range(50)} | {"[PAD]": 50, "[MASK]": 51}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "0")), pad_token="[PAD]", mask_token="[MASK]"
    )
    dataset = Transformed(lambda index: {"input_ids": list(range(index, index + 20))}, trouble)
    collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=7)
    return dataset, {"collate_fn": collate, "batch_transform": dict}


@pytest.mark.parametrize("library", [monai, albumentations, masked_language_model])
@in_ranks(1)
def test_after_a_kill_and_a_resume(library, tmp_path, caplog):
    warnings.simplefilter("ignore")  # the libraries' own, in this fork alone
    multiprocessing.current_process().name = "MainProcess"  # or the collator takes it for a worker

    def make(kind, workers, deadly=()):
        dataset, options = library(Trouble(tmp_path, deadly, kill))
        if kind is TorchLoader:
            options.pop("batch_transform", None)
        return kind(dataset, 2, num_workers=workers, generator=seeded(), **options)

    for workers in (0, 2):
        expected = [batch if torch.is_tensor(batch) else dict(batch) for batch in make(TorchLoader, workers)]
        loader = make(DataLoader, workers, [9] if workers else [])
        head = list(itertools.islice(loader, 8))
        resumed = make(DataLoader, workers)
        resumed.load_state_dict(loader.state_dict())
        assert_same([*head, *resumed], expected)
    expected = "collated by torch", "gives the same numbers in every worker"  # as albumentations' seed does
    assert ["SIGKILL" in line for line in logged(caplog) if not any(map(line.count, expected))] == [True]
