# For the JSON Schemas: what the fields mean that have no docstring in their models.
# A model's own entry wins over that of a model that it extends, and that over `any`.

any:
  type: Names the model. The record's `type` header says the same.
  kind: Names the model of this object.
  step: Names the model of this step.
  version: Of this value's format. A reader must stop at one that it does not know.
  name: The object's `metadata.name`.
  namespace: The object's `metadata.namespace`.
  uid: The object's `metadata.uid`.
  labels: The object's `metadata.labels`.
  created_ms: Its `creationTimestamp`, in milliseconds since 1970.
  terminating: It has a `deletionTimestamp`.
  pod: The pod's `namespace/name`.
  node: The node's name.
  offset: Of the last record of the log that changed this row.
  command: The command that this is the outcome of.
  cause: What went wrong, in words.
  charge: Its position among the decision's `charges`. Null at format level 1.
  driver: The name of the DRA driver.
  pool: The driver's pool of devices.
  selectors: The ids of CEL selectors, all of which a device must meet.
  binding_conditions: These must be true in the claim's status before a pod is bound.
  binding_failure_conditions: If one of these becomes true, the allocation is given up.
  admin_access: It only monitors the device, and keeps nobody else from it.
  tolerations: The taints that it tolerates.
  taints: Its taints.
  storage_class: The name of its StorageClass.
  attributes_class: The name of its VolumeAttributesClass.
  size_bytes: What it asks for or holds.
  access_modes: Such as `ReadWriteOnce`.
  volume_mode: "`Filesystem` or `Block`."
  owner: Its controller.
  wishes: The settings that it gives its job.
  min_member: The fewest pods with which the gang starts.
  subgroups: The parts of the gang, each with its own minimum.
  topology: The domain that its pods must share, or prefer to.
  topology_key: The node label whose values are the domains.
  memory_mib: GPU memory.
  model: The GPU's, such as `NVIDIA-H100-80GB-HBM3`.
  numa: The card's NUMA node.
  cordoned: The node's `spec.unschedulable`.
  ready: Its `Ready` condition is true.
  allocatable: The node's `status.allocatable`. `cpu` is in millicores.
  dialect: The device plugin or node agent that hands out its GPUs. Null is whole cards.
  display_name: The Queue's `spec.displayName`.
  preemptible: It may be evicted for other jobs, and may go beyond its queue's quota.
  paused: The queue starts nothing new.
  namespaces: The namespaces that may use the queue.

CommandId:
  log: The id of the log, from its first record or its last fresh start.
  pool: The node pool.
  index: Its position among that decision's commands.
PodCommand:
  id: The same each time that the command is sent.
  uid: The pod's.
BindPod:
  resource_version: Of the pod when it was decided for. The binder's writes depend on it.
  node_uid: The node's. A node that was made anew is not the same.
  cards: The indexes of the node's cards that it gets.
  volumes: How each of its unbound volume claims is to be satisfied.
EvictPod:
  action: The rule under which it is evicted.
  expires_ms: In log time. Later than this the command fails instead of starting.
ReportPending:
  reason: A code for why it waits.
  message: The same in words, with figures.
PartitionNode:
  id: The same each time that the command is sent.
  uid: The node's.
  dialect: The agent that carries it out.
VolumeBinding:
  claim: The name of the PersistentVolumeClaim, in the pod's namespace.
  claim_uid: That claim's.
QueueFigures:
  name: The queue's.
  allocated: What its pods have.
  deserved: Its quota.
  fair_share: Its quota, and its part of the surplus.
Charge:
  priority: The job's.
Seat:
  cards: The indexes of the node's cards that the pod gets.
Bind:
  uid: The pod's.
  volumes: How each of its unbound volume claims is to be satisfied.
Hold:
  uid: The pod's.
  backfill_for: It borrows nodes that are kept for this job.
Release:
  uid: The pod's.
Evict:
  uid: The pod's.
Partition:
  uid: The node's.
Group:
  action: What it does, and the rule for its evictions.
  steps: In the order in which they take effect.
ReservedNodes:
  reservation: Its name.
  uid: The Reservation's.
  nodes: Their names.
Cause:
  constraint: What ruled them out.
  nodes: How many.
  needed: What the pod asks for, where the constraint is an amount.
Verdict:
  reason: A code for why it waits.
  figures: The amounts, which may change while the cause stays.
  causes: Why each node does not fit.
Deferral:
  verdict: Their reason.
  pods: Each one's `namespace/name`.
