"""Reads a workload: a Lockstep recipe, limited to the keys that every peer implements."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    optimizer: str
    learning_rate: float
    batch_size: int
    epochs: int
    hidden: list[int] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    activation: str = "relu"
    pixel_range: tuple[float, float] = (0, 1)

    @property
    def layer_texts(self) -> list[str]:
        """`layers`, or the layers that `hidden` is short for."""
        dense = [text for units in self.hidden for text in (f"dense({units})", self.activation)]
        return self.layers or dense


def read_workload(path: Path) -> Workload:
    """Refuses any other key or optimizer: the peers would train something else than Lockstep."""
    keys = tomllib.loads(path.read_text())
    if ("hidden" in keys) == ("layers" in keys):
        raise ValueError(f"{path}: a workload has either hidden or layers")
    workload = Workload(**keys)
    if workload.optimizer not in ("sgd", "adam"):
        raise ValueError(f"{path}: the peers implement sgd and adam, not {workload.optimizer}")
    if workload.activation not in ("relu", "sigmoid"):
        raise ValueError(f"{path}: the peers implement relu and sigmoid, not {workload.activation}")
    return workload
