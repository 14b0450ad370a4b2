"""Times 1, 2, 4 and 8 local workers on two cores, and fits the cost model to that (Linux)."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from contenders import BENCH, BINARY
from faults import Cluster

CORES = sorted(os.sched_getaffinity(0))[:2]
SIZES = [1, 2, 4, 8]
EPOCHS = 4


@dataclass(frozen=True)
class Workload:
    recipe: str
    steps_per_epoch: int
    megabytes: float


WORKLOADS = {
    "medium": Workload(str(BENCH / "workloads/medium.toml"), 120, 2.15),
    "accurate": Workload("accurate", 120, 5.35),
    "wide": Workload(str(BENCH / "workloads/wide.toml"), 30, 7.48),
    "scalable": Workload("scalable", 15, 5.35),
}


def step_millis(workload: Workload, workers: int, first_core: int = 0) -> tuple[float, str]:
    """Of the median epoch after the first, with the fingerprint. One worker has one core."""
    cores = ",".join(map(str, CORES[first_core:][:workers]))
    with tempfile.TemporaryDirectory() as out:
        flags = f"--set epochs={EPOCHS} --workers {workers} --spread {workers} --threads 1 --json"
        lines = subprocess.run(
            [
                "taskset",
                "-c",
                cores,
                BINARY,
                "train",
                workload.recipe,
                *flags.split(),
                "--out",
                out,
            ],
            check=True,
            capture_output=True,
        ).stdout.splitlines()
    *epochs, done = map(json.loads, lines)
    seconds = median(epoch["train_seconds"] for epoch in epochs[1:])
    return 1000 * seconds / workload.steps_per_epoch, done["fingerprint"]


def terms(alone: float, megabytes: float, workers: int, cores: int) -> list[float]:
    """What the model's three constants multiply. Only the first is taken to shrink with cores."""
    return [alone / min(workers, cores), workers * megabytes, workers]


def scaling(rounds: int) -> None:
    millis: dict[str, list[float]] = {}
    print("| | Step on 1 worker, ms | 2 against 1 | 4 against 2 | 8 against 2 |")
    for name, workload in WORKLOADS.items():
        runs = [[step_millis(workload, size) for size in SIZES] for _ in range(rounds)]
        if len({fingerprint for run in runs for _, fingerprint in run}) > 1:
            sys.exit(f"error: the fingerprints of {name} differ")
        times = [[each for each, _ in run] for run in runs]
        millis[name] = [median(column) for column in zip(*times, strict=True)]
        ratios = [(one / two, four / two, eight / two) for one, two, four, eight in times]
        cells = " | ".join(f"{median(column):.2f}" for column in zip(*ratios, strict=True))
        print(f"| {name} | {millis[name][0]:.2f} | {cells} |", flush=True)

    def row(name: str, workers: int, cores: int) -> list[float]:
        return terms(millis[name][0], WORKLOADS[name].megabytes, workers, cores)

    # Each point is divided by its own time, so that the fit weighs relative errors.
    points = [(name, *point) for name in millis for point in zip(SIZES, millis[name], strict=True)]
    rows = [np.array(row(name, size, 2)) / found for name, size, found in points if size > 1]
    constants = np.linalg.lstsq(np.array(rows), np.ones(len(rows)))[0]
    print("\nstep = {:.3f} C / min(n, cores) + {:.4f} n M + {:.3f} n ms\n".format(*constants))
    print("| | 2 workers: measured, model | 4 | 8 | 8 on 8 cores: model, times as fast |")
    for name, (alone, *others) in millis.items():
        pairs = zip(SIZES[1:], others, strict=True)
        cells = " | ".join(
            f"{found:.2f}, {constants @ row(name, size, 2):.2f}" for size, found in pairs
        )
        eight = constants @ row(name, 8, 8)
        print(f"| {name} | {cells} | {eight:.2f}, {alone / eight:.1f} |")


def ceiling(rounds: int) -> None:
    """What the second core is worth at most: two jobs that share nothing, against one."""
    print("\n| | Two separate jobs, against one |")
    for name, workload in WORKLOADS.items():
        ratios = []
        for _ in range(rounds):
            alone, _ = step_millis(workload, 1)
            with ThreadPoolExecutor() as pool:
                both = pool.map(partial(step_millis, workload, 1), [0, 1])
            ratios.append(sum(alone / millis for millis, _ in both))
        print(f"| {name} | {median(ratios):.2f} |", flush=True)


def deciding() -> None:
    print("\n| Workers | Deciding task's processor time per step of `accurate`, ms |")
    for workers in SIZES[1:]:
        with tempfile.TemporaryDirectory() as folder:
            cluster, marks = Cluster(Path(folder)), []
            try:
                cluster.start("coordinator", "accurate", "--spread", "all")
                for _ in range(workers):
                    cluster.worker()
                for _ in range(2):
                    time.sleep(4)
                    status = cluster.status()
                    marks.append((status["deciding_seconds"], status["jobs"][0]["step"]))
            finally:
                cluster.kill()
        seconds, steps = (last - first for first, last in zip(*marks, strict=True))
        print(f"| {workers} | {1000 * seconds / steps:.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    scaling(rounds)
    ceiling(rounds)
    deciding()
