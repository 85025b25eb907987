"""The twelve pipelines that public training code uses most.

A recipe takes a function that scales its sizes, and gives a dataset and the arguments of torch's loader.
It imports its own libraries, so that a side pays only for those that it runs.
"""

import random

import numpy as np
import torch

from tools.benchmark.pipelines import files

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOS, PHOTO_BATCH = 768, 48
CIFAR_IMAGES, CIFAR_BATCH = 12_800, 128


def arguments(batch_size, **more):
    return {"batch_size": batch_size, "shuffle": True, "num_workers": 2} | more


def _normalised(*steps):
    from torchvision import transforms as t

    return t.Compose([*steps, t.ToTensor(), t.Normalize(MEAN, STD)])


def image_folder(size, transform):
    from torchvision.datasets import ImageFolder

    return ImageFolder(files.photos(size(PHOTOS)), transform)


def paths(size, count=PHOTOS):
    return [path for path, _ in files.labelled_photos(size(PHOTOS))[: size(count)]]


def imagenet(size):
    from torchvision import transforms as t

    steps = _normalised(t.RandomResizedCrop(224), t.RandomHorizontalFlip())
    return image_folder(size, steps), arguments(size(PHOTO_BATCH))


def imagenet_eval(size):
    from torchvision import transforms as t

    steps = _normalised(t.Resize(256), t.CenterCrop(224))
    return image_folder(size, steps), arguments(size(PHOTO_BATCH), shuffle=False)


def cifar_pixels(size):
    return np.random.default_rng(0).integers(256, size=(size(CIFAR_IMAGES), 32, 32, 3), dtype=np.uint8)


def cifar(size):
    """The real class, with generated pixels in place of its download."""
    from torchvision import datasets
    from torchvision import transforms as t

    dataset, steps = object.__new__(datasets.CIFAR10), (t.RandomCrop(32, 4), t.RandomHorizontalFlip())
    datasets.VisionDataset.__init__(dataset, ".", transform=_normalised(*steps))
    dataset.data = cifar_pixels(size)
    dataset.targets = np.random.default_rng(0).integers(10, size=len(dataset.data)).tolist()
    return dataset, arguments(size(CIFAR_BATCH))


class Listed:
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        picture = Image.open(self.paths[index]).convert("RGB")
        return {"pixels": self.transform(picture), "width": picture.width, "name": self.paths[index].name}


def own_dataset(size):
    from torchvision import transforms as t

    crop = t.RandomResizedCrop(224, interpolation=t.InterpolationMode.BICUBIC)
    return Listed(paths(size), _normalised(crop, t.RandomHorizontalFlip())), arguments(size(PHOTO_BATCH))


def timm_randaugment(size):
    from timm.data import create_transform

    steps = create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    return image_folder(size, steps), arguments(size(PHOTO_BATCH))


class Views:
    def __init__(self, *chains):
        self.chains = chains

    def __call__(self, picture):
        return [chain(picture) for chain in self.chains]


