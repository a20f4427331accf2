{{/* Like the next, it takes (list $ COMPONENT). The component's values have a `certificate`. */}}
{{- define "headrace.tlsSecret" -}}
{{- $certificate := (get (first .).Values (last .)).certificate }}
{{- $suffix := ternary "-issued" "-tls" (eq $certificate.source "certManager") }}
{{- $certificate.secretName | default (print (include "headrace.nameOf" .) $suffix) }}
{{- end }}

{{/*
The objects that give a component's Service a certificate. Takes (list $ COMPONENT RESULT), and sets
RESULT's `authority`, or else the `annotations` by which cert-manager fills that in.
*/}}
{{- define "headrace.certificate" -}}
{{- $root := first . }}
{{- $it := slice . 0 2 }}
{{- $result := last . }}
{{- $name := include "headrace.nameOf" $it }}
{{- $host := printf "%s.%s.svc" $name $root.Release.Namespace }}
{{- $certificate := (get $root.Values (last $it)).certificate }}
{{- $secret := include "headrace.tlsSecret" $it }}
{{- $_ := set $result "authority" (b64enc $certificate.caBundle) }}
{{- if eq $certificate.source "generated" }}
{{- /* A new authority would not match the old pods, which could not be reached meanwhile. */}}
{{- $files := (lookup "v1" "Secret" $root.Release.Namespace $secret).data }}
{{- if not $files }}
{{- $ca := genCA (print $name "-authority") 3650 }}
{{- $leaf := genSignedCert $name nil (list $host) 3650 $ca }}
{{- $files = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
{{- $_ := set $result "authority" (get $files "ca.crt") }}
apiVersion: v1
kind: Secret
{{ include "headrace.metadata" (list $root (print (last $it) "-tls")) }}
type: kubernetes.io/tls
data: {{ toJson $files }}
---
{{- else if eq $certificate.source "certManager" }}
{{- $_ := set $result "annotations" (dict "cert-manager.io/inject-ca-from" (print $root.Release.Namespace "/" $name)) }}
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "headrace.metadata" $it }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "headrace.metadata" $it }}
spec:
  secretName: {{ $secret }}
  dnsNames: [{{ $host }}]
  issuerRef: {name: {{ $name }}}
---
{{- end }}
{{- end }}
