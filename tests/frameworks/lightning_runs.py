"""A Lightning model that notes its batches, and a callback that saves at every chance."""

import inspect
import logging

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from torch import distributed

from tests.frameworks.data import plain, seed_all
from tests.frameworks.ranks import own_rank

Fabric = lightning.Fabric
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint
OnExceptionCheckpoint = lightning.pytorch.callbacks.OnExceptionCheckpoint
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)


class Model(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.make_loader, self.seen = make_loader, []

    def train_dataloader(self):
        return self.make_loader()

    def on_before_batch_transfer(self, batch, _):
        if any(
            isinstance(each, FailInTransfer) and each.step == self.global_step
            for each in self.trainer.callbacks
        ):
            raise ZeroDivisionError
        return batch

    def training_step(self, batch, _):
        parts = batch if isinstance(batch, list) else [batch]  # one for each loader
        batch = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self.seen.append(plain(batch))
        return self.layer(batch["x"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class ValidatedModel(Model):
    def __init__(self, make_loader, make_validation):
        super().__init__(make_loader)
        self.make_validation, self.validated = make_validation, []

    def val_dataloader(self):
        return self.make_validation()

    def predict_dataloader(self):
        return self.make_validation()

    def validation_step(self, batch, _):
        self.validated.append(batch)

    def predict_step(self, batch, _):
        return batch


class SaveEverywhere(Checkpoint):
    """`saved` maps (hook, batches trained on) to a checkpoint's path."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def _save(self, trainer, hook):
        path = self.saved[hook, trainer.global_step] = self.folder / f"{hook}-{trainer.global_step}.ckpt"
        self.folder.mkdir(exist_ok=True)
        trainer.save_checkpoint(path)

    def on_train_batch_end(self, trainer, *_):
        self._save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self._save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self._save(trainer, "epoch")

    def on_train_end(self, trainer, _):
        self._save(trainer, "end")


class FailInStep(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.step:
            raise ZeroDivisionError


class FailInTransfer(lightning.Callback):
    """The model looks for it, since a callback has no hook there."""

    def __init__(self, step):
        self.step = step


def trainer(**arguments):
    return lightning.Trainer(
        accelerator="cpu",
        devices=2 if distributed.is_initialized() else 1,
        strategy="ddp" if distributed.is_initialized() else "auto",
        logger=False,
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in arguments.get("callbacks", ())),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **arguments,
    )


def fit(make_loader, make_validation=None, *, seed=0, resume=None, **arguments):
    seed_all(seed + own_rank())
    model = ValidatedModel(make_loader, make_validation) if make_validation else Model(make_loader)
    fit = trainer(**arguments).fit
    strictly = {"weights_only": True} if "weights_only" in inspect.signature(fit).parameters else {}
    fit(model, ckpt_path=resume, **strictly)
    return model
