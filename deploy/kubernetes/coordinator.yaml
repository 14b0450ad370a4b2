apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  ipFamilyPolicy: PreferDualStack
  selector: { app.kubernetes.io/name: lockstep, app.kubernetes.io/component: coordinator }
  ports:
    - { name: grpc, port: 7420, targetPort: grpc }
    - { name: http, port: 7421, targetPort: http }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 1
  # The old pod must let go of the volume first.
  strategy: { type: Recreate }
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: lockstep
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coordinator
          image: lockstep
          # The first job. `lockstep submit` adds others.
          args: [coordinator, distant]
          env:
            # IPv6 and IPv4, or IPv4 alone on a node without IPv6.
            - { name: LOCKSTEP_LISTEN, value: "[::]:7420" }
            - { name: LOCKSTEP_HTTP, value: "[::]:7421" }
            - { name: LOCKSTEP_TRANSPORT, value: grpc }
            - { name: LOCKSTEP_CACHE, value: /state/downloads }
            - { name: LOCKSTEP_PUBLISH_TOKEN, value: /state/credentials/token }
            # For commands that `kubectl exec` runs here.
            - { name: LOCKSTEP_TOKEN_FILE, value: /state/credentials/token }
            # Else it would size its thread pools by the node's cores.
            - name: RAYON_NUM_THREADS
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
          ports:
            - { name: grpc, containerPort: 7420 }
            - { name: http, containerPort: 7421 }
          # It answers only once it has read the first job's data.
          startupProbe:
            httpGet: &health { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe: { httpGet: *health, periodSeconds: 5, timeoutSeconds: 5 }
          livenessProbe: { httpGet: *health, periodSeconds: 10, timeoutSeconds: 10 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: credentials, mountPath: /state/credentials, readOnly: true }
      volumes:
        - name: state
          persistentVolumeClaim: { claimName: state }
        - name: credentials
          secret: { secretName: credentials, defaultMode: 0440 }
