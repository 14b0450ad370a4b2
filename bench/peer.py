"""What every peer shares: the data, the starting weights, the shuffle and the timing loop."""

import gzip
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from workload import Workload, read_workload

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

PIXELS = 784
CLASSES = 10


@dataclass(frozen=True)
class Samples:
    images: Floats  # (samples, PIXELS)
    labels: Indices  # (samples,)


@dataclass(frozen=True)
class Job:
    workload: Workload
    train: Samples
    test: Samples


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


def initial_layers(workload: Workload) -> list[tuple[Floats, Floats]]:
    """Each layer's weight (inputs, outputs) and bias, from PyTorch's default distribution."""
    rng = np.random.default_rng(0)

    def uniform(inputs: int, shape: tuple[int, ...]) -> Floats:
        return rng.uniform(-(inputs**-0.5), inputs**-0.5, shape).astype(np.float32)

    sizes = pairwise([PIXELS, *workload.hidden, CLASSES])
    return [(uniform(n, (n, m)), uniform(n, (m,))) for n, m in sizes]


def run_epochs(
    job: Job,
    train_epoch: Callable[[Indices], None],
    count_correct: Callable[[], int],
    *,
    report: bool = True,
) -> None:
    """Shuffles for each epoch. `train_epoch` gets the sample numbers as (steps, batch_size)."""
    rng, samples = np.random.default_rng(1), len(job.train.labels)

    def shuffle_and_train() -> None:
        train_epoch(rng.permutation(samples).reshape(-1, job.workload.batch_size))

    time_epochs(job, shuffle_and_train, count_correct, report=report)


def time_epochs(
    job: Job,
    train_epoch: Callable[[], None],
    count_correct: Callable[[], int],
    *,
    report: bool = True,
) -> None:
    """Times each epoch with its evaluation, and prints Lockstep's JSON lines.

    `count_correct` classifies the test set; having to return a number makes an asynchronous
    library finish its work.
    """
    for epoch in range(1, job.workload.epochs + 1):
        start = time.perf_counter()
        train_epoch()
        accuracy = count_correct() / len(job.test.labels)
        seconds = time.perf_counter() - start
        if report:
            fields = {"epoch": epoch, "train_seconds": seconds, "test_accuracy": accuracy}
            print(json.dumps({"event": "epoch", **fields}), flush=True)


def read_samples(folder: Path, prefix: str, pixel_range: tuple[float, float] = (0, 1)) -> Samples:
    def read(name: str, header_bytes: int) -> NDArray[np.uint8]:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, PIXELS).astype(np.float32)
    black, white = pixel_range
    images *= (white - black) / 255
    images += black
    return Samples(images, read("labels-idx1", 8).astype(np.int64))
