{{- if .Values.trim.enabled }}
{{- $it := list . "trim" }}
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
            - name: archive
              persistentVolumeClaim: {claimName: {{ quote .Values.trim.archiveClaim }}}
{{- end }}
