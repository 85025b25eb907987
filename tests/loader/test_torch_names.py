"""The private names of torch's iterators. Tests with both loaders hold for torch's own too."""

import os
import signal

import pytest
import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

import slabloader
from tests.loader.helpers import TorchLoader, both_loaders, logged, seeded, with_and_without_workers


class Pids:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.getpid()


@both_loaders
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_have_their_pids_at_once_and_keep_them(loader_type, method):
    iterator = iter(loader_type(Pids(), None, num_workers=2, multiprocessing_context=method))
    pids = [worker.pid for worker in iterator._workers]
    assert [(worker.is_alive(), worker.exitcode) for worker in iterator._workers] == [(True, None)] * 2
    assert not iterator._shutdown
    assert list(iterator) == pids * 4
    assert iterator._shutdown
    assert [(worker.pid, worker.exitcode) for worker in iterator._workers] == [(pid, 0) for pid in pids]


@both_loaders
def test_holding_the_workers_does_not_keep_them_alive(loader_type):
    iterator = iter(loader_type(Pids(), None, num_workers=2))
    next(iterator)
    workers = iterator._workers
    workers[0].join(0.01)
    assert workers[0].is_alive()
    del iterator
    for worker in workers:
        worker.join()
        worker.terminate()
        assert (worker.is_alive(), worker.exitcode) == (False, 0)


def test_a_terminated_worker_is_replaced_and_its_item_follows():
    iterator = iter(slabloader.DataLoader(Pids(), None, num_workers=1, on_worker_death="replace"))
    (worker,) = iterator._workers
    first = next(iterator)
    worker.terminate()
    worker.join()
    assert (worker.pid, worker.exitcode) == (first, -signal.SIGKILL)
    *_, last = iterator
    assert last == worker.pid != first
    assert worker.exitcode == 0


def test_a_forked_child_cannot_end_its_parents_workers():
    loader = slabloader.DataLoader(Pids(), None, num_workers=1)
    iterator = iter(loader)
    (worker,) = iterator._workers
    if (child := os.fork()) == 0:
        try:
            worker.terminate()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert set(iterator) == {worker.pid}
    assert loader.stats()["restarts"] == 0


@with_and_without_workers
def test_classes_and_settings_are_torchs(workers):
    names = "_dataset _auto_collation _drop_last _num_workers _persistent_workers _timeout _base_seed "
    names += "_pin_memory _num_yielded _prefetch_factor _in_order _shutdown"

    def look(loader_type):
        loader = loader_type(range(9), 2, num_workers=workers, drop_last=True, generator=seeded())
        iterator = iter(loader)
        return [
            *(getattr(iterator, name, None) for name in names.split()),
            isinstance(iterator, _MultiProcessingDataLoaderIter),
            isinstance(iterator, _SingleProcessDataLoaderIter),
            hasattr(iterator, "_workers"),
            iterator._index_sampler is loader.batch_sampler,
            iterator._next_data().tolist(),
        ]

    assert look(slabloader.DataLoader) == look(TorchLoader)


class Drawing:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(())


def test_next_index_skips_without_loading():
    def skip(loader_type):
        torch.manual_seed(0)
        iterator = iter(loader_type(Drawing(), 2, shuffle=True))
        seen = [iterator._next_index(), next(iterator).tolist(), iterator._next_index()]
        seen += [batch.tolist() for batch in iterator]
        with pytest.raises(StopIteration):
            iterator._next_index()
        return seen

    assert skip(slabloader.DataLoader) == skip(TorchLoader)


def test_next_index_with_workers_drops_the_next_batch_and_says_so(caplog):
    iterator = iter(slabloader.DataLoader(range(8), 2, num_workers=1))
    assert [iterator._next_index(), iterator._next_index()] == [[0, 1], [2, 3]]
    assert [batch.tolist() for batch in iterator] == [[4, 5], [6, 7]]
    assert ["_next_index()" in message for message in logged(caplog)] == [True]


@both_loaders
@with_and_without_workers
def test_next_is_there_only_if_the_program_has_put_it_back(loader_type, workers, monkeypatch):
    iterator = iter(loader_type(range(4), 4, num_workers=workers))
    assert not hasattr(iterator, "next")
    base = torch.utils.data.dataloader._BaseDataLoaderIter
    monkeypatch.setattr(base, "next", base.__next__, raising=False)
    assert iterator.next().tolist() == [0, 1, 2, 3]
    assert (iterator._collate_fn, iterator._dataset_kind) == (torch.utils.data.default_collate, 0)


def test_reset_starts_over_without_workers():
    def run(loader_type):
        iterator = iter(loader := loader_type(range(8), 2, shuffle=True, generator=seeded()))
        next(iterator)
        iterator._reset(loader)
        return torch.cat(list(iterator)).tolist()

    assert run(slabloader.DataLoader) == run(TorchLoader)
