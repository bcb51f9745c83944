apiVersion: apps/v1
kind: Deployment
metadata:
  name: weirgate
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: weirgate }
  template:
    metadata:
      labels:
        app.kubernetes.io/name: weirgate
        # A sidecar adds a hop to every request, with a limit of its own on a call's headers.
        sidecar.istio.io/inject: "false"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      # Otherwise the Services' names would set WEIRGATE_* variables.
      enableServiceLinks: false
      # The pause before SIGTERM, then the server's 25 s for requests under way.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: weirgate }
      containers:
        - name: weirgate
          image: weirgate
          args:
            - serve
            - --policy=/etc/weirgate/policy.toml
            - --watch
            - --listen=0.0.0.0:8080
            - --grpc-listen=0.0.0.0:8081
            # On loopback, so that only `kubectl port-forward` reaches it.
            - --admin-listen=127.0.0.1:8082
            - --workers=2
            - --log-format=json
            # While Redis is down, each of the two replicas enforces half of each limit.
            - --outage-share=0.5
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: redis, key: password }
            - name: WEIRGATE_REDIS
              value: redis://:$(REDIS_PASSWORD)@redis:6379
          ports:
            - { name: http, containerPort: 8080 }
            - { name: grpc, containerPort: 8081 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 6
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Proxies go on sending checks until they hear that the pod is leaving.
            preStop:
              sleep: { seconds: 10 }
          resources:
            # No limit on CPU: a server that is throttled answers late, and Envoy then admits.
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole directory: a file that is mounted with subPath never changes.
            - { name: policy, mountPath: /etc/weirgate, readOnly: true }
      volumes:
        - name: policy
          configMap: { name: weirgate }
---
apiVersion: v1
kind: Service
metadata:
  name: weirgate
spec:
  selector: { app.kubernetes.io/name: weirgate }
  ports:
    - { name: http, port: 8080, targetPort: http }
    - { name: grpc, port: 8081, targetPort: grpc, appProtocol: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weirgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: weirgate }
---
# A peer that can ask for checks can spend any client's limit. Only the namespaces with this label
# may connect: kubectl label namespace NAME weirgate=allowed
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weirgate
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: weirgate }
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { weirgate: allowed }
      ports: [{ port: http }, { port: grpc }]
