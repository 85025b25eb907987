"""Torch's own class under install(), and what is reported of it."""

import copy
import json
import multiprocessing.context
import os
import pickle
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

import slabloader
from slabloader.cli import run_inside as job
from slabloader.integrations import registry
from slabloader.integrations.closing_report import closing_report
from tests.faults.helpers import Trainer, is_gone
from tests.leaks import wait_until


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(registry, "_iterated", [])
    slabloader.install()
    yield
    slabloader.uninstall()


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(2), random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(6))


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * field for field in batch] for batch in super().__iter__())


class OwnIter(DataLoader):
    def __iter__(self):
        return iter([self.dataset[0]])


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return _SingleProcessDataLoaderIter(self)


class OtherContext(multiprocessing.context.ForkContext):
    """As MONAI's for thread workers."""


def two_epochs(make):
    torch.manual_seed(0), random.seed(0)
    loader = make()
    batches = [[torch.as_tensor(field).tolist() for field in batch] for _ in range(2) for batch in loader]
    return batches, torch.rand(1).item()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: DataLoader(Noisy(), 4, shuffle=True), None),
        (lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2), None),
        (lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True), None),
        (lambda: DataLoader(Stream(), 4, num_workers=2), None),
        (lambda: Doubling(Noisy(), 4, shuffle=True), None),
        (lambda: OwnIter(Noisy()), "OwnIter has its own iterator"),
        (lambda: OwnIterator(Noisy(), 4, shuffle=True), "OwnIterator has its own iterator"),
        (lambda: DataLoader(Noisy(), 4, num_workers=1, multiprocessing_context=OtherContext()), "threads"),
    ],
)
def test_batches_and_draws_are_torchs_on_slabs_or_off(make, reason):
    ours = two_epochs(make)
    (row,) = slabloader.report()
    slabloader.uninstall()
    assert ours == two_epochs(make)
    assert row["source"] == f"{__file__}:{make.__code__.co_firstlineno}"
    assert row["accelerated"] == (reason is None) and (reason or "None") in str(row["reason"])
    assert row["batches"] == (0 if row["loader"] == "OwnIter" else len(ours[0]))
    own = {"loader", "source", "name", "left_out", "accelerated", "reason"}
    assert set(row) == own | set(slabloader.DataLoader([]).stats())


def test_installing_twice_is_undone_once_and_adds_nothing_to_the_class():
    slabloader.uninstall()
    before, older = dict(vars(DataLoader)), DataLoader(range(4), 2)
    slabloader.install(), slabloader.install()
    assert set(vars(DataLoader)) == set(before)
    assert len(list(older)) == 2 and slabloader.report()[0]["accelerated"]
    assert b"slabloader" not in pickle.dumps(older) and len(list(copy.deepcopy(older))) == 2
    slabloader.uninstall()
    assert {name: vars(DataLoader)[name] for name in before} == before
    assert type(iter(older)) is _SingleProcessDataLoaderIter


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(ValueError, match="on_error must be"):
        slabloader.install(on_error="ignore")


def test_options_that_a_loader_cannot_have_are_not_dropped_in_silence(caplog):
    slabloader.install(on_error="skip")
    list(OwnIterator(range(2)))
    assert "stays on torch, without on_error" in caplog.text


class Counted:
    """A sampler that shows how far it has been read."""

    drawn = 0

    def __iter__(self):
        for self.drawn in range(1, 100):
            yield 0


@pytest.mark.parametrize(("given", "drawn"), [(None, 6), (8, 16)])
def test_the_prefetch_factor_is_the_scripts_unless_one_is_given(given, drawn):
    slabloader.install(prefetch_factor=given)
    iterator = iter(DataLoader([0], sampler=(sampler := Counted()), num_workers=2, prefetch_factor=3))
    assert sampler.drawn == drawn and next(iterator) == 0
    assert len(list(DataLoader(range(4)))) == 4 and slabloader.report()[-1]["accelerated"]
    with pytest.raises(ValueError, match="prefetch_factor must be"):
        slabloader.install(prefetch_factor=0)


def test_an_argument_of_a_later_torch_keeps_the_loader_there_unless_it_is_at_its_default(monkeypatch):
    stock = DataLoader.__init__

    def later(self, *arguments, worker_method=None, **keywords):
        self._worker_method = worker_method or "process"
        stock(self, *arguments, **keywords)

    monkeypatch.setattr(DataLoader, "__init__", later)
    for given in ({}, {"worker_method": "process"}, {"worker_method": "thread"}):
        assert len(list(DataLoader(range(4), 2, **given))) == 2
    assert [row["accelerated"] for row in slabloader.report()] == [True, True, False]
    assert "_worker_method" in slabloader.report()[-1]["reason"]


