"""Two ranks of DDP: started by torchrun or accelerate launch, or with the argument "spawn" by this script."""

import os
import sys

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tracing import Noisy, regression, scenario


def main(rank):
    os.environ["RANK"] = str(rank)
    meeting = f"file://{os.environ['TRACE']}/meeting"  # torch's TCP store would listen on every interface
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    with scenario("ddp") as seen:
        model, dataset = torch.nn.Linear(Noisy.WIDTH, 1), Noisy()
        if sys.argv[1] == "accelerate":
            from accelerate import Accelerator

            loader = DataLoader(dataset, 4, shuffle=True, num_workers=1)
            # Placing a batch on "cpu:0" would copy it out of its slab.
            model, loader = Accelerator(cpu=True).prepare(model, loader, device_placement=[True, False])
        else:
            model, sampler = DistributedDataParallel(model), DistributedSampler(dataset)
            loader = DataLoader(dataset, 4, sampler=sampler, num_workers=1, persistent_workers=True)
        seen.fit(model, loader, lambda batch: regression(model, batch))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(main, nprocs=2)
    else:
        main(int(os.environ["RANK"]))
