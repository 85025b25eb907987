"""WebLoader, with batches made by the loader and by the pipeline."""

import torch
import webdataset as wds
from torchvision.transforms import v2
from tracing import DATA, picture, scenario

for shard in range(4):
    with wds.TarWriter(str(DATA / f"{shard}.tar")) as tar:
        for number in range(8 * shard, 8 * shard + 8):
            tar.write({"__key__": str(number), "jpg": picture(number), "cls": number % 4})


def samples():
    steps = [v2.ToImage(), v2.RandomResizedCrop(48), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    shards = wds.WebDataset(f"{DATA}/{{0..3}}.tar", shardshuffle=4, detshuffle=True, seed=0)
    decoded = shards.compose(wds.detshuffle(8, initial=4)).decode("pil").to_tuple("jpg", "cls")
    return decoded.map_tuple(v2.Compose(steps), int)


def train(name, loader):
    with scenario(name) as seen:
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 48 * 48, 4))
        seen.fit(
            model,
            loader,
            lambda batch: torch.nn.functional.cross_entropy(model(batch[0]), torch.as_tensor(batch[1])),
            3,
        )


train("batched by the loader", wds.WebLoader(samples(), batch_size=4, num_workers=2))
train("batched by the pipeline", wds.WebLoader(samples().batched(4), batch_size=None, num_workers=2))
endless = wds.WebLoader(samples().batched(4), batch_size=None, num_workers=2, persistent_workers=True)
train("with_epoch, killed", endless.with_epoch(5))
