"""Datasets, and for each the batch function that a careful user would write with NumPy."""

import io

import numpy as np
import torch


class Listed:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Records:
    def __init__(self, count):
        random = np.random.default_rng(0)
        self.floats, self.ints = random.random((count, 16), np.float32), random.integers(99, size=(count, 8))
        self.weights = random.random(count).tolist()

    def __len__(self):
        return len(self.weights)

    def __getitem__(self, index):
        return {
            "floats": self.floats[index],
            "ints": self.ints[index],
            "label": index % 10,
            "weight": self.weights[index],
        }


class FreshImages(Listed):
    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index)), index


class Detections(Listed):
    def __getitem__(self, index):
        boxes = index % 12
        target = {"boxes": torch.full((boxes, 4), float(index)), "labels": torch.arange(boxes)}
        return torch.full((3, 240 + 8 * (index % 11), 320), float(index)), target


class Jpegs(Listed):
    MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
    STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)

    def __getitem__(self, index):
        from PIL import Image

        left, top = index % 96, index % 32
        crop = Image.open(io.BytesIO(self.samples[index])).crop((left, top, left + 224, top + 224))
        pixels = np.asarray(crop).transpose(2, 0, 1).astype(np.float32, order="C")
        return (pixels / 255 - self.MEAN) / self.STD, index


def jpeg_files(count):
    """Smooth pictures with some grain, which compress about as photographs do."""
    from PIL import Image

    random, files = np.random.default_rng(0), []
    for _ in range(min(count, 32)):
        smooth = Image.fromarray(random.integers(230, size=(16, 20, 3), dtype=np.uint8)).resize((320, 256))
        pixels = np.asarray(smooth) + random.integers(12, size=(256, 320, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
        files.append(file.getvalue())
    return [files[index % len(files)] for index in range(count)]


def token_lists(count):
    random = np.random.default_rng(0)
    return [
        {"input_ids": random.integers(1, 30_000, n).tolist(), "attention_mask": [1] * n, "labels": n % 2}
        for n in random.integers(16, 256, count).tolist()
    ]


def stack_pairs(samples):
    return [np.array([image for image, _ in samples]), np.array([label for _, label in samples])]


def stack_tensor_pairs(samples):
    return [np.stack([image.numpy() for image, _ in samples]), np.array([int(y) for _, y in samples])]


def stack_dicts(samples):
    return {key: np.array([sample[key] for sample in samples]) for key in samples[0]}


def transpose(samples):
    return tuple(zip(*samples, strict=True))


def transpose_as_arrays(samples):
    images, targets = transpose(samples)
    return [image.numpy() for image in images], [{k: v.numpy() for k, v in each.items()} for each in targets]


def pad_tokens(samples):
    lengths = np.array([len(sample["input_ids"]) for sample in samples])
    ids = np.zeros((len(samples), lengths.max()), np.int64)
    for row, sample, length in zip(ids, samples, lengths, strict=True):
        row[:length] = sample["input_ids"]
    mask = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "labels": np.array([s["labels"] for s in samples])}


def fetch_and_stack(dataset, stack, indices):
    return stack([dataset[index] for index in indices.tolist()])


def take(columns, indices):
    return [column.take(indices, axis=0) for column in columns]


def as_tensors(batch):
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch)
    if isinstance(batch, dict):
        return {key: as_tensors(value) for key, value in batch.items()}
    return [as_tensors(value) for value in batch] if isinstance(batch, list | tuple) else batch
