"""Other libraries' pipelines for a random resized crop of JPEG files."""

import contextlib

import numpy as np
import torch

from tools.benchmark.peers import Epochs


def _box(random):
    """Shares of the width and the height. FFmpeg applies them, so no header is read twice."""
    area, ratio = random.uniform(0.08, 1), np.exp(random.uniform(np.log(3 / 4), np.log(4 / 3)))
    return f"w='min(iw,sqrt(iw*ih*{area * ratio}))':h='min(ih,sqrt(iw*ih*{area / ratio}))'"


@contextlib.contextmanager
def spdl(job, threads):
    """FFmpeg decodes, crops, scales and flips. SPDL has no step that normalises, so torch does."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    spdl.io.load_image(job.source[0])  # raises without FFmpeg's libraries, where a pipeline would only log
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    factor = 1 / (255 * torch.tensor(job.std).view(3, 1, 1))
    shift = torch.tensor(job.mean).view(3, 1, 1) / torch.tensor(job.std).view(3, 1, 1)

    def tasks():
        for index in random.permutation(len(job.source)).tolist():
            across, down, flip = random.random(3)
            steps = [
                f"crop={_box(random)}:x='(iw-ow)*{across}':y='(ih-oh)*{down}'",
                f"scale=w={job.size}:h={job.size}:flags=bilinear",
                *["hflip"] * int(flip < 0.5),
                "format=pix_fmts=rgb24",
            ]
            yield index, ",".join(steps)

    def decode(task):
        return spdl.io.decode_packets(spdl.io.demux_image(job.source[task[0]]), filter_desc=task[1]), task[0]

    def collate(samples):
        frames, labels = zip(*samples, strict=True)
        pixels = spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2)
        return pixels.float().mul_(factor).sub_(shift), torch.tensor(labels)

    builder = PipelineBuilder().add_source(Epochs(tasks), continuous=True).pipe(decode, concurrency=threads)
    pipeline = builder.aggregate(job.batch_size).pipe(collate).add_sink(2).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield pipeline


@contextlib.contextmanager
def dali(job, threads):
    from nvidia.dali import Pipeline, fn, types

    count = len(job.source)
    with Pipeline(job.batch_size, threads, device_id=None, seed=0) as pipeline:
        files, labels = fn.readers.file(files=job.source, labels=list(range(count)), shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", output_type=types.RGB)
        images = fn.crop_mirror_normalize(
            fn.resize(crops, size=[job.size, job.size]),
            mirror=fn.random.coin_flip(),
            mean=[255 * each for each in job.mean],
            std=[255 * each for each in job.std],
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()

    def epoch():
        for _ in range(-(-count // job.batch_size)):
            yield [torch.from_numpy(output.as_array()) for output in pipeline.run()]

    yield Epochs(epoch)
