"""SharedCache within one process and its loader's workers."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader

from slabloader import SharedCache, SharedList
from slabloader.datasets.arrays.dtypes import TORCH_DTYPES
from tests.datasets.helpers import Logged, assert_same, memory_files, sample

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    label: str


class Meta(torch.Tensor):
    pass


def odd_samples():
    for size in (0, 6, 12_000):
        grid = np.arange(size).reshape(2, 3, size // 6)
        yield [grid.astype(dtype) for dtype in TORCH_DTYPES]
        yield [torch.from_numpy(grid).to(dtype).mT for dtype in (torch.half, torch.bfloat16, torch.cfloat)]
        yield grid[::-1, :, ::2], np.asfortranarray(grid), grid.astype(">i4"), grid.astype("M8[s]")
    yield [
        np.array(3),
        torch.tensor(2.5),
        torch.tensor(1, dtype=torch.bfloat16),
        *(t.type(1) for t in TORCH_DTYPES),
    ]
    yield np.array(["a", "bc"]), np.array([None, {}]), np.str_("x"), torch.tensor([1j]).conj()
    yield {"nested": [Pair(1, (2.5, None)), Box("é\ud800"), {3}], 4: b"bytes"}
    yield from ("", "\xff\0\ud800", 0, False, [], Image.new("RGB", (3, 2), "red"))
    yield b"a long head" * 100_000, np.arange(5000)


@pytest.mark.parametrize("container", [SharedCache, SharedList])
def test_samples_come_back_as_they_were(container, caplog):
    samples = list(odd_samples())
    shared = container(samples)
    for _ in range(2):
        assert_same(list(shared), samples)
    assert not caplog.records
    assert container is SharedList or shared.stats()["cached"] == len(samples)


def test_views_are_stored_without_the_memory_around_them():
    volume = torch.rand(1000, 100)
    tagged = volume[1].as_subclass(Meta)
    tagged.meta = {"affine": volume[2], "file": "a.nii"}
    cache = SharedCache([(volume[0], tagged, tagged)])
    plain, first, second = cache[0]
    assert_same([plain, first, first.meta], [volume[0], tagged, tagged.meta])
    assert first is second
    assert cache.stats()["bytes"] < 2000


def test_an_array_that_appears_twice_is_stored_once():
    image = np.ones(10_000)
    cache = SharedCache([(image, image)])
    assert cache[0][0] is not image
    assert cache.stats()["bytes"] < 1.01 * image.nbytes


def test_a_read_only_array_comes_back_writable():
    samples = [np.frombuffer(bytes(size), np.uint8) for size in (8, 80_000)]
    assert all(each.flags.writeable for kind in (SharedCache, SharedList) for each in kind(samples))


def test_writing_into_a_sample_harms_neither_cache_nor_dataset():
    def ruin(item):
        item["image"] += 1
        item["boxes"] += 1
        return item.pop("name"), item["image"][0, 0].item(), item["boxes"].sum()

    samples = [sample(1)]
    cache = SharedCache(samples, transform=ruin)
    assert [cache[0] for _ in range(3)] == [("n1", 2, 8)] * 3
    assert_same(samples, [sample(1)])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_one_cache(method, tmp_path):
    dataset = Logged(tmp_path / "log")
    cache = SharedCache(dataset)
    cache[0]
    workers = 1 if method == "spawn" else 2
    loader = DataLoader(cache, 8, num_workers=workers, collate_fn=len, multiprocessing_context=method)
    assert sum(loader) == 40
    assert_same(list(cache), [sample(index) for index in range(40)])
    assert dataset.loads() == list(range(40))


def test_bad_samples_are_not_cached():
    # A list that each load shortens would be the dataset's own records, and would start a new cache.
    outcomes = (each for each in ["error", None, "good"])

    class Flaky(list):
        def __getitem__(self, index):
            if (outcome := next(outcomes)) == "error":
                raise OSError("flaky")
            return outcome

    cache = SharedCache(Flaky([0]), transform=str.upper)
    with pytest.raises(OSError, match="flaky"):
        cache[0]
    assert [cache[0], cache[0], cache[0]] == [None, "GOOD", "GOOD"]


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(("odd", "message"), [(lambda: 0, "be pickled"), (Unreadable(), "be unpickled")])
def test_samples_that_do_not_pickle_load_uncached(odd, message, caplog):
    cache = SharedCache([odd, odd])
    assert list(cache) == list(cache) == [odd, odd]
    assert [message in text for text in caplog.messages] == [True]


@pytest.mark.parametrize(("max_bytes", "fitting"), [("100 kB", 9), (0, 0)])
@pytest.mark.native
def test_past_the_limit_samples_load_uncached_with_one_warning(
    max_bytes, fitting, tmp_path, caplog, monkeypatch
):
    monkeypatch.setenv("RANK", "3")
    dataset = Logged(tmp_path / "log")
    cache = SharedCache(dataset, max_bytes=max_bytes)
    for _ in range(2):
        assert_same(list(cache), [sample(index) for index in range(40)])
    assert len(dataset.loads()) == 80 - fitting
    assert cache.stats()["bytes"] <= cache.stats()["max_bytes"]
    (message,) = caplog.messages
    assert message.startswith(f"[rank 3] SharedCache: full at {fitting} of 40")


def test_one_huge_sample_does_not_close_the_cache():
    cache = SharedCache([1, bytes(5000), 2], max_bytes="1000 B")
    assert list(cache) == [1, bytes(5000), 2]
    assert cache.stats()["cached"] == 2


def test_the_cache_stops_growing_when_the_machine_runs_short(monkeypatch, caplog):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1 << 28))
    cache = SharedCache([np.zeros(1 << 20, np.uint8)] * 30)
    assert cache.stats()["max_bytes"] == 1 << 27
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1 << 25))
    assert len(list(cache)) == 30
    assert cache.stats()["cached"] == 7
    assert len(caplog.records) == 1


def test_a_table_that_would_not_fit_is_not_made(caplog):
    assert SharedCache(range(10**15))[-1] == 10**15 - 1
    assert "would not fit" in caplog.text


def test_indices_and_attributes(tmp_path, caplog):
    dataset = Logged(tmp_path / "log")
    dataset.__getitems__ = list
    cache = SharedCache(dataset)
    assert [cache[i]["name"] for i in (-1, np.int32(39), torch.tensor(39))] == ["n39"] * 3
    for index in (40, -41):
        with pytest.raises(IndexError, match=f"index {index} .* length 40"):
            cache[index]
    assert dataset.loads() == [39]
    assert (cache.describe(2), cache.classes) == ("file 2", ("cat", "dog"))
    assert not hasattr(cache, "__getitems__") and not hasattr(SharedCache([]), "describe")
    assert SharedCache({"a": 1})["a"] == 1
    assert "not integers" in caplog.text


@pytest.mark.parametrize("as_indices", [torch.tensor, np.array, list])
def test_a_batch_of_one_index_keeps_its_axis(as_indices):
    dataset = torch.utils.data.TensorDataset(torch.arange(6.0).reshape(3, 2))
    sampler = [as_indices([0, 1]), as_indices([2]), torch.tensor(2)]
    with SharedCache(dataset) as cache:
        ours, theirs = (list(DataLoader(each, None, sampler=sampler)) for each in (cache, dataset))
        assert_same(ours, theirs)
        assert cache.stats()["cached"] == 1


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
def test_copies_share_the_memory(duplicate, tmp_path):
    dataset = Logged(tmp_path / "log")
    with SharedCache(dataset) as cache:
        cache[0]
        twin = duplicate(cache)
    assert_same(twin[0], sample(0))
    assert twin.stats()["cached"] == 1
    assert dataset.loads() == [0]


def test_closing_frees_the_memory_and_reads_go_on():
    cache = SharedCache([1, 2]).fill(0, progress=False)
    saved = pickle.dumps(cache)
    cache.close()
    assert not memory_files()
    assert list(cache) == list(pickle.loads(saved)) == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": ChainDataset([])}, TypeError, "map-style"),
        ({"dataset": iter([])}, TypeError, "map-style"),
        ({"key": 3}, TypeError, "key must be text"),
        ({"key": ""}, ValueError, "key is empty"),
        ({"max_bytes": "lots"}, ValueError, "max_bytes"),
        *(({"max_bytes": bare}, ValueError, "Add the unit") for bare in (4, 0.5, "1023")),
        ({"max_bytes": -1}, ValueError, "max_bytes"),
        ({"transform": "flip"}, TypeError, "callable"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        SharedCache(**{"dataset": [1], **arguments})
