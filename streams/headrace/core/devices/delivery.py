"""What the binder must tell a node's agent, for a pod to get the GPUs that it was granted."""

from functools import lru_cache
from typing import Literal

from headrace.core.devices.seating import groups_by_card
from headrace.core.nodes import NodeState
from headrace.core.pods import PodState
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_MILLI, Dialect, Portion

MAX_CACHED_PORTIONS = 1024


def delivery(
    host: NodeState, pod: PodState
) -> tuple[Dialect | Literal["fraction"] | None, tuple[Portion, ...] | None]:
    if pod.shape.is_fraction:
        groups = groups_by_card(host)
        return "fraction", tuple(
            _portion(index, groups.get(index), _memory_mib(host, pod, index)) for index in pod.cards
        )
    if pod.grant.portions or (pod.shape.slices and host.partitioning):
        return host.dialect, pod.grant.portions
    return None, None


@lru_cache(MAX_CACHED_PORTIONS)
def _portion(card: int, card_id: str | None, memory_mib: int | None) -> Portion:
    """The same few recur, and validating one is slow."""
    return Portion(card=card, card_id=card_id, memory_mib=memory_mib)


def _memory_mib(host: NodeState, pod: PodState, index: int) -> int | None:
    whole = min(host.cards[index].memory_mib or 0, MAX_CARD_FIGURE)
    return pod.shape.card_mib or whole * pod.shape.card_milli // WHOLE_CARD_MILLI or None
