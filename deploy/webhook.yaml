# Generated from the chart by deploy/generate.py.
# The optional admission webhook, with a certificate from cert-manager. Build the image from
# deploy/Dockerfile, and name your registry below.
apiVersion: v1
kind: Namespace
metadata:
  name: headrace
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-webhook
  namespace: "headrace"
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
spec:
  maxUnavailable: 1
  # Or an outage of Kafka, which makes every replica unready, would block all drains.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/instance: "headrace"
      app.kubernetes.io/component: webhook
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: headrace-webhook
  namespace: "headrace"
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
# The pods that need a token ask for it.
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: headrace-webhook
  namespace: "headrace"
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
spec:
  selector:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
  ports:
    - {port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-webhook
  namespace: "headrace"
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/instance: "headrace"
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headrace
        app.kubernetes.io/instance: "headrace"
        app.kubernetes.io/component: webhook
    spec:
      serviceAccountName: headrace-webhook
      automountServiceAccountToken: false
      # A Service named `headrace` would set HEADRACE_PORT.
      enableServiceLinks: false
      securityContext: {"fsGroup":65532,"runAsGroup":65532,"runAsNonRoot":true,"runAsUser":65532,"seccompProfile":{"type":"RuntimeDefault"}}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: headrace
                    app.kubernetes.io/instance: "headrace"
                    app.kubernetes.io/component: webhook
      containers:
        - name: webhook
          image: "registry.example/headrace"
          imagePullPolicy: IfNotPresent
          resources: {"requests":{"cpu":"50m","memory":"128Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - webhook
            - "--host=0.0.0.0"
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --log-format=json
            - --scheduler-name=headrace
          ports:
            - {name: https, containerPort: 8443}
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: tls
          secret: {secretName: "headrace-webhook-issued"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: headrace
  annotations: {"cert-manager.io/inject-ca-from":"headrace/headrace-webhook"}
webhooks:
  - name: pods.headrace.io
    clientConfig:
      service: {namespace: "headrace", name: headrace-webhook, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    matchConditions:
      # The same names as --scheduler-name.
      - name: ours
        expression: object.spec.schedulerName in ["headrace"]
    failurePolicy: Ignore
    # A later webhook may put a container of its own first.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: headrace-webhook
  namespace: "headrace"
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
spec:
  secretName: headrace-webhook-issued
  dnsNames: [headrace-webhook.headrace.svc]
  issuerRef: {name: headrace-webhook}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: headrace-webhook
  namespace: "headrace"
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: "headrace"
    app.kubernetes.io/component: webhook
spec:
  selfSigned: {}
