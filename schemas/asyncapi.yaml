asyncapi: 3.0.0
info:
  title: Headrace
  version: '2'
  description: The topics of a Headrace log. Null fields are left out of a value,
    and readers must ignore fields that they do not know. Generated from headrace_schemas.
defaultContentType: application/json
channels:
  log:
    address: '{prefix}.log'
    description: The whole history, in one order. A record may be repeated or fenced,
      and a group of a decision refused, so not everything here took effect.
    parameters:
      prefix:
        description: The prefix in --log.
        default: headrace
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: -1
          retention.bytes: -1
    messages:
      Claimed:
        name: Claimed
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/Claimed.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: Claimed
          required:
          - type
      EventBatch:
        name: EventBatch
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/EventBatch.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: EventBatch
          required:
          - type
      Decision:
        name: Decision
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/Decision.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: Decision
          required:
          - type
      DecisionPart:
        name: DecisionPart
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/DecisionPart.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: DecisionPart
          required:
          - type
  commands:
    address: '{prefix}.commands'
    description: What the binder is told to do. Delivery is at least once; repeats
      have the same id.
    parameters:
      prefix:
        description: The prefix in --log.
        default: headrace
    bindings:
      kafka:
        partitions: 1
        topicConfiguration: {}
    messages:
      BindPod:
        name: BindPod
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/BindPod.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: BindPod
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The pod's namespace/name, or the node's name for PartitionNode.
      EvictPod:
        name: EvictPod
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/EvictPod.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: EvictPod
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The pod's namespace/name, or the node's name for PartitionNode.
      PartitionNode:
        name: PartitionNode
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/PartitionNode.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: PartitionNode
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The pod's namespace/name, or the node's name for PartitionNode.
      ReportPending:
        name: ReportPending
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/ReportPending.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: ReportPending
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The pod's namespace/name, or the node's name for PartitionNode.
  nodes:
    address: '{prefix}.nodes'
    description: A view of the log. The last value of a key is its row, and a null
      value deletes it. Changes within about a second are written as one, and a row
      may be written again.
    parameters:
      prefix:
        description: The prefix in --log.
        default: headrace
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - compact
    messages:
      NodeRow:
        name: NodeRow
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/NodeRow.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: NodeRow
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The node's name.
  jobs:
    address: '{prefix}.jobs'
    description: A view of the log. The last value of a key is its row, and a null
      value deletes it. Changes within about a second are written as one, and a row
      may be written again.
    parameters:
      prefix:
        description: The prefix in --log.
        default: headrace
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - compact
    messages:
      JobRow:
        name: JobRow
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/JobRow.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: JobRow
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The job's namespace/name.
  queues:
    address: '{prefix}.queues'
    description: A view of the log. The last value of a key is its row, and a null
      value deletes it. Changes within about a second are written as one, and a row
      may be written again.
    parameters:
      prefix:
        description: The prefix in --log.
        default: headrace
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - compact
    messages:
      QueueRow:
        name: QueueRow
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/QueueRow.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: QueueRow
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The queue's name.
  runs:
    address: '{prefix}.runs'
    description: Each pod's time on a node, once it has ended. Delivery is at least
      once.
    parameters:
      prefix:
        description: The prefix in --log.
        default: headrace
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: -1
          retention.bytes: -1
    messages:
      Run:
        name: Run
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: ./json/Run.json
        headers:
          type: object
          properties:
            type:
              type: string
              const: Run
          required:
          - type
        bindings:
          kafka:
            key:
              type: string
              description: The run's id.
operations:
  write_log:
    action: send
    channel:
      $ref: '#/channels/log'
  write_commands:
    action: send
    channel:
      $ref: '#/channels/commands'
  write_nodes:
    action: send
    channel:
      $ref: '#/channels/nodes'
  write_jobs:
    action: send
    channel:
      $ref: '#/channels/jobs'
  write_queues:
    action: send
    channel:
      $ref: '#/channels/queues'
  write_runs:
    action: send
    channel:
      $ref: '#/channels/runs'