Bookmark:
  began_ms: The log time at which the review began.
  evicted: The review has evicted somebody.
Pause:
  until_ms: In log time.
Slice:
  count: How many there are, or are asked for.
MigInstance:
  profile: Such as `1g.5gb`.
  start: Its first position on the card.
  size: How many positions it takes.
InstanceProfile:
  size: How many of a card's positions an instance takes.
  starts: The positions at which one may begin.
Card:
  id: Its UUID, if the node's agent tells it.
  mode: HAMi's mode of sharing it.
MigProfile:
  resource: Such as `nvidia.com/mig-1g.5gb`.
  size: How many of a card's positions an instance takes.
  starts: The positions at which one may begin.
  max_count: The most that one card can have.
ContainerGpus:
  count: How many cards.
  cores: In percent of a card.
CardRules:
  barred_models: Parts of the names of models that it refuses.
  ids: The only cards that it accepts. With none, any.
  barred_ids: Cards that it refuses.
  modes: The modes of sharing that it accepts. With none, any.
  idle_only: It takes only a card that nobody else uses.
  node_order: Its own choice among nodes, in the place of the policy's.
  card_order: What it prefers among a node's cards, weightiest first.
GpuRequest:
  count: How many cards.
  milli: Thousandths of each.
  rules: Which cards it accepts and prefers.
Portion:
  card: The card's index on its node.
  memory_percent: Of the card's memory.
  cores: In percent of the card.
  passing: It is an init container's, which ends before the next container starts.
Capacity:
  value: How much the device has.
  default: What a request takes that names no amount.
  min: The least that a request takes.
  max: The most that a request may take.
  step: A request is rounded up to `min` and a multiple of this.
Device:
  name: Unique within its pool.
  attributes: By their names with domains.
  capacity: By their names with domains.
  consumes: What it takes of each of its pool's shared counters.
  node: The one node that reaches it.
  node_selector: The nodes that reach it.
  binds_to_node: Once allocated, it is for the chosen node alone.
ResourceSlice:
  generation: Of its pool. Only the highest counts.
  slice_count: How many slices that generation has.
  node: The one node that reaches its devices.
  node_selector: The nodes that reach its devices.
  all_nodes: Every node reaches its devices.
  devices: In the slice's own order.
  counters: Its `sharedCounters`, by set and name.
SelectorResults:
  results: Which devices meet which selectors.
DeviceClass:
  extended_resource: The resource name under which pods may ask for its devices.
  has_config: It has configuration for the driver, which the log leaves out.
DeviceTaintRule:
  device: The device's name.
  device_class: The name of a DeviceClass.
  taint: What it adds to those devices.
DeviceRequest:
  device_class: The name of its DeviceClass.
  count: How many devices.
  capacity: The least that it needs of each capacity.
ClaimSpec:
  constraints: On the attributes of the devices that it gets.
AllocatedDevice:
  request: The name of the request that it serves.
  device: Its name.
Allocation:
  devices: One entry for each device or share.
ResourceClaim:
  spec: What it asks for.
PodClaim:
  entry: Its name in the pod's spec.
ClaimAllocation:
  claim: The ResourceClaim's name.
DeviceNeeds:
  claims: One for each of the pod's ResourceClaims.
  counted_gpu_milli: What they add to its queue's demand, in thousandths of a GPU.
Policy:
  scheduler_names: The values of `schedulerName` that Headrace serves.
  placement: How it chooses among the nodes that fit.
  evictions: Whether any pod may be evicted.
  saturation_multiplier_milli: From 1000. Higher makes it harder to reclaim beyond a fair share.
  reclaim_min_runtime_from: Whose `reclaimMinRuntime` protects a victim.
  usage_half_life_ms: How fast past use is forgotten. Null weighs the whole window equally.
  hami_scoring: Which of HAMi's ways to score nodes is followed.
  hami_card_order: How a card is chosen for a HAMi share.
PolicyChanged:
  policy: The settings from here on.
ObjectUpserted:
  object: Reduced to what scheduling needs.
ObjectDeleted:
  kind: The object's collection, such as `Pod` or `Job.batch`.
  key: Its name, or `namespace/name`.
SyncStarted: &listed
  kind: The collection, such as `Pod` or `Job.batch`.
SyncFinished: *listed
WatchLost: *listed
WatchResumed: *listed
ObjectsConfirmed:
  <<: *listed
  keys: Each one's name, or `namespace/name`.
