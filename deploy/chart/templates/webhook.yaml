{{- if .Values.webhook.enabled }}
{{- $it := list . "webhook" }}
{{- $name := include "headrace.nameOf" $it }}
{{- $names := .Values.schedulerNames | default (list "headrace") }}
{{- $tls := dict }}
{{- include "headrace.certificate" (list . "webhook" $tls) }}
{{ include "headrace.account" $it }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "headrace.metadata" $it }}
spec:
  replicas: {{ int .Values.webhook.replicas }}
  selector:
    matchLabels:
      {{- include "headrace.labels" $it | nindent 6 }}
  template:
    {{- include "headrace.podMetadata" $it | nindent 4 }}
    spec:
      {{- include "headrace.podBasics" $it | nindent 6 }}
      {{- include "headrace.apart" $it | nindent 6 }}
      containers:
        - name: webhook
          {{- include "headrace.containerBasics" (list . .Values.webhook.resources) | nindent 10 }}
          args:
            - webhook
            - {{ print "--host=" .Values.listenAddress | quote }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --log-format={{ .Values.logFormat }}
            {{- range $names }}
            - --scheduler-name={{ . }}
            {{- end }}
            {{- with .Values.webhook.runtimeClass }}
            - --runtime-class={{ . }}
            {{- end }}
            {{- if .Values.webhook.cdi }}
            - --cdi
            {{- end }}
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
          secret: {secretName: {{ include "headrace.tlsSecret" $it | quote }}}
---
{{ include "headrace.budget" $it }}
---
apiVersion: v1
kind: Service
{{ include "headrace.metadata" $it }}
spec:
  selector:
    {{- include "headrace.labels" $it | nindent 4 }}
  ports:
    - {port: 443, targetPort: https}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "headrace.name" . }}
  {{- with $tls.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
webhooks:
  - name: pods.headrace.io
    clientConfig:
      service: {namespace: {{ quote .Release.Namespace }}, name: {{ $name }}, path: /mutate}
      {{- with $tls.authority }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    matchConditions:
      # The same names as --scheduler-name.
      - name: ours
        expression: object.spec.schedulerName in {{ toJson $names }}
    failurePolicy: Ignore
    # A later webhook may put a container of its own first.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    admissionReviewVersions: [v1]
    timeoutSeconds: 5
{{- end }}
