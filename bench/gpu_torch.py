"""The PyTorch peer on a GPU: a fused optimizer, and one CUDA graph for a whole epoch."""

import torch
from peer import Job, time_epochs
from peer_torch import build_network
from torch import nn


def train(job: Job, *, precision: str, compiles: bool) -> None:
    is_bfloat16 = precision == "bfloat16"
    dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    images, test_images = (torch.tensor(s.images).cuda().to(dtype) for s in (job.train, job.test))
    labels, test_labels = (torch.tensor(s.labels).cuda() for s in (job.train, job.test))
    network, rate = build_network(job).cuda(), job.workload.learning_rate
    optimizer = (
        torch.optim.Adam(network.parameters(), lr=rate, fused=True, capturable=True)
        if job.workload.optimizer == "adam"
        else torch.optim.SGD(network.parameters(), lr=rate, fused=True)
    )
    correct = torch.zeros((), dtype=torch.int64, device="cuda")
    recorded: list[torch.cuda.CUDAGraph] = []

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(network(images), labels)

    if compiles:
        loss = torch.compile(loss, dynamic=False)

    def autocast() -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, enabled=is_bfloat16, cache_enabled=False)

    def epoch() -> None:
        # One gather for the epoch costs less than one for each step.
        order = torch.randperm(len(labels), device="cuda")
        batches = (tensor[order].split(job.workload.batch_size) for tensor in (images, labels))
        for inputs, targets in zip(*batches, strict=True):
            optimizer.zero_grad()
            with autocast():
                value = loss(inputs, targets)
            torch.autograd.backward(value)
            optimizer.step()
        with torch.no_grad(), autocast():
            correct.copy_((network(test_images).argmax(1) == test_labels).sum())

    def train_epoch() -> None:
        if recorded:
            recorded[0].replay()
            return
        # The first epoch is the warm-up that a capture needs.
        epoch()
        recorded.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(recorded[0]):
            epoch()

    time_epochs(job, train_epoch, lambda: int(correct))
