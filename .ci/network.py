"""Slows and cuts the links of a cluster in network namespaces, both ways and each way.

Usage: network.py LOCKSTEP. It needs root.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "bench"))
from remote import Cluster
from testbed import Link, network

BINARY = Path(sys.argv[1]).resolve()
JOBS = [
    "quick --set hidden=[16] --set epochs=12",
    "distant --set hidden=[64] --set sync_every=10 --set epochs=50",
]


def state_of(name, status):
    return {worker["name"]: worker["state"] for worker in status["workers"]}.get(name)


def disturbed(job, state):
    with network([Link(1000, 1)] * 3) as hosts:
        cluster = Cluster(hosts, BINARY, state, [*job, "--spread", "all"])
        coordinator, first, second = (host.address for host in hosts.hosts)
        for name, host in zip("ab", hosts.hosts[1:], strict=True):
            cluster.add_worker(host, name)

        def until(what, holds):
            print("---", what, flush=True)
            status = cluster.until(lambda now: holds(now) or now["jobs"][0]["state"] == "done")
            assert status["jobs"][0]["state"] != "done", f"the job ended before {what}"
            return status["jobs"][0]["step"]

        for name, cuts in [
            ("a", {(coordinator, first), (first, coordinator)}),
            ("b", {(coordinator, second)}),
            ("a", {(first, coordinator)}),
        ]:
            until("both work", lambda now: {state_of(each, now) for each in "ab"} == {"working"})
            hosts.cuts = cuts
            step = until(f"{name} is lost", lambda now, name=name: state_of(name, now) == "lost")
            until("it goes on", lambda now, step=step: now["jobs"][0]["step"] > step + 20)
            hosts.cuts = set()
        return cluster.finish()[0]["fingerprint"]


def states_sent_for_each_epoch(state):
    """By a lone worker, once its link takes longer for the state than the second between two."""
    with network([Link(1000, 1)] * 2) as hosts:
        cluster, worker = Cluster(hosts, BINARY, state, ["accurate"]), hosts.hosts[1]
        cluster.add_worker(worker, "a")
        cluster.until(lambda now: now["jobs"][0]["step"] > 0)
        worker.link = Link(100, 20)
        first = cluster.until(lambda now: True)["jobs"][0]["epoch"]
        before = worker.sent_bytes
        cluster.until(lambda now: now["jobs"][0]["epoch"] >= first + 3)
        return (worker.sent_bytes - before) / 16e6 / 3


with tempfile.TemporaryDirectory() as folder:
    states = states_sent_for_each_epoch(Path(folder))
    assert states < 4, f"a lease sent {states:.1f} states for each epoch"

for job in map(str.split, JOBS):
    with tempfile.TemporaryDirectory() as folder:
        found = disturbed(job, Path(folder) / "state")
        alone = subprocess.check_output([BINARY, "train", *job, "--json", "--out", f"{folder}/out"])
    assert found == json.loads(alone.splitlines()[-1])["fingerprint"], job
print("network: passed")
