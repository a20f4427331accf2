"""Folding upserts and deletions, whatever their kind."""

from collections.abc import Set
from typing import Any

from headrace.core.fold import pods
from headrace.core.state import ClusterState
from headrace_schemas.objects import AnyObject, Kind, Node, Pod


def upsert(state: ClusterState, item: AnyObject) -> None:
    if item.kind in state.listed:
        state.listed[item.kind].add(item.key)
    if isinstance(item, Pod):
        pods.upsert(state, item)
        return
    if isinstance(item, Node):
        host = state.ledger.describe(item.name, item)
        host.described_at = host.updated_at = state.chain.offset
    else:
        _store(state, item.kind)[item.key] = item
    state.digest.put(f"{item.kind} {item.key}", f"{item.uid} {state.chain.offset}")
    _changed(state, item.kind)


def delete(state: ClusterState, kind: Kind, key: str, uid: str) -> None:
    # A late deletion must not take the object's namesake with it.
    if _uid(state, kind, key) == uid:
        _remove(state, kind, key)


def drop_all_but(state: ClusterState, kind: Kind, kept: Set[str]) -> None:
    for key in sorted(_store(state, kind).keys() - kept):
        if _uid(state, kind, key) is not None:
            _remove(state, kind, key)


def _uid(state: ClusterState, kind: Kind, key: str) -> str | None:
    item = _store(state, kind).get(key)
    if item is not None and kind == "Node":
        item = item.node
    return None if item is None else str(item.uid)


def _remove(state: ClusterState, kind: Kind, key: str) -> None:
    if kind == "Pod":
        state.remove_pod(state.pods[key])
    elif kind == "Node":
        state.ledger.describe(key, None)
    else:
        del _store(state, kind)[key]
    state.digest.drop(f"{kind} {key}")
    _changed(state, kind)


def _changed(state: ClusterState, kind: Kind) -> None:
    state.revision += 1
    if kind == "Namespace":
        # Its labels decide which pods a term matches, on any node.
        state.ledger.journal.note_all()


def _store(state: ClusterState, kind: Kind) -> dict[str, Any]:
    match kind:
        case "Pod":
            return state.pods
        case "Node":
            return state.ledger.nodes
        case "Namespace":
            return state.namespaces
        case "VolumeClaim":
            return state.claims
        case "Volume":
            return state.volumes
        case "StorageClass":
            return state.storage_classes
