"""The recipe `quick` in PyTorch, with each batch augmented at once."""

import json
import math
import sys
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peer import CLASSES, PIXELS, core_count, read_samples
from torch import nn

SIDE = 28


def augment(images: torch.Tensor, recipe: dict[str, Any]) -> torch.Tensor:
    angle, zoom, right, down = torch.rand(4, len(images)) * 2 - 1
    angle, zoom = angle * math.radians(recipe["rotation"]), 1 + zoom * recipe["scale"]
    cos, sin, pixel = angle.cos() / zoom, angle.sin() / zoom, recipe["shift"] * 2 / SIDE
    matrices = torch.stack([cos, sin, right * pixel, -sin, cos, down * pixel], 1).view(-1, 2, 3)
    squares = images.view(-1, 1, SIDE, SIDE)
    grid = nn.functional.affine_grid(matrices, list(squares.shape), align_corners=False)
    return nn.functional.grid_sample(squares, grid, align_corners=False).flatten(1)


def main() -> None:
    torch.set_num_threads(core_count())
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    recipe = tomllib.loads(Path(sys.argv[1]).read_text())
    train, test = (read_samples(Path(sys.argv[2]), split) for split in ("train", "t10k"))
    images, labels = torch.from_numpy(train.images), torch.from_numpy(train.labels)
    sizes = pairwise([PIXELS, *recipe["hidden"], CLASSES])
    layers = [module for size in sizes for module in (nn.Linear(*size), nn.ReLU(inplace=True))]
    network = nn.Sequential(*layers[:-1])
    optimizer = torch.optim.AdamW(
        network.parameters(),
        recipe["learning_rate"],
        tuple(recipe["betas"]),
        weight_decay=recipe["weight_decay"],
        fused=True,
    )
    steps = recipe["epochs"] * len(labels) // recipe["batch_size"]
    warmup = round(recipe["warmup"] * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup))
    )
    loss = nn.CrossEntropyLoss(label_smoothing=recipe["label_smoothing"])
    for _ in range(recipe["epochs"]):
        for batch in torch.randperm(len(labels)).split(recipe["batch_size"]):
            optimizer.zero_grad()
            loss(network(augment(images.index_select(0, batch), recipe)), labels[batch]).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            predicted = network(torch.from_numpy(test.images)).argmax(1).numpy()
        print(json.dumps({"test_accuracy": float((predicted == test.labels).mean())}))


if __name__ == "__main__":
    main()
