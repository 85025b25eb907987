"""An exception keeps its type, and says which sample it is about."""

import copy
import dataclasses
import gc
import json
import pickle
import subprocess
import threading
import traceback
import urllib.error

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from slabloader import CollateError, DataLoader
from tests.loader.datasets import Calls, Trouble, Troubled, TroubledStream, TroubledTogether, fail, unchanged
from tests.loader.helpers import with_and_without_workers


class Formats(Exception):
    def __init__(self, path):
        super().__init__(f"cannot read {path}")
        self.path = path


class TwoArguments(Exception):
    def __init__(self, code, *, reason):
        super().__init__(code)
        self.reason, self.lock = reason, threading.Lock()


def local_error():
    class Local(LookupError):
        pass

    return Local("only here")


class PickyNew(Exception):
    def __new__(cls, code, path):
        return super().__new__(cls, code, path)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def test_an_error_that_cannot_be_changed_is_raised_as_it_is():
    def load(index):
        if index == 0:
            raise FrozenError(3)
        return index

    iterator = iter(DataLoader(Calls(load, 3), None))
    with pytest.raises(FrozenError):
        next(iterator)
    assert list(iterator) == [1, 2]


ERRORS = [
    (lambda: KeyError("boxes"), KeyError, {}),
    (
        lambda: FileNotFoundError(2, "No such file", "a.jpg"),
        FileNotFoundError,
        {"errno": 2, "filename": "a.jpg"},
    ),
    (lambda: Formats("a.jpg"), Formats, {"path": "a.jpg"}),
    (lambda: TwoArguments(7, reason="torn"), TwoArguments, {"reason": "torn"}),
    (lambda: ValueError("holds a lock", threading.Lock()), ValueError, {}),
    (lambda: json.JSONDecodeError("Expecting value", "{", 1), json.JSONDecodeError, {"pos": 1}),
    (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), UnicodeDecodeError, {"start": 0}),
    (lambda: subprocess.CalledProcessError(3, "ffmpeg"), subprocess.CalledProcessError, {"returncode": 3}),
    (local_error, LookupError, {}),
]


