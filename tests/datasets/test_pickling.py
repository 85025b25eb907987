import copy
import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from slabloader.datasets import ArrayDataset, Convert
from tests.datasets.helpers import assert_gathers_like_torch, assert_same, gathered, memory_files


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "my rows.npy", np.arange(300_000, dtype=np.int32).reshape(1000, 100, 3))
    return tmp_path / "my rows.npy"


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_memmaps_are_pickled_as_a_place_in_their_file(path, mode):
    rows = np.load(path, mmap_mode=mode)
    dataset = ArrayDataset(
        rows[500:], np.asarray(rows)[::-2, 3:, 1], Convert(rows[:500], dtype="f4", divide=3)
    )
    assert_gathers_like_torch(dataset, [499, 0, 7])
    saved = pickle.dumps(dataset)
    assert len(saved) < 2000
    for twin in (pickle.loads(pickle.dumps(pickle.loads(saved))), copy.copy(dataset), copy.deepcopy(dataset)):
        assert_same(gathered(twin, range(500)), gathered(dataset, range(500)))


def test_a_memmap_that_no_longer_equals_its_file_goes_by_value(path):
    changed, orphan = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    changed[3] = -1
    assert (pickle.loads(pickle.dumps(ArrayDataset(changed)))[3][0] == -1).all()
    path.unlink()
    np.save(path, np.zeros(orphan.shape, np.int32))
    assert_same(pickle.loads(pickle.dumps(ArrayDataset(orphan)))[3], (np.array(orphan[3]),))


def test_a_memmap_larger_than_memory(tmp_path):
    rows = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(1 << 26, 1024))
    rows[-1] = 7
    dataset = pickle.loads(pickle.dumps(ArrayDataset(rows, Convert(rows, dtype="float32", divide=2))))
    assert [field[:, 0].tolist() for field in gathered(dataset, [0, (1 << 26) - 1])] == [[0, 7], [0, 3.5]]


def report(dataset, pipe):
    fields = gathered(dataset, [0, 999])
    dataset.columns[0][0] = -5
    pipe.send(([field.float().numpy() for field in fields], memory_files()))


def in_new_process(dataset):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=report, args=(dataset, theirs))
    process.start()
    theirs.close()
    fields, files = ours.recv()
    process.join()
    assert_same(fields, [field.float().numpy() for field in gathered(dataset, [0, 999])])
    return files


def test_new_processes_share_one_copy_of_large_columns(path):
    array, tensor, small = np.ones((300, 1000)).T, torch.rand(1000, 600).bfloat16(), torch.arange(1000)
    on_disk = torch.from_numpy(np.load(path, mmap_mode="c"))
    dataset = ArrayDataset(array, Convert(array, dtype="float32"), tensor, small, on_disk)
    files = in_new_process(dataset)
    assert len(files) == 2
    assert not tensor.is_shared() and not small.is_shared()  # which would have meant /dev/shm
    array[999] = 2
    assert len(in_new_process(dataset) & files) == 1


PORTABLE = """
import pickle, sys, numpy as np
from slabloader.datasets import ArrayDataset, Convert, SharedCache, SharedList
from slabloader.known.gather import plan_gather

rows = np.load(sys.argv[1], mmap_mode="r")[2:]
dataset = ArrayDataset(Convert(rows, dtype="float32", divide=2), SharedList(map(str, range(998))))
saved = pickle.dumps(SharedCache(dataset, key="k", transform=list).fill())
row, name = pickle.loads(saved)[-1]
assert len(saved) < 10_000 and (row == rows[-1] / 2).all() and name == "997"
assert plan_gather(ArrayDataset(rows)) is None
assert not [name for name in sys.modules if name.endswith(("._rows", "._shared", "._engine"))]
"""


def test_outside_linux_samples_are_right_without_native_code(path):
    subprocess.run(
        [sys.executable, "-c", PORTABLE, path], env={**os.environ, "SLABLOADER_PORTABLE": "1"}, check=True
    )
