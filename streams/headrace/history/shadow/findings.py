"""The ways in which we would have decided otherwise."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from headrace_schemas.decisions import Reason

# kube-scheduler backs off from a pod for up to 10 s.
DEFAULT_PATIENCE_MS = 15_000

DifferenceKind = Literal[
    "other_node", "left_pending", "would_place", "would_evict", "would_partition"
]


@dataclass(frozen=True, slots=True)
class Difference:
    kind: DifferenceKind
    subject: str
    """A pod's `namespace/name`, or the node that would be partitioned."""
    message: str
    their_node: str | None = None
    our_node: str | None = None
    reason: Reason | None = None
    offset: int = 0
    time_ms: int = 0


class Tally(BaseModel):
    placed: int = 0
    """By the other scheduler, and judged. The next three add up to it."""
    agreed: int = 0
    other_node: int = 0
    left_pending: int = 0
    would_place: int = 0
    would_evict: int = 0
    would_partition: int = 0
    unjudged: int = 0
    """Placed while a list was under way or a watch was lost."""

    def count(self, difference: Difference) -> None:
        setattr(self, difference.kind, getattr(self, difference.kind) + 1)
