apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # `replicas` is left to `kubectl scale`, so that applying this again does not undo it.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: lockstep
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: lockstep
          args: [worker, --join-timeout, "3600"]
          env:
            - { name: LOCKSTEP_COORDINATOR, value: "coordinator:7420" }
            - { name: LOCKSTEP_TOKEN_FILE, value: /token/token }
            - { name: LOCKSTEP_TRANSPORT, value: grpc }
            # The pod's own address, at the port that the network policy opens between workers.
            - { name: LOCKSTEP_PEER_ADDRESS, value: "0.0.0.0:7422" }
            - name: LOCKSTEP_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            # Else it would start a thread for each of the node's cores.
            - name: LOCKSTEP_THREADS
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
          ports:
            - { name: peers, containerPort: 7422 }
          # Ready while the coordinator takes its token. A worker that fails exits, and the
          # coordinator does without one that hangs, so there is no liveness probe.
          readinessProbe:
            exec:
              command: [lockstep, status]
            periodSeconds: 15
            timeoutSeconds: 10
          resources:
            requests: { cpu: "2", memory: 1536Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: token, mountPath: /token, readOnly: true }
      volumes:
        # The coordinator's key is left out.
        - name: token
          secret:
            secretName: credentials
            defaultMode: 0440
            items: [{ key: token, path: token }]
