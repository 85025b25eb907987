"""Each pipeline is put together as its library's guide says. Only its own trial imports the library."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tools.benchmark.pipelines import files

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    dataset: Any
    batch_size: int
    collate_fn: Callable | None = None
    worker_init_fn: Callable | None = None
    batch_work: Callable[[], Any] | None = None  # what the collate function does besides collating


def timm(size):
    from timm.data import create_dataset, create_transform
    from timm.data.loader import _worker_init, fast_collate

    dataset = create_dataset("", str(files.photos(size(2048))))
    dataset.transform = create_transform(224, True, auto_augment="rand-m9-mstd0.5", use_prefetcher=True)
    return Pipeline(dataset, size(128), fast_collate, _worker_init)


def torchvision(size, pure=False):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), *[v2.ToPureTensor()] * pure]
    return Pipeline(ImageFolder(files.photos(size(2048)), v2.Compose(steps)), size(128))


def cutmix(size):
    from torchvision.transforms import v2

    mix = v2.RandomChoice([kind(num_classes=files.CLASSES) for kind in (v2.CutMix, v2.MixUp)])
    ready = functools.cache(lambda: (torch.ones(size(128), 3, 224, 224), torch.zeros(size(128)).long()))
    return dataclasses.replace(
        torchvision(size),
        collate_fn=lambda samples: mix(*torch.utils.data.default_collate(samples)),
        batch_work=lambda: mix(*ready()),
    )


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

    return Pipeline(Loaded(files.labelled_photos(size(2048)), load), size(128))


def webdataset(size):
    import webdataset as wds
    from torchvision import transforms as t

    shards = [str(path) for path in sorted(files.photo_tars(size(2048)).glob("*.tar"))]
    augment = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor()])
    stream = wds.WebDataset(shards, shardshuffle=files.SHARDS, detshuffle=True, seed=0)
    stream = stream.compose(wds.detshuffle(size(256), initial=size(100)))
    return Pipeline(stream.decode("pil").to_tuple("jpg", "cls").map_tuple(augment, int), size(128))


def ultralytics(size):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_yolo_dataset, seed_worker

    about = {"names": dict(enumerate("abc")), "nc": 3, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(), str(files.boxed_photos(size(256)) / "images"), size(16), about)
    return Pipeline(dataset, size(16), dataset.collate_fn, seed_worker)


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
    return Pipeline(dataset, 2, data.list_data_collate, data.worker_init_fn)


def pyg(size):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    def graph(nodes):
        edges = torch.randint(nodes, (2, 3 * nodes))
        return Data(torch.randn(nodes, 64), edges, torch.randn(3 * nodes, 8), torch.randint(2, (1,)))

    graphs = [graph(nodes) for nodes in torch.randint(20, 60, (size(20_000),)).tolist()]
    return Pipeline(graphs, size(256), DataLoader(graphs).collate_fn)


def hugging_face(size, streams=False):
    """BERT's tokenizer, with a vocabulary of the generated words, so that nothing is downloaded."""
    import datasets
    from transformers import BertTokenizer, DataCollatorWithPadding

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *files.WORDS]
    tokenizer = BertTokenizer({token: number for number, token in enumerate(tokens)})
    paths = [str(path) for path in sorted(files.reviews(size(20_000)).glob("*.parquet"))]
    if streams:
        rows = datasets.IterableDataset.from_parquet(paths).shuffle(seed=0, buffer_size=size(1000))
    else:
        rows = datasets.Dataset.from_parquet(paths)
    rows = rows.map(
        lambda some: tokenizer(some["text"], truncation=True, max_length=128),
        batched=True,
        remove_columns="text",
    )
    return Pipeline(rows if streams else rows.with_format("torch"), 64, DataCollatorWithPadding(tokenizer))


def pandas(size):
    import pandas as pd

    count, rng, numeric = size(20_000), np.random.default_rng(0), [f"x{number}" for number in range(40)]
    frame = pd.DataFrame(rng.standard_normal((count, 40), np.float32), columns=numeric)
    frame["user"], frame["y"] = rng.integers(10_000, size=count), rng.random(count)
    frame["city"] = rng.choice(["Accra", "Quito", "Turku"], count)

    def load(index):
        row = frame.iloc[index]
        return {"x": row[numeric].to_numpy(np.float32), **{key: row[key] for key in ("user", "city", "y")}}

    return Pipeline(Loaded(range(count), load), size(512))


def h5py(size):
    import h5py as h5

    path = files.grids(size(8192)) / "grids.h5"
    columns = functools.cache(lambda: list(h5.File(path).values()))  # opened in each worker
    return Pipeline(Loaded(range(size(8192)), lambda at: [column[at] for column in columns()]), size(256))


def tensordict(size):
    from tensordict import TensorDict

    count = size(8192)
    steps = {"seen": torch.rand(count, 4, 64, 64), "next": {"reward": torch.rand(count, 1)}}
    return Pipeline(
        TensorDict(steps | {"action": torch.arange(count)}, count), size(256), lambda batch: batch
    )


PIPELINES = {
    "timm": ("timm, RandAugment", timm),
    "torchvision": ("torchvision v2", torchvision),
    "torchvision-pure": ("torchvision v2, plain tensors", functools.partial(torchvision, pure=True)),
    "cutmix": ("torchvision v2, CutMix and MixUp", cutmix),
    "albumentations": ("Albumentations", albumentations),
    "webdataset": ("WebDataset, tars of JPEGs", webdataset),
    "ultralytics": ("ultralytics, mosaic", ultralytics),
    "monai": ("MONAI, cached patches", monai),
    "pyg": ("PyG, small graphs", pyg),
    "hf-map": ("Hugging Face, padded text", hugging_face),
    "hf-stream": ("Hugging Face, tokenized stream", functools.partial(hugging_face, streams=True)),
    "pandas": ("pandas, one row a sample", pandas),
    "h5py": ("h5py, one row a sample", h5py),
    "tensordict": ("TensorDict", tensordict),
}
