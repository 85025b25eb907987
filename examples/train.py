"""An ordinary training script, which knows nothing of slabloader. Try: slabloader run examples/train.py"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset[tuple[np.ndarray, int]]):
    """Stands for your dataset: noisy images, whose label is their brightest channel."""

    def __init__(self, count: int) -> None:
        self.labels = np.arange(count) % 3
        self.pixels = np.random.default_rng(0).integers(200, size=(count, 3, 64, 64), dtype=np.uint8)
        self.pixels[np.arange(count), self.labels] += 50

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.pixels[index] / np.float32(255), int(self.labels[index])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    train_loader = DataLoader(Tiles(8192), batch_size=256, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for epoch in range(epochs):
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
