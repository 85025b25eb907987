import types

from torch.utils.data import IterableDataset, get_worker_info


class Rows(types.SimpleNamespace):
    """Sample `index` is `read(dataset, index)`."""

    length = 32

    def __init__(self, read, **attributes):
        super().__init__(read=read, **attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


class Stream(IterableDataset):
    """Gives `read(dataset, worker, workers)`."""

    def __init__(self, read, **attributes):
        vars(self).update(attributes, read=read)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.read(self, info.id, info.num_workers))


def in_each_worker(change):
    """A worker_init_fn that calls `change(dataset, info)`."""
    return lambda _: change(get_worker_info().dataset, get_worker_info())
