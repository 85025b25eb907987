"""One object of each public class. fixtures/pickles-N.pkl holds `make()` as release N pickled it."""

import io
import pickle

import numpy as np
import torch
from PIL import Image

import slabloader


class Halves:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {0: 0.0, 1: 0.5, 2: 1.0, 4: 2.0, 5: 2.5}[index]

    def describe(self, index):
        return f"half-{index}"


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def since_the_second_release():
    pixels = np.arange(4 * 6 * 6 * 3).astype(np.uint8).reshape(4, 6, 6, 3)
    cropped = slabloader.Images(pixels, size=6, crop="random", padding=2, flip=0.5, mean=0.5, std=0.25)
    files = slabloader.Images([*map(encoded, pixels)], size=4, crop="center", dtype="uint8", cache="1MiB")
    options = {
        "num_workers": "auto",
        "persistent_workers": True,
        "prefetch_next_epoch": True,
        "device": "cpu",
    }
    generator = torch.Generator().manual_seed(3)
    return {
        "images": slabloader.ArrayDataset(cropped, files),
        "two views": slabloader.ArrayDataset(cropped, cropped),
        "seeded loader": slabloader.DataLoader(range(8), 4, True, generator=generator, **options),
    }


def make():
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    convert = slabloader.Convert(pixels, dtype=np.float32, divide=255)
    used = slabloader.DataLoader(Halves(), 2, on_error="skip", max_bad_fraction=0.5, prefetch_memory="1GiB")
    list(used)
    cache = slabloader.SharedCache(Halves(), max_bytes="1MiB")
    cache[1]
    objects = {
        "loader": used,
        "runtime": used._runtime,
        "loader with workers": slabloader.DataLoader(
            range(8), 4, True, num_workers=2, generator=torch.Generator().manual_seed(3), sample_timeout="1m"
        ),
        "bad sample": used.bad_samples[0],
        "collator": slabloader.Collator(pad={"ids": slabloader.Pad(-1, side="left", mask="mask")}),
        "arrays": slabloader.ArrayDataset(convert, np.arange(4)),
        "cache": cache,
        "list": slabloader.SharedList(["a", {"b": 2}]),
        "errors": [slabloader.CollateError("shapes"), slabloader.WorkerError("died")],
        **since_the_second_release(),
    }
    return {name: pickle.dumps(each, 4) for name, each in objects.items()}
