{{- $it := list . "metrics" }}
{{- $selector := dict "app.kubernetes.io/instance" .Release.Name "headrace.io/metrics" "true" }}
apiVersion: v1
kind: Service
{{ include "headrace.metadata" $it }}
  annotations:
    # For the next upgrade to check. Every mode has this Service.
    headrace.io/deciding-log: {{ include "headrace.decidingLog" . | quote }}
spec:
  # Each pod is scraped by itself, and most of all when it is not ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ toJson $selector }}
  ports:
    - {name: metrics, port: {{ int .Values.metrics.port }}, targetPort: metrics}

{{- define "headrace.monitoringMetadata" -}}
{{- $metadata := include "headrace.metadata" (list . "metrics") | fromYaml }}
{{- toYaml (mergeOverwrite $metadata (dict "metadata" (pick .Values.metrics "labels"))) }}
{{- end }}

{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "headrace.monitoringMetadata" . }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{ toJson $selector }}
  podMetricsEndpoints:
    - {port: metrics, path: /metrics}
{{- end }}
{{- if .Values.metrics.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "headrace.monitoringMetadata" . }}
spec:
  {{- .Files.Get "files/alerts.yaml" | required "the chart lacks files/alerts.yaml" | nindent 2 }}
{{- end }}
