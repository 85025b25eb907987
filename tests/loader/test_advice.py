"""The best change, for measurements such as each kind of workload gives."""

import ast
import dataclasses
import re
import time

import pytest
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from slabloader import DataLoader
from slabloader.loader.hooks import stats_of
from slabloader.loader.report import advice as rules
from slabloader.loader.report.advice import Machine
from slabloader.loader.report.stats import DECODED_BYTES, HELPERS_S, SAMPLE_BYTES, Setup, Stats


def advise(*arguments, **keywords):
    return [each.text for each in rules.advise(*arguments, **keywords)]


def measured(samples, sample_s, batch, step_s, epochs, busy, start_s, cpu=1.0, slowest=None, **setup):
    """`busy` is the share of the loop that training took, and `start_s` the wait for each first batch."""
    stats = Stats()
    stats.setup = Setup(**{"is_persistent": setup["workers"] > 0} | setup)
    stats.epochs, stats.samples, stats.batches = epochs, samples * epochs, samples * epochs // batch
    stats.loop_s = stats.batches * step_s / busy
    stats.wait_s, stats.first_batch_s = stats.loop_s * (1 - busy), start_s * epochs
    stats.fetch_s = stats.samples * sample_s
    stats.busy_s = stats.clock_s = stats.fetch_s * 1.02
    stats.cpu_s = stats.clock_s * cpu
    stats.epoch_samples, stats.amounts[SAMPLE_BYTES] = samples, 1e5
    stats.slowest.note(7, slowest or sample_s)
    return stats


WORKLOADS = {
    "short epochs": lambda: measured(128, 0.01, 16, 0.05, 8, 0.70, 0.165, workers=4),
    "cold workers": lambda: measured(128, 1e-4, 16, 0.05, 8, 0.5, 0.39, workers=4, is_persistent=False),
    "big batches": lambda: measured(1024, 0.004, 256, 0.16, 1, 0.38, 1.03, workers=8),
    "slow samples": lambda: measured(960, 0.012, 8, 0.032, 1, 0.58, 0.04, slowest=0.4, workers=4),
    "remote": lambda: measured(640, 0.028, 32, 0.06, 1, 0.13, 0.9, cpu=0.02, workers=2),
    "too few workers": lambda: measured(6400, 0.004, 32, 0.04, 1, 0.6, 0.13, workers=2),
    "no workers": lambda: measured(6400, 0.002, 32, 0.04, 1, 0.38, 0.06, workers=0),
    "every core busy": lambda: measured(6400, 0.02, 32, 0.04, 3, 0.49, 0.64, workers=8),
}


def best(stats, machine=None, **changes):
    stats.setup = dataclasses.replace(stats.setup, **changes)
    return next(iter(advise(stats, machine or Machine(8))), "")


@pytest.mark.parametrize(
    ("workload", "change"),
    [
        ("short epochs", "Set prefetch_next_epoch=True ("),
        ("cold workers", "Set persistent_workers=True."),
        ("big batches", 'seeding="sample" (its random numbers differ from torch\'s). An epoch has few'),
        ("slow samples", "Set prefetch_factor=8. Some batches take much longer"),
        ("remote", "concurrency=16"),
        ("too few workers", "num_workers=5"),
        ("no workers", "num_workers=3"),
        ("every core busy", "SharedCache"),
    ],
)
def test_each_workload_gets_the_change_that_it_needs(workload, change):
    assert change in best(WORKLOADS[workload]())


@pytest.mark.parametrize("obstacle", [{"is_stream": True}, {"keeps_state": True}], ids=str)
def test_sample_seeding_is_never_advised_where_it_cannot_work(obstacle):
    for make in WORKLOADS.values():
        stats = make()
        stats.setup = dataclasses.replace(stats.setup, **obstacle)
        for text in advise(stats, Machine(8)):
            assert not re.search('seeding|concurrency|prefetch_next_epoch|"auto"', text)
    assert "Set num_workers=23" in best(WORKLOADS["remote"](), None, **obstacle)
    assert "prefetch_factor=8" in best(WORKLOADS["slow samples"](), None, **obstacle)


def test_a_deeper_prefetch_is_a_flag_for_an_unchanged_script_and_gives_way_to_sample_seeding():
    stats = WORKLOADS["slow samples"]
    assert best(stats(), is_installed=True).startswith("Run with --prefetch-factor 8.")
    assert 'seeding="sample"' in best(stats(), prefetch_factor=8)


def test_prefetching_the_next_epoch_comes_with_the_workers_that_it_needs():
    both = "prefetch_next_epoch=True, persistent_workers=True"
    assert both in best(WORKLOADS["short epochs"](), is_persistent=False)


