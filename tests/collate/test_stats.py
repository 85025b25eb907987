import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from slabloader import Collator

MIXED = [{"x": np.ones(20_000, "f4"), "y": np.float32(2.5) if row % 2 else 1} for row in range(12)]


@pytest.mark.native
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_bytes_and_fallbacks_are_counted(workers):
    collator = Collator()
    assert collator.stats() == {"batches": 0, "bytes": 0, "pool_bytes": 0, "fallbacks": {}}
    batches = list(DataLoader(MIXED, 4, num_workers=workers, collate_fn=collator))
    stats = collator.stats()
    assert stats.pop("pool_bytes") >= 3 * batches[0]["x"].nbytes
    assert stats == {
        "batches": 3,
        "bytes": sum(tensor.nbytes for batch in batches for tensor in batch.values()),
        "fallbacks": {'batch["y"]': {"mixed types": 3}},
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fallback_is_logged_once_over_all_workers_and_epochs(workers, tmp_path, monkeypatch):
    def warn(text):
        with open(tmp_path / "log", "a") as log:
            print(text, file=log)

    monkeypatch.setattr("slabloader.messages.warn", warn)
    loader = DataLoader(MIXED, 2, num_workers=workers, collate_fn=Collator())
    assert len([*loader, *loader]) == 12
    assert (tmp_path / "log").read_text().splitlines() == [
        'batch["y"] is collated by torch, which is slower. The reason: mixed types.'
    ]


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        ([torch.ones(1), torch.ones(1).double()], "mixed dtypes"),
        ([torch.ones(1, requires_grad=True)], "Tensor of torch.float32 with requires_grad"),
        ([torch.nn.Parameter(torch.ones(1), requires_grad=False)], "Parameter of torch.float32"),
    ],
)
def test_reasons(samples, reason, caplog):
    collator = Collator()
    collator(samples)
    assert collator.stats()["fallbacks"] == {"batch": {reason: 1}}
    assert reason in caplog.text


@pytest.mark.native
def test_long_names_and_more_fields_than_counters():
    collator = Collator()
    keys = ["語" * 200, "\0\x1f\ud800", *range(300)]
    assert list(collator([dict.fromkeys(keys, 1), dict.fromkeys(keys, True)])) == keys
    stats = collator.stats()
    assert set(stats) == {"batches", "bytes", "pool_bytes", "fallbacks"}
    assert all(reasons == {"mixed types": 1} for reasons in stats["fallbacks"].values())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_the_settings_alone(duplicate):
    collator = Collator(pad={0: -1})
    collator([([1],)])
    twin = duplicate(collator)
    del collator
    assert twin.stats()["batches"] == 0
    assert twin([([1],), ([],)])[0].tolist() == [[1], [-1]]


def test_a_function_of_the_users_is_a_fallback():
    collator = Collator(sorted)
    assert collator([2, 1]) == [1, 2]
    assert collator.stats()["fallbacks"] == {"batch": {"collate_fn sorted": 1}}
