"""Times `lockstep train` on features and shapes that the kernels were not tuned for."""

import json
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
from contenders import BENCH, BINARY
from idx import write_split

# Each changes `medium` by these settings. Those with a size get made-up data without zeros.
CASES: list[tuple[str, tuple[int, int, int, int] | None]] = [
    ("", None),
    ("optimizer=sgd", None),
    ("optimizer=sgd momentum=0.9", None),
    ("optimizer=adamw weight_decay=0.05", None),
    ("activation=tanh", None),
    ("dropout=0.2", None),
    ("rotation=10 scale=0.1 shift=1", None),
    ("elastic_alpha=30", None),
    ("hidden=[333,77]", None),
    ("hidden=[17]", None),
    ("hidden=[99,99,99,99,99,99,99,99]", None),
    ("hidden=[100] batch_size=7", None),
    ("hidden=[100] batch_size=32", None),
    ("batch_size=60000", None),
    ("shards=256", None),
    ("shards=1", None),
    ("", (32, 32, 3, 10)),
    ("", (28, 28, 1, 62)),
]
SAMPLES = 60_000


def write_noise(folder: Path, height: int, width: int, channels: int, classes: int) -> None:
    rng = np.random.default_rng(0)
    for split, count in (("train", SAMPLES), ("t10k", SAMPLES // 6)):
        images = rng.integers(1, 256, (count, height, width, channels), np.uint8)
        write_split(folder, split, images, images[:, 0, 0, 0] % classes)


def main() -> None:
    print("| Change to `medium` | Seconds per epoch | Dense GFLOP/s |\n| --- | --- | --- |")
    for settings, size in CASES:
        with tempfile.TemporaryDirectory() as folder:
            command = [str(BINARY), "train", str(BENCH / "workloads" / "medium.toml"), "--json"]
            command += ["--workers", "1", "--threads", "1", "--out", folder]
            command += [f"--set={setting}" for setting in settings.split()]
            if size:
                write_noise(Path(folder), *size)
                command += ["--data", folder]
            process = subprocess.run(command, capture_output=True, text=True, check=True)
        epochs = process.stdout.splitlines()[1:-1]
        seconds = median(json.loads(line)["train_seconds"] for line in epochs)
        # What a dense library would have to compute: the first layer passes no deltas back.
        widths = process.stderr.split("): ")[1].split()[0].split("-")
        weights = [int(inputs) * int(outputs) for inputs, outputs in pairwise(widths)]
        flops = 2 * SAMPLES * (3 * sum(weights) - weights[0])
        name = (
            "{} x {} x {} noise, {} classes".format(*size)
            if size
            else f"`{settings}`"
            if settings
            else "none"
        )
        print(f"| {name} | {seconds:.3f} | {flops / seconds / 1e9:.0f} |", flush=True)


if __name__ == "__main__":
    main()
