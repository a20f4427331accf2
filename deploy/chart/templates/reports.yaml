{{- define "headrace.reportsContainer" -}}
{{- $it := list . "reports" -}}
name: reports
{{ include "headrace.containerBasics" (list . .Values.reports.resources) }}
args:
  - serve-reports
  {{- include "headrace.logArgs" $it | nindent 2 }}
  - {{ print "--host=" .Values.listenAddress | quote }}
  - --port=8444
  - --tls-cert=/etc/headrace/reports/tls.crt
  - --tls-key=/etc/headrace/reports/tls.key
  - --log-format={{ .Values.logFormat }}
ports:
  - {name: reports, containerPort: 8444}
readinessProbe:
  httpGet: {scheme: HTTPS, port: reports, path: /healthz}
  timeoutSeconds: 5
volumeMounts:
  {{- include "headrace.logMounts" $it | nindent 2 }}
  - {name: reports, mountPath: /etc/headrace/reports, readOnly: true}
{{- end }}

{{- define "headrace.reportsVolume" -}}
- name: reports
  secret: {secretName: {{ include "headrace.tlsSecret" (list . "reports") | quote }}}
{{- end }}

{{- if .Values.reports.enabled }}
{{- $it := list . "reports" }}
{{- $name := include "headrace.nameOf" $it }}
{{- $host := ternary (list . (include "headrace.runners" .)) $it (empty .Values.kafka.brokers) }}
{{- $account := dict "kind" "ServiceAccount" "name" (include "headrace.nameOf" $host) "namespace" .Release.Namespace }}
{{- $tls := dict }}
{{- include "headrace.certificate" (list . "reports" $tls) }}
apiVersion: v1
kind: Service
{{ include "headrace.metadata" $it }}
spec:
  {{- if not .Values.kafka.brokers }}
  # Its pod is the scheduler's, which a stall makes unready.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "headrace.labels" $host | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: reports}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.reports.headrace.io
  {{- with $tls.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  group: reports.headrace.io
  version: v1alpha1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: {{ quote .Release.Namespace }}, name: {{ $name }}}
  {{- with $tls.authority }}
  caBundle: {{ . }}
  {{- end }}
---
# Anybody may ask. Each answer is cut down to the namespaces in which they may list pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-reader
rules:
  - {apiGroups: [reports.headrace.io], resources: [joblists, explanations], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{{ toJson $account }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects: [{{ toJson $account }}]
{{- if .Values.kafka.brokers }}
---
{{ include "headrace.account" $it }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "headrace.metadata" $it }}
spec:
  replicas: {{ int .Values.reports.replicas }}
  selector:
    matchLabels:
      {{- include "headrace.labels" $it | nindent 6 }}
  template:
    {{- include "headrace.podMetadata" $it | nindent 4 }}
    spec:
      {{- include "headrace.podBasics" $it | nindent 6 }}
      {{- include "headrace.apart" $it | nindent 6 }}
      containers:
        - {{ include "headrace.reportsContainer" . | indent 10 | trim }}
      volumes:
        {{- include "headrace.logVolumes" $it | nindent 8 }}
        {{- include "headrace.reportsVolume" . | nindent 8 }}
{{- end }}
{{- end }}
