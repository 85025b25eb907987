"""The manual's batch scripts for Lightning and the Trainer, with stand-ins for SLURM's two commands."""

import os
import re
import runpy
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

from tests.frameworks.ranks import run_in_ranks
from tests.supervisor.programs import REPOSITORY, job, pid_of

# In the middle of the second epoch, the step lasts until the framework has noted a signal.
PAUSE = """
import torch

torch.manual_seed(0)
POINTS = torch.randn(24, 4)

def pause(step, until):
    say("step", step)
    if step == 8 and "PAUSE" in os.environ:
        open("paused", "w").close()
        while not until():
            time.sleep(0.01)
"""
LIGHTNING = """
import lightning, slabloader
from lightning.pytorch.cli import LightningCLI

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self):
        return slabloader.DataLoader(POINTS, 4, shuffle=True, num_workers=1)

    def training_step(self, batch):
        pause(self.global_step, lambda: self.trainer.received_sigterm)
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

defaults = {"max_epochs": 3, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}
cli = LightningCLI(Model, seed_everything_default=0, save_config_callback=None, trainer_defaults=defaults)
torch.save(cli.model.state_dict(), "weights.pt")
"""
TRAINER = """
from transformers import HfArgumentParser, Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, points):
        pause(trainer.state.global_step, lambda: any(
            each.jit_manager.is_checkpoint_requested
            for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
        ))
        return {"loss": (super().forward(points) - 1).square().mean()}

[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
trainer = Trainer(Model(4, 1), arguments, train_dataset=[{"points": each} for each in POINTS])
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
torch.save(trainer.model.state_dict(), "weights.pt")
"""
TRAINER_FLAGS = "--use_cpu --per_device_train_batch_size 4 --learning_rate 0.1 --save_strategy no"


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("recipe", "script", "flags", "warning"),
    [("lightning", LIGHTNING, "fit", signal.SIGUSR2), ("trainer", TRAINER, TRAINER_FLAGS, signal.SIGUSR1)],
    ids=["lightning", "trainer"],
)
def test_it_saves_on_the_warning_and_goes_on_to_equal_weights(programs, recipe, script, flags, warning):
    folder = programs.folder
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    for name, text in (("srun", 'exec "$@"'), ("scontrol", 'echo "$@" >> requeued')):
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_NODEID": "0", "SLURM_JOB_NAME": "train", "SLURM_NODELIST": "localhost"}
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    words = [programs.python(PAUSE, script)[1], *flags.split()]

    def submit(**more):
        variables = {**os.environ, **slurm, "PATH": path, **more}
        return programs.start("bash", f"examples/{recipe}.sbatch", *words, env=variables)

    def undisturbed():
        os.chdir(folder / "calm")
        sys.argv = words
        warnings.simplefilter("ignore")  # the frameworks' advice
        runpy.run_path(words[0], run_name="__main__")

    first = submit(PAUSE="1")
    (folder / "calm").mkdir()
    run_in_ranks(1, undisturbed)
    while not (folder / "paused").exists():
        assert first.popen.poll() is None, first.finish().err
        time.sleep(0.05)
    os.kill(pid_of("runner_pid"), warning)
    first.finish(timeout=100)
    assert (job()["state"], (folder / "requeued").read_text()) == ("stopped", "requeue 7\n"), first.err

    second = submit().finish(timeout=200)
    assert (second.code, job()["state"]) == (0, "finished"), second.err
    assert (folder / "requeued").read_text() == "requeue 7\n"
    before, after = (re.findall(r"step (\d+)\n", each.out) for each in (first, second))
    assert (before[-1], after[-1]) == ("8", "17") and after[0] in ("8", "9")
    found, expected = (
        torch.load(each / "weights.pt", weights_only=True) for each in (folder, folder / "calm")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
