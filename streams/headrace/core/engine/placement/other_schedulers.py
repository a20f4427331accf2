"""Leaving to other schedulers' pods the nodes that they are nominated to.

As in kube-scheduler, a pod must fit a node as if the nominees there of equal or higher priority
were running on it. They are booked on a copy, since they bind only some of our pods.
"""

from dataclasses import replace

from headrace.core.engine.placement.claims import devices_key
from headrace.core.ledger.device_model import DeviceAllocation, Misfit
from headrace.core.ledger.devices.bound_pods import infer_devices
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import NodeState, View, consume
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_masks import Check
from headrace.core.state import ClusterState

_PROMISED = "whose free resources are promised to another scheduler's nominated pod"


def nominees_on(state: ClusterState, node: NodeState, priority: int) -> list[PodState]:
    """Those that a pod of this priority must make way for."""
    pods = state.foreign_nominees.get(node.name)
    return [pod for _, pod in sorted(pods.items()) if pod.priority >= priority] if pods else []


def nominated_rows(state: ClusterState) -> list[int]:
    return [node.row for node in map(state.nodes.get, state.foreign_nominees) if node]


def nominee_check(state: ClusterState, pod: PodState, view: View) -> Check:
    def fits(node: NodeState) -> bool:
        nominees = nominees_on(state, node, pod.priority)
        return not nominees or devices_beside_nominees(state, pod, node, view) is not None

    devices = devices_key(state.columns, pod.shape)
    name = "beside nominees", pod.shape.footprint, devices, pod.priority, view
    passes = state.columns.sparse(name, fits, lambda: (nominated_rows(state), True))
    return Check("Other", _PROMISED, passes)


def devices_beside_nominees(
    state: ClusterState, pod: PodState, node: NodeState, view: View
) -> DeviceAllocation | None:
    """None if the pod does not fit there."""
    copy = replace(node, pods=dict(node.pods), staying=dict(node.staying), available_in={})
    for nominee in nominees_on(state, node, pod.priority):
        devices = allocate_devices(copy, nominee.shape, state.policy, view)
        if isinstance(devices, Misfit):
            devices = infer_devices(copy, nominee, state.policy)
        consume(copy.staying, nominee.shape, devices, +1)
        copy.pods[nominee.key] = replace(nominee, node=node.name, allocation=devices)
        copy.available_in.clear()
    found = allocate_devices(copy, pod.shape, state.policy, view)
    return None if isinstance(found, Misfit) or not copy.can_fit(pod.shape, found, view) else found
