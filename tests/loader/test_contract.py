"""What torch's loader promises, checked on both."""

import copy
import datetime
import gc
import inspect
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import types

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from slabloader import DataLoader
from tests.loader.datasets import Augmented, Calls, Stream
from tests.loader.helpers import TorchLoader, both_loaders, indices_of, with_and_without_workers

FORK = multiprocessing.get_context("fork")


def skip_old_torch(loader_type):
    if loader_type is TorchLoader and torch.__version__ < "2.7":
        pytest.skip("this torch did not do that yet")


def test_it_takes_torchs_arguments_with_torchs_defaults():
    theirs = list(inspect.signature(TorchLoader.__init__).parameters.values())
    ours = list(inspect.signature(DataLoader.__init__).parameters.values())[: len(theirs)]
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@both_loaders
@pytest.mark.parametrize(
    ("dataset", "options", "error"),
    [
        (range(4), {"num_workers": -1}, ValueError),
        (range(4), {"prefetch_factor": 2}, ValueError),
        (range(4), {"persistent_workers": True}, ValueError),
        (range(4), {"sampler": [0], "shuffle": True}, ValueError),
        (range(4), {"batch_sampler": [[0]], "batch_size": 2}, ValueError),
        (range(4), {"batch_size": None, "drop_last": True}, ValueError),
        (range(4), {"batch_size": 0}, ValueError),
        (range(4), {"num_workers": 1, "multiprocessing_context": "thread"}, ValueError),
        (Stream(), {"shuffle": True}, ValueError),
        (range(4), {"timeout": 1}, AssertionError),
        (range(4), {"num_workers": 1, "prefetch_factor": 0}, AssertionError),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's half-built iterator
def test_bad_arguments(loader_type, dataset, options, error):
    with pytest.raises(error):
        iter(loader_type(dataset, **options))
    gc.collect()


@pytest.mark.parametrize(
    "option",
    [
        {"on_error": "ignore"},
        {"max_retries": -1},
        {"max_retries": 1.5},
        {"max_bad_fraction": 5},
        {"max_bad_fraction": float("nan")},
        {"sample_timeout": "soon"},
        {"sample_timeout": 0},
        {"worker_memory_limit": "2 gigs of it"},
        {"prefetch_memory": -1},
        {"batch_transform": "flip"},
    ],
    ids=str,
)
def test_our_own_bad_arguments_are_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        DataLoader(range(4), **option)


@both_loaders
@with_and_without_workers
def test_lengths_and_the_end(loader_type, workers):
    loader = loader_type(range(10), 4, num_workers=workers)
    iterator = iter(loader)
    assert (len(loader), len(iterator), iter(iterator)) == (3, 3, iterator)
    assert len(list(iterator)) == 3
    assert next(iterator, None) is next(iterator, None) is None
    with pytest.raises(NotImplementedError):
        pickle.dumps(iterator)


@both_loaders
def test_arguments_are_read_at_iter(loader_type):
    loader = loader_type(Calls(lambda _: os.getpid()), 8, num_workers=1)
    loader.collate_fn = set
    assert os.getpid() not in next(iter(loader))
    loader.num_workers = 0
    assert list(loader) == [{os.getpid()}]
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 3


@both_loaders
@with_and_without_workers
def test_any_index_objects(loader_type, workers):
    keys = [("a", 1), "b", None, frozenset([2]), torch.arange(10**6)[7]]
    batches = loader_type(Calls(repr), 2, sampler=keys, num_workers=workers)
    assert [text for batch in batches for text in batch] == list(map(repr, keys))
    odd_batches = [(1, 2), range(3), torch.tensor([4, 5])]
    batches = loader_type(Calls(int), batch_sampler=odd_batches, num_workers=workers)
    assert [batch.tolist() for batch in batches] == [[1, 2], [0, 1, 2], [4, 5]]


@both_loaders
def test_worker_info(loader_type):
    def look(_):
        info = get_worker_info()
        same_seed = info.seed == torch.initial_seed()
        return info.id, info.num_workers, info.dataset is dataset, same_seed, torch.get_num_threads()

    dataset = Calls(look, 4)
    assert list(loader_type(dataset, None, num_workers=3)) == [[k % 3, 3, True, True, 1] for k in range(4)]


@both_loaders
@pytest.mark.parametrize("persistent", [False, True])
def test_only_new_workers_see_a_changed_dataset(loader_type, persistent):
    dataset = Calls(lambda _: dataset.epoch, 1)
    loader, seen = loader_type(dataset, None, num_workers=1, persistent_workers=persistent), []
    for dataset.epoch in range(2):
        seen += loader
    assert seen == [0, 0 if persistent else 1]
    assert (iter(loader) is iter(loader)) == persistent


@both_loaders
def test_the_sampler_is_drawn_only_as_far_as_the_prefetch(loader_type):
    drawn = []

    class Sampler:
        def __iter__(self):
            return (drawn.append(index) or index for index in range(20))

    iterator = iter(loader_type(range(20), sampler=Sampler(), num_workers=2, prefetch_factor=3))
    assert len(drawn) == 6
    next(iterator)
    assert len(drawn) == 7


@both_loaders
def test_out_of_order_does_not_wait_for_a_slow_batch(loader_type):
    skip_old_torch(loader_type)
    go = FORK.Event()
    dataset = Calls(lambda index: (index or go.wait()) and index, 12)
    iterator = iter(loader_type(dataset, None, num_workers=2, in_order=False))
    early = [next(iterator) for _ in range(8)]
    go.set()
    assert 0 not in early
    assert sorted([*early, *iterator]) == list(range(12))


@both_loaders
def test_timeout(loader_type):
    go = FORK.Event()
    iterator = iter(
        loader_type(Calls(lambda index: go.wait() and index, 2), None, num_workers=1, timeout=0.2)
    )
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.2 seconds"):
        next(iterator)
    go.set()


@both_loaders
@with_and_without_workers
def test_it_goes_on_after_the_datasets_exception(loader_type, workers):
    iterator = iter(loader_type(Calls(lambda index: 6 // (index - 3)), 2, num_workers=workers))
    assert next(iterator).tolist() == [-2, -3]
    with pytest.raises(ZeroDivisionError, match="by zero"):
        next(iterator)
    assert [batch.tolist() for batch in iterator] == [[6, 3], [2, 1]]


@both_loaders
@with_and_without_workers
def test_stop_iteration_in_the_dataset_ends_the_loop(loader_type, workers):
    dataset = Calls(lambda index: next(iter(range(index, 2))))
    iterator = iter(loader_type(dataset, None, num_workers=workers))
    assert list(iterator) == [0, 1]
    if workers:
        iterator._shutdown_workers()  # torch's is in a cycle with the exception, and takes seconds to collect


@both_loaders
def test_worker_init_fns_error(loader_type):
    iterator = iter(loader_type(range(4), num_workers=1, worker_init_fn={}.__getitem__))
    with pytest.raises(KeyError, match="Caught KeyError in DataLoader worker process 0"):
        next(iterator)
    iterator._shutdown_workers()


@both_loaders
def test_a_stream_longer_than_it_said_warns(loader_type):
    class Longer(IterableDataset):
        __iter__, __len__ = lambda _: iter(range(3)), lambda _: 2

    loader = loader_type(Longer())
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        assert len(list(loader)) == 3


@both_loaders
@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pin_memory_without_an_accelerator_warns(loader_type):
    skip_old_torch(loader_type)
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert len(list(loader_type(range(4), 2, pin_memory=True))) == 2


class Sharing:
    def __init__(self, queue, value, mapping, path):
        self.queue, self.value, self.mapping, self.path = queue, value, mapping, path

    def __setstate__(self, state):
        vars(self).update(state)
        self.descriptor = os.open(self.path, os.O_RDONLY)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.queue.put(index)
        self.mapping[index] = True
        with self.value.get_lock():
            self.value.value += 1
        if not hasattr(self, "descriptor"):
            self.__setstate__({})
        os.lseek(self.descriptor, index, os.SEEK_SET)
        os.sched_yield()  # a shared offset would now be moved by the other worker
        return os.read(self.descriptor, 1)[0]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_dataset_with_multiprocessings_objects_and_an_open_file(method, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(20)))
    context = multiprocessing.get_context(method)
    with FORK.Manager() as manager:
        dataset = Sharing(context.Queue(), context.Value("i"), manager.dict(), tmp_path / "bytes")
        assert list(DataLoader(dataset, None, num_workers=2, multiprocessing_context=method)) == list(
            range(20)
        )
        assert sorted(dataset.queue.get() for _ in range(20)) == sorted(dataset.mapping.keys())
        assert dataset.value.value == 20
        del dataset.mapping


def test_a_dataset_that_starts_processes_and_loaders():
    def load(index):
        with FORK.Pool(1) as pool:
            inner = sum(DataLoader(range(index + 1), None, num_workers=1))
            return pool.apply(abs, (-index,)) + int(subprocess.check_output(["echo", "10"])) + inner

    assert list(DataLoader(Calls(load, 3), None, num_workers=2)) == [10, 12, 15]


def test_inside_a_daemonic_process():
    def train():
        assert indices_of(DataLoader(Augmented(), 8, num_workers=2)) == list(range(40))

    process = FORK.Process(target=train, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    process.close()


@pytest.mark.parametrize("in_notebook", [False, True])
def test_lambdas_and_notebook_classes_work_when_the_default_is_not_fork(monkeypatch, in_notebook):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "forkserver")
    dataset = Calls(lambda index: index, 3)
    if in_notebook:
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec("class Cell(list): pass", vars(main))
        dataset = main.Cell(range(3))
    assert list(DataLoader(dataset, None, num_workers=1)) == [0, 1, 2]


@both_loaders
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_used_loader_can_be_copied(loader_type, clone):
    loader = loader_type(range(4), 2, num_workers=1)
    assert len(list(loader)) == len(list(clone(loader))) == 2


def test_it_is_used_from_another_thread_than_the_one_that_began():
    loader, box = DataLoader(Augmented(), 4, num_workers=2), []
    thread = threading.Thread(target=lambda: box.append((iterator := iter(loader), next(iterator))))
    thread.start()
    thread.join()
    iterator, first = box.pop()
    assert indices_of([first, *iterator]) == list(range(40))
    assert loader.stats()["restarts"] == 0


@both_loaders
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_next(loader_type):
    with torch.autograd.profiler.profile() as profile:
        list(loader_type(range(2)))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events)


@both_loaders
def test_a_subclass_can_override_get_iterator(loader_type):
    class Counting(loader_type):
        def _get_iterator(self):
            self.latest = super()._get_iterator()
            return self.latest

    loader = Counting(range(4), 2)
    assert len(list(loader)) == loader.latest._num_yielded == 2


@pytest.mark.parametrize("timeout", ["90s", "1.5 min", "00:01:30", datetime.timedelta(seconds=90), 90])
def test_timeout_is_a_time_as_people_write_it(timeout):
    loader = DataLoader(range(2), None, num_workers=1, timeout=timeout)
    assert loader.timeout == 90
    loader.timeout = timeout
    assert list(loader) == [0, 1]


@pytest.mark.parametrize(
    ("name", "size"),
    [("worker_memory_limit", size) for size in (4, 1.5, "4", 16_000)]
    + [("prefetch_memory", 1.5), ("prefetch_memory", 8000)],
)
def test_a_size_that_lacks_its_unit_is_refused(name, size):
    with pytest.raises(ValueError, match=f'{name}=.* is in bytes.*"{size}GB"'):
        DataLoader(range(2), **{name: size})
    assert getattr(DataLoader(range(2), **{name: f"{size} MB"}), name) == f"{size} MB"
