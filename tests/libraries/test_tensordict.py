"""A TensorDict's state_dict is its data, and not a state that the loader has to keep."""

import pickle

import pytest
import torch
from tensordict import TensorDict

from slabloader import DataLoader


@pytest.mark.parametrize("seeding", ["torch", "sample"])
def test_its_rows_stay_out_of_the_loaders_state(seeding):
    data = TensorDict({"seen": torch.rand(64, 1 << 14)}, 64)
    with DataLoader(data, 16, collate_fn=lambda batch: batch, num_workers=1, seeding=seeding) as loader:
        assert torch.equal(torch.cat([batch["seen"] for batch in loader]), data["seen"])
        assert len(pickle.dumps(loader.state_dict())) < data["seen"].nbytes / 10
