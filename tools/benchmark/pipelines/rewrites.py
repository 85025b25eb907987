"""The image pipelines rewritten for other loaders. Their crops are their own, so no batch can be compared."""

import contextlib
import dataclasses
import time

import numpy as np
import torch

from tools.benchmark.consumer import WrongBatches, timed_epoch
from tools.benchmark.peers import Epochs
from tools.benchmark.pipelines import common
from tools.benchmark.pipelines.common import MEAN, STD

_WORKERS = 2
_PREFETCH_S = 0.5  # in which a peer fills its queue again, before the next side is timed
_MEAN_TOLERANCE = 0.25  # in standard deviations: a missing step is far more, and a crop's bias is less


@dataclasses.dataclass(frozen=True)
class Job:
    source: object  # paths, or an array
    batch_size: int
    size: int
    is_training: bool
    level: float  # the mean of the bytes that a crop should have


def _job(name, size):
    if name == "cifar":
        level = 127.5 * (1 - 20 / 9 / 32) ** 2  # A shift into the padding is 20/9 pixels on average.
        return Job(common.cifar_pixels(size), size(common.CIFAR_BATCH), 32, True, level)
    from PIL import Image

    paths = list(map(str, common.paths(size)))
    level = np.mean([np.mean(Image.open(path).convert("RGB")) for path in paths[:: max(len(paths) // 96, 1)]])
    return Job(paths, size(common.PHOTO_BATCH), 224, name == "imagenet", level)


def _box(random):
    """Shares of the width and the height. FFmpeg applies them, so no header is read twice."""
    area, ratio = random.uniform(0.08, 1), np.exp(random.uniform(np.log(3 / 4), np.log(4 / 3)))
    return f"w='min(iw,sqrt(iw*ih*{area * ratio}))':h='min(ih,sqrt(iw*ih*{area / ratio}))'"


@contextlib.contextmanager
def spdl(job):
    """FFmpeg decodes, crops, scales and flips. SPDL has no step that normalises, so torch does."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    spdl.io.load_image(job.source[0])  # raises without FFmpeg's libraries, where a pipeline would only log
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    factor = 1 / (255 * torch.tensor(STD).view(3, 1, 1))
    shift = torch.tensor(MEAN).view(3, 1, 1) / torch.tensor(STD).view(3, 1, 1)

    def tasks():
        for index in random.permutation(len(job.source)).tolist():
            across, down, flip = random.random(3)
            steps = [
                f"crop={_box(random)}:x='(iw-ow)*{across}':y='(ih-oh)*{down}'"
                if job.is_training
                else f"crop=w='min(iw,ih)*{job.size}/256':h=ow",
                f"scale=w={job.size}:h={job.size}:flags=bilinear",
                *["hflip"] * int(job.is_training and flip < 0.5),
                "format=pix_fmts=rgb24",
            ]
            yield index, ",".join(steps)

    def decode(task):
        return spdl.io.decode_packets(spdl.io.demux_image(job.source[task[0]]), filter_desc=task[1]), task[0]

    def collate(samples):
        frames, labels = zip(*samples, strict=True)
        pixels = spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2)
        return pixels.float().mul_(factor).sub_(shift), torch.tensor(labels)

    builder = PipelineBuilder().add_source(Epochs(tasks), continuous=True).pipe(decode, concurrency=_WORKERS)
    pipeline = builder.aggregate(job.batch_size).pipe(collate).add_sink(2).build(num_threads=_WORKERS + 1)
    with pipeline.auto_stop():
        yield pipeline


@contextlib.contextmanager
def dali(job):
    from nvidia.dali import Pipeline, fn, types

    count = len(job.source)
    with Pipeline(job.batch_size, _WORKERS, device_id=None, seed=0) as pipeline:
        files, labels = fn.readers.file(
            files=job.source, labels=list(range(count)), shuffle_after_epoch=job.is_training
        )
        if job.is_training:
            crops = fn.decoders.image_random_crop(files, device="cpu", output_type=types.RGB)
            resized = fn.resize(crops, size=[job.size, job.size])
        else:
            whole = fn.decoders.image(files, device="cpu", output_type=types.RGB)
            resized = fn.resize(whole, resize_shorter=256)
        images = fn.crop_mirror_normalize(
            resized,
            crop=[job.size, job.size],
            mirror=fn.random.coin_flip() if job.is_training else 0,
            mean=[255 * each for each in MEAN],
            std=[255 * each for each in STD],
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()

    def epoch():
        for _ in range(-(-count // job.batch_size)):
            yield [torch.from_numpy(output.as_array()) for output in pipeline.run()]

    yield Epochs(epoch)


def images(job):
    import slabloader

    steps = {"crop": "random_resized", "flip": 0.5} if job.is_training else {"crop": "center", "resize": 256}
    if isinstance(job.source, np.ndarray):
        steps |= {"crop": "random", "padding": 4}
    column = slabloader.Images(job.source, size=job.size, mean=MEAN, std=STD, **steps)
    dataset = slabloader.ArrayDataset(column, np.arange(len(column)))
    workers = {"num_workers": _WORKERS, "persistent_workers": True}
    return slabloader.DataLoader(dataset, job.batch_size, shuffle=job.is_training, **workers)


PEERS = {"DALI on the CPU": dali, "SPDL": spdl}
_LOADERS = PEERS | {"`Images`": images}


def of(pipeline):
    """The loaders for which this pipeline has been rewritten."""
    return {"imagenet": [*_LOADERS], "imagenet_eval": [*_LOADERS], "cifar": ["`Images`"]}.get(pipeline, [])


def epochs(loader_name, pipeline, size):
    """As in trainer.py, with nothing to compare."""
    job = _job(pipeline, size)
    with _LOADERS[loader_name](job) as loader:
        _check(job, loader)
        yield None, None
        while True:
            if loader_name in PEERS:
                timed_epoch(loader)  # This uses up what it has prefetched while the others had their turns.
            seconds = timed_epoch(loader, [])
            time.sleep(_PREFETCH_S * (loader_name in PEERS))
            yield seconds, None


def _check(job, loader):
    labels, total = [], 0.0
    for pixels, indices in loader:
        if pixels.shape != (len(indices), 3, job.size, job.size) or pixels.dtype != torch.float32:
            raise WrongBatches(f"a batch has shape {tuple(pixels.shape)} and {pixels.dtype}")
        labels += indices.flatten().tolist()
        total += float(pixels.numpy().mean()) * len(indices)
    if sorted(labels) != list(range(len(job.source))):
        raise WrongBatches("not every sample came once")
    expected = np.mean((job.level / 255 - np.array(MEAN)) / STD)
    if abs(total / len(labels) - expected) > _MEAN_TOLERANCE:
        raise WrongBatches(f"the mean value is {total / len(labels):.2f}, and should be {expected:.2f}")
