"""The PyTorch peer on a GPU: a fused optimizer, and either eager or a CUDA graph per epoch."""

import torch
from peer import Indices, Job, run_epochs
from peer_torch import build_network
from torch import nn


def train(job: Job, *, graph: bool, precision: str) -> None:
    torch.set_float32_matmul_precision("high" if precision == "tensorfloat32" else "highest")
    arrays = job.train.images, job.train.labels, job.test.images, job.test.labels
    images, labels, test_images, test_labels = (torch.from_numpy(array).cuda() for array in arrays)
    network, rate = build_network(job).cuda(), job.workload.learning_rate
    optimizer = (
        torch.optim.Adam(network.parameters(), lr=rate, fused=True, capturable=graph)
        if job.workload.optimizer == "adam"
        else torch.optim.SGD(network.parameters(), lr=rate, fused=True)
    )
    order = torch.empty(len(labels), dtype=torch.int64, device="cuda")
    recorded: list[torch.cuda.CUDAGraph] = []

    def steps() -> None:
        # One gather for the epoch costs less than one for each step.
        batches = (tensor[order].split(job.workload.batch_size) for tensor in (images, labels))
        for inputs, targets in zip(*batches, strict=True):
            optimizer.zero_grad()
            is_mixed = precision == "bfloat16"
            with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed, cache_enabled=False):
                loss = nn.functional.cross_entropy(network(inputs), targets)
            torch.autograd.backward(loss)
            optimizer.step()

    def train_epoch(batches: Indices) -> None:
        order.copy_(torch.from_numpy(batches).flatten())
        if recorded:
            recorded[0].replay()
            return
        # The first epoch is the warm-up that a capture needs.
        steps()
        if graph:
            recorded.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(recorded[0]):
                steps()

    def count_correct() -> int:
        with torch.no_grad():
            return int((network(test_images).argmax(1) == test_labels).sum())

    run_epochs(job, train_epoch, count_correct)
