"""Other loaders, each as its own documentation advises.

All get the workload's hand-written NumPy batch function, and whole batches of indices from one NumPy
permutation. That spares them their per-sample machinery, which is much slower on small samples.
"""

import contextlib
import functools
import itertools
import os

import numpy as np

from tools.benchmark.samples import as_tensors

_EPOCHS = 1000  # more than any trial takes


@functools.lru_cache(maxsize=2)
def index_batches(length, batch_size, epoch):
    order = np.random.default_rng(epoch).permutation(length)
    return [order[start : start + batch_size] for start in range(0, length, batch_size)]


def batch_bytes(workload):
    def size(batch):
        parts = batch.values() if isinstance(batch, dict) else batch
        return batch.nbytes if hasattr(batch, "nbytes") else sum(map(size, parts))

    return size(workload.batch_function()(Order(workload)[0]))


class Order:
    """Each pass is the next epoch. Indexing goes on through all epochs."""

    def __init__(self, workload):
        self.shape, self.epoch = (len(workload.dataset), workload.batch_size), -1
        self.per_epoch = -(-self.shape[0] // self.shape[1])

    def __iter__(self):
        self.epoch += 1
        return iter(index_batches(*self.shape, self.epoch))

    def __len__(self):
        return self.per_epoch * _EPOCHS

    def __getitem__(self, number):
        epoch, position = divmod(number, self.per_epoch)
        return index_batches(*self.shape, epoch)[position]


class Epochs:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


@contextlib.contextmanager
def nodes(workload, workers, method):
    from torchdata.nodes import IterableWrapper, Loader, ParallelMapper

    load = workload.batch_function()
    mapper = ParallelMapper(
        IterableWrapper(Order(workload)),
        lambda indices: as_tensors(load(indices)),  # tensors cross by shared memory, and arrays by pipe
        num_workers=workers,
        method=method,
        multiprocessing_context="fork",
    )
    yield Loader(mapper)


def _spdl_builder(workload, threads):
    """A continuous source keeps the pipeline running between epochs."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(Order(workload), continuous=True)
    return builder.pipe(workload.batch_function(), concurrency=threads, output_order="input").add_sink(2)


@contextlib.contextmanager
def spdl_threads(workload, threads):
    pipeline = _spdl_builder(workload, threads).build(num_threads=threads + 1)  # the source takes one
    with pipeline.auto_stop():
        yield Epochs(lambda: map(as_tensors, pipeline))


@contextlib.contextmanager
def spdl_pool(workload, threads):
    from spdl.pipeline import SharedMemorySegmentPool, run_pipeline_in_subprocess

    with open(os.devnull, "w") as null:  # the resource tracker prints a traceback for each unlinked segment
        os.dup2(null.fileno(), 2)
    source = run_pipeline_in_subprocess(
        _spdl_builder(workload, threads).get_config(),
        num_threads=threads + 1,
        mp_context="fork",
        buffer_size=2,
        arena=SharedMemorySegmentPool(batch_bytes(workload) * 3 // 2 + (1 << 20), count=5),
    )
    epochs = Epochs(functools.partial(map, as_tensors, source))
    del source
    yield epochs
    epochs.start = None  # dropping the source ends its process and unlinks the pool


@contextlib.contextmanager
def grain(workload, workers):
    """No reader threads, as advised for data in memory. One iterator serves all epochs, and keeps workers."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    order = Order(workload)
    batches = grain.MapDataset.source(order).map(workload.batch_function())
    dataset = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.multiprocessing.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    with contextlib.closing(iter(dataset.mp_prefetch(options))) as iterator:
        yield Epochs(lambda: map(as_tensors, itertools.islice(iterator, order.per_epoch)))
