"""The cluster as the allocator had it at some point within a decision."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.decide import open_cycle
from headrace.core.engine.placement.search import NodePlacement, NodeSearch
from headrace.core.ledger.decisions import pod_of
from headrace.core.ledger.devices.selection import devices_at
from headrace.core.ledger.pods import PodState
from headrace.core.messages import cause_wording
from headrace.core.rows import tree_rows
from headrace.core.state import ClusterState
from headrace.history.explain.model import Failure, NodeCount
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Release, Seat


def trial_cycle(state: ClusterState) -> AbstractContextManager[Cycle]:
    return open_cycle(state, state.queue_tree())


def enact(cycle: Cycle, groups: Iterable[Group]) -> None:
    """Even those that the fold went on to refuse, since the allocator counted on them."""
    for group in groups:
        release(cycle, group)
        evict(cycle, group)
        for pod, seat in seats_in(cycle.state, group).items():
            book(cycle, pod, seat)


def release(cycle: Cycle, group: Group) -> None:
    for step in group.steps:
        if isinstance(step, Release) and (pod := pod_of(cycle.state, step)) and pod.nominated:
            cycle.trial.release(pod)


def evict(cycle: Cycle, group: Group) -> None:
    for step in group.steps:
        if isinstance(step, Evict) and (pod := pod_of(cycle.state, step)) and pod.node:
            cycle.trial.set_evicted(pod, True)
            if step.move_to:
                book(cycle, pod.replacement(), step.move_to)


def seats_in(state: ClusterState, group: Group) -> dict[PodState, Bind | Hold]:
    return {
        pod: step
        for step in group.steps
        if isinstance(step, Bind | Hold) and (pod := pod_of(state, step))
    }


def book(cycle: Cycle, pod: PodState, seat: Seat) -> None:
    node = cycle.state.nodes[seat.node]
    volumes = seat.volumes if isinstance(seat, Bind) else None
    spot = NodePlacement(node, devices_at(node, pod.shape, seat), volumes or ())
    cycle.trial.book(pod, spot, nominated=not isinstance(seat, Bind))


def heading(cycle: Cycle, pod: PodState) -> dict[str, Any]:
    """The fields that every `Finding` has, with the queues' figures as they stand in the trial."""
    state, spec = cycle.state, pod.job and pod.job.spec
    rows = tree_rows(cycle.tree, state.chain.offset)
    path = [spec.queue] if spec else []
    if spec and (shares := cycle.tree.queues.get(spec.queue)):
        path = [queue.name for queue in shares.path]
    return {
        "pod": pod.key,
        "job": spec.title if spec else pod.key,
        "priority": spec.priority if spec else pod.priority,
        "basis_offset": state.chain.offset,
        "time_ms": state.now_ms,
        "queues": [rows[name] for name in path if name in rows],
    }


def count_nodes(search: NodeSearch) -> NodeCount:
    failed = tuple(Failure(**dict(each), message=cause_wording(each)) for each in search.causes())
    total = int(search.columns.facts.labels.present.sum())
    return NodeCount(total=total, fitting=len(search.feasible_rows()), failed=failed)
