"""One of every record, command, event, object and step."""

import headrace_schemas as schemas

COMMAND_ID = schemas.CommandId(log="abc", pool="default", seq=1, index=0)
SLICE = schemas.Slice(resource="nvidia.com/mig-1g.5gb", count=7, used=1)
PROFILE = schemas.MigProfile(resource=SLICE.resource, size=1, starts=(0, 1), max_count=7)
GEOMETRY = {SLICE.resource: 7}
PORTIONS = (schemas.Portion(card=0, card_id="GPU-a", memory_mib=3000, cores=30),)
NEEDS = schemas.Needs(
    requests={"memory": 2**61 + 1},
    gpus=schemas.GpuRequest(
        count=1,
        dialect="hami",
        containers=(schemas.ContainerGpus(count=1, memory_mib=3000, cores=30),),
        rules=schemas.CardRules(models=("A100",), card_order=("numa",), weights_milli=(1, 0, 2)),
    ),
    slices=(SLICE,),
    # An empty affinity matches no node, and a null one every node.
    node_rules=schemas.NodeRules(affinity=(), tolerations=(schemas.Toleration(),)),
    pod_rules=schemas.PodRules(affinity=(schemas.PodTerm(selector=(), topology_key="zone"),)),
)
OBJECTS = [
    schemas.Node(
        name="n1",
        uid="1",
        cards=(schemas.Card(), schemas.Card(model="A100", slices=(SLICE,))),
        dialect="nos-mig",
        slice_milli={SLICE.resource: 143},
        partitioning=schemas.Partitioning(profiles=(PROFILE,)),
    ),
    schemas.Pod(
        namespace="ns",
        name="größe",
        uid="2",
        scheduler_name="headrace",
        needs=NEEDS,
        portions=PORTIONS,
    ),
    schemas.Namespace(name="ns", uid="3"),
    schemas.VolumeClaim(namespace="ns", name="data", uid="4"),
    schemas.Volume(name="disk", uid="5", affinity=()),
    schemas.StorageClass(name="fast", uid="6"),
    schemas.CSINode(name="n1", uid="6a", attach_limits={"disks": 0}),
    schemas.CSIDriver(name="disks", uid="6b", publishes_capacity=True),
    schemas.CSIStorageCapacity(namespace="ns", name="pool", uid="6c", topology=()),
    schemas.VolumeAttachment(name="csi-1", uid="6d", node="n1", driver="disks", volume="disk"),
    # A limit of null allows nothing, and one of -1 everything.
    schemas.Queue(name="team", uid="7", gpu=schemas.Allowance(quota=500, limit=-1)),
    # An empty list of namespaces admits none, and a null one all.
    schemas.QueuePolicy(
        name="team",
        uid="7a",
        namespaces=(),
        models=(schemas.ModelAllowance(pattern="*H100*", quota=0),),
        limits={"rdma/hca": 0},
        budget=schemas.Budget(gpu_hours_milli=1500, per="month"),
    ),
    schemas.ResourceSlice(
        name="n1-gpus",
        uid="7b",
        driver="gpu.nvidia.com",
        pool="n1",
        node_selector=(),
        devices=(schemas.Device(name="gpu-0", gpu=schemas.DeviceGpu(card="GPU-a")),),
    ),
    schemas.DeviceClass(name="gpu", uid="7c", selectors=("ab",)),
    schemas.DeviceTaintRule(name="drain", uid="7d", pool="n1"),
    # A share of a device with no capacities consumes an empty map, and a whole device null.
    schemas.ResourceClaim(
        namespace="ns",
        name="gpu",
        uid="7e",
        spec=schemas.ClaimSpec(requests=((schemas.DeviceRequest(name="a", device_class="gpu"),),)),
        allocation=schemas.Allocation(
            devices=(
                schemas.AllocatedDevice(request="a", driver="d", pool="p", device="0", consumed={}),
            )
        ),
    ),
    schemas.SelectorResults(
        name="1",
        uid="7f",
        results=(schemas.SelectorResult(selectors=("ab",), contents=("cd",), verdicts="10e"),),
    ),
    # An empty selector matches every node, and a null one none.
    schemas.Reservation(name="demo", uid="7b", start_ms=1, end_ms=2, selector=(), count=2),
    schemas.NextJob(name="paper", uid="7c", job="team/train"),
    schemas.PriorityClass(name="train", uid="8", value=50),
    schemas.Topology(name="racks", uid="9", levels=("zone", "rack")),
    schemas.PodGroup(
        namespace="ns",
        name="gang",
        uid="10",
        source="PodGroup.scheduling.run.ai",
        subgroups=(schemas.Subgroup(name="workers", min_member=2),),
    ),
    schemas.Workload(namespace="ns", name="job", uid="11", source="Job.batch", gang=schemas.Gang()),
    schemas.DisruptionBudget(
        namespace="ns", name="half", uid="12", selector=(), min_available="50%"
    ),
]
EVENTS = (
    *(schemas.ObjectUpserted(object=each) for each in OBJECTS),
    schemas.PolicyChanged(policy=schemas.Policy(placement="spread")),
    schemas.ObjectDeleted(kind="Pod", key="ns/a", uid="2"),
    schemas.SyncStarted(kind="Pod"),
    schemas.ObjectsConfirmed(kind="Pod", keys=("ns/a",)),
    schemas.SyncFinished(kind="Pod"),
    schemas.WatchLost(kind="Pod", cause="reset"),
    schemas.WatchResumed(kind="Pod"),
    schemas.Ticked(),
    schemas.BindSucceeded(command=COMMAND_ID, pod="ns/a", node="n1"),
    schemas.BindFailed(command=COMMAND_ID, pod="ns/a", cause="refused"),
    schemas.EvictionSucceeded(command=COMMAND_ID, pod="ns/a"),
    schemas.EvictionFailed(command=COMMAND_ID, pod="ns/a", cause="refused"),
    schemas.PartitionSucceeded(command=COMMAND_ID, node="n1"),
    schemas.PartitionFailed(command=COMMAND_ID, node="n1", cause="timed out"),
    schemas.StartsForecast(
        jobs=(schemas.JobForecast(job="ns/a", forecast=schemas.Forecast(made_ms=5)),)
    ),
)
VERDICT = schemas.Verdict(
    reason="PodSchedulingErrors", causes=(schemas.Cause(constraint="Gpus", nodes=1, most_free=0),)
)
STEPS = (
    schemas.Bind(pod="ns/a", uid="2", node="n1", cards=(0,), portions=PORTIONS),
    schemas.Hold(pod="ns/c", uid="4", node="n1", cards=(1,)),
    schemas.Release(pod="ns/d", uid="5"),
    schemas.Evict(pod="ns/e", uid="6", move_to=schemas.Seat(node="n2")),
    schemas.Partition(node="n1", uid="1", cards=({}, GEOMETRY)),
)
RECORDS = [
    schemas.Claimed(role="allocator", owner="one"),
    schemas.EventBatch(epoch=0, time_ms=5, events=EVENTS),
    schemas.Decision(
        epoch=1,
        seq=1,
        basis_offset=3,
        log_hash="a",
        state_digest="b",
        prev_hash="c",
        engine_version=1,
        time_ms=5,
        groups=(schemas.Group(steps=STEPS),),
        deferrals=(schemas.Deferral(verdict=VERDICT, pods=("ns/b",)),),
        wake_ms=0,
    ),
    schemas.DecisionPart(
        epoch=1,
        seq=2,
        basis_offset=4,
        index=1,
        continues=True,
        groups=(schemas.Group(steps=STEPS),),
    ),
]
COMMANDS = [
    schemas.BindPod(
        id=COMMAND_ID, pod="ns/a", uid="2", resource_version="7", node="n1", expires_ms=9
    ),
    schemas.EvictPod(
        id=COMMAND_ID, pod="ns/e", uid="6", action="reclaim", message="For a", expires_ms=9
    ),
    schemas.PartitionNode(
        id=COMMAND_ID,
        node="n1",
        uid="1",
        dialect="nos-mig",
        cards=(GEOMETRY,),
        previous=({},),
        expires_ms=9,
    ),
    schemas.ReportPending(id=COMMAND_ID, pod="ns/b", uid="3", reason="Gated", message="Waiting"),
]
_MAPS = (
    "attach_limits",
    "labels",
    "limits",
    "allocatable",
    "requests",
    "used",
    "min_member_by_part",
    "slice_milli",
)


def with_added_fields(value):
    """As a later release might write it. The keys of a map, such as a geometry, are no fields."""
    if isinstance(value, list):
        return [with_added_fields(each) for each in value]
    if not isinstance(value, dict) or value in ({}, GEOMETRY):
        return value
    fields = {key: each if key in _MAPS else with_added_fields(each) for key, each in value.items()}
    return fields | {"added_later": {"any": ["thing"]}}
