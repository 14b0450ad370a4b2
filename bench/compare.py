"""Times Lockstep beside PyTorch, PyTorch DDP, JAX and NumPy on the same cores (Linux only)."""

import argparse
import os
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from contenders import BENCH, BINARY, CONTENDERS, MNIST, Contender, ContenderError, Result, measure
from report import Results, describe_setup, tables

WORKLOADS = ["softmax", "small", "medium", "wide"]
# Where zeros help less. `fashion` is `medium` on Fashion-MNIST.
ONE_CORE_WORKLOADS = ["fashion", "online", "dense"]


def main() -> None:
    options = _parse_options()
    setup = describe_setup()  # First, so that a missing library shows before the long runs.
    contenders = [contender for contender in CONTENDERS if contender.cores in options.cores]
    runs: dict[tuple[Contender, str], list[Result]] = defaultdict(list)
    # Interleaved rounds spread a machine's drift over all the contenders.
    for index, name, contender in product(range(options.rounds), options.workloads, contenders):
        label = f"round {index + 1}, {name}, {contender.name}, {contender.cores}-core"
        stem, data = ("medium", options.fashion) if name == "fashion" else (name, MNIST)
        recipe = BENCH / "workloads" / f"{stem}.toml"
        try:
            result = measure(contender, recipe, data, options.binary)
        except ContenderError as error:
            sys.exit(f"error: {label}: {error}")
        print(f"{label}: {result.epoch_seconds:.3f} s, {result.accuracy:.2%}", file=sys.stderr)
        runs[contender, name].append(result)

    results: Results = defaultdict(dict)
    for (contender, name), rounds in runs.items():
        results[contender][name] = Result(
            median(run.epoch_seconds for run in rounds), median(run.accuracy for run in rounds)
        )
    print(tables(results, options.workloads))
    print(f"\nMedian of the epochs after the first, then of {options.rounds} round(s). {setup}")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS + ONE_CORE_WORKLOADS, default=WORKLOADS)
    add("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its IDX files")
    add("--cores", nargs="+", type=int, choices=[1, 2], default=[1, 2], help="core counts")
    add("--rounds", type=int, default=1, help="how many times to run each contender")
    add("--binary", type=Path, default=BINARY, help="Lockstep")
    options = parser.parse_args()
    options.binary = options.binary.resolve()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.cores != [1] and set(options.workloads) & set(ONE_CORE_WORKLOADS):
        parser.error(f"{', '.join(ONE_CORE_WORKLOADS)} need --cores 1")
    if max(options.cores) > len(os.sched_getaffinity(0)):
        parser.error("only one core is available: pass --cores 1")
    if not options.binary.is_file():
        parser.error(f"{options.binary} is missing: run `cargo build --release` or pass --binary")
    return options


if __name__ == "__main__":
    main()
