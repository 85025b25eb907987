"""A script of the usual CIFAR kind. Its test loader has no workers, and its model draws for dropout."""

import sys

import torch
import torchvision
import torchvision.transforms as transforms
from torch import nn

root, checkpoint = sys.argv[1:]
torch.manual_seed(0)

finish = [transforms.ToTensor(), transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))]
augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
trainset = torchvision.datasets.CIFAR10(root, train=True, transform=transforms.Compose(augment + finish))
testset = torchvision.datasets.CIFAR10(root, train=False, transform=transforms.Compose(finish))
trainloader = torch.utils.data.DataLoader(trainset, batch_size=16, shuffle=True, num_workers=2)
testloader = torch.utils.data.DataLoader(testset, batch_size=10)

net = nn.Sequential(
    nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(1800, 10)
)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
losses = []

for _ in range(3):
    net.train()
    for inputs, targets in trainloader:
        optimizer.zero_grad()
        criterion(net(inputs), targets).backward()
        optimizer.step()
    net.eval()
    with torch.no_grad():
        losses.append(sum(criterion(net(inputs), targets).item() for inputs, targets in testloader))

torch.save({"weights": net.state_dict(), "losses": losses}, checkpoint)
