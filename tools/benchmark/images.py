"""`Images` against torchvision's transforms under torch's loader, with other image pipelines beside them.

Crops are random, so batches cannot be compared. Each contender's first epoch is checked for its shapes, its
labels and its mean value instead.
"""

import contextlib
import dataclasses
import functools
import importlib
import statistics

import numpy as np
import torch

import slabloader
from tools.benchmark import goals, image_peers
from tools.benchmark.isolation import TrialFailed, in_fresh_process
from tools.benchmark.pipelines import files
from tools.benchmark.report import ms, progress, section, spread, table, times
from tools.benchmark.trial import WrongBatches, timed_epoch, timed_epochs

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MEAN_TOLERANCE = 0.25  # in standard deviations: a missing step is far more, and padding is less


@dataclasses.dataclass(frozen=True)
class Job:
    source: object  # an array, or paths
    batch_size: int
    size: int
    level: float  # the mean of the source's bytes
    mean: tuple = MEAN
    std: tuple = STD

    @property
    def has_files(self):
        return isinstance(self.source, list)


def _arrays(options):
    pixels = np.random.default_rng(0).integers(256, size=(options.size(50_000), 32, 32, 3), dtype=np.uint8)
    return Job(pixels, options.size(512), 32, 127.5 * (1 - 20 / 9 / 32) ** 2)  # a shift is 20/9 on average


def _jpegs(options):
    paths = [str(path) for path, _ in files.labelled_photos(options.size(2048))]
    return Job(paths, options.size(128), 224, 127.5)


class Transformed:
    def __init__(self, source, load, transform):
        self.source, self.load, self.transform = source, load, transform

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.transform(self.load(self.source[index])), index


def _loader(kind, dataset, job, workers, **options):
    options |= {"num_workers": workers, "persistent_workers": workers > 0}
    return kind(dataset, job.batch_size, shuffle=True, **options)


def _torchvision(job, workers, on_tensors):
    """On Pillow's images, as its ImageFolder and CIFAR10 do, or on uint8 tensors, as its guide advises."""
    import torchvision
    from PIL import Image
    from torchvision.transforms import v2

    steps = v2 if on_tensors else torchvision.transforms
    crop = steps.RandomResizedCrop(job.size) if job.has_files else steps.RandomCrop(job.size, padding=4)
    to_float = v2.ToDtype(torch.float32, scale=True) if on_tensors else steps.ToTensor()
    normalise = steps.Normalize(job.mean, job.std, inplace=True)
    if job.has_files:
        load = torchvision.io.decode_image if on_tensors else torchvision.datasets.folder.pil_loader
    else:
        load = (lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1)) if on_tensors else Image.fromarray
    transform = steps.Compose([crop, steps.RandomHorizontalFlip(), to_float, normalise])
    dataset = Transformed(job.source, load, transform)
    return contextlib.nullcontext(_loader(torch.utils.data.DataLoader, dataset, job, workers))


def _ours(job, workers, cache=False):
    crop = {"crop": "random_resized"} if job.has_files else {"crop": "random", "padding": 4}
    images = slabloader.Images(
        job.source, size=job.size, flip=0.5, mean=job.mean, std=job.std, cache=cache, **crop
    )
    return _loader(
        slabloader.DataLoader, slabloader.ArrayDataset(images, np.arange(len(images))), job, workers
    )


