{{/*
Objects that others depend on. One that is not this release's is left alone. None is ever deleted:
a CRD would take every Queue with it, and the namespace would free cards that are still in use.
*/}}
{{- $files := list }}
{{- if .Values.crds }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $files = append $files ($.Files.Get $path) }}
{{- end }}
{{- end }}
{{- if .Values.priorityClasses }}
{{- $files = append $files (.Files.Get "files/priority-classes.yaml") }}
{{- end }}
{{- if .Values.gpuSharing.fractions }}
{{- $namespace := quote .Values.gpuSharing.reservationNamespace }}
{{- $files = append $files (.Files.Get "files/fractions.yaml" | replace "headrace-reservations" $namespace) }}
{{- end }}

{{- range $files }}
{{- range regexSplit "(?m)^---" . -1 }}
{{- $object := fromYaml . }}
{{- $found := lookup $object.apiVersion $object.kind ($object.metadata.namespace | default "") $object.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $found }}
{{- $sameName := eq (get $owner "meta.helm.sh/release-name") $.Release.Name }}
{{- $sameNamespace := eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace }}
{{- if or (not $found) (and $sameName $sameNamespace) }}
{{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
