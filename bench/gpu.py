"""Times Lockstep beside PyTorch and JAX on one NVIDIA GPU. It needs their CUDA builds."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import gpu_torch
import jax
import peer_jax
import torch
from contenders import BENCH, BINARY, MNIST
from peer import Job, read_samples
from workload import read_workload

WORKLOADS = ["small", "medium", "wide", "record"]
PRECISIONS = ["float32", "tensorfloat32", "bfloat16"]
# The first two pay for compiling and for recording graphs.
EPOCHS, UNCOUNTED = 12, 2
LOCKSTEP = "Lockstep, float32"


def jax_scan(job: Job, *, unroll: int, precision: str) -> None:
    is_mixed = precision == "bfloat16"
    with jax.default_matmul_precision("default" if is_mixed else precision):
        peer_jax.train(job, unroll=unroll, dtype="bfloat16" if is_mixed else "float32")


def peers(precisions: list[str]) -> dict[str, Callable[[Job], None]]:
    found: dict[str, Callable[[Job], None]] = {
        "PyTorch eager, float32": partial(gpu_torch.train, graph=False, precision="float32"),
        "JAX scan unrolled 5 times, float32": partial(jax_scan, unroll=5, precision="float32"),
    }
    for each in precisions:
        found[f"PyTorch graph, {each}"] = partial(gpu_torch.train, graph=True, precision=each)
        found[f"JAX scan, {each}"] = partial(jax_scan, unroll=1, precision=each)
    return found


def run_lockstep(binary: Path, recipe: Path) -> str:
    with tempfile.TemporaryDirectory() as out:
        flags = ["--device", "cuda", "--data", str(MNIST), "--set", f"epochs={EPOCHS}", "--json"]
        command = [str(binary), "train", str(recipe), *flags, "--out", out]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def run_peer(peer: Callable[[Job], None], job: Job) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        peer(job)
    return output.getvalue()


def milliseconds(label: str, lines: str) -> float:
    """The mean, so that an epoch that had to wait for evaluation counts too."""
    epochs = [event for event in map(json.loads, lines.splitlines()) if event["event"] == "epoch"]
    if len(epochs) != EPOCHS:
        sys.exit(f"error: {label} reported {len(epochs)} epochs, not {EPOCHS}")
    mean = 1000 * statistics.fmean(float(event["train_seconds"]) for event in epochs[UNCOUNTED:])
    print(f"{label}: {mean:.1f} ms, {epochs[-1]['test_accuracy']:.2%}", file=sys.stderr)
    return mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--binary", type=Path, default=BINARY, help="Lockstep")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu":
        sys.exit("error: JAX finds no GPU")

    data = read_samples(MNIST, "train"), read_samples(MNIST, "t10k")
    times: dict[str, list[float]] = {}
    for name in options.workloads:
        recipe = BENCH / "workloads" / f"{name}.toml"
        job = Job(dataclasses.replace(read_workload(recipe), epochs=EPOCHS), *data)
        runs = {LOCKSTEP: partial(run_lockstep, options.binary, recipe)}
        runs |= {
            who: partial(run_peer, peer, job) for who, peer in peers(options.precisions).items()
        }
        for who, run in runs.items():
            times.setdefault(who, []).append(milliseconds(f"{name}, {who}", run()))

    print("Milliseconds per epoch, and in brackets as a multiple of Lockstep's\n")
    print(f"| | {' | '.join(options.workloads)} |\n|{' --- |' * (1 + len(options.workloads))}")
    for who, row in times.items():
        cells = (f"{ms:.1f} ({ms / own:.2f})" for ms, own in zip(row, times[LOCKSTEP], strict=True))
        print(f"| {who} | {' | '.join(cells)} |")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "jax", "optax"))
    print(f"\n{torch.cuda.get_device_name()}, {os.cpu_count()} cores; {libraries}")


if __name__ == "__main__":
    main()
