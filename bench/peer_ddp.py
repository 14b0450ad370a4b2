"""The PyTorch DDP peer: two processes of one thread that split every batch, over gloo.

It takes the options of the PyTorch peer. With `half-gradients` they travel as 16-bit floats.
"""

import os
import tempfile
from pathlib import Path

import torch
from peer import has_option, load_job
from peer_torch import train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

RANKS = 2


def distribute(network: torch.nn.Module) -> torch.nn.Module:
    # Each rank keeps its own running statistics, which saves a broadcast in every step.
    model = DistributedDataParallel(
        network, forward_sync_buffers=False, gradient_as_bucket_view=True, static_graph=True
    )
    if has_option("half-gradients"):
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def run_rank(rank: int, rendezvous: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=RANKS)
    train(load_job(), rank=rank, ranks=RANKS, wrap=distribute)
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort the interpreter's shutdown.


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # 127.0.0.1, whatever the host's name resolves to.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = (Path(folder) / "rendezvous").as_uri()
        torch.multiprocessing.spawn(run_rank, (rendezvous,), RANKS)
