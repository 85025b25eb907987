"""The leak check sees each kind of thing that the product could leave behind."""

import slabloader
from tests.leaks import resources, wait_until


def test_it_sees_what_a_loader_at_work_holds():
    before = resources()
    batches = iter(slabloader.DataLoader(range(8), batch_size=2, num_workers=1))
    batch = next(batches)
    kinds = {"process", "descriptor", "mapping", "thread"}
    assert wait_until(lambda: {each.split()[0] for each in resources() - before} == kinds)
    assert batch.tolist() == [0, 1]
