"""Times one worker, two workers and PyTorch DDP behind slow links. It needs root and two cores."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from contenders import BENCH, BINARY, MNIST
from remote import Cluster, run_ddp
from testbed import Link, network

LINKS = {"fast": Link(1000, 1), "slow": Link(100, 20)}
# No link changes a result, so a whole job need not wait for one.
FREE = Link(1e6, 0)
BASELINE, DDP = "`accurate`, 1 worker", "PyTorch DDP, `accurate`, 2 ranks"
# Computing in bfloat16 pays only on a processor that has instructions for it.
DDP_FORMS = {
    DDP: (),
    f"{DDP}, 16-bit gradients": ("half-gradients",),
    f"{DDP}, bfloat16 with 16-bit gradients": ("bfloat16", "half-gradients"),
}
# The recipe and the number of workers.
CLUSTERS = {
    BASELINE: ("accurate", 1),
    "`accurate`, 2 workers": ("accurate", 2),
    "`distant`, 1 worker": ("distant", 1),
    "`distant`, 2 workers": ("distant", 2),
}


def on_core(index: int) -> tuple[str, ...]:
    return "taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[index])


def lockstep_over_links(
    link: Link, job: list[str], workers: int, binary: Path = BINARY
) -> tuple[list[float], float]:
    """The seconds of each epoch, and the accuracy. Each worker has a host and a core of its own."""
    with tempfile.TemporaryDirectory() as state, network([link] * (1 + workers)) as hosts:
        cluster = Cluster(hosts, binary, Path(state), [*job, "--min-workers", str(workers)])
        for index, host in enumerate(hosts.hosts[1:]):
            cluster.add_worker(host, f"worker-{index}", on_core(index))
        status, seconds = cluster.finish()
    return seconds, status["test_accuracy"]


def ddp_over_links(
    link: Link, script: str, arguments: list[str], epochs: int
) -> tuple[list[float], float]:
    """The same for two ranks that run this script."""
    command = [sys.executable, str(BENCH / script), *arguments]
    with network([link] * 2) as hosts:
        events = run_ddp(hosts, [[*on_core(rank), *command] for rank in range(2)])
    if len(events) != epochs:
        sys.exit(f"error: DDP reported {len(events)} epochs, not {epochs}")
    return [event["train_seconds"] for event in events], events[-1]["test_accuracy"]


def lockstep(link: Link, recipe: str, workers: int, epochs: int) -> tuple[list[float], float]:
    return lockstep_over_links(link, [recipe, "--set", f"epochs={epochs}"], workers)


def ddp(link: Link, epochs: int, *options: str) -> tuple[list[float], float]:
    arguments = [str(BENCH.parent / "recipes/accurate.toml"), str(MNIST), str(epochs), *options]
    return ddp_over_links(link, "peer_recipe.py", arguments, epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--ddp-epochs", type=int, default=2)
    parser.add_argument("--ddp-accuracy", action="store_true", help="only run DDP's whole job")
    parser.add_argument("--pairs", type=int, help="only alternate the baseline and `distant`")
    options = parser.parse_args()
    if options.ddp_accuracy:
        for name, form in DDP_FORMS.items():
            print(f"{name}: {ddp(FREE, 100, *form)[1]:.2%}")
        return

    for link in map(LINKS.__getitem__, options.links):
        if options.pairs:
            for _ in range(options.pairs):
                pair = [("accurate", 1), ("distant", 2)]
                one, two = (fmean(lockstep(link, *each, options.epochs)[0][1:]) for each in pair)
                print(f"{link}: {one:.2f} s and {two:.2f} s, {one / two:.2f} times", flush=True)
            continue
        runs = {
            name: lockstep(link, *cluster, options.epochs) for name, cluster in CLUSTERS.items()
        }
        runs |= {name: ddp(link, options.ddp_epochs, *form) for name, form in DDP_FORMS.items()}
        # The first epoch pays for starting.
        means = {name: fmean(seconds[1:]) for name, (seconds, _) in runs.items()}
        rivals = means[BASELINE], min(means[name] for name in DDP_FORMS), means[DDP]
        against = "Times 1 worker | Times DDP, any precision | Times DDP, float32"
        print(f"\n| {link} | Seconds per epoch | {against} | Epochs | Accuracy |")
        print("| --- " * 7 + "|")
        for name, (seconds, accuracy) in runs.items():
            ratios = " | ".join(f"{rival / means[name]:.2f}" for rival in rivals)
            print(
                f"| {name} | {means[name]:.2f} | {ratios} | {len(seconds)} | {accuracy:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
