"""MONAI's loaders. Its transforms hold generators of their own, which its worker_init_fn seeds."""

import numpy as np
import torch
from monai import data, transforms
from monai.networks.nets import UNet
from tracing import scenario

KEYS = ["image", "label"]


def volumes():
    images = np.random.default_rng(0).normal(size=(8, 1, 32, 32, 32)).astype(np.float32)
    return [{"image": image, "label": (image > 1).astype(np.float32)} for image in images]


def patches():
    steps = [
        transforms.EnsureTyped(KEYS),
        transforms.RandCropByPosNegLabeld(KEYS, "label", (24, 24, 24), num_samples=2),
        transforms.RandFlipd(KEYS, 0.5, 0),
        transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    return data.CacheDataset(volumes(), transforms.Compose(steps).set_random_state(0), progress=False)


def plain():
    return data.Dataset(volumes(), transforms.EnsureTyped(KEYS))


def train(name, kind, dataset, **options):
    with scenario(name) as seen:
        model = UNet(3, 1, 1, channels=(2, 4), strides=(2,))
        loader = kind(dataset, batch_size=2, **{"shuffle": True, "num_workers": 2} | options)
        seen.fit(model, loader, lambda batch: (model(batch["image"]) - batch["label"]).square().mean())
        last = data.decollate_batch(list(loader)[-1])
        seen.keep("operations", [[each["class"] for each in one["image"].applied_operations] for one in last])


train("DataLoader", data.DataLoader, patches())
train("persistent", data.DataLoader, patches(), persistent_workers=True)
train("persistent, killed", data.DataLoader, patches(), persistent_workers=True)
train("no workers", data.DataLoader, patches(), num_workers=0, collate_fn=data.pad_list_data_collate)
train("ThreadDataLoader", data.ThreadDataLoader, patches(), repeats=2)
train("default collate", torch.utils.data.DataLoader, plain())
# Thread workers seed the trainer's own generators, so nothing here may be random.
train("thread workers", data.ThreadDataLoader, plain(), shuffle=False, num_workers=1, use_thread_workers=True)
