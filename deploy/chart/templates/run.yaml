{{- range $component := include "headrace.runners" . | splitList " " }}
{{- $it := list $ $component }}
{{- $role := get $.Values.roles $component }}
{{- $sqlite := not $.Values.kafka.brokers }}
{{- /* An SQLite log can be read only beside its writer. */}}
{{- $sidecar := and $sqlite $.Values.dashboard.enabled }}
{{- $reports := and $sqlite $.Values.reports.enabled }}
---
{{ include "headrace.account" $it }}
---
apiVersion: apps/v1
# Unlike a Deployment, a StatefulSet never runs two of its one pod.
kind: {{ if $role }}Deployment{{ else }}StatefulSet{{ end }}
{{ include "headrace.metadata" $it }}
spec:
  {{- if $role }}
  replicas: {{ int $role.replicas }}
  {{- else }}
  replicas: 1
  serviceName: {{ include "headrace.nameOf" (list $ "metrics") }}
  # With OrderedReady, a pod that never became ready would outlive the rollback that mends it.
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels:
      {{- include "headrace.labels" $it | nindent 6 }}
  template:
    {{- include "headrace.podMetadata" $it | nindent 4 }}
    spec:
      {{- include "headrace.podBasics" $it | nindent 6 }}
      {{- if $role }}
      {{- include "headrace.apart" $it | nindent 6 }}
      {{- end }}
      containers:
        - {{ include "headrace.runContainer" $it | indent 10 | trim }}
        {{- if $sidecar }}
        - {{ include "headrace.dashboardContainer" $ | indent 10 | trim }}
        {{- end }}
        {{- if $reports }}
        - {{ include "headrace.reportsContainer" $ | indent 10 | trim }}
        {{- end }}
      volumes:
        {{- include "headrace.runVolumes" $it | nindent 8 }}
        {{- if $reports }}
        {{- include "headrace.reportsVolume" $ | nindent 8 }}
        {{- end }}
        {{- if $sidecar }}
        {{- include "headrace.dashboardVolume" $ | nindent 8 }}
        {{- end }}
  {{- if $sqlite }}
  volumeClaimTemplates:
    - metadata: {name: log}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $.Values.storage.size }}}
  {{- end }}
{{- if $role }}
---
{{ include "headrace.budget" $it }}
{{- end }}
{{- end }}
{{- with .Values.gpuSharing.migProfiles }}
---
apiVersion: v1
kind: ConfigMap
{{ include "headrace.metadata" (list $ "mig") }}
# As bytes, so that the file arrives as it was saved.
binaryData:
  profiles.yaml: {{ b64enc . | quote }}
{{- end }}
