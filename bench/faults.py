"""Measures the stalls that faults cause `medium` under `--spread all`, and memory (Linux)."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from contenders import BENCH, BINARY

ROUNDS = 5
ADDRESSES = {
    "LOCKSTEP_LISTEN": "127.0.0.1:17420",
    "LOCKSTEP_COORDINATOR": "127.0.0.1:17420",
    "LOCKSTEP_HTTP": "127.0.0.1:17421",
}

Process = subprocess.Popen[bytes]


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.log = folder / "log"
        self.environment = os.environ | ADDRESSES | {"LOCKSTEP_STATE": str(folder / "state")}
        self.processes: list[Process] = []

    def start(self, *words: str) -> Process:
        with self.log.open("ab") as log:
            self.processes.append(Process([BINARY, *words], env=self.environment, stderr=log))
        return self.processes[-1]

    def coordinator(self) -> Process:
        recipe = str(BENCH / "workloads" / "medium.toml")
        return self.start("coordinator", recipe, "--set", "epochs=10000", "--spread", "all")

    def worker(self) -> Process:
        return self.start("worker", "--threads", "1")

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()

    def job(self) -> Any:
        return self.status()["jobs"][0]

    def status(self) -> Any:
        command = [str(BINARY), "status", "--json"]
        for _ in range(1000):
            if answer := subprocess.run(command, env=self.environment, capture_output=True).stdout:
                return json.loads(answer)
            time.sleep(0.01)
        raise RuntimeError(f"the coordinator does not answer:\n{self.log.read_text()}")

    def stall(self, fault: Callable[[], object]) -> float:
        """The coordinator's longest gap between two updates, in the three epochs from now."""

        def stalls() -> list[float]:
            return [float(text) for text in re.findall(r"stall (\S+) s", self.log.read_text())]

        before = len(stalls())
        fault()
        while len(stalls()) < before + 3:
            if self.processes[0].poll() is not None:
                raise RuntimeError(f"the coordinator has ended:\n{self.log.read_text()}")
            time.sleep(0.05)
        return max(stalls()[before:])


def peak_megabytes(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/status").read_text().split()
    return int(fields[fields.index("VmHWM:") + 1]) * 1024 / 1e6


def one_round(cluster: Cluster) -> dict[str, float]:
    coordinator, first, second = cluster.coordinator(), cluster.worker(), cluster.worker()
    cluster.stall(lambda: None)
    figures = {"Stall without a fault (s)": cluster.stall(lambda: None)}
    figures["Stall when a worker joins (s)"] = cluster.stall(cluster.worker)
    third = cluster.processes[-1]
    figures["Stall when one freezes (s)"] = cluster.stall(lambda: third.send_signal(signal.SIGSTOP))
    figures["Stall when it returns (s)"] = cluster.stall(lambda: third.send_signal(signal.SIGCONT))
    figures["Stall when one is killed (s)"] = cluster.stall(third.kill)

    def terminate() -> None:
        start = time.perf_counter()
        second.terminate()
        if second.wait():
            raise RuntimeError("a worker failed to hand over")
        figures["From SIGTERM to its exit (s)"] = time.perf_counter() - start

    figures["Stall when one gets SIGTERM (s)"] = cluster.stall(terminate)
    figures["Peak memory of a worker (MB)"] = peak_megabytes(first)
    figures["Peak memory of the coordinator (MB)"] = peak_megabytes(coordinator)

    before = cluster.job()
    first.kill()  # So that the restart's first status shows where it resumed.
    coordinator.kill()
    coordinator.wait()
    cluster.coordinator()
    lost = (before["step"] - cluster.job()["step"]) * sum(before["step_seconds"].values())
    figures["Work lost with the coordinator (s)"] = lost
    return figures


def main() -> None:
    results: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            cluster = Cluster(Path(folder))
            try:
                for name, figure in one_round(cluster).items():
                    results[name].append(figure)
            finally:
                cluster.kill()
    print(f"| | Median of {ROUNDS} | Worst |\n| --- | --- | --- |")
    for name, figures in results.items():
        print(f"| {name} | {median(figures):.3g} | {max(figures):.3g} |")


if __name__ == "__main__":
    main()
