{{- $sharing := .Values.gpuSharing }}
{{- $callers := include "headrace.callers" . | splitList " " }}
{{- $binder := list (last $callers) }}

{{- /* Each is a role of _rules.tpl, who has it, and in which namespace if not in all. */}}
{{- $grants := list }}
{{- range $callers }}
{{- $grants = append $grants (dict "role" . "to" (list .)) }}
{{- end }}
{{- if has "informer" $callers }}
{{- $grants = append $grants (dict "role" "leases" "to" $callers "in" .Release.Namespace) }}
{{- end }}
{{- range list "hami" "tke" "nos" }}
{{- if get $sharing . }}
{{- $grants = append $grants (dict "role" . "to" $binder) }}
{{- end }}
{{- end }}
{{- if and (.Capabilities.APIVersions.Has "karpenter.sh/v1") (not .Values.shadow) }}
{{- $grants = append $grants (dict "role" "karpenter" "to" $binder) }}
{{- end }}
{{- if $sharing.nosMps }}
{{- $grants = append $grants (dict "role" "nos-mps" "to" $binder "in" (dir $sharing.mpsConfigMap)) }}
{{- end }}
{{- if $sharing.fractions }}
{{- $grants = append $grants (dict "role" "sharers" "to" $binder) }}
{{- $grants = append $grants (dict "role" "fractions" "to" $binder "in" $sharing.reservationNamespace) }}
{{- end }}

{{- range $grants }}
{{- $name := include "headrace.nameOf" (list $ .role) }}
{{- $kind := ternary "ClusterRole" "Role" (empty .in) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with .in }}
  namespace: {{ quote . }}
  {{- end }}
rules:
  {{- include (print "headrace.rules." .role) $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with .in }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  {{- range .to }}
  - kind: ServiceAccount
    name: {{ include "headrace.nameOf" (list $ .) }}
    namespace: {{ quote $.Release.Namespace }}
  {{- end }}
{{- end }}