def all_text(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@with_and_without_workers
@pytest.mark.parametrize(("make", "kind", "attributes"), ERRORS, ids=[kind.__name__ for _, kind, _ in ERRORS])
def test_type_and_attributes_are_kept(make, kind, attributes, workers):
    def load(index):
        if index == 5:
            raise make()
        return index

    with pytest.raises(kind) as caught:
        list(DataLoader(Calls(load), 4, num_workers=workers))
    assert "loading sample 5" in all_text(caught.value)
    assert {name: getattr(caught.value, name) for name in attributes} == attributes


@pytest.mark.parametrize(
    ("kind", "sample"),
    [(Troubled, "sample 13 (file-13.jpg)"), (TroubledTogether, "samples [12, 13, 14, 15]")],
)
def test_the_message_has_index_description_worker_rank_and_traceback(kind, sample, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(ValueError, match="corrupt") as caught:
        list(DataLoader(kind(Trouble(tmp_path, [13], fail, times=99)), 4, num_workers=2))
    for part in (sample, "worker process 1 of rank 3", "in fail"):
        assert part in str(caught.value)


@with_and_without_workers
def test_a_streams_error_has_its_position(workers, tmp_path):
    with pytest.raises(ValueError, match="sample 6 of the stream"):
        list(DataLoader(TroubledStream(Trouble(tmp_path, [6], fail)), 4, num_workers=workers))


@with_and_without_workers
def test_samples_that_do_not_fit_are_named_by_their_indices(workers):
    dataset = Calls(lambda index: {"boxes": np.zeros((2 + (index == 77), 4))}, 100)
    with pytest.raises(CollateError, match=r'batch\["boxes"\]: sample 77 has shape \(3, 4\), but sample 50'):
        list(DataLoader(dataset, 50, num_workers=workers))


@with_and_without_workers
def test_an_index_out_of_a_gathers_range_is_named(workers):
    with pytest.raises(IndexError, match="sample 1"):
        list(DataLoader(Subset(TensorDataset(torch.arange(5)), [0, 5]), 2, num_workers=workers))


@pytest.mark.parametrize("collate_fn", [None, unchanged])
def test_an_unpicklable_sample_is_named_and_the_epoch_goes_on(collate_fn):
    dataset = Calls(lambda index: (np.zeros(50_000), threading.Lock() if index == 2 else "text"))
    iterator = iter(DataLoader(dataset, 4, num_workers=1, collate_fn=collate_fn))
    with pytest.raises(TypeError, match="pickling sample 2"):
        next(iterator)
    assert len(list(iterator)) == 1


def test_an_unpicklable_index_is_named():
    iterator = iter(DataLoader(Calls(repr), None, sampler=[1, threading.Lock(), 3], num_workers=1))
    assert next(iterator) == "1"
    with pytest.raises(TypeError, match="pickling the indices"):
        next(iterator)
    assert list(iterator) == ["3"]


class CannotLoad:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_batch_that_cannot_be_unpickled_is_named():
    with pytest.raises(ValueError, match="unpickling sample 0"):
        list(DataLoader(Calls(lambda _: CannotLoad()), None, num_workers=1))


@with_and_without_workers
def test_batch_transforms_error_is_named(workers):
    with pytest.raises(ZeroDivisionError, match=r"batch_transform on the batch of samples \[0, 1\]"):
        list(DataLoader(range(4), 2, num_workers=workers, batch_transform=lambda batch: 1 // 0))


@with_and_without_workers
def test_a_samplers_error_reaches_the_trainer(workers):
    class Sampler:
        def __iter__(self):
            yield from range(6)
            raise OSError("the index is gone")

    with pytest.raises(OSError, match="the index is gone"):
        list(DataLoader(range(9), sampler=Sampler(), num_workers=workers))


def test_an_error_keeps_no_worker_alive_in_a_cycle(tmp_path):
    before = psutil.Process().children(recursive=True)
    gc.disable()
    try:
        try:
            list(DataLoader(Troubled(Trouble(tmp_path, [3], fail)), 2, num_workers=2))
        except ValueError:
            assert psutil.Process().children(recursive=True) != before
        assert psutil.Process().children(recursive=True) == before
    finally:
        gc.enable()


class Picky(Exception):
    def __init__(self, code, path):
        super().__init__(code, path)


ERRORS = [
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    UnicodeEncodeError("ascii", "\xe9", 0, 1, "ordinal not in range"),
    FileNotFoundError(2, "No such file", "a.jpg"),
    SyntaxError("bad header", ("a.txt", 1, 2, "x")),
    json.JSONDecodeError("Expecting value", "{", 1),
    ValueError("two", "arguments"),
    KeyError(),
    Picky(3, "a.jpg"),
    PickyNew(3, "a.jpg"),
]


@with_and_without_workers
def test_an_error_that_names_its_sample_can_still_be_pickled_and_copied(workers):
    def load(index):
        raise copy.copy(ERRORS[index])

    iterator = iter(DataLoader(Calls(load, len(ERRORS)), num_workers=workers))
    for index, original in enumerate(ERRORS):
        with pytest.raises(type(original)) as caught:
            next(iterator)
        assert f"sample {index}" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
        for clone in (pickle.loads(pickle.dumps(caught.value)), copy.copy(caught.value)):
            assert (type(clone), len(clone.args)) == (type(original), len(caught.value.args))


@with_and_without_workers
@pytest.mark.filterwarnings("ignore:Implicitly cleaning up <HTTPError")  # newer Pythons want each closed
def test_an_error_whose_getattr_needs_an_open_file(workers):
    def load(index):
        if index == 3:
            with open(__file__) as body:
                raise urllib.error.HTTPError("http://localhost/3", 404, "Not Found", None, body)
        return index

    with pytest.raises(urllib.error.HTTPError) as caught:
        list(DataLoader(Calls(load), 2, num_workers=workers))
    assert caught.value.code == 404 and "sample 3" in "".join(traceback.format_exception(caught.value))
    del caught
    skipping = DataLoader(Calls(load), 8, num_workers=workers, on_error="skip", max_bad_fraction=0.5)
    assert next(iter(skipping)).tolist() == [0, 1, 2, 4, 5, 6, 7]
