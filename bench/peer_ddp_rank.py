"""One rank of PyTorch DDP, on a host of its own, with epochs of only a few steps.

It takes the options of the DDP peer, and torch.distributed's variables. With `whole-epochs` it
trains and tests on all the data.
"""

import os
from dataclasses import replace

import torch
from peer import Samples, has_option, load_job
from peer_ddp import distribute
from peer_torch import train

STEPS_PER_EPOCH = 5


def main() -> None:
    torch.set_num_threads(1)
    job = load_job()
    if not has_option("whole-epochs"):
        count = STEPS_PER_EPOCH * job.workload.batch_size
        few = Samples(job.train.images[:count].copy(), job.train.labels[:count], job.train.shape)
        job = replace(job, train=few, test=few)
    torch.distributed.init_process_group("gloo")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    train(job, rank=rank, ranks=ranks, wrap=distribute)
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort the interpreter's shutdown.


if __name__ == "__main__":
    main()
