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

import gpu_jax
import gpu_torch
import jax
import torch
from contenders import BENCH, BINARY, MNIST
from peer import Job, read_samples
from workload import read_workload

WORKLOADS = ["small", "medium", "wide"]
# The first ones pay for compiling and for recording graphs.
EPOCHS, UNCOUNTED = 24, 4
LOCKSTEP = "Lockstep, float32"
PEERS: dict[str, Callable[[Job], None]] = {
    "PyTorch, float32": partial(gpu_torch.train, precision="float32", compiles=False),
    "PyTorch, bfloat16": partial(gpu_torch.train, precision="bfloat16", compiles=False),
    "PyTorch, compiled, bfloat16": partial(gpu_torch.train, precision="bfloat16", compiles=True),
    "JAX, unrolled 10 times, float32": partial(gpu_jax.train, precision="float32", unroll=10),
    "JAX, bfloat16": partial(gpu_jax.train, precision="bfloat16", unroll=1),
    "JAX, unrolled 10 times, bfloat16": partial(gpu_jax.train, precision="bfloat16", unroll=10),
    "JAX, unrolled 30 times, bfloat16": partial(gpu_jax.train, precision="bfloat16", unroll=30),
}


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
    """The median epoch for a peer, and the mean for Lockstep, whose epochs overlap each other."""
    epochs = [event for event in map(json.loads, lines.splitlines()) if event["event"] == "epoch"]
    if len(epochs) != EPOCHS:
        sys.exit(f"error: {label} reported {len(epochs)} epochs, not {EPOCHS}")
    times = [1000 * float(event["train_seconds"]) for event in epochs[UNCOUNTED:]]
    time = statistics.fmean(times) if LOCKSTEP in label else statistics.median(times)
    print(f"{label}: {time:.2f} ms, {epochs[-1]['test_accuracy']:.2%}", file=sys.stderr)
    return time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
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
        runs |= {who: partial(run_peer, peer, job) for who, peer in PEERS.items()}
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
