"""Applies deploy/kubernetes to a real API server, and runs the pods that it admits under Docker.

Usage: kubernetes.py IMAGE LOCKSTEP, with etcd, kube-apiserver, kube-controller-manager, kubectl and
openssl on the PATH. There is no kubelet: `run_pod` does what one would with a pod's commands,
variables, volumes, security context and probes.
"""

import base64
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

IMAGE, LOCKSTEP = sys.argv[1:]
NETWORK = f"lockstep-kubernetes-{os.getpid()}"
PEER_PORT = 7422
JOB = ["distant", "--set", "epochs=6", "--set", "hidden=[200]"]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def succeeds(*command):
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def until(what, look):
    print("---", what, flush=True)
    for _ in range(600):
        if found := look():
            return found
        time.sleep(0.2)
    sys.exit(f"waited in vain for {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_control_plane(stack, folder):
    def start(words):
        log = stack.enter_context((folder / f"{words.split()[0]}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(words.split(), stdout=log, stderr=log))
        stack.callback(process.kill)

    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(), folder / "accounts.key"
    run("openssl", "genrsa", "-out", key)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    os.environ["KUBECONFIG"] = str(folder / "config")
    os.environ["KUBECACHEDIR"] = str(folder / "cache")
    for words in [
        f"set-cluster test --server https://127.0.0.1:{port} --insecure-skip-tls-verify",
        f"set-credentials admin --token {token}",
        "set-context test --cluster test --user admin --namespace lockstep",
        "use-context test",
    ]:
        run("kubectl", "config", *words.split())
    start(
        f"etcd --data-dir {folder}/etcd --listen-client-urls {store} --unsafe-no-fsync"
        f" --advertise-client-urls {store} --listen-peer-urls {peers}"
    )
    start(
        f"kube-apiserver --etcd-servers {store} --bind-address 127.0.0.1 --secure-port {port}"
        f" --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir {folder}"
        f" --token-auth-file {folder}/tokens.csv --service-cluster-ip-range 10.75.0.0/24"
        f" --service-account-issuer test --service-account-key-file {key}"
        f" --service-account-signing-key-file {key}"
    )
    until("the API server", lambda: succeeds("kubectl", "get", "--raw", "/readyz"))
    start(
        f"kube-controller-manager --kubeconfig {folder}/config --secure-port 0 --leader-elect=false"
        " --controllers deployment,replicaset,serviceaccount"
    )


def get(*what):
    return json.loads(run("kubectl", "get", *what, "--output", "json"))


def pods(labels):
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    return get("pods", "--selector", selector)["items"]


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def allowed(rule, direction):
    """The pods and the ports that a rule of a network policy lets through."""
    ports = [port["port"] for port in rule["ports"]]
    if direction not in rule:
        return "anyone", ports
    [selectors] = rule[direction]
    assert list(selectors) == ["podSelector"]
    return names(pods(selectors["podSelector"]["matchLabels"])), ports


def write_secret(path, secret):
    data = get("secret", secret["secretName"])["data"]
    for item in secret.get("items", [{"key": key, "path": key} for key in data]):
        (path / "..next").write_bytes(base64.b64decode(data[item["key"]]))
        (path / "..next").chmod(secret["defaultMode"])
        (path / "..next").replace(path / item["path"])


def update_secrets(folder, pod):
    for volume in pod["spec"]["volumes"]:
        if secret := volume.get("secret"):
            write_secret(volume_folder(folder, pod, volume), secret)


def volume_folder(folder, pod, volume):
    path = folder / "volumes" / volume["name"]
    if not path.exists():
        path.mkdir(parents=True)
        group = pod["spec"]["securityContext"]["fsGroup"]
        os.chown(path, 0, group)
        path.chmod(0o2770)
        if secret := volume.get("secret"):
            write_secret(path, secret)
        else:
            get("persistentvolumeclaim", volume["persistentVolumeClaim"]["claimName"])
    return path


def address_of(container):
    [details] = json.loads(run("docker", "inspect", container))
    return details["NetworkSettings"]["Networks"][NETWORK]["IPAddress"]


def log(container):
    command = ["docker", "logs", container]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def run_pod(stack, folder, pod):
    name, spec = pod["metadata"]["name"], pod["spec"]
    [container], user = spec["containers"], spec["securityContext"]
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    flags = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    flags += [f"--user={user['runAsUser']}:{user['runAsGroup']}", f"--group-add={user['fsGroup']}"]
    fields = {"metadata.name": name, "requests.cpu": container["resources"]["requests"]["cpu"]}
    for variable in container["env"]:
        [source] = variable.get("valueFrom", {"": {}}).values()
        value = variable.get("value") or fields[source.get("fieldPath") or source["resource"]]
        flags.append(f"--env={variable['name']}={value}")
    volumes = {volume["name"]: volume_folder(folder, pod, volume) for volume in spec["volumes"]}
    for mount in container["volumeMounts"]:
        mode = "ro" if mount.get("readOnly") else "rw"
        flags.append(f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{mode}")
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
    for service in get("services")["items"]:
        if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
            assert all(
                ports[port["targetPort"]] == port["port"] for port in service["spec"]["ports"]
            )
            flags.append(f"--network-alias={service['metadata']['name']}")
    flags += [f"--name={name}", f"--network={NETWORK}", "--detach"]
    run("docker", "run", *flags, IMAGE, *container["args"])
    stack.callback(succeeds, "docker", "rm", "--force", name)
    stack.push(lambda failure, *_: failure and os.system(f"docker logs --tail 20 {name}") and None)

    def passes(probe):
        if "exec" in probe:
            return succeeds("docker", "exec", name, *probe["exec"]["command"])
        request = probe["httpGet"]
        url = f"http://{address_of(name)}:{ports[request['port']]}{request['path']}"
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5)
        except OSError:
            return False

    assert "readinessProbe" in container
    for kind in [key for key in container if key.endswith("Probe")]:
        until(f"the {kind} of {name}", lambda kind=kind: passes(container[kind]))
    return name


def main(stack, folder):
    start_control_plane(stack, folder)
    manifests = folder / "manifests"
    source = Path(__file__).parent.parent / "deploy/kubernetes"
    shutil.copytree(source, manifests, ignore=shutil.ignore_patterns("credentials"))
    run(LOCKSTEP, "token", "--create", "--state", manifests)
    print(run("kubectl", "apply", "-k", manifests, "--warnings-as-errors", "--validate=strict"))
    run("kubectl", "scale", "deployment", "worker", "--replicas", "2")
    run("kubectl", "apply", "-k", manifests)
    until("three pods", lambda: len(get("pods")["items"]) == 3)

    policies = {each["metadata"]["name"]: each["spec"] for each in get("networkpolicies")["items"]}
    [coordinator] = pods(policies["coordinator"]["podSelector"]["matchLabels"])
    workers = pods(policies["worker"]["podSelector"]["matchLabels"])
    assert len(workers) == 2
    assert allowed(policies["coordinator"]["ingress"][0], "from") == (names(workers), [7420])
    peers = (names(workers), [PEER_PORT])
    assert [allowed(rule, "from") for rule in policies["worker"]["ingress"]] == [peers]
    egress = [allowed(rule, "to") for rule in policies["worker"]["egress"]]
    assert egress == [(names([coordinator]), [7420]), peers, ("anyone", [53, 53])]

    run("docker", "network", "create", "--internal", NETWORK)
    stack.callback(run, "docker", "network", "rm", NETWORK)
    admitted = [coordinator, *workers]
    coordinator, *workers = [run_pod(stack, folder, pod) for pod in admitted]
    assert not succeeds("docker", "exec", workers[0], "cat", "/token/key.pem")

    def lockstep(*words):
        return run("docker", "exec", coordinator, "lockstep", *words)

    def status():
        return json.loads(lockstep("status", "--json"))

    until("the first job's steps", lambda: status()["jobs"][0]["step"] > 0)
    joined = {(worker["name"], worker["threads"]) for worker in status()["workers"]}
    assert joined == {(name, 2) for name in workers}
    lockstep("cancel", status()["jobs"][0]["id"])

    # The workers become adders, over the port that the policy opens.
    submitted = lockstep("submit", "distant", "--spread", "all", "--set", "seed=1", "--json")
    until("two adders", lambda: sum(worker["is_adder"] for worker in status()["workers"]) == 2)
    assert all(f"can reach it at {address_of(name)}:{PEER_PORT}" in log(name) for name in workers)
    lockstep("cancel", json.loads(submitted)["id"])

    assert run("docker", "exec", coordinator, "printenv", "RAYON_NUM_THREADS") == "1"
    # Docker may leave a container without an IPv6 address.
    if run("docker", "exec", coordinator, "sh", "-c", "cat /proc/net/if_inet6 || true"):
        assert json.loads(lockstep("status", "--json", "--coordinator", "[::1]:7420"))["jobs"]

    # A rotated Secret reaches the coordinator first. The workers wait for their own copy.
    run(LOCKSTEP, "token", "--rotate", "--state", manifests)
    run("kubectl", "apply", "-k", manifests)
    update_secrets(folder, admitted[0])
    until(
        "the old token's refusal", lambda: all("wrong or revoked" in log(name) for name in workers)
    )
    update_secrets(folder, admitted[1])
    until(
        "the workers' return",
        lambda: sum(worker["state"] != "lost" for worker in status()["workers"]) == 2,
    )

    # A job outlives a restart of the coordinator's pod and the loss of a worker's.
    lockstep("submit", *JOB)
    run("docker", "restart", coordinator)
    run("docker", "stop", workers[0])
    assert run("docker", "wait", workers[0]) == "0"
    until("the coordinator", lambda: succeeds("docker", "exec", coordinator, "lockstep", "status"))
    [job] = until("its end", lambda: [job for job in status()["jobs"] if job["state"] == "done"])
    alone = run(LOCKSTEP, "train", *JOB, "--json", "--out", folder / "alone").splitlines()[-1]
    assert job["fingerprint"] == json.loads(alone)["fingerprint"]
    print("kubernetes: passed")


with ExitStack() as stack:
    main(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
