{{/* A pod's spec, but for its containers and volumes. */}}
{{- define "headrace.podBasics" -}}
{{- $values := (first .).Values -}}
serviceAccountName: {{ include "headrace.nameOf" . }}
automountServiceAccountToken: {{ append (include "headrace.callers" (first .) | splitList " ") "reports" | has (last .) }}
# A Service named `headrace` would set HEADRACE_PORT.
enableServiceLinks: false
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick $values "priorityClassName" "nodeSelector" "tolerations" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
securityContext: {{ toJson $values.podSecurityContext }}
{{- end }}

{{/* Preferred and not required, so that a small cluster can still roll an upgrade. */}}
{{- define "headrace.apart" -}}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "headrace.labels" . | nindent 14 }}
{{- end }}

{{- define "headrace.podMetadata" -}}
{{- $root := first . }}
{{- $annotations := deepCopy $root.Values.podAnnotations -}}
metadata:
  labels:
    {{- include "headrace.labels" . | nindent 4 }}
    {{- if include "headrace.runners" $root | splitList " " | has (last .) }}
    headrace.io/metrics: "true"
    {{- /* The file is read at the start, so a change must replace the pods. */}}
    {{- with $root.Values.gpuSharing.migProfiles }}
    {{- $_ := set $annotations "headrace.io/mig-profiles" (sha256sum .) }}
    {{- end }}
    {{- end }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}

{{/* A container, but for its arguments, ports and probes. Takes (list $ RESOURCES). */}}
{{- define "headrace.containerBasics" -}}
image: {{ (first .).Values.image | quote }}
imagePullPolicy: {{ (first .).Values.imagePullPolicy }}
resources: {{ toJson (last .) }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "headrace.kafkaSecret" -}}
{{- $kafka := (first .).Values.kafka -}}
{{ get $kafka.configSecretOf (last .) | default $kafka.configSecret }}
{{- end }}

{{/* The arguments, mounts and volumes of a component that opens the log. */}}
{{- define "headrace.logArgs" -}}
{{- $kafka := (first .).Values.kafka }}
{{- if $kafka.brokers -}}
- {{ printf "--log=kafka://%s/%s" (join "," $kafka.brokers) $kafka.prefix | quote }}
{{- else -}}
- --log=/var/lib/headrace/headrace.db
{{- end }}
{{- if include "headrace.kafkaSecret" . }}
- --kafka-config=/etc/headrace/kafka/kafka.properties
{{- end }}
{{- end }}

{{- define "headrace.logMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if not (first .).Values.kafka.brokers }}
- {name: log, mountPath: /var/lib/headrace}
{{- else if include "headrace.kafkaSecret" . }}
- {name: kafka, mountPath: /etc/headrace/kafka, readOnly: true}
{{- end }}
{{- end }}

{{- define "headrace.logVolumes" -}}
- {name: tmp, emptyDir: {}}
{{- with include "headrace.kafkaSecret" . }}
- name: kafka
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "headrace.account" -}}
apiVersion: v1
kind: ServiceAccount
{{ include "headrace.metadata" . }}
# The pods that need a token ask for it.
automountServiceAccountToken: false
{{- end }}

{{- define "headrace.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "headrace.metadata" . }}
spec:
  maxUnavailable: 1
  # Or an outage of Kafka, which makes every replica unready, would block all drains.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "headrace.labels" . | nindent 6 }}
{{- end }}
