"""The recipe `quick` or `accurate` in PyTorch, with each batch augmented at once.

Usage: peer_recipe.py RECIPE.toml IDX_FOLDER [EPOCHS] [bfloat16] [half-gradients]. With
torch.distributed's variables set, it is one rank of DDP.
"""

import json
import math
import os
import sys
import time
import tomllib
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peer import CLASSES, PIXELS, core_count, has_option, read_samples
from peer_ddp import distribute
from torch import nn

SIDE = 28


def augment(images: torch.Tensor, recipe: dict[str, Any]) -> torch.Tensor:
    angle, zoom, right, down = torch.rand(4, len(images)) * 2 - 1
    angle, zoom = angle * math.radians(recipe["rotation"]), 1 + zoom * recipe["scale"]
    cos, sin, pixel = angle.cos() / zoom, angle.sin() / zoom, recipe["shift"] * 2 / SIDE
    matrices = torch.stack([cos, sin, right * pixel, -sin, cos, down * pixel], 1).view(-1, 2, 3)
    squares = images.view(-1, 1, SIDE, SIDE)
    grid = nn.functional.affine_grid(matrices, list(squares.shape), align_corners=False)
    if "elastic_alpha" in recipe:
        sigma, places = recipe["elastic_sigma"], torch.arange(SIDE)
        blur = (-(((places[:, None] - places) / sigma) ** 2) / 2).exp() / sigma / math.tau**0.5
        noise = torch.empty(len(images), 2, SIDE, SIDE).uniform_(-1, 1)
        grid += (blur @ noise @ blur).permute(0, 2, 3, 1) * (recipe["elastic_alpha"] * 2 / SIDE)
    return nn.functional.grid_sample(squares, grid, align_corners=False).flatten(1)


def main() -> None:
    torch.set_num_threads(core_count())
    torch.set_flush_denormal(True)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(rank)
    recipe = tomllib.loads(Path(sys.argv[1]).read_text())
    epochs = next(map(int, filter(str.isdigit, sys.argv[3:])), recipe["epochs"])
    precision = torch.autocast("cpu", torch.bfloat16) if has_option("bfloat16") else nullcontext()
    train, test = (read_samples(Path(sys.argv[2]), split) for split in ("train", "t10k"))
    images, labels = torch.from_numpy(train.images), torch.from_numpy(train.labels)
    sizes = pairwise([PIXELS, *recipe["hidden"], CLASSES])
    layers = [module for size in sizes for module in (nn.Linear(*size), nn.ReLU(inplace=True))]
    network = nn.Sequential(*layers[:-1])
    model: nn.Module = network
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = distribute(network)
    optimizer = torch.optim.AdamW(
        network.parameters(),
        recipe["learning_rate"],
        tuple(recipe["betas"]),
        weight_decay=recipe["weight_decay"],
        fused=True,
    )
    steps = epochs * len(labels) // recipe["batch_size"]
    warmup = round(recipe["warmup"] * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup))
    )
    loss = nn.CrossEntropyLoss(label_smoothing=recipe["label_smoothing"])
    shuffler = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        start = time.perf_counter()
        for batch in torch.randperm(len(labels), generator=shuffler).split(recipe["batch_size"]):
            own = batch.tensor_split(ranks)[rank]
            optimizer.zero_grad()
            # A pixel's coordinates need float32.
            augmented = augment(images.index_select(0, own), recipe)
            with precision:
                value = loss(model(augmented), labels[own])
            value.backward()
            optimizer.step()
            schedule.step()
        seconds = time.perf_counter() - start
        with torch.no_grad(), precision:
            predicted = network(torch.from_numpy(test.images)).argmax(1).numpy()
        accuracy = float((predicted == test.labels).mean())
        print(json.dumps({"train_seconds": seconds, "test_accuracy": accuracy}), flush=True)
    if ranks > 1:
        torch.distributed.barrier()
        os._exit(0)  # Gloo's threads sometimes abort the interpreter's shutdown.


if __name__ == "__main__":
    main()
