"""Objects and their events, for whatever stands in for an informer."""

from headrace.core.ledger.pods import PodState
from headrace.core.state import ClusterState
from headrace_schemas.events import ObjectDeleted
from headrace_schemas.objects import AnyObject, Kind, Pod
from headrace_schemas.queues import Allowance, Queue

_UNPLACED = {
    "phase": "Pending",
    "terminating": False,
    "deletion_ms": None,
    "grace_ms": None,
    "node": None,
    "started_ms": None,
    "portions": None,
    "unverified": None,
    "extended_claim": None,
    "yields_to": None,
}


def gpu_queue(
    name: str, quota_milli: int, parent: str | None = None, limit_milli: int = -1
) -> Queue:
    """One that rations nothing but GPUs."""
    gpu = Allowance(quota=quota_milli, limit=limit_milli, weight_milli=1000)
    rest = Allowance(quota=-1, limit=-1, weight_milli=1000)
    return Queue(name=name, uid=f"uid-{name}", parent=parent, gpu=gpu, cpu=rest, memory=rest)


def deletion(item: AnyObject) -> ObjectDeleted:
    return ObjectDeleted(kind=item.collection, key=item.key, uid=item.uid)


def unplaced(pod: Pod, **changes: object) -> Pod:
    """The pod as it was created."""
    return pod.model_copy(update={**_UNPLACED, **changes})


def described(pod: PodState) -> Pod:
    """An upsert of this changes nothing. It names no node, and so leaves the pod where it is."""
    return Pod(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        resource_version=pod.resource_version,
        created_ms=pod.created_ms,
        labels=pod.labels,
        scheduler_name=pod.scheduler_name,
        priority=pod.priority,
        phase=pod.phase,
        terminating=pod.terminating,
        deletion_ms=pod.deletion_ms,
        nominated_node=pod.nominated_node,
        started_ms=pod.started_ms,
        needs=(pod.shape.plain or pod.shape).needs,
        resource_claims=pod.resource_claims,
        extended_claim=pod.extended_claim,
        membership=pod.membership,
        yields_to=pod.yields_to,
    )


def objects_of_kind(state: ClusterState, kind: Kind) -> dict[str, AnyObject]:
    if kind == "Node":
        return {name: node.object for name, node in state.nodes.items() if node.object}
    return state.catalog.collections.get(kind, {})


def objects_besides_pods(state: ClusterState) -> list[AnyObject]:
    kinds = ("Node", *sorted(state.catalog.collections))
    return [item for kind in kinds for _, item in sorted(objects_of_kind(state, kind).items())]
