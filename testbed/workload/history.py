"""Running the made-up cluster through the real core, to make a log of any length."""

from collections import Counter
from collections.abc import Callable
from typing import cast

from headrace.core.ledger.fold import Folded
from headrace.core.state import ClusterState
from headrace.log.interface import Message
from headrace.simulation.cluster import Simulation
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import Policy, Ticked
from headrace_schemas.records import EventBatch
from testbed.workload.fleet import FAMILY_LABEL, Family, make_nodes, make_queues
from testbed.workload.traffic import STEP_MS, Traffic

# 2026-01-05T00:00:00Z
START_MS = 1_767_571_200_000

_DEFAULT_POLICY = Policy()


def generate(
    sink: Callable[[Message], None],
    *,
    seed: int,
    nodes: int,
    events: int,
    policy: Policy = _DEFAULT_POLICY,
    span_ms: int | None = None,
) -> ClusterState:
    """Pass each record to the sink until there are at least this many events. Return the state.

    A node carries about ten pods. Each step of their lives takes a minute, and its events share
    records. With `span_ms` the events are spread evenly over that time instead, each in a record of
    its own as at a light load, and decisions are made each minute.
    """
    fleet = make_nodes(nodes)
    capacity_milli: Counter[Family] = Counter()
    for node in fleet:
        family = cast(Family, node.labels[FAMILY_LABEL])
        capacity_milli[family] += len(node.cards) * WHOLE_CARD_MILLI
    traffic = Traffic(seed, capacity_milli, policy.scheduler_names[0])
    written = 0

    def tap(message: Message, folded: Folded) -> None:
        nonlocal written
        sink(message)
        if isinstance(folded.record, EventBatch):
            written += len(folded.record.events)
        for command in folded.commands:
            traffic.obey(command)

    simulation = Simulation(policy, START_MS, tap)
    simulation.create([*fleet, *make_queues(capacity_milli.total())])
    while written < events:
        if span_ms is None:
            traffic.now_ms = simulation.now_ms = simulation.now_ms + STEP_MS
            simulation.publish(list(traffic.step()) or [Ticked()])
        else:
            traffic.now_ms = simulation.now_ms
            for event in traffic.step():
                simulation.publish([event])
                now_ms = START_MS + span_ms * written // events
                if now_ms // STEP_MS != simulation.now_ms // STEP_MS:
                    simulation.schedule()
                traffic.now_ms = simulation.now_ms = now_ms
        simulation.schedule()
    return simulation.state
