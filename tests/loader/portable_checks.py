"""Run by test_portable.py, in a Python whose switch is set as it is outside Linux."""

import multiprocessing
import sys
import tempfile

import torch

from slabloader import Collator, DataLoader, SharedCache, SharedList
from tests.loader import datasets
from tests.loader.helpers import MODES, TorchLoader, epochs, indices_of, seed_all, seeded


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def run(loader_type, dataset, **options):
    seed_all()
    return epochs(loader_type(dataset, **options))


def main():
    multiprocessing.set_start_method("fork")  # the others would import torch in every worker
    for mode in MODES.values():
        for dataset, options in [
            (datasets.Augmented(20), {"batch_size": 6, "shuffle": True}),
            (datasets.Together(5), {"batch_size": None}),
            (datasets.Stream(9), {"batch_size": 4}),
        ]:
            assert_equal(
                run(DataLoader, dataset, **options, **mode), run(TorchLoader, dataset, **options, **mode)
            )
        plain = {"dataset": datasets.Augmented(14), "batch_size": 4, **mode}
        if not mode.get("persistent_workers"):
            assert_equal(run(TorchLoader, collate_fn=Collator(), **plain), run(TorchLoader, **plain))

        loader = DataLoader(shuffle=True, generator=seeded(), batch_transform=tuple, **plain)
        iterator = iter(loader)
        assert type(next(iterator)) is tuple
        state, rest = loader.state_dict(), indices_of(iterator)
        loader.load_state_dict(state)
        assert indices_of(loader) == rest

        stream = DataLoader(datasets.StatefulStream(), 4, **mode)
        iterator = iter(stream)
        next(iterator)
        state, rest = stream.state_dict(), list(iterator)
        stream.load_state_dict(state)
        assert_equal(list(stream), rest)

        by_sample = {"dataset": datasets.Augmented(14), "batch_size": 4, "shuffle": True, "seeding": "sample"}
        assert_equal(run(DataLoader, **by_sample, **mode), run(DataLoader, **by_sample))

        buffer = torch.zeros(1)
        assert torch.cat(list(DataLoader(datasets.Calls(buffer.fill_), 4, **mode))).flatten().tolist() == [
            *range(8)
        ]

        with tempfile.TemporaryDirectory() as folder:
            bad = datasets.Troubled(datasets.Trouble(folder, [7], datasets.fail, times=9))
            loader = DataLoader(bad, 10, on_error="skip", **mode)
            assert [len(indices_of(batches)) for batches in epochs(loader)] == [39, 39]

    ahead = {"num_workers": "auto", "persistent_workers": True, "prefetch_next_epoch": True}
    assert_equal(run(DataLoader, **by_sample, **ahead), run(DataLoader, **by_sample))
    in_flight = {**by_sample, "dataset": datasets.OwnDraws(14)}
    assert_equal(run(DataLoader, **in_flight, num_workers=2, concurrency=3), run(DataLoader, **in_flight))

    def second_iter(loader_type):
        seed_all()
        loader = loader_type(datasets.Augmented(24), 4, True, **MODES["persistent"])
        iter(loader)
        return list(loader)

    assert_equal(second_iter(DataLoader), second_iter(TorchLoader))
    go = multiprocessing.Event()
    slow = iter(
        DataLoader(datasets.Calls(lambda index: go.wait() and index, 3), None, num_workers=1, timeout=0.5)
    )
    try:
        raise AssertionError(next(slow))
    except RuntimeError:
        go.set()
    assert list(slow) == [0, 1, 2]

    ragged = SharedCache(SharedList([[1], [2, 3]]))
    spawned = DataLoader(
        ragged, 2, num_workers=1, multiprocessing_context="spawn", collate_fn=Collator(pad={(): 0})
    )
    assert [batch.tolist() for batch in spawned] == [[[1, 0], [2, 3]]]
    compiled = [
        name for name, module in sys.modules.items() if str(vars(module).get("__file__")).endswith(".so")
    ]
    assert not [name for name in compiled if name.startswith(("slabloader", "slabwatch"))]
