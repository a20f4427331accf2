apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queuepolicies.headrace.io
spec:
  group: headrace.io
  scope: Cluster
  names:
    {kind: QueuePolicy, listKind: QueuePolicyList, plural: queuepolicies, singular: queuepolicy}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Paused, type: boolean, jsonPath: .spec.paused}
        - {name: Namespaces, type: string, jsonPath: .spec.namespaces}
        - {name: GPU-hours, type: number, jsonPath: .spec.budget.gpuHours}
        - {name: Per, type: string, jsonPath: .spec.budget.per}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Further rules for the Queue of the same name, and for the queues below it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              # A misspelt field that was pruned would leave the queue open. Headrace sees it
              # instead, and starts nothing there until it is mended.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                namespaces:
                  description: Those that may use the queue. With no selector either, all may.
                  type: array
                  items: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                namespaceSelector:
                  description: Namespaces with these labels may use the queue too.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values:
                            type: array
                            items: {type: string}
                paused:
                  description: Nothing new starts, and what runs goes on.
                  type: boolean
                models:
                  description: By GPU model, in which * matches anything. Amounts are in GPUs.
                  type: object
                  maxProperties: 32
                  additionalProperties:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    minProperties: 1
                    properties:
                      quota:
                        description: What is guaranteed. If left out, the Queue's quota applies.
                        type: number
                        minimum: -1
                      limit:
                        description: The most that may be used. -1, or left out, is no cap.
                        type: number
                        minimum: -1
                resources:
                  description: By any other resource that containers request, such as rdma/hca.
                  type: object
                  maxProperties: 32
                  additionalProperties:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    required: [limit]
                    properties:
                      limit:
                        description: A quantity, such as 8 or 500Gi.
                        x-kubernetes-int-or-string: true
                budget:
                  description: Once it is spent, the queue has no guarantee until the next period.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required: [gpuHours, per]
                  properties:
                    gpuHours: {type: number, minimum: 0}
                    per:
                      description: A period of the calendar, in UTC. Weeks begin on Monday.
                      type: string
                      enum: [day, week, month, quarter, year]
                order:
                  description: fifo keeps arrival order. By default, the order with least waiting.
                  type: string
                  enum: [fifo]
