"""What the core would do about the pods that the other scheduler leaves pending."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.core.engine.decide import decide
from headrace.core.messages import eviction_wording
from headrace.core.state import ClusterState
from headrace.history.shadow.findings import Difference
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Partition


@dataclass(slots=True)
class _Intent:
    since_ms: int
    told: bool = False


class Survey:
    """An intent counts once it has lasted, since the other scheduler may merely be slower."""

    def __init__(self, patience_ms: int) -> None:
        self._patience_ms = patience_ms
        self._intents: dict[tuple[str, str], _Intent] = {}
        self._next_ms = 0

    def is_due(self, now_ms: int) -> bool:
        return now_ms >= self._next_ms

    def look(self, state: ClusterState, unchanged_since_ms: int) -> Iterator[Difference]:
        self._next_ms = state.now_ms + self._patience_ms
        decision = decide(state, whole_cycle=True)
        earlier, self._intents = self._intents, {}
        for group in decision.groups if decision else ():
            for uid, difference in _differences(state, group):
                name = difference.kind, uid
                intent = self._intents.setdefault(
                    name, earlier.get(name) or _Intent(unchanged_since_ms)
                )
                if not intent.told and state.now_ms - intent.since_ms >= self._patience_ms:
                    intent.told = True
                    yield difference


def _differences(state: ClusterState, group: Group) -> Iterator[tuple[str, Difference]]:
    job = state.job_index.jobs.get(group.job)
    for step in group.steps:
        match step:
            case Bind() | Hold():
                when = "now" if isinstance(step, Bind) else "once room is made"
                message = f"It stays pending, but would start on {step.node} {when}"
                yield step.uid, Difference("would_place", step.pod, message, our_node=step.node)
            case Evict():
                message = eviction_wording(group.action, job.spec if job else None, step)
                there = state.pods[step.pod].node
                moved_to = step.move_to.node if step.move_to else None
                yield step.uid, Difference("would_evict", step.pod, message, there, moved_to)
            case Partition():
                cards = "; ".join(
                    ", ".join(f"{count} {resource}" for resource, count in card.items()) or "none"
                    for card in step.cards
                )
                message = f"Its cards would be cut into: {cards}"
                yield step.uid, Difference("would_partition", step.node, message, None, step.node)
