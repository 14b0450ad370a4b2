"""The PyTorch peer, on tensors that stay in memory.

With the option `bfloat16` it computes under autocast, while the parameters and the optimizer stay
in float32. With `compile` the loss and the evaluation go through `torch.compile`.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from peer import Indices, Job, core_count, has_option, initial_layers, load_job, run_epochs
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
    images = torch.from_numpy(job.train.images).to(dtype)
    labels = torch.from_numpy(job.train.labels)
    # The ranks share the evaluation too, so that none waits for another.
    test_images = torch.from_numpy(job.test.images).to(dtype).tensor_split(ranks)[rank]
    test_labels = torch.from_numpy(job.test.labels).tensor_split(ranks)[rank]
    network = build_network(job)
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
        return nn.functional.cross_entropy(model(images), labels)

    def classify(images: torch.Tensor) -> torch.Tensor:
        return network(images).argmax(1)

    if has_option("compile"):
        loss, classify = torch.compile(loss), torch.compile(classify)

    def train_epoch(batches: Indices) -> None:
        for batch in torch.from_numpy(batches).tensor_split(ranks, dim=1)[rank]:
            optimizer.zero_grad()
            with precision:
                value = loss(images.index_select(0, batch), labels.index_select(0, batch))
            torch.autograd.backward(value)
            optimizer.step()

    def count_correct() -> int:
        with torch.no_grad(), precision:
            correct = (classify(test_images) == test_labels).sum()
        if ranks > 1:
            torch.distributed.all_reduce(correct)
        return int(correct)

    run_epochs(job, train_epoch, count_correct, report=rank == 0)


def build_network(job: Job) -> nn.Module:
    modules: list[nn.Module] = []
    for weight, bias in initial_layers(job.workload):
        linear = nn.Linear(weight.shape[0], weight.shape[1])
        linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
        is_relu = job.workload.activation == "relu"
        modules += [linear, nn.ReLU(inplace=True) if is_relu else nn.Sigmoid()]
    return nn.Sequential(*modules[:-1])


if __name__ == "__main__":
    torch.set_num_threads(core_count())
    train(load_job())
