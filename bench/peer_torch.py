"""The PyTorch peer: eager mode, on tensors that stay in memory."""

from collections.abc import Callable

import torch
from peer import Indices, Job, core_count, initial_layers, load_job, run_epochs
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
    images, labels = torch.from_numpy(job.train.images), torch.from_numpy(job.train.labels)
    # The ranks share the evaluation too, so that none waits for another.
    test_images = torch.from_numpy(job.test.images).tensor_split(ranks)[rank]
    test_labels = torch.from_numpy(job.test.labels).tensor_split(ranks)[rank]
    network = _network(job)
    model = wrap(network)
    rate = job.workload.learning_rate
    optimizer = (
        torch.optim.Adam(model.parameters(), lr=rate, fused=True)
        if job.workload.optimizer == "adam"
        else torch.optim.SGD(model.parameters(), lr=rate)  # Fusing SGD only adds overhead.
    )

    def train_epoch(batches: Indices) -> None:
        for batch in torch.from_numpy(batches).tensor_split(ranks, dim=1)[rank]:
            optimizer.zero_grad()
            logits = model(images.index_select(0, batch))
            loss = nn.functional.cross_entropy(logits, labels.index_select(0, batch))
            torch.autograd.backward(loss)
            optimizer.step()

    def count_correct() -> int:
        with torch.no_grad():
            correct = (network(test_images).argmax(1) == test_labels).sum()
        if ranks > 1:
            torch.distributed.all_reduce(correct)
        return int(correct)

    run_epochs(job, train_epoch, count_correct, report=rank == 0)


def _network(job: Job) -> nn.Module:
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
