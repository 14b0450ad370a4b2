# A coordinator and its workers. docs/machines.md has the steps before `kubectl apply -k`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lockstep
resources: [namespace.yaml, coordinator.yaml, worker.yaml, network-policy.yaml]

# The image that the Dockerfile builds, where your nodes can pull it.
images:
  - { name: lockstep, newName: lockstep, newTag: 0.2.0 }

# `lockstep token --create --state deploy/kubernetes` writes these two files.
secretGenerator:
  - name: credentials
    files: [credentials/token, credentials/key.pem]
    # With a fixed name a rotated token reaches the running pods.
    options: { disableNameSuffixHash: true }