PILLOW, TENSORS = "torchvision on Pillow's images", "torchvision v2 on uint8 tensors"
OURS, CACHED = "`Images`", "`Images`, `cache=True`"
# How to open each, and the module that it needs.
CONTENDERS = {
    PILLOW: (functools.partial(_torchvision, on_tensors=False), "torchvision"),
    TENSORS: (functools.partial(_torchvision, on_tensors=True), "torchvision"),
    "SPDL": (image_peers.spdl, "spdl.io"),
    "DALI on the CPU": (image_peers.dali, "nvidia.dali"),
    OURS: (_ours, "slabloader"),
    CACHED: (functools.partial(_ours, cache=True), "slabloader"),
}
_METHOD = (
    "Each loader runs in a fresh process, and is shown at the faster of no workers and persistent ones. "
    "Crops are random, so the check is of shapes, labels and mean values."
)
_PEERS = ("SPDL", "DALI on the CPU")
# What is measured, its data, who races, and the targets over torchvision.
WORKLOADS = {
    "32x32 arrays: padded crop, flip, normalise": (_arrays, (PILLOW, TENSORS, OURS), {OURS: 25}),
    "500x375 JPEGs: resized crop to 224, flip, normalise": (
        _jpegs,
        tuple(CONTENDERS),
        {OURS: 2.5, CACHED: 8},
    ),
}


def _check(job, loader):
    labels, total = [], 0.0
    for images, indices in loader:
        if images.shape != (len(indices), 3, job.size, job.size) or images.dtype != torch.float32:
            raise WrongBatches(f"a batch has shape {tuple(images.shape)} and {images.dtype}")
        labels += indices.flatten().tolist()
        total += float(images.numpy().mean()) * len(indices)
    if sorted(labels) != list(range(len(job.source))):
        raise WrongBatches("not every sample came once")
    expected = np.mean((job.level / 255 - np.array(job.mean)) / job.std)
    if abs(total / len(labels) - expected) > _MEAN_TOLERANCE:
        raise WrongBatches(f"the mean value is {total / len(labels):.2f}, and should be {expected:.2f}")


def _trial(name, job, workers):
    with CONTENDERS[name][0](job, workers) as loader:
        _check(job, loader)
        if name in _PEERS:
            timed_epoch(loader)  # uses up the head start that the check gave it
        return timed_epochs(loader)["epoch_s"]


def _import(module):
    importlib.import_module(module)


def _race(job, names, options, notes):
    """For each contender, the rounds of each number of workers."""
    results = {}
    for name in names:
        try:
            in_fresh_process(_import, CONTENDERS[name][1])  # some start threads, which this process must not
        except TrialFailed as error:
            notes.add(f"{name} is left out: {str(error).splitlines()[-1]}.")
        else:
            results[name] = {count: [] for count in (0, options.workers) if count or name not in _PEERS}
    for number in range(options.rounds):
        for name, settings in list(results.items()):
            for workers, rounds in settings.items():
                try:
                    rounds.append(in_fresh_process(_trial, name, job, workers))
                except TrialFailed as error:
                    if name not in _PEERS:
                        raise TrialFailed(f"{name}, {workers} workers: {error}") from None
                    notes.add(f"{name} failed: {str(error).splitlines()[-1][:200]}.")
                    del results[name]
                    break
                progress(
                    f"round {number + 1}/{options.rounds}, {name}, {workers} workers: {ms(rounds[-1])} ms"
                )
    return results


def _rows(title, results, targets):
    best = {
        name: min(settings.items(), key=lambda setting: statistics.median(setting[1]))
        for name, settings in results.items()
    }
    for name, (workers, rounds) in best.items():
        cells = [name, str(workers), spread(rounds)]
        for baseline in (PILLOW, TENSORS):
            if baseline not in best:
                cells.append("")
                continue
            ratio = statistics.median(best[baseline][1]) / statistics.median(rounds)
            cells.append(times(ratio))
            if name in targets:
                goals.at_least(f"{title}: {name} over {baseline}", ratio, targets[name])
        yield cells


def run(options):
    header = "contender", "best workers", "ms an epoch", "over Pillow's images", "over uint8 tensors"
    results, parts, notes = {}, [_METHOD], set()
    for title, (build, names, targets) in WORKLOADS.items():
        job = build(options)
        results[title] = _race(job, names, options, notes)
        parts.append(f"{len(job.source):,} {title}. Batches of {job.batch_size}, from the second epoch.")
        parts.append(table(header, _rows(title, results[title], targets)))
    return results, section("Images", *parts, " ".join(sorted(notes)))