Forecast:
  made_ms: The log time at which it was made.
  earliest_ms: The early end of its range.
  no_basis: Why there is no time.
JobForecast:
  forecast: Its new one.
StartsForecast:
  jobs: One entry for each.
TopologyRule:
  required: The level within one of whose domains the pods must be.
  preferred: The level that is tried first.
Wishes:
  queue: The name of its queue.
  priority_class: The name of its PriorityClass.
  pool: The node pool that it is for. Null is this log's own.
  never_preempts: Nobody is evicted for it.
Subgroup:
  name: Unique within its gang.
  parent: The subgroup that it is part of.
Reference:
  collection: Its kind and API group, such as `Job.batch`.
Membership:
  group: The PodGroup that it names.
  task_priority: Among its job's pods, a higher one starts first.
PodGroup:
  priority: The one that its spec states, which may not be the job's.
  marks_unschedulable: Its pending pods get the `Unschedulable` condition.
  started_ms: When another scheduler last started it.
  stale_since_ms: When another scheduler found it below its minimum.
  evicted_ms: When another scheduler last evicted it.
Gang:
  min_subgroups: How many of its topmost subgroups must have their minimum. Null is all of them.
Workload:
  default_priority_class: For its pods that name none.
DisruptionBudget:
  selector: The pods that it covers. Null is none.
  min_available: Its `minAvailable`.
  max_unavailable: Its `maxUnavailable`.
Node:
  cards: Its GPUs, by index.
  partitioning: Set if an agent can repartition its cards.
  unhealthy: The devices that its plugin reports as unhealthy.
ClaimUse:
  name: The PersistentVolumeClaim's.
InlineDisk:
  handle: What identifies the disk.
Obstacle:
  detail: What it is, in words.
Needs:
  gpus: Whole cards, fractions or shares.
  node_rules: Its node selector, node affinity and tolerations.
  pod_rules: Its pod affinity, anti-affinity and topology spread.
  host_ports: Those that its containers take.
  claims: The PersistentVolumeClaims that it mounts.
  disks: The disks that it names itself.
  gates: Its scheduling gates.
  obstacle: What keeps it pending, whatever the cluster holds.
Pod:
  scheduler_name: Its `spec.schedulerName`.
  priority: Its `spec.priority`.
  phase: Its `status.phase`.
  node: Its `spec.nodeName`.
  started_ms: Its `status.startTime`.
  needs: All that it asks of its place.
  membership: What it says of its job.
VolumeClaim:
  selector: Of the volumes that it accepts.
  volume: The name of its PersistentVolume.
  lost: That volume is gone.
  selected_node: The node for which its volume is being provisioned.
  owner_uid: Of its controller.
Volume:
  available: Its phase is `Available`.
  claim_uid: Of the claim that it is kept for.
  handle: Its `volumeHandle`.
StorageClass:
  waits_for_consumer: Its `volumeBindingMode` is `WaitForFirstConsumer`.
  provisions: Its provisioner can make new volumes.
  provisioner: Its `provisioner`.
VolumeAttachment:
  driver: The CSI driver that attaches it.
Allowance:
  quota: What the queue is guaranteed.
  weight_milli: Its `overQuotaWeight`, in thousandths.
Queue:
  parent: The name of its parent queue.
  priority: Among its siblings, a higher one gets surplus first.
  gpu: In thousandths of a GPU.
  cpu: In millicores.
  memory: In bytes.
  preempt_min_runtime_ms: How long its jobs run before a higher priority may evict them.
  reclaim_min_runtime_ms: How long its jobs run before another queue may reclaim from them.
  pool: The node pool that it belongs to. Null is this log's own.
ModelAllowance:
  limit: The most that the queue may have. Null is no limit.
Budget:
  gpu_hours_milli: For each period, in thousandths of a GPU-hour.
QueuePolicy:
  models: Its quotas and limits by GPU model.
  budget: The GPU-hours for which its guarantee holds.
PriorityClass:
  value: A higher one is served first.
  global_default: It is for the pods that name none.
Claimed:
  role: The one that is taken over.
EventBatch:
  time_ms: When it was written. An informer's batch sets the log time.
  events: In the order in which they take effect.
Decision:
  epoch: The offset of its allocator's claim.
  seq: One more than that of the last accepted decision.
  state_digest: A hash of the ledger at the basis.
  engine_version: Of the engine that made it.
  time_ms: The log time at its basis.
  groups: Each is accepted or refused as a whole.
  deferrals: The pods whose reason for waiting is new.
  pause: Set while victims and reasons are sought only for new pods.
