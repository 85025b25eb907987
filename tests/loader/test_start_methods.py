"""Which start method a loader gets when it names none. Before Python 3.14, that one's default is imitated."""

import multiprocessing
import multiprocessing.context

import pytest
import torch

import slabloader
from slabwatch.workers import start_methods

SCALE = 1


class Scaled:
    """A fork sees the trainer's SCALE, and any other worker the module's."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return SCALE


@pytest.fixture(autouse=True)
def open_default_of_forkserver(monkeypatch):
    contexts = multiprocessing.context._default_context
    monkeypatch.setattr(contexts, "_default_context", multiprocessing.get_context("forkserver"))
    monkeypatch.setattr(contexts, "_actual_context", None)
    monkeypatch.setattr(start_methods, "_was_open", False)
    monkeypatch.setitem(globals(), "SCALE", 10)


def is_forked(loader):
    return list(loader) == [10]


def test_under_install_it_is_torchs():
    loader = torch.utils.data.DataLoader(Scaled(), None, num_workers=1)
    slabloader.install()
    try:
        assert not is_forked(loader)
    finally:
        slabloader.uninstall()
    assert multiprocessing.get_start_method(allow_none=True) == "forkserver"
    assert not is_forked(loader)


def test_the_drop_in_goes_on_forking_after_something_has_fixed_the_default():
    assert is_forked(loader := slabloader.DataLoader(Scaled(), None, num_workers=1))
    multiprocessing.RLock()  # as a progress bar does
    assert is_forked(loader) and is_forked(slabloader.DataLoader(Scaled(), None, num_workers=1))
    multiprocessing.set_start_method("spawn", force=True)
    assert start_methods.default_start_method() == "spawn"


def test_the_drop_in_takes_a_method_that_the_program_set():
    multiprocessing.set_start_method("forkserver")
    assert not is_forked(slabloader.DataLoader(Scaled(), None, num_workers=1))


def test_a_loader_that_had_to_fork_goes_on_forking():
    multiprocessing.set_start_method("forkserver")
    loader = slabloader.DataLoader(Scaled(), None, num_workers=1, worker_init_fn=lambda _: None)
    assert is_forked(loader)
    loader.worker_init_fn = None
    assert is_forked(loader)
