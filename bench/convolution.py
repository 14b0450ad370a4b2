"""Times convolutional networks beside PyTorch and JAX on two cores (Linux only)."""

import argparse
import math
import os
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from contenders import (
    BENCH,
    BINARY,
    CONVOLUTION_PEERS,
    DEFAULTS,
    MNIST,
    Contender,
    ContenderError,
    TooSlowError,
    measure,
)
from report import describe_setup, table
from subset import subset
from workload import read_workload

WORKLOADS = ["tiny", "vgg", "deep", "lenet", "strided", "colour-64", "common-order"]
# These train on CIFAR-10, enlarged so many times. All others train on MNIST.
CIFAR_ZOOM = {"deep": 1, "colour-64": 2, "common-order": 1}

# The seconds of an epoch, by contender and then by workload. Past the time limit they are infinite.
Seconds = dict[Contender, dict[str, float]]


def main() -> None:
    options = _parse_options()
    setup = describe_setup()  # First, so that a missing library shows before the long runs.
    seconds: Seconds = defaultdict(dict)
    for name in options.workloads:
        for contender, median_seconds in _time_workload(name, options).items():
            seconds[contender][name] = median_seconds
    print(_table(seconds, options.workloads))
    print(
        f"\nAn epoch is the whole batches in {options.samples} samples, and a test on a sixth as "
        f"many. Median of the epochs after the first, then of {options.rounds} round(s). A dash "
        f"is a run that was stopped after {options.limit:g} s, and is in no ratio. {setup}"
    )


def _time_workload(name: str, options: argparse.Namespace) -> dict[Contender, float]:
    recipe, source = _recipe(name), options.cifar if name in CIFAR_ZOOM else MNIST
    batch_size, zoom = read_workload(recipe).batch_size, CIFAR_ZOOM.get(name, 1)
    contenders = [] if options.no_lockstep else [DEFAULTS]
    contenders += [CONVOLUTION_PEERS[form] for form in options.peers]
    runs: dict[Contender, list[float]] = defaultdict(list)
    with subset(source, options.samples, batch_size, zoom) as data:
        # Interleaved rounds spread a machine's drift over all the contenders.
        for index, contender in product(range(options.rounds), contenders):
            if runs[contender] == [math.inf]:
                continue
            label = f"{name}, round {index + 1}, {contender.name}"
            limit = None if contender == DEFAULTS else options.limit
            try:
                result = measure(contender, recipe, data, options.binary, limit)
                runs[contender].append(result.epoch_seconds)
                outcome = f"{result.epoch_seconds:.3f} s, {result.accuracy:.2%}"
            except TooSlowError as error:
                runs[contender] = runs[contender] or [math.inf]
                outcome = str(error)
            except ContenderError as error:
                sys.exit(f"error: {label}: {error}")
            print(f"{label}: {outcome}", file=sys.stderr)
    return {contender: median(rounds) for contender, rounds in runs.items()}


def _table(seconds: Seconds, workloads: list[str]) -> str:
    def row(title: str, values: list[float], digits: int) -> list[str]:
        return [title, *(f"{each:.{digits}f}" if each < math.inf else "-" for each in values)]

    rows = [row(who.name, [own[name] for name in workloads], 3) for who, own in seconds.items()]
    peers = [contender for contender in seconds if contender != DEFAULTS]
    float32 = [peer for peer in peers if peer.is_float32]
    for against, rivals in (("float32 peer", float32), ("peer of all", peers)):
        if rivals and DEFAULTS in seconds:
            ratios = [
                min(seconds[rival][name] for rival in rivals) / seconds[DEFAULTS][name]
                for name in workloads
            ]
            rows.append(row(f"Times as fast as the fastest {against}", ratios, 2))
    return table("Seconds per epoch on two cores", ["Contender", *workloads], rows)


def _recipe(name: str) -> Path:
    return BENCH / "workloads" / f"{name}.toml"


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, forms = parser.add_argument, list(CONVOLUTION_PEERS)
    names = sorted(path.stem for path in (BENCH / "workloads").glob("*.toml"))
    add("--workloads", nargs="+", choices=names, default=WORKLOADS)
    add("--peers", nargs="*", choices=forms, default=forms, help="their forms; all by default")
    add("--no-lockstep", action="store_true", help="time only the peers")
    add("--samples", type=int, default=3072, help="training samples in an epoch")
    add("--rounds", type=int, default=1, help="how many times to run each contender")
    add("--limit", type=float, default=300, help="seconds for a peer's run, with its compiling")
    add("--cifar", type=Path, help="a folder from `lockstep data convert cifar-10 --to idx`")
    add("--binary", type=Path, default=BINARY, help="Lockstep")
    options = parser.parse_args()
    options.binary = options.binary.resolve()
    least = max(6, *(read_workload(_recipe(name)).batch_size for name in options.workloads))
    if options.samples < least:
        parser.error(f"--samples must be at least {least}, for a whole batch and a test")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.cifar and (need := [name for name in options.workloads if name in CIFAR_ZOOM]):
        parser.error(f"--cifar is needed for {', '.join(need)}")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")
    if not options.no_lockstep and not options.binary.is_file():
        parser.error(f"{options.binary} is missing: run `cargo build --release` or pass --binary")
    return options


if __name__ == "__main__":
    main()
