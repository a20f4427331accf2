"""Folding upserts and deletions, whatever their kind."""

from collections.abc import Mapping, Set

from headrace.core.fold import nodes, pods
from headrace.core.state import ClusterState
from headrace_schemas.objects import AnyObject, Kind


def upsert(state: ClusterState, item: AnyObject) -> None:
    if state.listed and item.collection in state.listed:
        state.listed[item.collection].add(item.key)
    if item.kind == "Pod":
        pods.upsert(state, item)
        return
    kind, had_queues = item.collection, bool(state.catalog.queues)
    if item.kind == "Node":
        nodes.describe(state, item.name, item)
    else:
        state.catalog.collections[kind][item.key] = item
        if kind == "DisruptionBudget":
            state.catalog.budget_offsets[item.key] = state.chain.offset
    state.digest.put(f"{kind} {item.key}", f"{item.uid} {state.chain.offset}")
    _changed(state, kind, item.key, had_queues)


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
    return getattr(getattr(item, "node", None) if kind == "Node" else item, "uid", None)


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
        del state.catalog.collections[kind][key]
        if kind == "DisruptionBudget":
            del state.catalog.budget_offsets[key]
    state.digest.drop(f"{kind} {key}")
    _changed(state, kind, key, had_queues)


def _changed(state: ClusterState, kind: Kind, key: str, had_queues: bool) -> None:
    state.revision += 1
    # Budgets also change because of our own evictions.
    if kind != "DisruptionBudget":
        state.feuds.note_change()
    if kind == "Namespace":
        # Its labels decide which pods a term matches, on any node.
        state.ledger.journal.note_all()
    elif kind in ("PriorityClass", "Topology") or had_queues != bool(state.catalog.queues):
        state.regroup_all()
    else:
        state.regroup_dependents((kind, key))


def _store(state: ClusterState, kind: Kind) -> Mapping[str, object]:
    if kind == "Pod":
        return state.pods
    return state.ledger.nodes if kind == "Node" else state.catalog.collections.get(kind, {})
