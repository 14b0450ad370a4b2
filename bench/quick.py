"""Times `lockstep train` from command to exit, beside PyTorch on the same recipe."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

from contenders import BENCH, BINARY, MNIST, PEER_MALLOC

ROUNDS = 3


def run(command: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """Returns the seconds and the final accuracy."""
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | environment)
    return time.perf_counter() - start, json.loads(output.splitlines()[-1])["test_accuracy"]


def main() -> None:
    peer = [sys.executable, str(BENCH / "peer_recipe.py"), str(BENCH.parent / "recipes/quick.toml")]
    runs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as out:
            train = [str(BINARY), "train", "--json", "--fresh", "--out", out]
            runs["Lockstep"].append(run(train, {}))
            runs["One step"].append(run([*train, "--set", "steps=1"], {}))
        runs["PyTorch"].append(run([*peer, str(MNIST)], PEER_MALLOC))
        runs["PyTorch, bfloat16"].append(run([*peer, str(MNIST), "bfloat16"], PEER_MALLOC))
    for name, rounds in runs.items():
        seconds, accuracy = map(median, zip(*rounds, strict=True))
        print(f"{name}: {seconds:.2f} s, {accuracy:.2%}")


if __name__ == "__main__":
    main()
