"""Slows and cuts the links of a cluster in network namespaces, and makes its adders fail.

Usage: network.py LOCKSTEP. It needs root.
"""

import json
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parent.parent / "bench"))
from remote import Cluster
from testbed import Link, network

BINARY = Path(sys.argv[1]).resolve()
JOBS = [
    "quick --set hidden=[16] --set epochs=12",
    "distant --set hidden=[64] --set sync_every=10 --set epochs=50",
]
# Their models take far longer over a link than a round trip does, so that adders pay.
LARGE_JOBS = [
    "quick --set hidden=[400] --set steps=400",
    "quick --set hidden=[400] --set sync_every=3 --set steps=900",
]
CHAOS_JOB = "quick --set hidden=[400] --set sync_every=3 --set steps=6000"


def state_of(name, status):
    return {worker["name"]: worker["state"] for worker in status["workers"]}.get(name)


def adders(status):
    return {worker["name"] for worker in status["workers"] if worker["is_adder"]}


def step_when(cluster, what, holds):
    print("---", what, flush=True)
    status = cluster.until(lambda now: holds(now) or now["jobs"][0]["state"] == "done")
    assert status["jobs"][0]["state"] != "done", f"the job ended before {what}"
    return status["jobs"][0]["step"]


def with_workers_cut_off(job, state):
    with network([Link(1000, 1)] * 3) as hosts:
        cluster = Cluster(hosts, BINARY, state, [*job, "--spread", "all"])
        until = partial(step_when, cluster)
        coordinator, first, second = (host.address for host in hosts.hosts)
        for name, host in zip("ab", hosts.hosts[1:], strict=True):
            cluster.add_worker(host, name)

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


def start_adders(hosts, job, state):
    """Returns the cluster, each worker's host, and the processes of those that can be adders."""
    cluster = Cluster(hosts, BINARY, state, [*job, "--spread", "all"])
    own = dict(zip("abcde", hosts.hosts[1:], strict=True))
    workers = {name: cluster.add_worker(own[name], name) for name in "abcd"}
    # It dials the others, but they cannot dial it, as if it were behind NAT.
    cluster.add_worker(own["e"], "e", flags=("--peer-address", "127.0.0.1:0"))
    return cluster, own, workers


def with_failing_adders(job, state):
    with network([Link(1000, 1)] * 6) as hosts:
        cluster, own, workers = start_adders(hosts, job, state)

        def goes_on(names, fault):
            def holds(now):
                return adders(now) == set(names) and state_of("e", now) == "working"

            step = step_when(cluster, f"{fault}: the adders are {names}", holds)
            step_when(
                cluster, "it goes on", lambda now: holds(now) and now["jobs"][0]["step"] > step + 20
            )

        goes_on("abcd", "e cannot be reached")
        for cuts, names in [(["ab", "ba"], "cd"), (["cd"], "ab")]:
            hosts.cuts = {(own[source].address, own[target].address) for source, target in cuts}
            goes_on(names, f"{' and '.join(cuts)} cut")
            hosts.cuts = set()
            goes_on("abcd", "healed")
        workers["a"].send_signal(signal.SIGSTOP)
        goes_on("bcd", "a is frozen")
        workers["a"].send_signal(signal.SIGCONT)
        workers["b"].kill()
        goes_on("acd", "a has thawed, and b is killed")
        return cluster.finish()[0]["fingerprint"]


def with_chaos(job, state):
    """Each kind of fault strikes an adder, and a random one follows during the recovery."""
    kinds, random = ["one way", "both ways", "freeze", "kill", "coordinator"], Random(0)
    with network([Link(1000, 1)] * 6) as hosts:
        cluster, own, workers = start_adders(hosts, job, state)

        def strike(kind, name):
            victim, peer = own[name].address, own[random.choice(sorted(own.keys() - name))].address
            if kind == "freeze":
                workers[name].send_signal(signal.SIGSTOP)
            elif kind == "kill":
                workers[name].kill()
                workers[name] = cluster.add_worker(own[name], name)
            elif kind == "coordinator":
                cluster.crash_and_restart([*job, "--spread", "all"])
            else:
                cuts = random.sample([(victim, peer), (peer, victim)], 1 + (kind == "both ways"))
                hosts.cuts = hosts.cuts | set(cuts)

        for kind in kinds * 2:
            step_when(cluster, "all are adders", lambda now: adders(now) == set("abcd"))
            faults = [(each, random.choice("abcd")) for each in (kind, random.choice(kinds))]
            for fault in faults:
                strike(*fault)
                time.sleep(random.uniform(0, 0.3))
            step = step_when(cluster, f"struck by {faults}", lambda now: True)
            step_when(
                cluster, "it goes on", lambda now, step=step: now["jobs"][0]["step"] > step + 9
            )
            hosts.cuts = set()
            for worker in workers.values():
                worker.send_signal(signal.SIGCONT)
        # One worker finishes far sooner than five behind these links.
        cluster.crash_and_restart([*job, "--spread", "1"])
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


def check_lease():
    with tempfile.TemporaryDirectory() as folder:
        states = states_sent_for_each_epoch(Path(folder))
    assert states < 4, f"a lease sent {states:.1f} states for each epoch"


def check_fingerprint(disturbed, words):
    with tempfile.TemporaryDirectory() as folder:
        job = words.split()
        found = disturbed(job, Path(folder) / "state")
        alone = subprocess.check_output([BINARY, "train", *job, "--json", "--out", f"{folder}/out"])
    assert found == json.loads(alone.splitlines()[-1])["fingerprint"], job


if __name__ == "__main__":
    # Each check waits for its links much of the time, so two run at once.
    with ProcessPoolExecutor(2) as pool:
        checks = [pool.submit(check_fingerprint, with_chaos, CHAOS_JOB)]
        checks += [pool.submit(check_fingerprint, with_failing_adders, job) for job in LARGE_JOBS]
        checks += [pool.submit(check_fingerprint, with_workers_cut_off, job) for job in JOBS]
        checks.append(pool.submit(check_lease))
        for check in checks:
            check.result()
    print("network: passed")
