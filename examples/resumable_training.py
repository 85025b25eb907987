"""Data-parallel training that goes on exactly where it stopped. docs/long-jobs.md explains it.

slabwatch run --restarts 5 --heartbeat-timeout auto -- \\
    torchrun --standalone --nproc-per-node 2 examples/resumable_training.py runs/demo
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, DistributedSampler

from slabloader import DataLoader
from slabwatch import exit_for_restart, no_heartbeat, progress, should_stop


class NoisyPoints(Dataset[tuple[torch.Tensor, int]]):
    """Stands for your dataset. The noise is its random augmentation."""

    def __init__(self, count: int) -> None:
        self.points = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        point = self.points[index]
        return point + 0.1 * torch.randn(16), int(point.sum() > 0)


def save_atomically(content: Any, path: Path) -> None:
    """A crash at any moment leaves the old file or the new one, never a part of either."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_checkpoint(path: Path, shared: dict[str, Any], loader: DataLoader[Any], timeout: str) -> None:
    """All ranks go into one file, so they cannot resume from different steps."""
    own = {"loader": loader.state_dict(), "random": torch.get_rng_state()}
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    with no_heartbeat(timeout):  # a slow disk is not a hang, but a dead one is
        if dist.get_rank() == 0:
            save_atomically({**shared, "ranks": ranks}, path)
        dist.barrier()  # the other nodes wait here, with their deadlines halted too


def train(folder: Path, epochs: int, samples: int, save_every: int, save_timeout: str = "30m") -> None:
    rank, path = dist.get_rank(), folder / "checkpoint.pt"
    torch.manual_seed(rank)
    dataset = NoisyPoints(samples)
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=2)
    network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    first_epoch = step = 0
    if path.exists():
        saved = torch.load(path, weights_only=True)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
        first_epoch = step // len(loader)
        torch.set_rng_state(saved["ranks"][rank]["random"])  # for the dropout
        loader.load_state_dict(saved["ranks"][rank]["loader"])
    print(f"rank {rank} (pid {os.getpid()}) starts after step {step}\n", end="", flush=True)

    for epoch in range(first_epoch, epochs):
        sampler.set_epoch(epoch)
        for points, labels in loader:  # each batch is a heartbeat
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            progress(step)
            stopping = should_stop()  # true on every rank at the same step
            if stopping or step % save_every == 0:
                shared = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                save_checkpoint(path, shared, loader, save_timeout)
                if rank == 0:
                    print(f"saved step {step}, loss {loss.item():.4f}", flush=True)
            if stopping:
                exit_for_restart()
    if rank == 0:
        save_atomically(network.state_dict(), folder / "weights.pt")


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains a small model, and resumes from its last checkpoint."
    )
    parser.add_argument("folder", type=Path, help="for checkpoint.pt and weights.pt; all ranks must see it")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--save-every", type=int, default=200, metavar="STEPS")
    parser.add_argument("--save-timeout", default="30m", metavar="T", help="a longer save is a hang")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