class OneBad:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return 1 // (index - 13)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
def test_on_error_is_for_training_and_a_prediction_raises(on_error, no_gradients):
    slabloader.install(on_error=on_error)
    assert len(list(DataLoader(OneBad(), 4))) == 10
    with no_gradients():
        assert len(list(DataLoader(OneBad(), 4, shuffle=True))) == 10
        assert "left out" not in closing_report(registry.records())
        for sampler in (None, torch.utils.data.DistributedSampler(OneBad(), 1, 0, shuffle=False)):
            with pytest.raises(ZeroDivisionError):
                list(DataLoader(OneBad(), 4, sampler=sampler))
    assert "--on-error was left out, because it is for training" in closing_report(registry.records())


def test_a_killed_worker_is_replaced():
    iterator = iter(DataLoader(range(40), 2, num_workers=2))
    os.kill(iterator._workers[0].pid, signal.SIGKILL)
    assert torch.cat(list(iterator)).tolist() == list(range(40))
    assert slabloader.report()[0]["restarts"] == 1


def in_a_job(tmp_path, train, quiet=False):
    """A process that has joined `slabloader run`, with its stderr in a file."""

    def program(pipe):
        os.dup2(os.open(tmp_path / "stderr", os.O_WRONLY | os.O_CREAT), 2)
        settings = {"options": {}, "report": str(tmp_path / "report"), "quiet": quiet, "watcher": None}
        job.join(json.dumps(settings))
        train(pipe)

    return Trainer(program)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_after_a_signal(tmp_path, signum):
    def train(pipe):
        for _ in DataLoader(range(40), 2, num_workers=2, persistent_workers=True):
            pipe.send("training")
            time.sleep(60)

    with in_a_job(tmp_path, train) as trainer:
        trainer.hear()
        family = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]
        (os.killpg if signum == signal.SIGINT else os.kill)(trainer.pid, signum)
        assert len(family) >= 3 and wait_until(lambda: all(map(is_gone, family)))
    assert ("ran on slabs" in (tmp_path / "stderr").read_text()) == (signum == signal.SIGINT)


def test_quiet_leaves_the_file_alone_to_tell(tmp_path):
    with in_a_job(tmp_path, lambda pipe: list(DataLoader(range(4), 2)), quiet=True) as trainer:
        assert wait_until(lambda: is_gone(psutil.Process(trainer.pid)))
    assert (tmp_path / "stderr").read_text() == ""
    row = json.loads((tmp_path / "report").read_text())
    released = json.loads((Path(__file__).parents[1] / "fixtures/report-1.jsonl").read_text())
    assert row["batches"] == 2 and row["version"] == released["version"]
    assert {name: type(row[name]) for name in released} == {name: type(it) for name, it in released.items()}


class Remote:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


def test_the_closing_report_has_each_loaders_line_waiting_and_one_change(monkeypatch):
    monkeypatch.chdir(os.path.dirname(__file__))
    monkeypatch.delenv("RANK", raising=False)
    line = sys._getframe().f_lineno
    for _ in range(3):
        list(DataLoader(Remote(), 4))
    list(OwnIterator(Remote(), 4)), OwnIter(range(1))
    lines = [each.removeprefix("slabloader: ") for each in closing_report(registry.records()).splitlines()]
    assert lines[0] == f"test_install.py:{line + 2}: DataLoader of Remote, made 3 times, ran on slabs."
    assert "waiting for data (batches: 9)" in lines[1] and "--concurrency " in lines[2]
    assert lines.pop(3) == "  Not fast: Remote, because it is not a dataset that slabloader knows."
    assert lines[3].endswith("stayed on torch, because OwnIterator has its own iterator.")
    assert "(batches: 3)" in lines[4] and "Remove what keeps it on torch" in lines[5]
    assert lines[7:] == ["  Its waiting was not measured."]


def test_the_closing_report_is_short_and_keeps_names_as_text():
    for number in range(13):
        list(type(f"\x1b[2J{number}", (DataLoader,), {})(range(2)))
    text = closing_report(registry.records())
    assert text.count("ran on slabs") == 10 and "3 more" in text and "\x1b" not in text


class Negating(_SingleProcessDataLoaderIter):
    def __next__(self):
        return -super().__next__()


def test_an_iterator_class_that_the_program_has_swapped_in_is_used(monkeypatch):
    monkeypatch.setattr(torch.utils.data.dataloader, "_SingleProcessDataLoaderIter", Negating)
    assert [batch.tolist() for batch in DataLoader(range(4), 2)] == [[0, -1], [-2, -3]]
    assert "replaced torch's _SingleProcessDataLoaderIter" in slabloader.report()[-1]["reason"]


@pytest.mark.parametrize("kind", [DataLoader, OwnIterator])
def test_the_step_after_the_last_batch_is_part_of_the_loop(kind):
    for _ in kind(range(2), 2):
        time.sleep(0.05)
    (record,) = slabloader.report()
    assert record["loop_s"] >= record["wait_s"] + 0.05
