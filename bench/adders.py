"""Times a round's transfers behind limited links, as the workers grow. It needs root."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from contenders import BENCH, BINARY, MNIST
from remote import Cluster, run_ddp
from testbed import Link, Network, network

MEDIUM = BENCH / "workloads/medium.toml"
# The parameters of `medium` and of `distant`, as float32.
MEDIUM_BYTES, DISTANT_BYTES = 4 * 535_818, 4 * 1_333_770
WARM_UP_ROUNDS, ROUNDS, STRETCHES = 6, 8, 3
DDP_STEPS_PER_EPOCH, FAULT_ROUNDS = 5, 2


@dataclass(frozen=True)
class Round:
    seconds: float
    transfer_seconds: float
    sent_bytes: float
    received_bytes: float
    adders: int


def lockstep(link: Link, job: list[str], workers: int, round_steps: int) -> Round:
    """The medians of a few stretches of rounds. The bytes are those on the coordinator's link."""
    with tempfile.TemporaryDirectory() as state, network([link] * (1 + workers)) as hosts:
        job = [*job, "--spread", "all", "--min-workers", str(workers)]
        cluster, own = Cluster(hosts, BINARY, Path(state), job), hosts.hosts[0]
        for index, host in enumerate(hosts.hosts[1:]):
            # Without a cache it fetches only its own shards, so no fetch shares the links later.
            cluster.add_worker(host, f"worker-{index}", flags=("--cache-mib", "0"))
        marks, transfers = [], []
        for stretch in range(STRETCHES + 1):
            step = (WARM_UP_ROUNDS + stretch * ROUNDS) * round_steps
            status = cluster.until_step(step)
            marks.append(
                (status["jobs"][0]["step"], time.monotonic(), own.sent_bytes, own.received_bytes)
            )
            transfers.append(status["jobs"][0]["step_seconds"]["transfer"] * round_steps)
    steps, *totals = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    seconds, sent, received = (total * round_steps / steps for total in totals)
    adders = sum(worker["is_adder"] for worker in status["workers"])
    return Round(seconds, median(transfers[1:]), sent, received, adders)


def ddp(link: Link, ranks: int, form: str) -> float:
    """The median seconds of a step of `medium`."""
    script = [sys.executable, str(BENCH / "peer_ddp_rank.py"), str(MEDIUM), str(MNIST)]
    with network([link] * ranks) as hosts:
        epochs = run_ddp(hosts, [script + form.split()] * ranks)
    return float(median(epoch["train_seconds"] for epoch in epochs[1:]) / DDP_STEPS_PER_EPOCH)


def adder_stalls(link: Link) -> None:
    """The longest time without a step, in the epoch in which one of four adders fails."""
    print(f"\nStalls of `medium` on 4 adders at {link}, the worst of {FAULT_ROUNDS}:\n")
    faults: dict[str, Callable[[Network, subprocess.Popen[str]], object]] = {
        "no fault": lambda hosts, adder: None,
        "killed": lambda hosts, adder: adder.kill(),
        "frozen": lambda hosts, adder: adder.send_signal(signal.SIGSTOP),
        "cut off from one peer, one way": lambda hosts, adder: hosts.cuts.add(
            (hosts.hosts[1].address, hosts.hosts[2].address)
        ),
    }

    def stall(fault: Callable[[Network, "subprocess.Popen[str]"], object]) -> float:
        job = [str(MEDIUM), "--set", "epochs=2", "--set", "batch_size=1000", "--spread", "all"]
        with tempfile.TemporaryDirectory() as state, network([link] * 5) as hosts:
            cluster = Cluster(hosts, BINARY, Path(state), [*job, "--min-workers", "4"])
            workers = [cluster.add_worker(host, host.address) for host in hosts.hosts[1:]]
            status = cluster.until(lambda now: now["jobs"][0]["step"] > 70)
            if not all(worker["is_adder"] for worker in status["workers"]):
                sys.exit("error: not every worker has become an adder")
            fault(hosts, workers[0])
            url = f"http://127.0.0.1:7421/jobs/{cluster.finish()[0]['id']}/epochs"
            curl = hosts.start(hosts.hosts[0], ["curl", "-sS", url], {}, stdout=subprocess.PIPE)
            return float(json.loads(curl.communicate()[0])[-1]["longest_stall_seconds"])

    for name, fault in faults.items():
        print(f"| {name} | {max(stall(fault) for _ in range(FAULT_ROUNDS)):.3f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[2, 4, 8, 16])
    parser.add_argument("--megabits", type=float, default=50)
    parser.add_argument("--no-ddp", action="store_true")
    parser.add_argument("--faults", action="store_true", help="only measure an adder's faults")
    options = parser.parse_args()
    if options.faults:
        return adder_stalls(Link(1000, 1))

    link = Link(options.megabits, 1)
    ideal = 2 * MEDIUM_BYTES * 8e-6 / link.megabits
    print(f"`medium` with 16 shards at {link}, where 2M / rate is {ideal:.3f} s\n")
    print("| Workers | Adders | Transfers, s | Times 2M / rate | Models out | Models in | ", end="")
    print("Whole step, s | DDP | DDP, 16 bits |\n" + "| --- " * 9 + "|")
    for workers in options.workers:
        found = lockstep(link, [str(MEDIUM), "--set", "shards=16"], workers, 1)
        cells = [found.transfer_seconds, found.transfer_seconds / ideal]
        cells += [
            found.sent_bytes / MEDIUM_BYTES,
            found.received_bytes / MEDIUM_BYTES,
            found.seconds,
        ]
        cells += (
            []
            if options.no_ddp
            else [ddp(link, workers, form) for form in ("", "bfloat16 half-gradients")]
        )
        row = " | ".join(f"{cell:.3f}" for cell in cells)
        print(f"| {workers} | {found.adders} | {row} |", flush=True)

    link = Link(1000, 1)
    found = lockstep(link, ["distant"], 2, 60)
    ideal = 2 * DISTANT_BYTES * 8e-6 / link.megabits
    print(f"\n`distant` on 2 workers at {link}, where 2M / rate is {ideal:.3f} s: ", end="")
    print(f"{found.transfer_seconds:.3f} s of transfers in a round of {found.seconds:.3f} s")


if __name__ == "__main__":
    main()
