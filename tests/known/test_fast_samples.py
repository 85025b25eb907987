"""The option and its report, on the datasets that need no other library."""

import subprocess
import sys

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import slabloader
from slabloader.known import gather


def steps(dataset, **options):
    with slabloader.DataLoader(dataset, 2, **options) as loader:
        list(loader)
        return loader.stats()["fast_samples"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fast_samples", [True, "verify"])
def test_a_known_dataset_is_reported_as_fast(workers, fast_samples):
    dataset = Subset(TensorDataset(torch.rand(4, 3).bfloat16(), torch.arange(4)), [3, 0, 1])
    found = steps(dataset, num_workers=workers, fast_samples=fast_samples)
    assert found == [{"name": "TensorDataset", "fast": True, "reason": None}]


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (range(4), {}, "not a dataset that slabloader knows"),
        (TensorDataset(torch.arange(4)), {"fast_samples": False}, "switched off"),
        (TensorDataset(torch.arange(4)), {"collate_fn": list}, "collates its samples itself"),
        (Subset(TensorDataset(torch.arange(4)), {0: 1}), {}, "indices of its Subset"),
    ],
)
def test_each_refusal_has_its_reason(dataset, options, words):
    (step,) = steps(dataset, **options)
    assert not step["fast"] and words in step["reason"]


def test_verify_raises_at_the_first_difference(monkeypatch):
    monkeypatch.setattr(gather, "through", lambda subsets, indices: indices % 3)
    loader = slabloader.DataLoader(TensorDataset(torch.arange(8)), 2, fast_samples="verify", on_error="skip")
    with pytest.raises(ValueError, match="sample 3 differs"):
        list(loader)


@pytest.mark.parametrize("make", [lambda **given: slabloader.DataLoader([], **given), slabloader.install])
def test_a_bad_value_is_refused(make):
    with pytest.raises(ValueError, match="fast_samples must be True, False or \"verify\", but got 'off'"):
        make(fast_samples="off")


def test_a_cache_needs_its_unit():
    with pytest.raises(ValueError, match="Add the unit"):
        slabloader.install(cache=4)


def test_no_library_is_imported_to_recognise_it():
    program = (
        "import sys, slabloader; list(slabloader.DataLoader(range(2))); "
        "assert not {'torchvision', 'timm', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
