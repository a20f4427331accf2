import json
from typing import get_args

import pytest
from pydantic import ValidationError

import headrace_schemas as schemas
from headrace_schemas.objects import AnyObject

COMMAND_ID = schemas.CommandId(log="abc", pool="default", seq=1, index=0)
NEEDS = schemas.Needs(
    requests={"memory": 2**61 + 1},
    gpus=schemas.GpuRequest(count=1, milli=250),
    # An empty affinity matches no node, and a null one every node.
    node_rules=schemas.NodeRules(affinity=(), tolerations=(schemas.Toleration(),)),
    pod_rules=schemas.PodRules(affinity=(schemas.PodTerm(selector=(), topology_key="zone"),)),
)
OBJECTS = [
    schemas.Node(name="n1", uid="1", cards=(schemas.Card(), schemas.Card(model="T4"))),
    schemas.Pod(namespace="ns", name="größe", uid="2", scheduler_name="headrace", needs=NEEDS),
    schemas.Namespace(name="ns", uid="3"),
    schemas.VolumeClaim(namespace="ns", name="data", uid="4"),
    schemas.Volume(name="disk", uid="5", affinity=()),
    schemas.StorageClass(name="fast", uid="6"),
    # A limit of null allows nothing, and one of -1 everything.
    schemas.Queue(name="team", uid="7", gpu=schemas.Allowance(quota=500, limit=-1)),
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
)
VERDICT = schemas.Verdict(
    reason="PodSchedulingErrors", causes=(schemas.Cause(constraint="Gpus", nodes=1, most_free=0),)
)
STEPS = (
    schemas.Bind(pod="ns/a", uid="2", node="n1", cards=(0,)),
    schemas.Hold(pod="ns/c", uid="4", node="n1", cards=(1,)),
    schemas.Release(pod="ns/d", uid="5"),
    schemas.Evict(pod="ns/e", uid="6", move_to=schemas.Seat(node="n2")),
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
]
COMMANDS = [
    schemas.BindPod(
        id=COMMAND_ID, pod="ns/a", uid="2", resource_version="7", node="n1", expires_ms=9
    ),
    schemas.EvictPod(
        id=COMMAND_ID, pod="ns/e", uid="6", action="reclaim", message="For a", expires_ms=9
    ),
    schemas.ReportPending(id=COMMAND_ID, pod="ns/b", uid="3", reason="Gated", message="Waiting"),
]
every_message = pytest.mark.parametrize(
    ("message", "decode"),
    [pytest.param(each, schemas.decode_record, id=each.type) for each in RECORDS]
    + [pytest.param(each, schemas.decode_command, id=each.type) for each in COMMANDS],
)


def with_added_fields(value):
    if isinstance(value, list):
        return [with_added_fields(each) for each in value]
    if not isinstance(value, dict):
        return value
    maps = ("labels", "allocatable", "requests", "min_member_by_part")
    fields = {key: each if key in maps else with_added_fields(each) for key, each in value.items()}
    return fields | {"added_later": {"any": ["thing"]}}


def test_samples_cover_every_type():
    assert set(map(type, RECORDS)) == set(get_args(schemas.Record))
    assert set(map(type, COMMANDS)) == set(get_args(schemas.Command))
    assert set(map(type, EVENTS)) == set(get_args(get_args(schemas.Event)[0]))
    assert set(map(type, OBJECTS)) == set(get_args(AnyObject))
    assert set(map(type, STEPS)) == set(get_args(get_args(schemas.Step)[0]))


@every_message
def test_round_trip_keeps_values_and_bytes(message, decode):
    decoded = decode(message.encode())

    assert (decoded, decoded.encode()) == (message, message.encode())


@pytest.mark.parametrize("field", ["stale_gang_grace_ms", "starvation_ms"])
def test_policy_that_says_never_still_does_when_read_back(field):
    changed = schemas.PolicyChanged(policy=schemas.Policy(**{field: schemas.NEVER}))
    batch = schemas.EventBatch(time_ms=0, events=(changed,))

    assert schemas.decode_record(batch.encode()) == batch


@every_message
def test_added_fields_are_tolerated_at_every_depth(message, decode):
    later = with_added_fields(json.loads(message.encode()))

    assert decode(json.dumps(later).encode()) == message


@pytest.mark.parametrize("kind", ["Claimed", "NotYetInvented"])
def test_newer_format_is_told_from_damage(kind):
    value = {"type": kind, "version": schemas.FORMAT_VERSION + 1, "role": "informer", "owner": "x"}

    with pytest.raises(schemas.NewerFormatError):
        schemas.decode_record(json.dumps(value).encode())


@pytest.mark.parametrize("value", [b"", b"null", b"{}", b'{"type":"Claimed","version":1}'])
def test_damage_is_a_validation_error(value):
    with pytest.raises(ValidationError):
        schemas.decode_record(value)
