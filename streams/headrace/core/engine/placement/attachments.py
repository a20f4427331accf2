"""What a node can attach: each CSI driver's limit, and inline disks that pods cannot share."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from headrace.core.ledger.nodes import EMPTY, LATER, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_masks import Check
from headrace.core.projections.placed_pods import rows_with
from headrace.core.state import ClusterState
from headrace_schemas.base import MAX_AMOUNT
from headrace_schemas.objects import InlineDisk


def attachment_checks(state: ClusterState, pod: PodState, view: View) -> Iterator[Check]:
    if disks := pod.shape.needs.disks:
        yield from _disk_conflicts(state, disks, view)
    if state.catalog.csi_nodes:
        wanted: dict[str, set[str]] = {}
        for driver, handle in _volumes_of(state, pod):
            wanted.setdefault(driver, set()).add(handle)
        for driver in sorted(wanted):
            yield _attach_limit(state, driver, wanted[driver], view)


def awaits_detachment(state: ClusterState, pod: PodState, node: NodeState) -> bool:
    """Of a pod that is nominated to this node: whether a volume that is going still counts."""
    attachments = state.catalog.attachments.get(node.name, {})
    going = {each.driver for each in attachments.values() if each.name in state.detaching}
    drivers = going and going & {driver for driver, _ in _volumes_of(state, pod)}
    return any(_free(state, driver, View.NOW, node) < 0 for driver in drivers)


def _disk_conflicts(
    state: ClusterState, disks: tuple[InlineDisk, ...], view: View
) -> Iterator[Check]:
    nodes, conflicts = state.allocations.rows, dict[str, list[int]]()
    for disk in disks:
        for row in rows_with(state.columns, _handles, disk.handle):
            mounted = (d for pod in nodes[row].pods_in(view) for d in pod.shape.needs.disks or ())
            same = (d for d in mounted if (d.driver, d.handle) == (disk.driver, disk.handle))
            if any(disk.exclusive or other.exclusive for other in same):
                conflicts.setdefault(disk.handle, []).append(row)
    for handle in sorted(conflicts):
        passes = np.ones(len(nodes), np.bool_)
        passes[conflicts[handle]] = False
        yield Check("DiskConflict", handle, passes)


def _handles(pod: PodState) -> Iterator[str]:
    return (disk.handle for disk in pod.shape.needs.disks or ())


def _attach_limit(state: ClusterState, driver: str, handles: set[str], view: View) -> Check:
    columns = state.columns
    free = columns.per_node(("attachable", driver, view), partial(_free, state, driver, view))
    # On a node that is past its limit, a pod that attaches nothing more still fits.
    free = np.maximum(free, 0)
    needed = np.full(len(free), len(handles), np.int64)
    # A volume that a pod of the node uses already is not attached again.
    if (short := free < needed).any():
        in_use = columns.per_node(
            ("attached", driver, view), lambda node: _in_use(state, node, driver, view)
        )
        apart = np.fromiter(map(handles.isdisjoint, in_use[short].tolist()), np.bool_)
        rows = np.flatnonzero(short)[~apart]
        needed[rows] = [len(handles - each) for each in in_use[rows]]
    return Check("AttachLimit", driver, needed <= free, needed, free)


def _free(state: ClusterState, driver: str, view: View, node: NodeState) -> int:
    if (csi_node := state.catalog.csi_nodes.get(node.name)) is None:
        return MAX_AMOUNT
    if (limit := 0 if csi_node.problem else csi_node.attach_limits.get(driver)) is None:
        return MAX_AMOUNT
    attached = _in_use(state, node, driver, view)
    if view is not EMPTY and node.name in state.catalog.attachments:
        # Those that only leaving pods use will go with them.
        of_pods = _in_use(state, node, driver, View.NOW) if view is LATER else attached
        attached |= set(_attached(state, node, driver, view)) - of_pods
    return limit - len(attached)


def _in_use(state: ClusterState, node: NodeState, driver: str, view: View) -> frozenset[str]:
    volumes = (each for pod in node.pods_in(view) for each in _volumes_of(state, pod, node))
    return frozenset(handle for its_driver, handle in volumes if its_driver == driver)


def _attached(state: ClusterState, node: NodeState, driver: str, view: View) -> Iterable[str]:
    """By its VolumeAttachments, which outlast the pods that they were made for."""
    for each in state.catalog.attachments[node.name].values():
        is_going = view is LATER and each.name in state.detaching
        if each.driver == driver and each.volume and not is_going:
            state.columns.rows_by_object["Volume", each.volume].add(node.row)
            volume = state.catalog.volumes.get(each.volume)
            if volume and volume.handle is not None:
                yield volume.handle


def _volumes_of(
    state: ClusterState, pod: PodState, node: NodeState | None = None
) -> Iterator[tuple[str, str]]:
    """Each as its driver and handle. If they go into a column, give the node whose row it is."""
    catalog, needs, read = state.catalog, pod.shape.needs, list[tuple[str, str]]()
    yield from ((disk.driver, disk.handle) for disk in needs.disks or () if disk.driver)
    for use in needs.claims or ():
        read.append(("VolumeClaim", key := f"{pod.namespace}/{use.name}"))
        if (claim := catalog.claims.get(key)) is None:
            continue
        if claim.volume:
            read.append(("Volume", claim.volume))
        if volume := catalog.volumes.get(claim.volume or ""):
            if volume.driver and volume.handle is not None:
                yield volume.driver, volume.handle
            continue
        read.append(("StorageClass", claim.storage_class))
        storage_class = catalog.storage_classes.get(claim.storage_class)
        if storage_class and (driver := storage_class.migrated_to or storage_class.provisioner):
            yield driver, f"the volume for {key}"
    if node:
        for name in read:
            state.columns.rows_by_object[name].add(node.row)
