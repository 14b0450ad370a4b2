"""A cluster on a test bed: the coordinator on the first host, and workers on the others."""

import csv
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from contenders import PEER_MALLOC, PEER_THREAD_VARIABLES
from testbed import INTERFACE, Host, Network

PATIENCE_SECONDS = 1800


class Cluster:
    def __init__(self, network: Network, binary: Path, state: Path, job: list[str]) -> None:
        self.network, self.binary, self.state = network, str(binary), state
        token = [self.binary, "token", "--create", "--state", str(state)]
        address = f"{network.hosts[0].address}:7420"
        self.variables = {
            "LOCKSTEP_TOKEN": subprocess.check_output(token, text=True).strip(),
            "LOCKSTEP_COORDINATOR": address,
            "LOCKSTEP_LISTEN": address,
            "LOCKSTEP_STATE": str(state),
            "LOCKSTEP_PUBLISH_TOKEN": str(state / "token"),
            # The hosts have one file system, so they would else share memory.
            "LOCKSTEP_TRANSPORT": "grpc",
            "LOCKSTEP_LOG": "error",
        }
        self.coordinator = self._start_coordinator(job)

    def crash_and_restart(self, job: list[str]) -> None:
        self.coordinator.kill()
        self.coordinator.wait()
        self.coordinator = self._start_coordinator(job)

    def _start_coordinator(self, job: list[str]) -> "subprocess.Popen[str]":
        command = [self.binary, "coordinator", *job]
        return self.network.start(self.network.hosts[0], command, self.variables)

    def add_worker(
        self, host: Host, name: str, prefix: tuple[str, ...] = (), flags: tuple[str, ...] = ()
    ) -> "subprocess.Popen[str]":
        command = [*prefix, self.binary, "worker", "--threads", "1", "--name", name, *flags]
        return self.network.start(host, command, self.variables)

    def until(self, holds: Callable[[Any], bool], every: float = 0.1) -> Any:
        """Returns the first status of which this holds."""
        command = ["ip", "netns", "exec", self.network.hosts[0].namespace, self.binary]
        command += ["status", "--json"]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and self.coordinator.poll() is None:
            answer = subprocess.run(
                command, env=self.variables | {"PATH": os.environ["PATH"]}, capture_output=True
            )
            if answer.returncode == 0 and holds(status := json.loads(answer.stdout)):
                return status
            time.sleep(every)
        raise RuntimeError("the coordinator has ended, or the wait was in vain")

    def until_step(self, step: int) -> Any:
        """Returns the status soon after the job has moved on, once it has got this far."""
        reached = self.until(lambda now: now["jobs"][0]["step"] >= step, every=0.5)
        return self.until(
            lambda now: now["jobs"][0]["step"] > reached["jobs"][0]["step"], every=0.01
        )

    def finish(self) -> tuple[Any, list[float]]:
        """Waits for the job. Returns its status, and the seconds of each epoch."""
        [job] = self.until(lambda status: status["jobs"][0]["state"] == "done", every=1)["jobs"]
        with (self.state / "jobs" / job["id"] / "epochs.csv").open() as table:
            return job, [float(row["train_seconds"]) for row in csv.DictReader(table)]


def run_ddp(network: Network, commands: list[list[str]]) -> list[Any]:
    """Runs one rank on each host, and returns the lines of JSON that the first has printed."""
    variables = PEER_MALLOC | dict.fromkeys(PEER_THREAD_VARIABLES, "1")
    variables |= {"MASTER_ADDR": network.hosts[0].address, "MASTER_PORT": "7500"}
    variables |= {"WORLD_SIZE": str(len(commands)), "GLOO_SOCKET_IFNAME": INTERFACE}
    ranks = [
        network.start(host, command, variables | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank, (host, command) in enumerate(zip(network.hosts, commands, strict=True))
    ]
    return [json.loads(line) for line in ranks[0].communicate()[0].splitlines()]
