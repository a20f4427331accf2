{{/* What every object's name starts with. Cluster-wide objects of two releases must differ. */}}
{{- define "headrace.name" -}}
{{ ternary .Release.Name (print .Release.Name "-headrace") (hasPrefix "headrace" .Release.Name) }}
{{- end }}

{{/*
The name of a component's objects. Like most of these templates, it takes (list $ COMPONENT).
A shadow's name differs from the scheduler's, so that neither is given the other's volume.
*/}}
{{- define "headrace.nameOf" -}}
{{ include "headrace.name" (first .) }}{{ if ne (last .) "scheduler" }}-{{ last . }}{{ end }}
{{- end }}

{{- define "headrace.labels" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "headrace.metadata" -}}
metadata:
  name: {{ include "headrace.nameOf" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels:
    {{- include "headrace.labels" . | nindent 4 }}
{{- end }}

{{/* The components that are `headrace run`, separated by spaces. */}}
{{- define "headrace.runners" -}}
{{- if .Values.shadow }}shadow
{{- else if .Values.kafka.brokers }}informer processor allocator binder
{{- else }}scheduler
{{- end }}
{{- end }}

{{/* Those of them that call the API server. The one that binds is last. */}}
{{- define "headrace.callers" -}}
{{ without (include "headrace.runners" . | splitList " ") "processor" "allocator" | join " " }}
{{- end }}

{{/* Which log decides, or nothing for a shadow. Brokers may come and go under the same log. */}}
{{- define "headrace.decidingLog" -}}
{{- if .Values.shadow }}
{{- else if .Values.kafka.brokers }}the Kafka prefix {{ .Values.kafka.prefix }}
{{- else }}SQLite
{{- end }}
{{- end }}
