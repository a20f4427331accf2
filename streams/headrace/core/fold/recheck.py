"""Whether a group is still safe after the events that landed since its decision's basis.

Every reader must judge alike for ever, so this never changes for a released record version.
It leaves rules such as affinity alone: they held at the basis, for this very pod and node.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from headrace.core.fold import partitions
from headrace.core.ledger.devices.allocation import DeviceAllocation
from headrace.core.ledger.devices.selection import devices_at
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Bind, Evict, Hold, Release, Seat, Step


def still_holds(state: ClusterState, steps: Sequence[Step], basis_offset: int) -> bool:
    if len(steps) == 1 and (only := steps[0]).step == "bind":
        pod = subject(state, only)
        return bool(
            pod and _is_unchanged(pod, basis_offset) and _fit_at(state, pod, only, basis_offset)
        )
    # Each step is tried on the ledger, since the later ones must fit beside it.
    with ExitStack() as undo:
        # Moves come last, since one may go to room that any eviction of the group frees.
        return all(_try(state, step, basis_offset, undo) for step in steps) and all(
            _try_placement(
                state, state.pods[step.pod].replacement(), step.move_to, basis_offset, undo
            )
            for step in steps
            if step.step == "evict" and step.move_to
        )


def subject(state: ClusterState, step: Bind | Hold | Release | Evict) -> PodState | None:
    replacement = state.replacements.get(step.pod) if step.step == "release" else None
    pod = replacement or state.pods.get(step.pod)
    return pod if pod and pod.uid == step.uid else None


def _try(state: ClusterState, step: Step, basis_offset: int, undo: ExitStack) -> bool:
    if step.step == "partition":
        return partitions.may_begin(state, step, basis_offset)
    allocations, pod = state.allocations, subject(state, step)
    if step.step == "release":
        if pod and pod.nominated and pod.node:
            node, allocation = pod.node, pod.allocation
            allocations.release(pod)
            undo.callback(
                lambda: allocations.book(pod, allocations.node(node), allocation, nominated=True)
            )
        return True
    if pod is None:
        return False
    if step.step == "evict":
        may_go = pod.ours or (step.rule == "negative_priority" and pod.priority < 0)
        if pod.stage not in ("reserved", "bound") or not may_go:
            return False
        allocations.set_evicted(pod, True)
        undo.callback(allocations.set_evicted, pod, False)
        return True
    return _is_unchanged(pod, basis_offset) and _try_placement(state, pod, step, basis_offset, undo)


def _is_unchanged(pod: PodState, basis_offset: int) -> bool:
    return pod.stage == "pending" and pod.described_at <= basis_offset


def _try_placement(
    state: ClusterState, pod: PodState, seat: Seat, basis: int, undo: ExitStack
) -> bool:
    if found := _fit_at(state, pod, seat, basis):
        state.allocations.book(pod, *found, nominated=type(seat) is not Bind)
        undo.callback(state.allocations.release, pod)
    return found is not None


def _fit_at(
    state: ClusterState, pod: PodState, seat: Seat, basis: int
) -> tuple[NodeState, DeviceAllocation] | None:
    node = state.nodes.get(seat.node)
    if node is None or node.object is None or node.described_at > basis:
        return None
    allocation, view = (
        devices_at(node, pod.shape, seat),
        View.NOW if type(seat) is Bind else View.LATER,
    )
    return (node, allocation) if node.can_fit(pod.shape, allocation, view) else None
