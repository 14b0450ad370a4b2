"""The PyTorch peer, on tensors that stay in memory.

With the option `bfloat16` it computes under autocast, while the parameters and the optimizer stay
in float32. With `compile` the loss and the evaluation go through `torch.compile`. Maps have
their channels last in memory, or with `channels-first` in PyTorch's default order.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from layers_torch import build_sequential
from peer import (
    CLASSES,
    Floats,
    Indices,
    Job,
    core_count,
    has_option,
    initial_layers,
    load_job,
    run_epochs,
)
from torch import nn


def train(
    job: Job,
    *,
    rank: int = 0,
    ranks: int = 1,
    wrap: Callable[[nn.Module], nn.Module] = lambda network: network,
) -> None:
    """Trains on this rank's part of every batch, through the module that `wrap` returns."""
    torch.set_flush_denormal(True)  # Adam's decayed moments would otherwise turn subnormal.
    is_bfloat16 = has_option("bfloat16")
    # Autocast would otherwise convert the images in every epoch.
    dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    has_maps, is_channels_last = bool(job.workload.layers), not has_option("channels-first")

    def stored(flat: Floats) -> torch.Tensor:
        images = torch.from_numpy(flat).to(dtype).view(-1, *job.input_shape)
        return images.movedim(3, 1).contiguous() if has_maps and not is_channels_last else images

    def as_input(images: torch.Tensor) -> torch.Tensor:
        # Gathering a batch would lose the memory format, so the axes are moved only afterwards.
        return images.movedim(3, 1) if has_maps and is_channels_last else images

    images = stored(job.train.images)
    labels = torch.from_numpy(job.train.labels)
    # The ranks share the evaluation too, so that none waits for another.
    test_images = stored(job.test.images).tensor_split(ranks)[rank]
    test_labels = torch.from_numpy(job.test.labels).tensor_split(ranks)[rank]
    size = job.test_batch_size
    test_batches = list(zip(test_images.split(size), test_labels.split(size), strict=True))
    network = build_network(job)
    if is_channels_last:
        network.to(memory_format=torch.channels_last)
    model = wrap(network)
    rate = job.workload.learning_rate
    optimizer = (
        torch.optim.Adam(model.parameters(), lr=rate, fused=True)
        if job.workload.optimizer == "adam"
        else torch.optim.SGD(model.parameters(), lr=rate)  # Fusing SGD only adds overhead.
    )

    # Even a disabled autocast costs time in every step.
    precision = torch.autocast("cpu", dtype) if is_bfloat16 else nullcontext()

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(as_input(images)), labels)

    def classify(images: torch.Tensor) -> torch.Tensor:
        return network(as_input(images)).argmax(1)

    if has_option("compile"):
        loss, classify = torch.compile(loss, dynamic=False), torch.compile(classify, dynamic=False)

    def train_epoch(batches: Indices) -> None:
        network.train()
        for batch in torch.from_numpy(batches).tensor_split(ranks, dim=1)[rank]:
            optimizer.zero_grad()
            with precision:
                value = loss(images.index_select(0, batch), labels.index_select(0, batch))
            torch.autograd.backward(value)
            optimizer.step()

    def count_correct() -> int:
        network.eval()
        with torch.no_grad(), precision:
            correct = sum((classify(inputs) == targets).sum() for inputs, targets in test_batches)
        if ranks > 1:
            torch.distributed.all_reduce(correct)
        return int(correct)

    run_epochs(job, train_epoch, count_correct, report=rank == 0)


def build_network(job: Job) -> nn.Module:
    network = build_sequential(job.workload.layer_texts, job.input_shape, CLASSES)
    weighted = [module for module in network if isinstance(module, (nn.Conv2d, nn.Linear))]
    first = initial_layers(job.workload, job.input_shape)
    for module, (weight, bias) in zip(weighted, first, strict=True):
        turned = weight.T if weight.ndim == 2 else weight.transpose(3, 2, 0, 1)
        module.load_state_dict({"weight": torch.tensor(turned), "bias": torch.tensor(bias)})
    return network


if __name__ == "__main__":
    torch.set_num_threads(core_count())
    train(load_job())
