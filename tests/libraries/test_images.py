"""Images, with torchvision as the oracle."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

from slabloader import ArrayDataset, DataLoader, Images
from slabloader.cli import mnist
from slabloader.datasets.draws import draw_keys, uniforms
from slabloader.datasets.images.arguments import checked_geometry
from tests.datasets.image_files import odd_files, photo, write

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(autouse=True)
def one_seeded_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def batch_of(images):
    return next(iter(DataLoader(ArrayDataset(images), len(images))))[0]


def assert_equal(ours, image):
    assert torch.equal(ours, transforms.PILToTensor()(image))


@pytest.mark.parametrize("size", [(53, 67), (20, 33), (22, 32), (56, 70), (58, 30)], ids=str)
def test_odd_files_equal_image_folders_bit_for_bit(tmp_path, size):
    write(tmp_path / "class", odd_files())
    steps = [transforms.CenterCrop(size), transforms.RandomHorizontalFlip(1), transforms.ToTensor()]
    folder = datasets.ImageFolder(tmp_path, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    assert len(folder) == len(odd_files())
    images = Images(
        [path for path, _ in folder.samples], size=size, crop="center", flip=1, mean=MEAN, std=STD, exif=False
    )
    assert torch.equal(batch_of(images), torch.stack([image for image, _ in folder]))


@pytest.mark.parametrize("padding", [2, (1, 2), (0, 1, 2, 3)], ids=str)
def test_random_crops_are_the_same_ones_as_often(padding):
    image, count = photo(0, 6, 7), 3000
    steps = [
        transforms.RandomCrop((6, 8), padding),
        transforms.RandomHorizontalFlip(0.3),
        transforms.ToTensor(),
    ]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    theirs, their_counts = torch.stack([transform(image) for _ in range(count)]).unique(
        dim=0, return_counts=True
    )
    pixels = np.broadcast_to(np.asarray(image), (count, 6, 7, 3))
    images = Images(pixels, size=(6, 8), crop="random", padding=padding, flip=0.3, mean=MEAN, std=STD)
    ours, our_counts = batch_of(images).unique(dim=0, return_counts=True)
    assert torch.equal(ours, theirs)
    assert (
        (our_counts - their_counts) ** 2 / (our_counts + their_counts)
    ).mean() < 2  # chi-square, expected 1


def boxes(count, height, width, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)):
    geometry = checked_geometry(8, "random_resized", None, 0, scale, ratio, 0)
    return [geometry.box(height, width, row) for row in uniforms(draw_keys(count), geometry.numbers).tolist()]


@pytest.mark.parametrize(
    ("height", "width", "scale", "ratio"),
    [
        (375, 500, (0.08, 1), (3 / 4, 4 / 3)),
        (32, 32, (0.5, 1), (0.3, 2)),
        (30, 300, (0.08, 1), (3 / 4, 4 / 3)),  # most attempts fail
        (301, 30, (0.9, 1), (3 / 4, 4 / 3)),  # all do
    ],
)
def test_resized_crops_have_the_same_distribution(height, width, scale, ratio):
    count, image = 4000, Image.new("RGB", (width, height))
    theirs = [transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(count)]

    def features(found):
        top, left, tall, wide = np.array(found).T
        return np.sort([top, left, tall, wide, tall * wide, wide / tall, top + tall, left + wide, top * left])

    for one, other in zip(features(boxes(count, height, width, scale, ratio)), features(theirs), strict=True):
        points = np.concatenate([one, other])
        gap = np.abs(np.searchsorted(one, points, "right") - np.searchsorted(other, points, "right")).max()
        assert gap / count < 0.05  # Kolmogorov-Smirnov: chance passes this once in 10,000 times


@pytest.mark.parametrize(("height", "width"), [(375, 500), (64, 48), (900, 700)])
def test_resized_crops_are_torchvisions(tmp_path, height, width):
    files = {
        name: data for name, data in odd_files(height, width).items() if name.startswith(("4", "one", "cm"))
    }
    paths = write(tmp_path, files) * 3
    torch.manual_seed(1)
    rows = Images(paths, size=(224, 200), crop="random_resized", dtype="uint8")[:]
    torch.manual_seed(1)
    for row, path, box in zip(rows, paths, boxes(len(paths), height, width), strict=True):
        image = datasets.folder.pil_loader(path)
        assert_equal(row, transforms.functional.resized_crop(image, *box, (224, 200)))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_resize_is_torchvisions(mode, interpolation):
    options = {"interpolation": interpolation, "dtype": "uint8"}
    for size, resize in itertools.product([(375, 500), (333, 100), (28, 28)], [256, 37, (40, 90)]):
        image = photo(0, *size).convert(mode)
        pixels, expected = (
            np.asarray(image)[None],
            transforms.Resize(resize, transforms.InterpolationMode(interpolation))(image),
        )
        assert_equal(Images(pixels, resize=resize, **options)[0], expected)
        cropped = Images(pixels, resize=resize, size=32, crop="center", **options)
        assert_equal(batch_of(cropped)[0], transforms.CenterCrop(32)(expected))


@pytest.mark.parametrize("fill", [255, (124, 116, 104)], ids=str)
def test_the_padding_is_torchvisions(fill):
    image = photo(0, 6, 7)
    steps = [transforms.Pad(2, fill), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    options = {"size": (10, 11), "crop": "random", "padding": 2, "mean": MEAN, "std": STD}
    ours = batch_of(Images(np.asarray(image)[None], fill=fill, **options))[0]
    assert torch.equal(ours, transforms.Compose(steps)(image))


def test_a_mask_is_torchvisions_crop_of_its_images_box(tmp_path):
    mask, nearest = photo(1, 75, 100).convert("P"), transforms.InterpolationMode.NEAREST
    mask.save(path := tmp_path / "mask.png")
    pixels = np.broadcast_to(np.asarray(photo(0, 75, 100)), (30, 75, 100, 3))
    images = Images(pixels, size=(40, 56), crop="random_resized")
    dataset = ArrayDataset(
        images, Images([path] * 30, follows=images, interpolation="nearest", dtype="uint8")
    )
    torch.manual_seed(1)
    rows = dataset[:][1]
    torch.manual_seed(1)
    for row, box in zip(rows, boxes(30, 75, 100), strict=True):
        expected = transforms.functional.resized_crop(mask, *box, (40, 56), nearest)
        assert torch.equal(row, transforms.PILToTensor()(expected))


class Transformed:
    def __init__(self, pixels, labels, transform):
        self.pixels, self.labels, self.transform = pixels, labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def accuracy(loader, held_out):
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(800, 10))
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(loader))
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float((network(held_out[0]).argmax(1) == held_out[1]).float().mean())


@pytest.mark.skipif(not mnist.DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(
    ("options", "crop"),
    [
        ({"crop": "random", "padding": 2}, transforms.RandomCrop(28, 2)),
        ({"crop": "random_resized", "scale": (0.7, 1)}, transforms.RandomResizedCrop(28, (0.7, 1))),
    ],
    ids=["padded", "resized"],
)
def test_a_network_learns_as_well(options, crop):
    data, count = mnist.load(), 19_200
    pixels, labels = data.images[:count, :, :, 0], data.labels[:count]
    held_out = batch_of(Images(data.images[-5000:], mean=0.29, std=0.35)), torch.tensor(data.labels[-5000:])
    steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(0.29, 0.35)]
    theirs = torch.utils.data.DataLoader(Transformed(pixels, labels, transforms.Compose(steps)), 64)
    ours = DataLoader(
        ArrayDataset(Images(pixels, size=28, flip=0.5, mean=0.29, std=0.35, **options), labels), 64
    )
    expected, found = accuracy(theirs, held_out), accuracy(ours, held_out)
    assert expected > 0.75 and abs(found - expected) < 0.015
