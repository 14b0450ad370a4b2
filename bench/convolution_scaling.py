"""Times two workers of one thread against one, beside PyTorch DDP. The links need root."""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

from contenders import BENCH, BINARY, DDP, MNIST, ONE_WORKER, TWO_WORKERS, Contender, measure
from links import LINKS, ddp_over_links, lockstep_over_links
from report import describe_setup, table
from subset import subset
from workload import read_workload

LINK = LINKS["fast"]
PLACES = {"host": "One host", "links": str(LINK)}
LIBRARIES = {"lockstep": "Lockstep", "ddp": "PyTorch DDP"}
# Otherwise the coordinator would spend a part of so short a job on finding the best team.
SPREAD = ("--spread", "all")


def alone(library: str, recipe: Path, data: Path, binary: Path) -> float:
    """The seconds of an epoch on one core. It uses no link, since one would flatter the ratio."""
    contender = ONE_WORKER if library == "lockstep" else Contender("PyTorch", 1, "peer_torch.py")
    return measure(contender, recipe, data, binary).epoch_seconds


def as_pair(library: str, place: str, recipe: Path, data: Path, binary: Path) -> float:
    """The seconds of an epoch on two workers or ranks, which share every step."""
    if place == "host":
        spread = replace(TWO_WORKERS, flags=" ".join([TWO_WORKERS.flags, *SPREAD]))
        return measure(spread if library == "lockstep" else DDP, recipe, data, binary).epoch_seconds
    if library == "lockstep":
        job = [str(recipe), "--data", str(data), *SPREAD]
        seconds, _ = lockstep_over_links(LINK, job, 2, binary)
    else:
        arguments, epochs = [str(recipe), str(data), "whole-epochs"], read_workload(recipe).epochs
        seconds, _ = ddp_over_links(LINK, "peer_ddp_rank.py", arguments, epochs)
    # The first epoch pays for starting.
    return median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", default="vgg", help="one that trains on MNIST")
    add("--places", nargs="+", choices=PLACES, default=list(PLACES))
    add("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    add("--samples", type=int, default=3072, help="training samples in an epoch")
    add("--rounds", type=int, default=1, help="how many times to run each contender")
    add("--binary", type=Path, default=BINARY, help="Lockstep")
    options = parser.parse_args()
    setup, recipe = describe_setup(), BENCH / "workloads" / f"{options.workload}.toml"
    batch_size, binary = read_workload(recipe).batch_size, options.binary.resolve()
    if options.samples < batch_size or options.rounds < 1:
        parser.error(f"it needs at least one round, and at least {batch_size} samples")

    runs: dict[tuple[str, str], list[tuple[float, float, float]]] = defaultdict(list)
    with subset(MNIST, options.samples, batch_size) as data:
        for _, library in product(range(options.rounds), options.libraries):
            # Each ratio is taken within a round, so that a machine's drift cancels out.
            one = alone(library, recipe, data, binary)
            for place in options.places:
                two = as_pair(library, place, recipe, data, binary)
                print(f"{library}, {place}: {one:.3f} s and {two:.3f} s", file=sys.stderr)
                runs[LIBRARIES[library], PLACES[place]].append((one, two, one / two))
    rows = [
        [*names, *(f"{median(column):.2f}" for column in zip(*rounds, strict=True))]
        for names, rounds in runs.items()
    ]
    header = ["Contender", "Where", "1 worker, s", "2 workers, s", "Times as fast"]
    print(table(f"An epoch of {options.workload} on up to {options.samples} samples", header, rows))
    print(f"\nMedian of the epochs after the first, then of {options.rounds} round(s). {setup}")


if __name__ == "__main__":
    main()
