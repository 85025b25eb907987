"""Pipelines made of real libraries, under torch's loader and under ours, with the same arguments."""

import collections
import os
import statistics

import torch
from torch.utils.data import IterableDataset

import slabloader
from slabloader.cli.fingerprint import fingerprint, first_difference
from tools.benchmark import goals
from tools.benchmark.isolation import in_fresh_process
from tools.benchmark.pipelines import files
from tools.benchmark.pipelines.recipes import PIPELINES
from tools.benchmark.report import progress, section, spread, table, times
from tools.benchmark.trial import WrongBatches, timed_epoch

_PATIENCE_S = 900
_OVER_TORCH = {"monai": 2.5, "pyg": 2.5, "hf-map": 1.9}  # for the others, the goal is the limit
_OVER_THE_LIMIT = 1.07
_LEAST_S = 1  # a round repeats short epochs
_ENVIRONMENT = {
    "HF_HOME": str(files.FOLDER / "hf"),
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "YOLO_CONFIG_DIR": str(files.FOLDER),
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
}


class _Dropped:
    """Loads each sample and drops it at once."""

    def __init__(self, dataset):
        self._dataset = dataset

    def __len__(self):
        return len(self._dataset)

    def __getitems__(self, indices):
        if hasattr(self._dataset, "__getitems__"):
            self._dataset.__getitems__(indices)
        else:
            collections.deque(map(self._dataset.__getitem__, indices), 0)


class _DroppedStream(IterableDataset):
    def __init__(self, dataset):
        self._dataset = dataset

    def __iter__(self):
        return (None for _ in self._dataset)


def _loaders(pipeline, workers):
    streams = isinstance(pipeline.dataset, IterableDataset)
    common = {"batch_size": pipeline.batch_size, "shuffle": not streams}
    common |= {"num_workers": workers, "persistent_workers": True}
    ours_too = {"collate_fn": pipeline.collate_fn, "worker_init_fn": pipeline.worker_init_fn}

    def no_batch(samples):
        if pipeline.batch_work is not None:
            pipeline.batch_work()

    dropped = (_DroppedStream if streams else _Dropped)(pipeline.dataset)
    return {
        "torch": torch.utils.data.DataLoader(pipeline.dataset, **common, **ours_too),
        "slabloader": slabloader.DataLoader(pipeline.dataset, **common, **ours_too),
        "limit": torch.utils.data.DataLoader(dropped, **common, collate_fn=no_batch),
    }


def _trial(name, options):
    """The first epoch starts the workers and is checked. Then the three loaders take turns."""
    files.FOLDER.mkdir(parents=True, exist_ok=True)
    os.environ.update(_ENVIRONMENT)
    torch.manual_seed(0)
    loaders, found = _loaders(PIPELINES[name][1](options.size), options.workers), {}
    for each, loader in loaders.items():
        torch.manual_seed(0)
        found[each] = [fingerprint(batch) for batch in loader]
    if difference := first_difference(found["torch"], found["slabloader"]):
        raise WrongBatches(difference)
    seconds = {each: [] for each in loaders}
    for rounds in range(1, options.rounds + 1):
        while len(seconds["torch"]) < rounds or sum(seconds["torch"]) * options.shrink < rounds * _LEAST_S:
            for each, loader in loaders.items():
                seconds[each].append(timed_epoch(loader)["epoch_s"])
    return seconds


def ratio(seconds, slow, fast):
    """The median over the turns, so that a drift of the machine cancels."""
    return statistics.median(a / b for a, b in zip(seconds[slow], seconds[fast], strict=True))


def run(options):
    results, rows = {}, []
    for name in options.pick_workloads(PIPELINES):
        progress(f"pipelines: {name}")
        seconds = results[name] = in_fresh_process(_trial, name, options, patience_s=_PATIENCE_S)
        ratios = ratio(seconds, "torch", "slabloader"), ratio(seconds, "slabloader", "limit")
        rows.append([PIPELINES[name][0], *map(spread, seconds.values()), *map(times, ratios)])
        if name in _OVER_TORCH:
            goals.at_least(f"{name}, over torch", ratios[0], _OVER_TORCH[name])
        else:
            goals.at_most(f"{name}, time over the limit", ratios[1], _OVER_THE_LIMIT)
    if not rows:
        return results, ""
    middle = statistics.median(ratio(seconds, "torch", "slabloader") for seconds in results.values())
    intro = (
        "Each pipeline is built as its library's guide says, over generated data. Both loaders get the same "
        f"arguments, with {options.workers} persistent workers, and give the same batches. Times are "
        "milliseconds an epoch. The limit is torch's workers loading each sample and dropping it, with no "
        "collation. For CutMix it includes the mixing. The ratios are medians over the turns. "
        f"The median speed-up is {times(middle)}."
    )
    header = "pipeline", "torch", "slabloader", "limit", "speed-up", "over the limit"
    return results, section("Real pipelines", intro, table(header, rows))
