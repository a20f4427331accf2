apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reservations.headrace.io
spec:
  group: headrace.io
  scope: Cluster
  names:
    {kind: Reservation, listKind: ReservationList, plural: reservations, singular: reservation}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Start, type: string, jsonPath: .spec.start}
        - {name: End, type: string, jsonPath: .spec.end}
        - {name: Queues, type: string, jsonPath: .spec.queues}
        - {name: Nodes, type: integer, jsonPath: .status.nodeCount}
        - {name: In the way, type: integer, jsonPath: .status.jobsInTheWay}
        - {name: Free by, type: string, jsonPath: .status.expectedFree}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: Nodes that only some queues may use for a time, or none, for maintenance.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              # A misspelt `queues` that was pruned would make it a maintenance window, and a
              # misspelt `count` would take every node. Headrace sees it instead, and says so.
              x-kubernetes-preserve-unknown-fields: true
              required: [start, end]
              x-kubernetes-validations:
                - rule: self.start < self.end
                  message: end should be later than start
                - rule: has(self.nodes) != has(self.nodeSelector)
                  message: it should have either nodes or nodeSelector
                - rule: '!has(self.count) || has(self.nodeSelector)'
                  message: count goes with nodeSelector
              properties:
                start: {type: string, format: date-time}
                end: {type: string, format: date-time}
                nodes:
                  description: By name.
                  type: array
                  minItems: 1
                  maxItems: 1000
                  items: {type: string, minLength: 1, maxLength: 253}
                nodeSelector:
                  description: Labels as in a pod's, or else matchLabels and matchExpressions.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                count:
                  description: So many of the nodes that match. If left out, all of them.
                  type: integer
                  minimum: 1
                  maximum: 1000
                queues:
                  description: Who may use the nodes. With none, it is a maintenance window.
                  type: array
                  maxItems: 100
                  items: {type: string, minLength: 1, maxLength: 253}
            status:
              type: object
              properties:
                phase:
                  description: Scheduled, Active, Ended or Invalid.
                  type: string
                message: {type: string}
                nodeCount: {type: integer}
                nodes:
                  description: The first 1,000.
                  type: array
                  items: {type: string}
                expectedFree:
                  description: Left out while a job is in the way whose end nobody knows.
                  type: string
                  format: date-time
                jobsInTheWay: {type: integer}
                inTheWay:
                  description: The 20 that are expected to end last.
                  type: array
                  items:
                    type: object
                    properties:
                      job: {type: string}
                      queue: {type: string}
                      node:
                        description: The first of its reserved nodes.
                        type: string
                      expectedEnd: {type: string, format: date-time}
                overlaps:
                  description: Reservations that have one of its nodes at the same time.
                  type: array
                  items: {type: string}
                unknownNodes:
                  type: array
                  items: {type: string}
                unknownQueues:
                  type: array
                  items: {type: string}
