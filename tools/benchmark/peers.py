"""Other loaders, each as its own documentation advises.

All get the workload's hand-written NumPy batch function, and whole batches of indices from one NumPy
permutation. That spares them their per-sample machinery, which is much slower on small samples.
"""

import contextlib
import functools
import itertools

import numpy as np

from tools.benchmark.samples import as_tensors

_EPOCHS = 1000  # more than any trial takes


@functools.lru_cache(maxsize=2)
def index_batches(length, batch_size, epoch):
    order = np.random.default_rng(epoch).permutation(length)
    return [order[start : start + batch_size] for start in range(0, length, batch_size)]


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
def nodes(workload, threads):
    from torchdata.nodes import IterableWrapper, Loader, ParallelMapper

    load = workload.batch_function()
    mapper = ParallelMapper(
        IterableWrapper(Order(workload)),
        lambda indices: as_tensors(load(indices)),
        num_workers=threads,
        method="thread",
    )
    yield Loader(mapper)


@contextlib.contextmanager
def spdl(workload, threads):
    """A continuous source keeps the pipeline running between epochs, and takes one thread."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(Order(workload), continuous=True)
    builder = builder.pipe(workload.batch_function(), concurrency=threads, output_order="input")
    pipeline = builder.add_sink(2).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield Epochs(lambda: map(as_tensors, pipeline))


@contextlib.contextmanager
def grain(workload):
    """No reader threads, as advised for data in memory. One iterator serves all epochs."""
    import grain

    order = Order(workload)
    batches = grain.MapDataset.source(order).map(workload.batch_function())
    dataset = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    with contextlib.closing(iter(dataset)) as iterator:
        yield Epochs(lambda: map(as_tensors, itertools.islice(iterator, order.per_epoch)))
