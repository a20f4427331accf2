"""What to do when a reservation is lost under running sharers, and the kubelet frees their card.

The card is reserved again, unless another pod has been given it. Evictions are the core's to
decide, so sharers that stay without a reservation are told in a condition, and left running.
"""

from collections.abc import Callable
from functools import partial

import structlog

from headrace.clock import now_ms, timestamp
from headrace.kube.api import Api, Json, namespaced
from headrace.kube.dialects.fractions.reservations import ReservationError, Reservations, Sharer
from headrace.kube.dialects.fractions.statuses import UNRESERVED_CONDITION, granted_condition
from headrace.kube.dialects.texts import annotations_of

_WARNING = "Nothing reserves this pod's GPU, so another pod may get it whole. Recreate this pod."

logger = structlog.get_logger()


async def mend(api: Api, reservations: Reservations, *, again: bool) -> None:
    """Needs the node's turn. Only `again` tries for a card whose sharers have all been warned."""
    holdings = await reservations.holdings()
    for sharer in holdings.unrecorded():
        await _set_condition(api, sharer, lambda pod: granted_condition(annotations_of(pod)))
    unwarned = {card for each in holdings.sharers if not each.warned for card in each.uuids}
    attempts = holdings.lost() if again else holdings.lost() & unwarned
    for card in sorted(attempts):
        try:
            await reservations.secure(card)
        except ReservationError as error:
            pods = [each.key for each in holdings.sharers if card in each.uuids]
            logger.warning("a shared card is not reserved", pods=pods, cause=str(error))
        await reservations.release_unused()
        holdings = await reservations.holdings()
    for sharer in holdings.misinformed():
        await _set_condition(api, sharer, partial(_warning, lost=not sharer.warned))


def _warning(_pod: Json, *, lost: bool) -> Json:
    return {
        "type": UNRESERVED_CONDITION,
        "status": str(lost),
        "reason": "ReservationLost" if lost else "Reserved",
        "message": _WARNING if lost else "",
        "lastTransitionTime": timestamp(now_ms()),
    }


async def _set_condition(api: Api, sharer: Sharer, condition_for: Callable[[Json], Json]) -> None:
    path = namespaced("pods", sharer.key)
    while (pod := await api.find(path)) and pod["metadata"]["uid"] == sharer.uid:
        if await api.patch(f"{path}/status", pod, {"status": {"conditions": [condition_for(pod)]}}):
            return
