# For clusters without KAI-Scheduler. Where its CRD is installed, keep that one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.scheduling.run.ai
spec:
  group: scheduling.run.ai
  scope: Cluster
  names: {kind: Queue, listKind: QueueList, plural: queues, singular: queue}
  versions:
    - name: v2
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parentQueue}
        - {name: Priority, type: integer, jsonPath: .spec.priority}
        - {name: GPU quota, type: number, jsonPath: .spec.resources.gpu.quota}
        - {name: GPU limit, type: number, jsonPath: .spec.resources.gpu.limit}
        - {name: GPU fair share, type: string, jsonPath: '.status.fairShare.nvidia\.com/gpu'}
        - {name: GPU allocated, type: string, jsonPath: '.status.allocated.nvidia\.com/gpu'}
        - {name: GPU requested, type: string, jsonPath: '.status.requested.nvidia\.com/gpu'}
        - {name: Dominant share, type: string, jsonPath: .status.dominantShare, priority: 1}
        - {name: Children, type: string, jsonPath: .status.childQueues, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: One team's claim on the cluster. Queues form a tree whose leaves run jobs.
          type: object
          properties:
            spec:
              type: object
              properties:
                displayName:
                  description: A name for people to read.
                  type: string
                parentQueue:
                  description: The queue whose share this one draws on. Empty at the top level.
                  type: string
                priority:
                  description: Surplus goes to siblings of higher priority first. 100 if left out.
                  type: integer
                preemptMinRuntime:
                  description: How long a job is safe from others of its own queue, such as 10m.
                  type: string
                reclaimMinRuntime:
                  description: How long a job is safe from other queues, such as 1h30m.
                  type: string
                resources:
                  type: object
                  properties:
                    gpu:
                      description: In GPUs, which may be fractional.
                      type: object
                      properties: &allowance
                        quota:
                          description: What is guaranteed. -1 is unlimited.
                          type: number
                        limit:
                          description: The most that may be used. -1, or left out, is no cap.
                          type: number
                        overQuotaWeight:
                          description: Its claim on surplus, against its siblings'. 0 is none.
                          type: number
                    cpu:
                      description: In millicores.
                      type: object
                      properties: *allowance
                    memory:
                      description: In millions of bytes.
                      type: object
                      properties: *allowance
            status:
              description: Amounts include those of the queues below.
              type: object
              properties:
                childQueues:
                  type: array
                  items: {type: string}
                allocated:
                  description: What its pods hold.
                  type: object
                  additionalProperties: &quantity
                    x-kubernetes-int-or-string: true
                allocatedNonPreemptible:
                  description: What those of its pods hold that cannot be evicted.
                  type: object
                  additionalProperties: *quantity
                requested:
                  description: What its running and pending pods ask for.
                  type: object
                  additionalProperties: *quantity
                deserved:
                  description: Its guarantee.
                  type: object
                  additionalProperties: *quantity
                fairShare:
                  description: Its guarantee and its part of the surplus, given today's demand.
                  type: object
                  additionalProperties: *quantity
                limit:
                  description: Its cap.
                  type: object
                  additionalProperties: *quantity
                requestable:
                  description: What it asks for, up to its cap.
                  type: object
                  additionalProperties: *quantity
                allocatable:
                  description: The larger of its guarantee and its fair share, up to its cap.
                  type: object
                  additionalProperties: *quantity
                dominantShare:
                  description: Allocated over allocatable, for the resource where that is highest.
                  type: string
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastProbeTime: {type: string, format: date-time}
                      lastTransitionTime: {type: string, format: date-time}
