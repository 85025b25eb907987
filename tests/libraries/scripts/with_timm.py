"""timm's create_loader, as its train.py uses it."""

import timm
import torch
from timm.data import FastCollateMixup, create_dataset, create_loader
from tracing import DATA, picture, scenario

for number in range(32):
    (DATA / f"class{number % 4}").mkdir(exist_ok=True)
    picture(number).save(DATA / f"class{number % 4}/{number}.jpg")


class Watched:
    """Goes under the prefetcher, which copies each batch."""

    def __init__(self, loader, seen):
        self.loader, self.seen = loader, seen

    def __iter__(self):
        return self.seen.watch(self.loader)


def train(name, **options):
    with scenario(name) as seen:
        defaults = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5, "num_workers": 2}
        dataset, cpu = create_dataset("", str(DATA)), torch.device("cpu")
        loader = create_loader(dataset, 64, 8, device=cpu, **defaults | options)
        if options.get("use_prefetcher", True):
            loader.loader = Watched(loader.loader, seen)
        model = timm.create_model("test_resnet", num_classes=4)
        seen.fit(model, loader, lambda batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]), 3)


train("prefetcher")
train("no prefetcher", use_prefetcher=False, persistent_workers=False)
train("multi-epoch", use_multi_epochs_loader=True)
train("multi-epoch, killed", use_multi_epochs_loader=True)
train("mixup", collate_fn=FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=4))
train("scheduled sizes", input_size_choices=[64, 96], batch_size_choices=[8, 4])
train("validation", is_training=False)