@pytest.mark.parametrize(
    ("workload", "setup", "absent"),
    [
        ("short epochs", {"prefetches_next_epoch": True}, "prefetch_next_epoch"),
        ("short epochs", {"has_set_epoch": True}, "prefetch_next_epoch"),
        ("short epochs", {"has_stock_sampler": False}, "prefetch_next_epoch"),
        ("cold workers", {"has_set_epoch": True}, "persistent_workers"),
        ("big batches", {"can_split": False}, "seeding"),
        ("slow samples", {"is_seeded": True}, "seeding"),
        ("too few workers", {"scales_workers": True}, "num_workers"),
        ("every core busy", {"is_ours": True}, "SharedCache"),
    ],
)
def test_what_is_set_already_or_would_not_help_is_left_out(workload, setup, absent):
    assert absent not in best(WORKLOADS[workload](), **setup)


@pytest.mark.parametrize("machine", [Machine(1), Machine(8, load=4.0)], ids=["own workers", "others"])
def test_queueing_for_a_core_is_not_taken_for_waiting_on_storage(machine):
    stats = measured(640, 0.028, 32, 0.06, 1, 0.25, 0.9, cpu=0.25, workers=4)
    assert "concurrency" in best(stats)
    assert "concurrency" not in " ".join(advise(stats, machine))


def test_no_more_workers_are_advised_against_one_slow_sample():
    stats = measured(24, 0.1, 4, 0.001, 2, 0.0025, 0.001, cpu=0.02, slowest=2.39, workers=0)
    advice = " ".join(advise(stats, Machine(8)))
    assert advice.startswith("Read and decode") and "sample 7" in advice
    assert "concurrency" not in advice and "num_workers" not in advice


def test_a_loader_that_keeps_up_gets_no_advice():
    assert advise(measured(6400, 0.002, 32, 0.04, 2, 0.99, 0.06, workers=4), Machine(8)) == []
    assert advise(Stats(), Machine(8)) == []


def test_the_start_of_a_long_epoch_does_not_count_for_the_part_that_was_timed():
    assert advise(WORKLOADS["cold workers"](), Machine(8), share_of_epoch=0.001) == []


class Remote:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


class RemoteStream(IterableDataset):
    def __iter__(self):
        return map(Remote().__getitem__, range(16))


class RemoteBatches(Remote):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class RemoteWithState(Remote):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("dataset", "batch_size", "change"),
    [
        (Remote, 4, "concurrency="),
        (Remote, None, "num_workers="),
        (RemoteStream, 4, "num_workers="),
        (RemoteBatches, 4, "num_workers="),
        (RemoteWithState, 4, "num_workers="),
    ],
)
def test_advice_on_real_samples_that_wait_can_be_followed(dataset, batch_size, change):
    loader = DataLoader(dataset(), batch_size)
    assert len(list(loader)) == 16 // (batch_size or 1)
    advice = advise(stats_of(loader), Machine(2))
    assert change in advice[0]
    for name, value in re.findall(r'(\w+)=(\d+|True|"\w+")', " ".join(advice)):
        assert getattr(DataLoader(dataset(), batch_size, **{name: ast.literal_eval(value)}), name)


def test_set_epoch_is_seen_inside_a_split():
    class Told(list):
        def set_epoch(self, epoch):
            pass

    for dataset, has_it in ((Told([0]), True), ([0], False)):
        loader = DataLoader(ConcatDataset([[0], Subset(dataset, [0])]), num_workers=1)
        list(loader)
        assert stats_of(loader).setup.has_set_epoch == has_it


@pytest.mark.parametrize(
    ("workload", "flags"),
    [
        ("short epochs", {"prefetch_next_epoch": True}),
        ("cold workers", {"persistent_workers": True}),
        ("big batches", {"seeding": "sample"}),
        ("slow samples", {"prefetch_factor": 8}),
        ("remote", {"concurrency": 16}),
        ("too few workers", {"workers": 5}),
    ],
)
def test_for_an_unchanged_script_each_change_is_a_flag(workload, flags):
    stats = WORKLOADS[workload]()
    stats.setup = dataclasses.replace(stats.setup, is_installed=True)
    first = rules.advise(stats, Machine(8))[0]
    assert first.flags == flags and first.text.startswith(f"Run with --{next(iter(flags)).replace('_', '-')}")


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_cache_is_advised_only_where_it_is_known_to_fit(is_installed):
    def says_cache(memory, epoch_samples=6400):
        stats = WORKLOADS["every core busy"]()
        stats.epoch_samples, stats.amounts[DECODED_BYTES] = epoch_samples, 1e5 * stats.samples
        return "ache" in best(stats, Machine(8, memory=memory), is_installed=is_installed)

    assert [says_cache(4e9), says_cache(1e9), says_cache(4e9, None)] == [True, False, False]


def test_no_more_workers_are_advised_on_a_full_machine():
    found = [
        " ".join(advise(WORKLOADS["too few workers"](), Machine(8, idle=idle))) for idle in (0.1, 0.9, 7)
    ]
    assert [re.findall(r"num_workers=\d", text) for text in found] == [
        [],
        ["num_workers=3"],
        ["num_workers=5"],
    ]


def test_threads_inside_the_workers_are_named():
    stats = WORKLOADS["every core busy"]()
    stats.amounts[HELPERS_S] = 0.8 * stats.cpu_s
    assert best(stats, is_installed=True).startswith("Run with --worker-threads 1. Threads of BLAS")
    assert "threads" not in best(stats, caps_threads=True)
