import itertools

import numpy as np
import pytest
from torch.utils.data import DistributedSampler, IterableDataset

from slabloader import DataLoader, WorkerError
from tests.collate.helpers import assert_same
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, Trouble, Troubled, TroubledFinished, TroubledTogether
from tests.loader.helpers import (
    as_rank,
    epochs,
    indices_of,
    logged,
    seed_all,
    seeded,
    with_and_without_workers,
)

BAD = [2, 8, 9, 10, 11, 39]  # the third batch of four is wholly bad
GOOD = [index for index in range(40) if index not in BAD]
KINDS = [(Troubled, None), (TroubledTogether, None), (TroubledFinished, datasets.unchanged)]
every_kind = pytest.mark.parametrize(("kind", "collate_fn"), KINDS, ids=["items", "together", "finished"])


def troubled(folder, kind=Troubled, bad=BAD, act=datasets.fail, **options):
    return DataLoader(kind(Trouble(folder, bad, act, times=10**6)), 4, max_bad_fraction=0.2, **options)


def assert_rows_are_whole(batches):
    for indices, values, _ in batches:
        assert (values - indices[:, None]).abs().max() < 8
        assert (values == values[:, :1]).all()


@with_and_without_workers
@every_kind
def test_skip_gives_each_good_sample_once(tmp_path, kind, collate_fn, workers):
    loader = troubled(tmp_path, kind, on_error="skip", num_workers=workers, collate_fn=collate_fn)
    for batches in epochs(loader):
        assert (indices_of(batches), len(batches)) == (GOOD, 9)
        assert_rows_are_whole(batches)
    records = [(record.index, type(record.error), record.description) for record in loader.bad_samples]
    assert records == [(index, ValueError, f"file-{index}.jpg") for index in BAD]
    assert loader.stats()["bad_samples"] == 2 * len(BAD)


@every_kind
def test_replace_keeps_shapes_and_is_the_same_for_any_worker_count(tmp_path, kind, collate_fn):
    runs = []
    for workers in (0, 1, 3):
        options = {"num_workers": workers, "generator": seeded(), "collate_fn": collate_fn}
        batches = list(loader := troubled(tmp_path, kind, on_error="replace", **options))
        assert_rows_are_whole(batches)
        assert [record.index for record in loader.bad_samples] == BAD
        runs.append(indices_of(batches))
    assert runs[0] == runs[1] == runs[2]
    assert [runs[0][index] for index in GOOD] == GOOD
    assert len(runs[0]) == 40
    assert set(runs[0]) == set(GOOD)
    assert len({runs[0][index] for index in BAD}) > 1


@with_and_without_workers
@pytest.mark.parametrize("listed", [False, True])
def test_replacements_come_from_this_ranks_share(tmp_path, workers, listed):
    sampler = DistributedSampler(range(40), 2, 1, shuffle=False)
    options = {"sampler": list(sampler) if listed else sampler, "num_workers": workers}
    found = indices_of(troubled(tmp_path, bad=[1, 3, 5, 7], on_error="replace", **options))
    assert len(found) == 20
    assert set(found) == set(range(9, 40, 2))


@with_and_without_workers
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_a_policy_changes_nothing_while_all_is_well(policy, workers):
    runs = []
    for on_error in ("raise", policy):
        seed_all()
        runs.append(epochs(DataLoader(Augmented(), 6, True, num_workers=workers, on_error=on_error)))
    assert_same(*runs)


@with_and_without_workers
@pytest.mark.parametrize("batch_size", [None, 3])
def test_none_is_bad(workers, batch_size):
    loader = DataLoader(
        Calls(lambda i: None if i == 4 else i), batch_size, num_workers=workers, on_error="skip"
    )
    assert np.hstack(list(loader)).tolist() == [0, 1, 2, 3, 5, 6, 7]
    assert "None" in str(loader.bad_samples[0].error)


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize(
    ("kind", "act"),
    [(Troubled, datasets.segfault), (Troubled, datasets.sleep), (TroubledTogether, datasets.kill)],
)
def test_a_sample_that_takes_its_worker_down_is_just_bad(tmp_path, kind, act, policy):
    timeout = 0.5 if act is datasets.sleep else None
    options = {
        "on_error": policy,
        "num_workers": 2,
        "max_retries": int(not timeout),
        "sample_timeout": timeout,
    }
    loader = troubled(tmp_path, kind, [5, 6], act, **options)
    found = indices_of(loader)
    assert set(found) == set(range(40)) - {5, 6}
    assert len(found) == (38 if policy == "skip" else 40)
    assert [(record.index, type(record.error)) for record in loader.bad_samples] == [
        (5, WorkerError),
        (6, WorkerError),
    ]


