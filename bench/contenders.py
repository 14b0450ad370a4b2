"""Who takes part in the comparison, and how one run of a contender is started and timed."""

import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workload import read_workload

BENCH = Path(__file__).resolve().parent
MNIST = BENCH.parent / "data" / "mnist"
BINARY = BENCH.parent / "target" / "release" / "lockstep"

# Otherwise glibc returns large temporaries to the kernel, and every step faults them in again.
PEER_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
PEER_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Contender:
    name: str
    cores: int
    script: str | None = None  # None for Lockstep.
    flags: str = ""

    @property
    def is_float32(self) -> bool:
        return "bfloat16" not in self.flags.split()


@dataclass(frozen=True)
class Result:
    epoch_seconds: float
    accuracy: float


class ContenderError(Exception):
    """A contender failed, or did not report every epoch."""


class TooSlowError(ContenderError):
    """A contender was stopped at its time limit."""


ONE_WORKER = Contender("Lockstep, 1 worker of 1 thread", 1, flags="--workers 1 --threads 1")
DEFAULTS = Contender("Lockstep, defaults", 2)
TWO_WORKERS = Contender("Lockstep, 2 workers of 1 thread", 2, flags="--workers 2 --threads 1")
SPREAD_ALL = Contender(
    f"{TWO_WORKERS.name}, `--spread all --transport grpc`",
    2,
    flags=f"{TWO_WORKERS.flags} --spread all --transport grpc",
)
DDP = Contender("PyTorch DDP, 2 processes", 2, "peer_ddp.py")
DDP_PEERS = [DDP, Contender(f"{DDP.name}, bfloat16", 2, "peer_ddp.py", "bfloat16")]
SOLO_PEERS = [
    ("PyTorch", "peer_torch.py", ""),
    ("JAX, a scan per epoch", "peer_jax.py", "scan"),
    ("JAX, a call per step", "peer_jax.py", "steps"),
    ("NumPy", "peer_numpy.py", ""),
    ("PyTorch, compiled", "peer_torch.py", "compile"),
    ("PyTorch, bfloat16", "peer_torch.py", "bfloat16"),
    ("PyTorch, compiled, bfloat16", "peer_torch.py", "compile bfloat16"),
    ("JAX, a scan per epoch, bfloat16", "peer_jax.py", "scan bfloat16"),
    ("JAX, a call per step, bfloat16", "peer_jax.py", "steps bfloat16"),
]
ONE_CORE_PEERS = [Contender(name, 1, script, form) for name, script, form in SOLO_PEERS]
TWO_CORE_PEERS = [Contender(name, 2, script, form) for name, script, form in SOLO_PEERS] + DDP_PEERS
CONTENDERS = [ONE_WORKER, *ONE_CORE_PEERS, DEFAULTS, TWO_WORKERS, SPREAD_ALL, *TWO_CORE_PEERS]

CONVOLUTION_FORMS = {
    "torch": ("PyTorch", "peer_torch.py", ""),
    "torch-first": ("PyTorch, channels first", "peer_torch.py", "channels-first"),
    "torch-compile": ("PyTorch, compiled", "peer_torch.py", "compile"),
    "ddp": (DDP.name, "peer_ddp.py", ""),
    "jax-steps": ("JAX, a call per step", "peer_jax.py", "steps"),
    "jax-steps-reshape": (
        "JAX, a call per step, pooling by reshape",
        "peer_jax.py",
        "steps reshape",
    ),
    "jax-scan": ("JAX, a scan per epoch", "peer_jax.py", "scan"),
    "jax-scan-reshape": (
        "JAX, a scan per epoch, pooling by reshape",
        "peer_jax.py",
        "scan reshape",
    ),
}
CONVOLUTION_PEERS = {
    key: Contender(name, 2, script, form) for key, (name, script, form) in CONVOLUTION_FORMS.items()
} | {
    f"{key}-bfloat16": Contender(f"{name}, bfloat16", 2, script, f"{form} bfloat16")
    for key, (name, script, form) in CONVOLUTION_FORMS.items()
}


def measure(
    contender: Contender, recipe: Path, data: Path, binary: Path, limit_seconds: float | None = None
) -> Result:
    """Trains once, and returns the median time of an epoch and the final accuracy."""
    lines = _run(contender, recipe, data, binary, limit_seconds).splitlines()
    events = [json.loads(line) for line in lines]
    epochs = [event for event in events if event["event"] == "epoch"]
    expected = list(range(1, read_workload(recipe).epochs + 1))
    if (reported := [event["epoch"] for event in epochs]) != expected:
        raise ContenderError(f"{contender.name} reported epochs {reported}, not {expected}")
    if contender.script is None and events[-1]["event"] != "done":
        raise ContenderError(f'{contender.name} did not end with a "done" event')
    # The first epoch pays for compilation, cold caches and loading.
    seconds = statistics.median(event["train_seconds"] for event in epochs[1:])
    return Result(seconds, epochs[-1]["test_accuracy"])


def _run(
    contender: Contender, recipe: Path, data: Path, binary: Path, limit_seconds: float | None
) -> str:
    cores = sorted(os.sched_getaffinity(0))[: contender.cores]
    environment = dict(os.environ)
    # A new folder each time, or Lockstep would find the job finished.
    with tempfile.TemporaryDirectory() as out:
        if contender.script is None:
            flags = [*contender.flags.split(), "--data", str(data), "--json", "--out", out]
            command = [str(binary), "train", str(recipe), *flags]
        else:
            command = [sys.executable, str(BENCH / contender.script), str(recipe), str(data)]
            command += contender.flags.split()
            environment |= PEER_MALLOC | dict.fromkeys(PEER_THREAD_VARIABLES, str(len(cores)))
        with subprocess.Popen(
            command,
            cwd=BENCH.parent,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            # Every thread and child process inherits the pinning.
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process:
            try:
                output, errors = process.communicate(timeout=limit_seconds)
            except subprocess.TimeoutExpired:
                raise TooSlowError(f"stopped after {limit_seconds} s") from None
            finally:
                # Ranks or compilers that outlived it would slow the next contender.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise ContenderError(
            f"`{shlex.join(command)}` exited with status {process.returncode}:\n{errors}"
        )
    return output
