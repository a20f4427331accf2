{{- define "headrace.dashboardContainer" -}}
{{- $it := list . "dashboard" -}}
name: dashboard
{{ include "headrace.containerBasics" (list . .Values.dashboard.resources) }}
args:
  - ui
  {{- include "headrace.logArgs" $it | nindent 2 }}
  - {{ print "--host=" .Values.listenAddress | quote }}
  {{- with .Values.dashboard.pool }}
  - --pool={{ . }}
  {{- end }}
  - --port=8080
  {{- /* At the first install, the scheduler has yet to make the log. */}}
  - --wait
  - --token-file=/etc/headrace/dashboard/token
ports:
  - {name: dashboard, containerPort: 8080}
readinessProbe:
  httpGet: {path: /healthz, port: dashboard}
  timeoutSeconds: 5
volumeMounts:
  {{- include "headrace.logMounts" $it | nindent 2 }}
  - {name: dashboard, mountPath: /etc/headrace/dashboard, readOnly: true}
{{- end }}

{{- define "headrace.dashboardVolume" -}}
- name: dashboard
  secret:
    secretName: {{ quote .Values.dashboard.tokenSecret }}
    items: [{key: token, path: token}]
{{- end }}

{{- if .Values.dashboard.enabled }}
{{- $it := list . "dashboard" }}
{{- $host := ternary (list . (include "headrace.runners" .)) $it (empty .Values.kafka.brokers) }}
apiVersion: v1
kind: Service
{{ include "headrace.metadata" $it }}
spec:
  {{- if not .Values.kafka.brokers }}
  # Its pod is the scheduler's, which a stall makes unready just when the dashboard is wanted.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "headrace.labels" $host | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: dashboard}
{{- if .Values.kafka.brokers }}
---
{{ include "headrace.account" $it }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "headrace.metadata" $it }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "headrace.labels" $it | nindent 6 }}
  template:
    {{- include "headrace.podMetadata" $it | nindent 4 }}
    spec:
      {{- include "headrace.podBasics" $it | nindent 6 }}
      containers:
        - {{ include "headrace.dashboardContainer" . | indent 10 | trim }}
      volumes:
        {{- include "headrace.logVolumes" $it | nindent 8 }}
        {{- include "headrace.dashboardVolume" . | nindent 8 }}
{{- end }}
{{- end }}
