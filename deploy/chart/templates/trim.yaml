{{- if .Values.trim.enabled }}
{{- $it := list . "trim" }}
{{- $sqlite := not .Values.kafka.brokers }}
{{- $writer := list . (include "headrace.runners" .) }}
{{ include "headrace.account" $it }}
---
apiVersion: batch/v1
kind: CronJob
{{ include "headrace.metadata" $it }}
spec:
  schedule: {{ quote .Values.trim.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        {{- include "headrace.podMetadata" $it | nindent 8 }}
        spec:
          {{- include "headrace.podBasics" $it | nindent 10 }}
          restartPolicy: Never
          {{- if $sqlite }}
          # The volume attaches to one node, and SQLite's locks hold only within one.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels:
                      {{- include "headrace.labels" $writer | nindent 22 }}
          {{- end }}
          containers:
            - name: trim
              {{- include "headrace.containerBasics" (list . .Values.trim.resources) | nindent 14 }}
              args:
                - trim
                {{- include "headrace.logArgs" $it | nindent 16 }}
                - --archive=/archive
                - --keep={{ .Values.trim.keep }}
              volumeMounts:
                {{- include "headrace.logMounts" $it | nindent 16 }}
                - {name: archive, mountPath: /archive}
          volumes:
            {{- include "headrace.logVolumes" $it | nindent 12 }}
            {{- if $sqlite }}
            - name: log
              persistentVolumeClaim: {claimName: log-{{ include "headrace.nameOf" $writer }}-0}
            {{- end }}
            - name: archive
              persistentVolumeClaim: {claimName: {{ quote .Values.trim.archiveClaim }}}
{{- end }}
