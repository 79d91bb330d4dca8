"""The entry point of a spawned training process, which must be in an importable module."""

import os

import torch
import torch.distributed as dist

from slutune.compute.distributed import ProcessGroup
from sweep_harness import train_steps

WORLD_SIZE = 2


def run_worker(rank, harness, members, batch_sizes, output_directory):
    """Train once per batch size, and save the losses and member 1's state as SIZE-RANK.pt."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(output_directory / "store"), WORLD_SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE)
    for batch_size in batch_sizes:
        learner = harness.create_learner(*members, process_group=ProcessGroup.from_current())
        losses = train_steps(learner, row_count=batch_size)
        torch.save([losses, learner.state(1)], output_directory / f"{batch_size}-{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads intermittently abort the process during interpreter shutdown
