"""The allocate action: place pending pods by priority, then age."""

import heapq

from headrace.core.budget import Budget
from headrace.core.placement.search import Search, has_room_anywhere
from headrace.core.pods import PodState, turn
from headrace.core.state import ClusterState
from headrace.core.trial import Trial
from headrace_schemas.decisions import Bind, Group


def allocate(state: ClusterState, trial: Trial, budget: Budget) -> list[Group]:
    """A pod that does not fit holds up nobody behind it."""
    groups = []
    heads = [(turn(line[0]), 0, line) for line in state.lines.values()]
    heapq.heapify(heads)
    while heads:
        _, position, line = heapq.heappop(heads)
        pod = line[position]
        if not backing_off(state, pod):
            if spot := Search(state, pod).best():
                bind = Bind(
                    pod=pod.key,
                    uid=pod.uid,
                    node=spot.host.name,
                    cards=spot.cards,
                    volumes=spot.volumes or None,
                )
                group = Group(steps=(bind,))
                if not budget.spend(len(group.encode()) + 1, binds=1):
                    break
                trial.book(pod, spot.host, spot.cards, spot.volumes)
                groups.append(group)
            elif not has_room_anywhere(state, pod.shape):
                # Room only shrinks during a cycle, so the rest of this line is done too.
                continue
        if position + 1 < len(line):
            heapq.heappush(heads, (turn(line[position + 1]), position + 1, line))
    return groups


def backing_off(state: ClusterState, pod: PodState) -> bool:
    return pod.setback is not None and state.now_ms < pod.setback.retry_ms
