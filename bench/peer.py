"""What every peer shares: the data, the starting weights, the shuffle and the timing loop."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from idx import read_split
from layers import Conv, Dense, Shape, parse_layers
from numpy.typing import NDArray
from workload import Workload, read_workload

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

PIXELS = 784
CLASSES = 10
# The maps of a whole test set would not stay in the cache.
IMAGES_PER_TEST_BATCH = 128


@dataclass(frozen=True)
class Samples:
    images: Floats  # (samples, pixels), with a pixel's channels side by side.
    labels: Indices  # (samples,)
    shape: Shape = (28, 28, 1)


@dataclass(frozen=True)
class Job:
    workload: Workload
    train: Samples
    test: Samples

    @property
    def input_shape(self) -> Shape:
        """Only `layers` need the images as maps."""
        return self.train.shape if self.workload.layers else (math.prod(self.train.shape),)

    @property
    def test_batch_size(self) -> int:
        return IMAGES_PER_TEST_BATCH if self.workload.layers else len(self.test.labels)


def load_job() -> Job:
    """Loads the workload and the data that the command line names."""
    if len(sys.argv) < 3:
        sys.exit(f"usage: {sys.argv[0]} WORKLOAD.toml IDX_FOLDER [OPTION...]")
    workload, folder = read_workload(Path(sys.argv[1])), Path(sys.argv[2])
    train, test = (read_samples(folder, split, workload.pixel_range) for split in ("train", "t10k"))
    job = Job(workload, train, test)
    # Whole batches let the peers keep fixed shapes, their fastest case.
    if len(job.train.labels) % job.workload.batch_size:
        sys.exit(f"batch_size must divide the {len(job.train.labels)} training samples")
    return job


def has_option(word: str) -> bool:
    """Whether the command line has this word after the workload and the data."""
    return word in sys.argv[3:]


def core_count() -> int:
    """The number of cores that this process is pinned to."""
    return len(os.sched_getaffinity(0))


def initial_layers(workload: Workload, shape: Shape = (PIXELS,)) -> list[tuple[Floats, Floats]]:
    """The weight and bias of each dense layer and convolution, from PyTorch's default distribution.

    A weight is (inputs, outputs), or (height, width, inputs, outputs).
    """
    rng = np.random.default_rng(0)

    def draw(*sizes: int) -> tuple[Floats, Floats]:
        bound = math.prod(sizes[:-1]) ** -0.5
        weight, bias = (rng.uniform(-bound, bound, size) for size in (sizes, sizes[-1:]))
        return weight.astype(np.float32), bias.astype(np.float32)

    pairs = []
    for layer, inputs in parse_layers(workload.layer_texts, shape, CLASSES):
        if isinstance(layer, Conv):
            pairs.append(draw(*layer.kernel, inputs[-1], layer.channels))
        elif isinstance(layer, Dense):
            pairs.append(draw(inputs[0], layer.units))
    return pairs


def run_epochs(
    job: Job,
    train_epoch: Callable[[Indices], None],
    count_correct: Callable[[], int],
    *,
    report: bool = True,
) -> None:
    """Times each epoch with its shuffle and its evaluation, and prints Lockstep's JSON lines.

    `train_epoch` gets the sample numbers as (steps, batch_size). `count_correct` classifies the
    test set; having to return a number makes an asynchronous library finish its work.
    """
    rng = np.random.default_rng(1)
    for epoch in range(1, job.workload.epochs + 1):
        start = time.perf_counter()
        train_epoch(rng.permutation(len(job.train.labels)).reshape(-1, job.workload.batch_size))
        accuracy = count_correct() / len(job.test.labels)
        seconds = time.perf_counter() - start
        if report:
            fields = {"epoch": epoch, "train_seconds": seconds, "test_accuracy": accuracy}
            print(json.dumps({"event": "epoch", **fields}), flush=True)


def read_samples(folder: Path, prefix: str, pixel_range: tuple[float, float] = (0, 1)) -> Samples:
    pixels, labels = read_split(folder, prefix)
    images = pixels.reshape(len(labels), -1).astype(np.float32)
    black, white = pixel_range
    images *= (white - black) / 255
    images += black
    return Samples(images, labels.astype(np.int64), pixels.shape[1:])
