"""Folding upserts and deletions, whatever their kind."""

from collections.abc import Mapping, Set

from headrace.core.fold import nodes, pods
from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState
from headrace_schemas.groups import Workload
from headrace_schemas.objects import AnyObject, Kind


def upsert(state: ClusterState, item: AnyObject) -> None:
    if state.listed and item.collection in state.listed:
        state.listed[item.collection].add(item.key)
    if item.kind == "Pod":
        pods.upsert(state, item)
        return
    kind, had_queues, before = item.collection, bool(state.catalog.queues), None
    if item.kind == "Node":
        nodes.describe(state, item.name, item)
    else:
        before = state.catalog.put(item)
        if kind == "DisruptionBudget":
            state.catalog.budget_offsets[item.key] = state.chain.offset
    state.digest.put(f"{kind} {item.key}", f"{item.uid} {state.chain.offset}")
    # Each new informer lists everything again. Format 1 regrouped for that, which its digest shows.
    if before == item and kind != "DisruptionBudget" and state.chain.format >= 2:
        return
    if isinstance(before, Workload) and before.uid != item.uid:
        _count_successes(state, before, is_gone=True)
    if item.kind == "Workload" and item.succeeded:
        _count_successes(state, item)
        # A Job of many pods says this many times, and its pods stay in the jobs that they are in.
        if before == item.model_copy(update={"succeeded": getattr(before, "succeeded", None)}):
            return
    _changed(state, kind, item.key, had_queues)


def _count_successes(state: ClusterState, owner: Workload, *, is_gone: bool = False) -> None:
    """In the gangs of its own pods or, once those are gone, of the rest of its JobSet."""
    sources = [(owner.collection, owner.key)]
    if owner.part and owner.owner:
        sources.append((owner.owner.collection, f"{owner.namespace}/{owner.owner.name}"))
    for source in sources:
        gangs: dict[Job, PodState] = {}
        for pod in state.dependents_of(source):
            if (job := pod.job) and job.progress and gangs.setdefault(job, pod).key > pod.key:
                gangs[job] = pod
        for job, pod in sorted(gangs.items(), key=lambda gang: gang[1].key):
            if is_gone:
                job.forget_successes(owner.uid)
            else:
                state.grouping_of(pod).report_successes(job, owner)
            state.job_index.update(job, state.chain.offset, state.now_ms)
            state.revision += 1
        if gangs:
            return


def delete(state: ClusterState, kind: Kind, key: str, uid: str) -> None:
    # A late deletion must not take the object's namesake with it.
    if _uid(state, kind, key) == uid:
        _remove(state, kind, key)


def drop_all_but(state: ClusterState, kind: Kind, kept: Set[str]) -> None:
    for key in sorted(_store(state, kind).keys() - kept):
        if _uid(state, kind, key) is not None:
            _remove(state, kind, key)


def _uid(state: ClusterState, kind: Kind, key: str) -> str | None:
    if kind == "Pod":
        return state.pods[key].uid if key in state.pods else None
    item = _store(state, kind).get(key)
    return getattr(getattr(item, "object", None) if kind == "Node" else item, "uid", None)


def _remove(state: ClusterState, kind: Kind, key: str) -> None:
    if kind == "Pod":
        pods.remove(state, state.pods[key])
        state.regroup_dependents((kind, key))
        state.revision += 1
        return
    had_queues = bool(state.catalog.queues)
    if kind == "Node":
        nodes.describe(state, key, None)
    else:
        if isinstance(item := state.catalog.remove(kind, key), Workload):
            _count_successes(state, item, is_gone=True)
        if kind == "DisruptionBudget":
            del state.catalog.budget_offsets[key]
    state.digest.drop(f"{kind} {key}")
    _changed(state, kind, key, had_queues)


def _changed(state: ClusterState, kind: Kind, key: str, had_queues: bool) -> None:
    state.revision += 1
    # Budgets also change because of our own evictions.
    if kind != "DisruptionBudget":
        state.eviction_loops.note_change()
    if kind == "Namespace":
        # Its labels decide which pods a term matches, on any node.
        state.allocations.changed_nodes.note_all()
    elif kind in ("PriorityClass", "Topology") or had_queues != bool(state.catalog.queues):
        state.regroup_all()
    else:
        state.regroup_dependents((kind, key))


def _store(state: ClusterState, kind: Kind) -> Mapping[str, object]:
    if kind == "Pod":
        return state.pods
    return state.nodes if kind == "Node" else state.catalog.collections.get(kind, {})
