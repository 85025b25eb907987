import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from slabloader.datasets import SharedList
from tests.datasets.helpers import memory_files

ITEMS = ["a.jpg", "", Path("b.jpg"), ("c.jpg", 3), None, {"boxes": [1, 2]}, "a.jpg"]


def test_it_reads_like_a_list():
    shared = SharedList(iter(ITEMS))
    assert shared == ITEMS and shared != ITEMS[1:] and list(reversed(shared)) == ITEMS[::-1]
    for index in (0, -1, -7, np.int64(3), slice(None), slice(5, 1, -2), slice(9, 20)):
        assert shared[index] == ITEMS[index]
    assert (shared.index(None), shared.count("a.jpg"), "" in shared) == (4, 2, True)
    assert not SharedList([]) and list(SharedList([])) == []


def test_it_cannot_be_changed():
    shared = SharedList(ITEMS)
    shared[5]["boxes"].clear()
    with pytest.raises(TypeError):
        shared[0] = "other"
    assert shared == ITEMS


def test_more_than_one_write():
    paths = [f"/data/{index:0300}" for index in range(10_000)]
    shared = SharedList(paths)
    assert shared == paths
    assert shared.nbytes == 10_000 * (306 + 8) + 8


def test_errors():
    for index in (7, -8):
        with pytest.raises(IndexError, match=f"index {index} .* length 7"):
            SharedList(ITEMS)[index]
    with pytest.raises(TypeError):
        SharedList(ITEMS)["a"]
    with pytest.raises(TypeError, match="item 1 cannot be pickled"):
        SharedList([0, lambda: 0])


def test_an_ordinary_pickle_outlives_the_list():
    saved = pickle.dumps(SharedList(ITEMS))
    assert not memory_files()
    assert copy.deepcopy(pickle.loads(saved)) == ITEMS


def with_memory_files(batch):
    return batch, memory_files()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_read_the_same_memory(method):
    shared = SharedList(ITEMS)
    loader = DataLoader(
        shared, 7, num_workers=1, collate_fn=with_memory_files, multiprocessing_context=method
    )
    assert list(loader) == [(ITEMS, memory_files())]
