"""An ordinary script on torchvision's FashionMNIST, which knows nothing of slabloader."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data", help="where the data is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save", default="fashion_mnist.pt")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    augment = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize([0.286], [0.353])])
    train_set = datasets.FashionMNIST(arguments.root, transform=transform, download=True)
    train_loader = DataLoader(train_set, batch_size=256, shuffle=True)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(arguments.epochs):
        began = time.perf_counter()
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}, {time.perf_counter() - began:.2f} s", flush=True)
    torch.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    main()
