"""Lightning and Fabric. With the argument "ddp", Lightning starts this script again for a second rank."""

import os
import sys

import lightning
import psutil
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from tracing import Noisy, regression, scenario


class Model(lightning.LightningModule):
    def __init__(self, seen, options):
        super().__init__()
        self.layer, self.seen, self.options = torch.nn.Linear(Noisy.WIDTH, 1), seen, options

    def train_dataloader(self):
        return DataLoader(Noisy(), 4, shuffle=True, **self.options)

    def val_dataloader(self):
        return DataLoader(Noisy(), batch_size=8, **self.options)

    predict_dataloader = val_dataloader

    def training_step(self, batch):
        return regression(self.layer, self.seen.note(batch))

    validation_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class MeetingInAFile(DDPStrategy):
    """Torch's TCP store would listen on every interface."""

    def setup_distributed(self):
        meeting, rank = f"file://{os.environ['TRACE']}/meeting", self.cluster_environment.local_rank()
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        super().setup_distributed()


def train(name, options, checkpoint=None, **settings):
    with scenario(name) as seen:
        lightning.seed_everything(0, workers=True)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator="cpu", **quiet, **{"max_epochs": 2} | settings)
        trainer.fit(model := Model(seen, options), ckpt_path=checkpoint)
        seen.keep_weights(model)
        seen.keep("predictions", trainer.predict(model))
        trainer.save_checkpoint("last.ckpt")
        if trainer.is_global_zero:
            loop = torch.load("last.ckpt", weights_only=True)["loops"]["fit_loop"]
            seen.keep("the loaders' part of the checkpoint", loop["state_dict"])


if sys.argv[1:] == ["ddp"]:
    train("ddp", {"num_workers": 1}, devices=2, strategy=MeetingInAFile())
else:
    train("workers", {"num_workers": 2})
    train("resumed", {"num_workers": 2}, "last.ckpt", max_epochs=3)
    train("persistent, killed", {"num_workers": 2, "persistent_workers": True}, limit_train_batches=5)
    assert psutil.Process().children() == []
    with scenario("Fabric") as seen:
        fabric = lightning.Fabric(accelerator="cpu")
        loader = fabric.setup_dataloaders(DataLoader(Noisy(), 4, shuffle=True, num_workers=2))
        model = torch.nn.Linear(Noisy.WIDTH, 1)
        seen.fit(model, loader, lambda batch: regression(model, batch))
