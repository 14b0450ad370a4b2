"""Lets many real workers share each step of one job over gRPC, and measures the coordinator."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import BENCH, BINARY

STEPS = 60


def cpu_seconds(process: int) -> float:
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def train(workers: int, flags: str) -> tuple[str, float, float, int]:
    """The fingerprint, and the coordinator's wall and processor time per step and peak MB."""
    command = [str(BINARY), "train", str(BENCH / "workloads/medium.toml"), "--json", *flags.split()]
    for setting in ["shards=64", "batch_size=4000", f"steps={STEPS}"]:
        command += ["--set", setting]
    marks, peak_kb = [], 0
    with tempfile.TemporaryDirectory() as out:
        command += ["--workers", str(workers), "--threads", "1", "--out", out]
        # `train` is the coordinator's process, and the workers are its children.
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for event in map(json.loads, process.stdout or []):
                if event["event"] == "epoch":
                    marks.append((event["step"], time.monotonic(), cpu_seconds(process.pid)))
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak_kb = max([peak_kb, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
    if process.returncode:
        sys.exit(f"error: {workers} workers failed")
    steps, wall, cpu = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return event["fingerprint"], wall / steps, cpu / steps, peak_kb // 1000


def main() -> None:
    alone = train(1, "")[0]
    print("| Workers | Step, ms | Coordinator's processor time, ms | Its peak memory, MB |")
    print("| --- " * 4 + "|")
    for workers in [4, 16, 64]:
        fingerprint, wall, cpu, megabytes = train(workers, "--spread all --transport grpc")
        if fingerprint != alone:
            sys.exit(f"error: {workers} workers gave {fingerprint}, and one gave {alone}")
        print(f"| {workers} | {1000 * wall:.0f} | {1000 * cpu:.0f} | {megabytes} |")


if __name__ == "__main__":
    main()
