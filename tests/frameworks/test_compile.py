"""torch.compile must not trace into the loader."""

import torch

import slabloader
from tests.faults.helpers import Trainer


def total(loader):
    found = 0
    for batch in loader:
        found = 2 * found + batch.sum()
    return int(found)


def test_a_compiled_function_can_iterate_a_loader():
    def program(pipe):
        slabloader.install()
        compiled = torch.compile(total, backend="eager")
        kinds = torch.utils.data.DataLoader, slabloader.DataLoader
        pipe.send([compiled(kind(range(8), 2)) for kind in kinds])

    with Trainer(program) as trainer:
        assert trainer.hear() == [total(torch.arange(8).split(2))] * 2
