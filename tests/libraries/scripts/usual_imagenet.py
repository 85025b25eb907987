"""A script of the usual ImageNet kind: two folders of classes, a torchvision model and a checkpoint."""

import argparse
import os
import random

import torch
from torch import nn
from torchvision import datasets, models, transforms


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("checkpoint")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)

    normalize = transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    augment = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(256), transforms.CenterCrop(224)]
    train_set = datasets.ImageFolder(
        os.path.join(args.data, "train"), transforms.Compose([*augment, transforms.ToTensor(), normalize])
    )
    val_set = datasets.ImageFolder(
        os.path.join(args.data, "val"), transforms.Compose([*centre, transforms.ToTensor(), normalize])
    )
    options = {"num_workers": args.workers, "pin_memory": torch.cuda.is_available()}
    train_loader = torch.utils.data.DataLoader(train_set, args.batch_size, shuffle=True, **options)
    val_loader = torch.utils.data.DataLoader(val_set, args.batch_size, **options)

    model = models.shufflenet_v2_x0_5(num_classes=len(train_set.classes))
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    losses = []
    for _ in range(args.epochs):
        train(train_loader, model, criterion, optimizer)
        losses.append(validate(val_loader, model, criterion))
        scheduler.step()
        torch.save({"weights": model.state_dict(), "losses": losses}, args.checkpoint)


def train(loader, model, criterion, optimizer):
    model.train()
    for images, target in loader:
        loss = criterion(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def validate(loader, model, criterion):
    model.eval()
    with torch.no_grad():
        return sum(criterion(model(images), target).item() for images, target in loader) / len(loader)


if __name__ == "__main__":
    main()
