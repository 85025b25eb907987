"""Datasets, and for each the batch function that a careful user would write with NumPy."""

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
