"""Turns the results of a comparison into Markdown."""

import platform
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from contenders import (
    DDP,
    DDP_PEERS,
    DEFAULTS,
    ONE_CORE_PEERS,
    ONE_WORKER,
    SPREAD_ALL,
    TWO_CORE_PEERS,
    TWO_WORKERS,
    Contender,
    Result,
)

Results = dict[Contender, dict[str, Result]]  # By contender, then by workload.


def _float32(peers: list[Contender]) -> list[Contender]:
    return [peer for peer in peers if peer.is_float32]


# Each contender is held against the fastest of its rivals.
RATIOS = [
    (ONE_WORKER, "Fastest peer on 1 core, any precision", ONE_CORE_PEERS),
    (ONE_WORKER, "Fastest peer on 1 core, float32", _float32(ONE_CORE_PEERS)),
    (DEFAULTS, "Fastest peer on 2 cores, any precision", TWO_CORE_PEERS),
    (DEFAULTS, "Fastest peer on 2 cores, float32", _float32(TWO_CORE_PEERS)),
    (TWO_WORKERS, f"{DDP.name}, any precision", DDP_PEERS),
    (TWO_WORKERS, f"{DDP.name}, float32", [DDP]),
    (SPREAD_ALL, f"{DDP.name}, any precision", DDP_PEERS),
    (SPREAD_ALL, f"{DDP.name}, float32", [DDP]),
    (TWO_WORKERS, ONE_WORKER.name, [ONE_WORKER]),
]


def describe_setup() -> str:
    """Names the CPU and the libraries."""
    # Not every architecture has a model name.
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "jax", "optax", "numpy"))
    cpu = model[1] if model else platform.machine()
    return f"CPU: {cpu}. Python {platform.python_version()}, {libraries}."


def tables(results: Results, workloads: list[str]) -> str:
    """Tabulates the times, the accuracies and every ratio whose two sides were run."""

    def by_contender(title: str, cell: Callable[[Result], str]) -> str:
        rows = [
            [contender.name, str(contender.cores), *(cell(result[name]) for name in workloads)]
            for contender, result in results.items()
        ]
        return table(title, ["Contender", "Cores", *workloads], rows)

    def ratio(contender: Contender, rivals: list[Contender], workload: str) -> str:
        fastest = min(results[rival][workload].epoch_seconds for rival in rivals)
        return f"{fastest / results[contender][workload].epoch_seconds:.2f}"

    ratios = [
        [contender.name, against, *(ratio(contender, rivals, name) for name in workloads)]
        for contender, against, rivals in RATIOS
        if results.keys() >= {contender, *rivals}
    ]
    return "\n\n".join(
        [
            by_contender("Seconds per epoch", lambda result: f"{result.epoch_seconds:.3f}"),
            by_contender("Final test accuracy", lambda result: f"{result.accuracy:.2%}"),
            table("Times faster", ["Contender", "Against", *workloads], ratios),
        ]
    )


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([f"### {title}", "", *lines])
