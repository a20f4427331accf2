{{- if .Values.flowControl.enabled }}
{{- $name := include "headrace.name" . }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: {{ $name }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ int .Values.flowControl.shares }}
    lendablePercent: 50
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 100}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ $name }}
spec:
  priorityLevelConfiguration: {name: {{ $name }}}
  # After the control plane's own (800), and before those for all service accounts (900, 9000).
  matchingPrecedence: 850
  # So that a burst of binds does not queue ahead of the informer.
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        {{- range include "headrace.callers" . | splitList " " }}
        - kind: ServiceAccount
          serviceAccount:
            name: {{ include "headrace.nameOf" (list $ .) }}
            namespace: {{ quote $.Release.Namespace }}
        {{- end }}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
{{- end }}