def multi_crop(size):
    """Self-supervised training: a wrapper of the user's own, with Pillow's blur."""
    from PIL import ImageFilter, ImageOps
    from torchvision import transforms as t

    def soften(picture):
        if random.random() < 0.5:
            picture = picture.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
        return ImageOps.solarize(picture) if random.random() < 0.2 else picture

    def view(length, scale):
        crop = t.RandomResizedCrop(length, scale, interpolation=t.InterpolationMode.BICUBIC)
        colours = t.RandomApply([t.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), t.RandomGrayscale(0.2)
        return _normalised(crop, t.RandomHorizontalFlip(), *colours, soften)

    folder = image_folder(size, Views(*[view(224, (0.4, 1))] * 2, *[view(96, (0.05, 0.4))] * 6))
    return torch.utils.data.Subset(folder, range(size(128))), arguments(size(8))


def segmentation(size):
    """Functional calls on an image and its mask, with no Compose."""
    from PIL import Image
    from torchvision import transforms as t
    from torchvision.transforms import functional as f

    labels = np.random.default_rng(0).integers(21, size=(15, 20), dtype=np.uint8).repeat(25, 0).repeat(25, 1)

    class Segments(Listed):
        def __getitem__(self, index):
            picture, mask = Image.open(self.paths[index]).convert("RGB"), Image.fromarray(labels)
            box = t.RandomResizedCrop.get_params(picture, (0.3, 1), (0.75, 1.33))
            picture = f.resized_crop(picture, *box, (256, 256))
            mask = f.resized_crop(mask, *box, (256, 256), t.InterpolationMode.NEAREST)
            if random.random() < 0.5:
                picture, mask = f.hflip(picture), f.hflip(mask)
            return f.normalize(f.to_tensor(picture), MEAN, STD), torch.from_numpy(np.array(mask, np.int64))

    return Segments(paths(size, 512), None), arguments(size(16))


def diffusion(size):
    """An Arrow table of images with a transform on the fly. No workers is those scripts' default."""
    import datasets
    from torchvision import transforms as t

    crop = t.Resize(256), t.RandomCrop(256), t.RandomHorizontalFlip()
    steps = t.Compose([*crop, t.ToTensor(), t.Normalize([0.5], [0.5])])
    table = datasets.Dataset.from_dict({"image": list(map(str, paths(size, 256)))})
    table = table.cast_column("image", datasets.Image())
    table.set_transform(lambda rows: {"input": [steps(each.convert("RGB")) for each in rows["image"]]})
    return table, arguments(size(16), num_workers=0)


def tar_stream(size):
    import webdataset as wds
    from torchvision import transforms as t

    shards = [str(path) for path in sorted(files.photo_tars(size(PHOTOS)).glob("*.tar"))]
    augment = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor()])
    stream = wds.WebDataset(shards, shardshuffle=files.SHARDS, detshuffle=True, seed=0)
    stream = stream.compose(wds.detshuffle(size(96), initial=size(48)))
    stream = stream.decode("pil").to_tuple("jpg", "cls").map_tuple(augment, int)
    return stream, arguments(size(PHOTO_BATCH), shuffle=False)


def _token_table(lengths, labels_of):
    import datasets

    rng = np.random.default_rng(0)
    ids = [rng.integers(1000, 30_000, length).tolist() for length in lengths]
    masks = [[1] * len(row) for row in ids]
    return datasets.Dataset.from_dict(
        {"input_ids": ids, "attention_mask": masks, "labels": [*map(labels_of, ids)]}
    )


def packed_text(size):
    """No workers is the Trainer's default."""
    from transformers import default_data_collator

    table = _token_table([512] * size(3200), list)
    return table, arguments(32, num_workers=0, collate_fn=default_data_collator)


def tokenizer():
    """BERT's, with a vocabulary of the generated words, so that nothing is downloaded."""
    from transformers import BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *files.WORDS]
    return BertTokenizer({token: number for number, token in enumerate(tokens)})


def padded_text(size):
    from transformers import DataCollatorForSeq2Seq

    table = _token_table(
        np.random.default_rng(1).integers(20, 400, size(4800)), lambda row: row[len(row) // 2 :]
    )
    collate = DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=8)
    return table, arguments(32, num_workers=0, collate_fn=collate)


def graphs(size):
    from torch_geometric.data import Data
    from torch_geometric.loader.dataloader import Collater

    def graph(number):
        nodes = 20 + number * 7 % 40
        edges = torch.randint(nodes, (2, 3 * nodes))
        return Data(torch.randn(nodes, 64), edges, torch.randn(3 * nodes, 8), torch.tensor([number % 2]))

    listed = list(map(graph, range(size(14_000))))
    return listed, arguments(size(256), collate_fn=Collater(listed))


PIPELINES = {
    "imagenet": ("ImageFolder, training", imagenet),
    "imagenet_eval": ("ImageFolder, evaluation", imagenet_eval),
    "cifar": ("CIFAR10", cifar),
    "own_dataset": ("a hand-written image dataset", own_dataset),
    "timm_randaugment": ("timm's RandAugment", timm_randaugment),
    "multi_crop": ("eight crops of each image", multi_crop),
    "segmentation": ("segmentation, by functional calls", segmentation),
    "diffusion": ("Hugging Face images, no workers", diffusion),
    "tar_stream": ("WebDataset, tars of JPEGs", tar_stream),
    "packed_text": ("packed text, no workers", packed_text),
    "padded_text": ("padded text, no workers", padded_text),
    "graphs": ("PyG, small graphs", graphs),
}