Reservation:
  start_ms: Its `spec.start`.
  end_ms: Its `spec.end`.
  nodes: Their names.
CardRow:
  index: Its position on the node.
  id: Its UUID, if the node's agent tells it.
  cores: In percent, where the agent divides compute.
  slots: How many containers may share it.
  fault: Why it takes no new pods.
  used_memory_mib: By the pods that are bound to it.
  used_cores: In percent.
  used_slots: How many containers share it.
DeviceCount:
  count: How many such devices the node has.
  used: How many of them are allocated.
NodeRow:
  problem: Why the node could not be read in full. It then takes no pods.
  used: By its pods, in the units of `allocatable`.
  cards: Its GPUs, by index.
PodRow:
  stage: How far it has come. `waiting` is nominated to a node, and `reserved` is being bound.
  cards: The indexes of its node's cards that it has.
  portions: Each container's part of those cards.
  requests: By resource, without GPUs. `cpu` is in millicores.
  reason: A code for why it waits.
  message: The same in words, with figures.
Share:
  gpu: In GPUs.
  cpu: In millicores.
  memory: In bytes.
Ratios:
  gpu: For GPUs.
  cpu: For CPUs.
  memory: For memory.
JobRow:
  name: Of its gang, or of its one pod.
  queue: The name of its queue.
  priority: Within its queue, a higher one is served first.
  started_ms: The log time of its first bind.
  stale_since_ms: Since when it has run with fewer pods than its minimum.
  allocated: What its pods have.
  request: What its pods have or ask for.
  pods: In the order in which they start.
ModelRow:
  limit: The most that the queue may have. Null is no limit.
  fair_share: Its quota, and its part of the surplus.
  allocated: What its pods have.
  non_preemptible: The part of that which cannot be evicted.
LimitRow:
  limit: The most that the queue may have.
  allocated: What its pods have.
BudgetRow:
  gpu_hours: For each period.
  per: The calendar period, in UTC.
  spent: In this period.
  left: In this period.
  renews_ms: When the next period begins.
QueueRow:
  parent: The name of its parent queue.
  children: The names of the queues directly below it.
  priority: Among its siblings, a higher one gets surplus first.
  deserved: Its quota, which it is guaranteed.
  limit: The most that it may have.
  over_quota_weight: Its weight when the surplus is divided.
  fair_share: Its quota, as far as it asks for that, and its part of the surplus.
  allocated: What its pods have, with those of the queues below.
  non_preemptible: The part of that which cannot be evicted.
  request: What its pods have or ask for, without those that could never run.
  requestable: Its request, up to its limit.
  allocatable: The larger of its quota and its fair share, up to its limit.
  dominant_share: What it has as a part of `allocatable`, for the resource where that is most.
  namespace_selector: Of further namespaces that may use it.
  models: By each pattern of its QueuePolicy.
  resources: Its limits on other resources.
  budget: Its GPU-hours, if its QueuePolicy has a budget.
Requirement:
  key: The label's.
  operator: As in a Kubernetes selector.
  values: What the operator compares with.
NodeTerm:
  labels: On the node's labels.
  fields: On the node's name.
NodePreference:
  weight: A higher one counts for more.
  term: The nodes that it prefers.
Taint: &taint
  key: Its `key`.
  value: Its `value`.
  effect: Its `effect`.
Toleration: *taint
NodeRules:
  selector: The pod's `nodeSelector`.
  preferences: Its preferred node affinity.
PodTerm:
  selector: Of the pods. Null matches none.
  namespaces: Their names.
  namespace_selector: Of further namespaces.
PodPreference:
  term: The pods that it prefers to be near, or away from.
Spread:
  selector: Of the pods that are counted.
  max_skew: Its `maxSkew`.
  min_domains: Its `minDomains`.
  required: Its `whenUnsatisfiable` is `DoNotSchedule`.
  honors_affinity: Only the nodes that the pod selects are counted.
  honors_taints: Only the nodes whose taints it tolerates are counted.
PodRules:
  affinity: Its required pod affinity.
  anti_affinity: Its required pod anti-affinity.
  preferences: Its preferred pod affinity and anti-affinity.
  spread: Its topology spread constraints.
HostPort:
  port: Its number.
  protocol: "`TCP`, `UDP` or `SCTP`."
