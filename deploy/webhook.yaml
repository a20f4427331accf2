# The optional admission webhook. cert-manager issues and renews its certificate. Without
# cert-manager, drop the last two objects, make the Secret yourself, and set `caBundle`.
apiVersion: v1
kind: Namespace
metadata:
  name: headrace
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: webhook
  namespace: headrace
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: headrace-webhook}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headrace-webhook}
    spec:
      automountServiceAccountToken: false
      # A Service named `headrace` would set HEADRACE_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webhook
          # Build it from deploy/Dockerfile, and name your registry here.
          image: registry.example/headrace
          args: [webhook, --host=0.0.0.0, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 8443, path: /healthz}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: webhook-tls}
---
apiVersion: v1
kind: Service
metadata:
  name: webhook
  namespace: headrace
spec:
  selector: {app.kubernetes.io/name: headrace-webhook}
  ports:
    - {port: 443, targetPort: 8443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: headrace
  annotations:
    cert-manager.io/inject-ca-from: headrace/webhook
webhooks:
  - name: pods.headrace.io
    clientConfig:
      service: {namespace: headrace, name: webhook, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    matchConditions:
      # The same names as --scheduler-name.
      - name: ours
        expression: object.spec.schedulerName in ['headrace']
    failurePolicy: Ignore
    # A later webhook may put a container of its own first.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: self-signed
  namespace: headrace
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: webhook
  namespace: headrace
spec:
  secretName: webhook-tls
  dnsNames: [webhook.headrace.svc]
  issuerRef: {name: self-signed}
