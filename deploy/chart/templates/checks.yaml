{{- /* What values.schema.json cannot say, or would say badly. It renders nothing. */}}
{{- $sharing := .Values.gpuSharing }}

{{- if not .Values.image }}
{{- fail "image is required. None is published: build deploy/Dockerfile, push it, and give --set image=REGISTRY/headrace:TAG." }}
{{- end }}
{{- if gt (len (include "headrace.name" .)) 42 }}
{{- fail "the release's name is too long for the names of its objects. Use at most 33 characters." }}
{{- end }}
{{- if and (has "informer" (include "headrace.callers" . | splitList " ")) (hasPrefix "kube-" .Release.Namespace) }}
{{- fail "the informer and the binder may write their namespace's Leases, and Kubernetes keeps its own here. Give another --namespace." }}
{{- end }}

{{- if not .Values.kafka.brokers }}
{{- range $key, $value := pick .Values.kafka "pools" "configSecret" "configSecretOf" }}
{{- if $value }}
{{- fail (printf "kafka.%s needs kafka.brokers. Without them the log is an SQLite file." $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- $service := lookup "v1" "Service" .Release.Namespace (include "headrace.nameOf" (list . "metrics")) }}
{{- $before := dig "metadata" "annotations" "headrace.io/deciding-log" "" $service }}
{{- $after := include "headrace.decidingLog" . }}
{{- if and $before $after (ne $before $after) }}
{{- fail (printf "the log cannot move from %s to %s in an upgrade: old and new pods would book the same GPUs. Run `helm uninstall --cascade foreground --wait`, then install." $before $after) }}
{{- end }}

{{- if .Values.shadow }}
{{- if .Values.kafka.pools }}
{{- fail "a shadow judges the default pool alone. Leave out kafka.pools." }}
{{- end }}
{{- if .Values.webhook.enabled }}
{{- fail "a shadow changes nothing, but the webhook changes pods. Turn off shadow or webhook.enabled." }}
{{- end }}
{{- range $key, $value := pick $sharing "hami" "tke" "nos" "nosMps" "fractions" }}
{{- if $value }}
{{- fail (printf "a shadow changes nothing, and reads shared GPUs without gpuSharing.%s. Turn it off." $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $sharing.nosMps (not $sharing.nos) }}
{{- fail "gpuSharing.nosMps needs gpuSharing.nos." }}
{{- end }}
{{- if and $sharing.fractions (has $sharing.reservationNamespace (list .Release.Namespace "kube-system" "default")) }}
{{- fail "gpuSharing.reservationNamespace must hold nothing else: the binder may create and delete pods there." }}
{{- end }}

{{- if and .Values.dashboard.enabled (not .Values.dashboard.tokenSecret) }}
{{- fail "dashboard.enabled needs dashboard.tokenSecret, a Secret with the key `token`." }}
{{- end }}
{{- if and .Values.dashboard.pool (not (has .Values.dashboard.pool .Values.kafka.pools)) }}
{{- fail "dashboard.pool must be one of kafka.pools." }}
{{- end }}
{{- if and .Values.dashboard.enabled (not .Values.kafka.brokers) (eq (int .Values.metrics.port) 8080) }}
{{- fail "metrics.port 8080 is the dashboard's, in the same pod. Choose another." }}
{{- end }}
{{- if and .Values.trim.enabled (not .Values.trim.archiveClaim) }}
{{- fail "trim.enabled needs trim.archiveClaim, a PersistentVolumeClaim for what is trimmed." }}
{{- end }}

{{- range $component := list "webhook" "reports" }}
{{- $certificate := (get $.Values $component).certificate }}
{{- if eq $certificate.source "secret" }}
{{- if not (and $certificate.secretName (contains "BEGIN CERTIFICATE" $certificate.caBundle)) }}
{{- fail (print $component ".certificate.source=secret needs secretName, and the authority's PEM text in caBundle.") }}
{{- end }}
{{- else if or $certificate.secretName $certificate.caBundle }}
{{- fail (print $component ".certificate.secretName and caBundle need " $component ".certificate.source=secret.") }}
{{- end }}
{{- end }}
{{- if and .Values.reports.enabled (not .Values.kafka.brokers) (eq (int .Values.metrics.port) 8444) }}
{{- fail "metrics.port 8444 is that of the reports, in the same pod. Choose another." }}
{{- end }}

{{- /* The rights, mounts and probes follow the values, and would not follow these. */}}
{{- $valueOf := dict
  "--log" "kafka.brokers" "--role" "kafka.brokers" "--pools" "kafka.pools"
  "--kafka-config" "kafka.configSecret" "--shadow" "shadow" "--scheduler-name" "schedulerNames"
  "--evictions" "evictions" "--no-evictions" "evictions" "--metrics-address" "metrics.port"
  "--log-format" "logFormat" "--mig-profiles" "gpuSharing.migProfiles"
  "--mps-config-map" "gpuSharing.mpsConfigMap"
  "--reservation-namespace" "gpuSharing.reservationNamespace"
}}
{{- range .Values.extraArgs }}
{{- $flag := regexFind "^[^= ]*" . }}
{{- with get $valueOf $flag }}
{{- fail (printf "extraArgs has %s, which the chart sets. Use the value %s." $flag .) }}
{{- end }}
{{- end }}