def test_a_spare_that_takes_its_worker_down_is_passed_over(tmp_path):
    dataset = Troubled(Trouble(tmp_path, range(7), datasets.kill, times=99), size=8)
    loader = DataLoader(dataset, 4, num_workers=1, on_error="replace", max_retries=0, max_bad_fraction=1)
    assert indices_of(loader) == [7] * 8


@with_and_without_workers
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_the_limit(tmp_path, workers, policy):
    assert indices_of(troubled(tmp_path, bad=range(0, 40, 5), on_error=policy, num_workers=workers))
    loader = troubled(tmp_path, bad=range(0, 36, 4), on_error=policy, num_workers=workers)
    with pytest.raises(RuntimeError, match=r"9 in this epoch, where max_bad_fraction=0.2 allows 8"):
        list(loader)
    assert len(loader.bad_samples) == 9


def test_one_bad_sample_is_always_allowed():
    assert len(list(DataLoader(Calls(lambda i: i or None), on_error="skip", max_bad_fraction=0))) == 7


@with_and_without_workers
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_a_dataset_that_is_all_bad_fails_early(tmp_path, workers, policy):
    tries = datasets.Tries(tmp_path)
    loader = DataLoader(Calls(lambda _: tries.add("any") / 0, 4000), 10, num_workers=workers, on_error=policy)
    with pytest.raises(RuntimeError, match="Too many bad samples") as caught:
        list(loader)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert tries.count("any") < 1300


def test_the_log_names_the_first_few_and_sums_up_the_rest(caplog):
    def load(index):
        if index % 50 == 0:
            raise ValueError("\x1b[2J100%s")
        return index

    list(DataLoader(Calls(load, 1000), 64, on_error="skip"))
    lines = logged(caplog)
    assert lines[:5] == [rf"Skipped sample {index}: ValueError: \x1b[2J100%s" for index in range(0, 250, 50)]
    assert len(lines) == 6
    assert lines[5].startswith("15 more bad samples, 20 in this epoch")


def test_a_wholly_bad_batch_is_not_dropped_among_ranks(tmp_path, monkeypatch):
    as_rank(monkeypatch, 0)
    with pytest.raises(RuntimeError, match='on_error="replace"'):
        list(troubled(tmp_path, on_error="skip"))


class Mapped(IterableDataset):
    def __init__(self, source, load):
        self.source, self.load = source, load

    def __iter__(self):
        return map(self.load, self.source)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("policy", "expected"),
    [("skip", [[0, 1, 3], [4, 6, 7]]), ("replace", [[0, 1, 3, 4], [6, 7, 8, 9]])],
)
def test_streams(workers, policy, expected):
    stream = Mapped(range(11), lambda index: None if index == 2 else index + 0 // (index - 5))
    loader = DataLoader(stream, 4, num_workers=workers, on_error=policy, drop_last=True, max_bad_fraction=0.2)
    assert [batch.tolist() for batch in loader] == expected
    assert [record.index for record in loader.bad_samples] == [2, 5]


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("source", [itertools.count, lambda: range(20)], ids=["endless", "short"])
def test_a_stream_with_too_many_bad_samples_fails(policy, source):
    with pytest.raises(RuntimeError, match="Too many bad samples"):
        list(DataLoader(Mapped(source(), lambda index: index if index < 9 else None), 4, on_error=policy))


def test_a_generator_that_raised_in_a_worker_stops_the_epoch(tmp_path):
    stream = datasets.TroubledStatefulStream(Trouble(tmp_path, [6], datasets.fail))
    with pytest.raises(RuntimeError, match=r"at its sample 6\. A generator cannot go on"):
        list(DataLoader(stream, 4, num_workers=1, on_error="skip"))
