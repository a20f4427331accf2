# For clusters without KAI-Scheduler. Where its CRD is installed, keep that one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: topologies.kai.scheduler
spec:
  group: kai.scheduler
  scope: Cluster
  names: {kind: Topology, listKind: TopologyList, plural: topologies, singular: topology}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Widest, type: string, jsonPath: '.spec.levels[0].nodeLabel'}
        - {name: Narrowest, type: string, jsonPath: '.spec.levels[-1:].nodeLabel'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: How nodes nest, such as in zones, then blocks, then racks.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [levels]
              properties:
                levels:
                  description: Widest first.
                  type: array
                  minItems: 1
                  items:
                    type: object
                    required: [nodeLabel]
                    properties:
                      nodeLabel:
                        description: Nodes with the same value of this label form one domain.
                        type: string
                        minLength: 1
                      alias:
                        description: Another name by which jobs may ask for this level.
                        type: string
                        minLength: 1
