"""Telling nos's mig-agent what to cut, in the node's annotations."""

from collections.abc import Sequence

from headrace.kube.api import Json
from headrace.kube.dialects.nos.marks import digest
from headrace.kube.dialects.nos.names import (
    SPEC_PLAN_ANNOTATION,
    SPEC_PREFIX,
    STATUS_PLAN_ANNOTATION,
)
from headrace.kube.dialects.nos.node_progress import NodeProgress, tallies
from headrace.kube.dialects.nvidia.names import MIG_PREFIX
from headrace_schemas.commands import PartitionNode
from headrace_schemas.devices import Geometry


class MigPlan:
    def __init__(self, command: PartitionNode) -> None:
        self._command = command
        self.name = digest(command.id.model_dump_json())

    def named_by(self, seen: NodeProgress) -> str | None:
        return seen.annotations.get(SPEC_PLAN_ANNOTATION)

    def is_answered(self, seen: NodeProgress) -> bool:
        """The agent has tried the node's plan, with whatever result."""
        return seen.annotations.get(STATUS_PLAN_ANNOTATION, "") == (self.named_by(seen) or "")

    def is_pending(self, seen: NodeProgress) -> bool:
        return not self.is_answered(seen)

    def is_in_force(self, seen: NodeProgress) -> bool:
        """Under any other spec, the agent would cut the cards again."""
        return self.is_answered(seen) and _written_spec(seen) == _spec(self._command.cards)

    def changes(self, seen: NodeProgress) -> Json:
        return _changes(seen, self._command.cards, self.name)

    def withdrawal(self, seen: NodeProgress) -> Json:
        """Ask for what the node has: the agent retries a failed spec when pods come or go.

        The new id keeps pods off the node until the agent, which may be halfway, has read this.
        """
        return _changes(seen, seen.cards or self._command.previous, f"{self.name}-withdrawn")


def _changes(seen: NodeProgress, cards: Sequence[Geometry], plan_id: str) -> Json:
    removed = dict.fromkeys(_written_spec(seen))
    return {"annotations": removed | _spec(cards) | {SPEC_PLAN_ANNOTATION: plan_id}}


def _written_spec(seen: NodeProgress) -> dict[str, str]:
    return {key: count for key, count in seen.annotations.items() if key.startswith(SPEC_PREFIX)}


def _spec(cards: Sequence[Geometry]) -> dict[str, str]:
    return {
        f"{SPEC_PREFIX}{index}-{resource.removeprefix(MIG_PREFIX)}": str(count)
        for index, card in enumerate(tallies(cards))
        for resource, count in card.items()
    }
