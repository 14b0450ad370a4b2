# Only workers reach the coordinator, and only its gRPC port. `kubectl port-forward` and the probes
# are not affected. A namespace with the label below may reach both ports, as Prometheus needs to.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: coordinator }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: worker }
      ports: [{ port: 7420 }]
    - from:
        - namespaceSelector:
            matchLabels: { lockstep-client: "true" }
      ports: [{ port: 7420 }, { port: 7421 }]
---
# Only workers reach a worker, and only its port for peers. Apart from them, it reaches only the
# coordinator and the name service.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: worker }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: worker }
      ports: [{ port: 7422 }]
  egress:
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: coordinator }
      ports: [{ port: 7420 }]
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: worker }
      ports: [{ port: 7422 }]
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
