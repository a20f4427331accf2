# For clusters without KAI-Scheduler. Where its CRD is installed, keep that one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.run.ai
spec:
  group: scheduling.run.ai
  scope: Namespaced
  names:
    {kind: PodGroup, listKind: PodGroupList, plural: podgroups, singular: podgroup, shortNames: [pg]}
  versions:
    - name: v2alpha2
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Queue, type: string, jsonPath: .spec.queue}
        - {name: Minimum, type: integer, jsonPath: .spec.minMember}
        - {name: Class, type: string, jsonPath: .spec.priorityClassName}
        - name: GPU allocated
          type: string
          jsonPath: '.status.resourcesStatus.allocated.nvidia\.com/gpu'
        - name: Waiting for
          type: string
          jsonPath: '.status.schedulingConditions[*].reasons[*].reason'
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A job. Pods join it with the annotation pod-group-name.
          type: object
          properties:
            spec:
              type: object
              properties:
                minMember:
                  description: None of its pods starts until this many can. 1 if left out.
                  type: integer
                  format: int32
                  minimum: 0
                minSubGroup:
                  description: It starts once this many of its topmost subgroups can. All if left out.
                  type: integer
                  format: int32
                  minimum: 0
                queue:
                  description: The leaf queue that pays for it.
                  type: string
                priorityClassName:
                  description: The PriorityClass that ranks it within its queue.
                  type: string
                preemptibility:
                  description: Left out, the job can be evicted if its priority is below 100.
                  type: string
                  enum: [preemptible, non-preemptible]
                topologyConstraint: &topology
                  description: Keeps pods close together.
                  type: object
                  properties:
                    topology:
                      description: The name of a Topology.
                      type: string
                    requiredTopologyLevel:
                      description: A level's node label or alias, whose value the pods must share.
                      type: string
                    preferredTopologyLevel:
                      description: A node label whose value they share if there is room.
                      type: string
                subGroups:
                  description: >-
                    A tree of parts, each with its own minimum. Pods join a leaf with the label
                    kai.scheduler/subgroup-name.
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, minLength: 1}
                      minMember: {type: integer, format: int32, minimum: 0}
                      minSubGroup: {type: integer, format: int32, minimum: 0}
                      parent: {type: string}
                      topologyConstraint: *topology
                preemptionDelay:
                  description: Nobody is evicted for it until it has waited this long, such as 5m.
                  type: string
                stalenessGracePeriod:
                  description: >-
                    How long it may run below its minimum before it can be evicted for that.
                    A negative duration is for ever.
                  type: string
                markUnschedulable:
                  description: False keeps the Unschedulable condition off its pods.
                  type: boolean
                schedulingBackoff:
                  description: -1, the default, keeps trying. 1 gives up after one failure in a pool.
                  type: integer
                  format: int32
                parallelism: &unused
                  description: Accepted, and has no effect on placement.
                  type: integer
                  format: int32
                completions: *unused
                backoffLimit: *unused
            status:
              type: object
              properties:
                phase: {type: string}
                pending: &count {type: integer, format: int32}
                running: *count
                succeeded: *count
                failed: *count
                resourcesStatus:
                  description: What its pods ask for and hold.
                  type: object
                  properties:
                    requested: &resources
                      type: object
                      additionalProperties:
                        x-kubernetes-int-or-string: true
                    allocated: *resources
                    allocatedNonPreemptible: *resources
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      transitionID: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                schedulingConditions:
                  description: Why it has no place, for each node pool that has tried.
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      nodePool: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      transitionID: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      reasons:
                        type: array
                        items:
                          type: object
                          properties:
                            reason: {type: string}
                            message: {type: string}
                            details:
                              type: object
                              properties:
                                queueDetails:
                                  type: object
                                  properties:
                                    name: {type: string}
                                    queueRequestedResources: *resources
                                    queueDeservedResources: *resources
                                    queueAllocatedResources: *resources
                                    queueAllocatedNonPreemptibleResources: *resources
                                    queueResourceLimits: *resources
                                    podGroupRequestedResources: *resources
                                    podGroupRequestedNonPreemptibleResources: *resources
