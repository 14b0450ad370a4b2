"""Measures how a sweep scales, how soon `status` answers, and what watching costs (Linux).

Usage: jobs.py sweep|status|watching
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

from contenders import BENCH, BINARY
from faults import ADDRESSES, Cluster

SMALL = str(BENCH / "workloads" / "small.toml")
GRID = ["--sweep", "learning_rate=0.05,0.1,0.2,0.4", "--sweep", "weight_decay=0.0001,0.001"]
CORES = sorted(os.sched_getaffinity(0))[:2]


def sweep_seconds(workers: int, cores: int, epochs: int) -> float:
    """From the command to its exit."""
    with tempfile.TemporaryDirectory() as out:
        flags = f"--set epochs={epochs} --workers {workers} --threads 1 --out {out}".split()
        start = time.perf_counter()
        subprocess.run(
            [BINARY, "train", SMALL, *GRID, *flags],
            check=True,
            capture_output=True,
            preexec_fn=lambda: os.sched_setaffinity(0, CORES[:cores]),
        )
        return time.perf_counter() - start


def sweep() -> None:
    clusters = [(2, 2), (1, 1), (1, 2)]
    print("| Epochs | 2 workers on 2 cores | 1 worker on 1 core | 1 worker on 2 cores |")
    for epochs, count in [(5, 11), (20, 3)]:
        rounds = [[sweep_seconds(*cluster, epochs) for cluster in clusters] for _ in range(count)]
        two, *ones = map(median, zip(*rounds, strict=True))
        ratios = (median(each[place] / each[0] for each in rounds) for place in (1, 2))
        pairs = zip(ones, ratios, strict=True)
        others = " | ".join(f"{one:.2f} s ({ratio:.2f}x)" for one, ratio in pairs)
        print(f"| {epochs} | {two:.2f} s | {others} |")


@contextmanager
def busy_cluster() -> Iterator[Cluster]:
    """Two workers share each step of `medium`, which keeps the cores and the coordinator busy."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.coordinator(), cluster.worker(), cluster.worker()
            cluster.stall(lambda: None)
            yield cluster
        finally:
            cluster.kill()


def status() -> None:
    def run(*words: str) -> float:
        start = time.perf_counter()
        subprocess.run([BINARY, *words], env=cluster.environment, check=True, capture_output=True)
        return 1000 * (time.perf_counter() - start)

    def report(load: str) -> None:
        millis = [run("status") for _ in range(300)]
        high = quantiles(millis, n=100)[-1]
        print(f"| {load} | {median(millis):.1f} | {high:.1f} | {max(millis):.1f} |")

    print("| Milliseconds, with | Median | 99th percentile | Worst |")
    with busy_cluster() as cluster:
        report("one job on two workers")
        seeds = ",".join(map(str, range(256)))
        run("submit", SMALL, "--set", "epochs=10000", "--sweep", f"seed={seeds}")
        report("257 jobs, of which two run")


def get(path: str) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{ADDRESSES['LOCKSTEP_HTTP']}/{path}") as response:
        return bytes(response.read())


def watch(until: threading.Event) -> None:
    """Each second: what a newly opened dashboard asks for, and a scrape of the metrics."""
    while True:
        job = json.loads(get("status"))["jobs"][0]
        get(f"jobs/{job['id']}/epochs")
        get("metrics")
        if until.wait(1):
            return


def watching() -> None:
    def step() -> int:
        return int(json.loads(get("status"))["jobs"][0]["step"])

    def steps_per_second() -> float:
        before, start = step(), time.perf_counter()
        time.sleep(2)
        return (step() - before) / (time.perf_counter() - start)

    def watched() -> float:
        until = threading.Event()
        command = [str(BINARY), "status", "--watch"]
        with subprocess.Popen(command, env=cluster.environment, stdout=subprocess.DEVNULL) as shell:
            threading.Thread(target=watch, args=[until]).start()
            rate = steps_per_second()
            until.set()
            shell.kill()
        return rate

    with busy_cluster() as cluster:
        # Short turns, so that the machine's drift falls on both alike.
        costs = [100 * (1 - watched() / steps_per_second()) for _ in range(40)]
    low, middle, high = quantiles(costs)
    print(
        f"Watching costs {middle:.1f}% of the steps; half the turns lie in {low:.1f} to {high:.1f}%"
    )


if __name__ == "__main__":
    {"sweep": sweep, "status": status, "watching": watching}[sys.argv[1]]()
