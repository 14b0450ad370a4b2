"""Reads a workload: a Lockstep recipe, limited to the keys that every peer implements."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    hidden: list[int]
    optimizer: str
    learning_rate: float
    batch_size: int
    epochs: int
    activation: str = "relu"
    pixel_range: tuple[float, float] = (0, 1)


def read_workload(path: Path) -> Workload:
    """Refuses any other key or optimizer: the peers would train something else than Lockstep."""
    workload = Workload(**tomllib.loads(path.read_text()))
    if workload.optimizer not in ("sgd", "adam"):
        raise ValueError(f"{path}: the peers implement sgd and adam, not {workload.optimizer}")
    if workload.activation not in ("relu", "sigmoid"):
        raise ValueError(f"{path}: the peers implement relu and sigmoid, not {workload.activation}")
    return workload
