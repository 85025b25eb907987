"""More pipelines, each put together as its library's guide says. The recipes are as in common.py."""

import functools

import numpy as np
import torch

from tools.benchmark.pipelines import files
from tools.benchmark.pipelines.common import (
    MEAN,
    PHOTO_BATCH,
    PHOTOS,
    STD,
    arguments,
    image_folder,
    tokenizer,
)


def timm(size):
    from timm.data import create_dataset, create_transform
    from timm.data.loader import _worker_init, fast_collate

    dataset = create_dataset("", str(files.photos(size(PHOTOS))))
    dataset.transform = create_transform(224, True, auto_augment="rand-m9-mstd0.5", use_prefetcher=True)
    return dataset, arguments(size(PHOTO_BATCH), collate_fn=fast_collate, worker_init_fn=_worker_init)


def torchvision(size, pure=False):
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), *[v2.ToPureTensor()] * pure]
    return image_folder(size, v2.Compose(steps)), arguments(size(PHOTO_BATCH))


def cutmix(size):
    from torchvision.transforms import v2

    mix = v2.RandomChoice([kind(num_classes=files.CLASSES) for kind in (v2.CutMix, v2.MixUp)])
    dataset, given = torchvision(size)
    return dataset, given | {"collate_fn": lambda samples: mix(*torch.utils.data.default_collate(samples))}


class Loaded:
    def __init__(self, keys, load):
        self._keys, self._load = keys, load

    def __len__(self):
        return len(self._keys)

    def __getitem__(self, index):
        return self._load(self._keys[index])


def albumentations(size):
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    steps = [a.RandomResizedCrop((224, 224)), a.HorizontalFlip(), a.RandomBrightnessContrast()]
    augment = a.Compose([*steps, a.Normalize(), a.ToTensorV2()], seed=0)

    def load(photo):
        return augment(image=cv2.imread(str(photo[0]))[:, :, ::-1])["image"], photo[1]

    return Loaded(files.labelled_photos(size(PHOTOS)), load), arguments(size(PHOTO_BATCH))


def ultralytics(size):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_yolo_dataset, seed_worker

    about = {"names": dict(enumerate("abc")), "nc": 3, "channels": 3}
    images = str(files.boxed_photos(size(128)) / "images")
    with files.locked("yolo"):  # It writes an index of the labels.
        dataset = build_yolo_dataset(get_cfg(), images, size(16), about)
    return dataset, arguments(size(16), collate_fn=dataset.collate_fn, worker_init_fn=seed_worker)


def monai(size):
    from monai import data
    from monai import transforms as t

    count, both = max(4, size(32)), ("image", "label")
    scans = [{key: files.scans(count) / f"{key}-{number}.nii" for key in both} for number in range(count)]
    steps = [t.LoadImaged(both), t.EnsureChannelFirstd(both)]
    steps += [t.ScaleIntensityRanged("image", a_min=-200, a_max=400, b_min=0, b_max=1, clip=True)]
    steps += [t.RandCropByPosNegLabeld(both, "label", spatial_size=(64,) * 3, num_samples=4)]
    steps += [t.RandFlipd(both, prob=0.5, spatial_axis=0), t.RandShiftIntensityd("image", 0.1, prob=0.5)]
    dataset = data.CacheDataset(scans, t.Compose(steps).set_random_state(0), progress=False)
    return dataset, arguments(2, collate_fn=data.list_data_collate, worker_init_fn=data.worker_init_fn)


def text_stream(size):
    import datasets
    from transformers import DataCollatorWithPadding

    split, paths = tokenizer(), [str(path) for path in sorted(files.reviews(size(2560)).glob("*.parquet"))]
    rows = datasets.IterableDataset.from_parquet(paths).shuffle(seed=0, buffer_size=size(1000))
    rows = rows.map(
        lambda some: split(some["text"], truncation=True, max_length=128), batched=True, remove_columns="text"
    )
    return rows, arguments(64, shuffle=False, collate_fn=DataCollatorWithPadding(split))


def pandas(size):
    import pandas as pd

    count, rng, numeric = size(4096), np.random.default_rng(0), [f"x{number}" for number in range(40)]
    frame = pd.DataFrame(rng.standard_normal((count, 40), np.float32), columns=numeric)
    frame["user"], frame["y"] = rng.integers(10_000, size=count), rng.random(count)
    frame["city"] = rng.choice(["Accra", "Quito", "Turku"], count)

    def load(index):
        row = frame.iloc[index]
        return {"x": row[numeric].to_numpy(np.float32), **{key: row[key] for key in ("user", "city", "y")}}

    return Loaded(range(count), load), arguments(size(512))


def h5py(size):
    import h5py as h5

    path = files.grids(size(8192)) / "grids.h5"
    columns = functools.cache(lambda: list(h5.File(path).values()))  # opened in each worker
    return Loaded(range(size(8192)), lambda at: [column[at] for column in columns()]), arguments(size(256))


def tensordict(size):
    from tensordict import TensorDict

    count = size(8192)
    steps = {"seen": torch.rand(count, 4, 64, 64), "next": {"reward": torch.rand(count, 1)}}
    dataset = TensorDict(steps | {"action": torch.arange(count)}, count)
    return dataset, arguments(size(256), collate_fn=lambda batch: batch)


PIPELINES = {
    "v2": ("torchvision v2", torchvision),
    "v2_pure": ("torchvision v2, plain tensors", functools.partial(torchvision, pure=True)),
    "cutmix": ("torchvision v2, CutMix and MixUp", cutmix),
    "timm_prefetcher": ("timm's dataset, for its prefetcher", timm),
    "albumentations": ("Albumentations", albumentations),
    "ultralytics": ("ultralytics, mosaic", ultralytics),
    "monai": ("MONAI, cached patches", monai),
    "text_stream": ("Hugging Face, tokenized stream", text_stream),
    "pandas": ("pandas, one row a sample", pandas),
    "h5py": ("h5py, one row a sample", h5py),
    "tensordict": ("TensorDict", tensordict),
}
