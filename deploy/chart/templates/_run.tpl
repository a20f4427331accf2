{{/* The container of `headrace run`. */}}
{{- define "headrace.runContainer" -}}
{{- $values := (first .).Values }}
{{- $role := get $values.roles (last .) }}
{{- $sharing := $values.gpuSharing }}
{{- $host := ternary "[::]" $values.listenAddress (eq $values.listenAddress "::") -}}
name: {{ last . }}
{{ include "headrace.containerBasics" (list (first .) ($role | default $values.single).resources) }}
args:
  - run
  {{- include "headrace.logArgs" . | nindent 2 }}
  {{- if $role }}
  - --role={{ last . }}
  {{- else if $values.shadow }}
  - --shadow
  {{- end }}
  {{- with $values.kafka.pools }}
  - --pools={{ join "," . }}
  {{- end }}
  - --metrics-address={{ $host }}:{{ int $values.metrics.port }}
  - --log-format={{ $values.logFormat }}
  {{- range $values.schedulerNames }}
  - --scheduler-name={{ . }}
  {{- end }}
  {{- if not $values.evictions }}
  - --no-evictions
  {{- end }}
  {{- if $sharing.migProfiles }}
  - --mig-profiles=/etc/headrace/mig/profiles.yaml
  {{- end }}
  - --mps-config-map={{ $sharing.mpsConfigMap }}
  - --reservation-namespace={{ $sharing.reservationNamespace }}
  {{- range $values.extraArgs }}
  {{- /* The kubelet would expand $(NAME), and turns $$ into $. */}}
  - {{ replace "$" "$$" . | toJson }}
  {{- end }}
ports:
  - {name: metrics, containerPort: {{ int $values.metrics.port }}}
# Ten minutes to read a snapshot and the tail of the log.
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 120
# A minute, since a large cycle holds the event loop.
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  {{- /* A Deployment waits for its new pods, so they overlook a stall at first. */}}
  httpGet: {path: {{ ternary "/readyz" "/readyz?rollout" (empty $role) | quote }}, port: metrics}
  timeoutSeconds: 5
volumeMounts:
  {{- include "headrace.logMounts" . | nindent 2 }}
  {{- if $sharing.migProfiles }}
  - {name: mig, mountPath: /etc/headrace/mig, readOnly: true}
  {{- end }}
{{- end }}

{{- define "headrace.runVolumes" -}}
{{ include "headrace.logVolumes" . }}
{{- if (first .).Values.gpuSharing.migProfiles }}
- name: mig
  configMap: {name: {{ include "headrace.nameOf" (list (first .) "mig") }}}
{{- end }}
{{- end }}
