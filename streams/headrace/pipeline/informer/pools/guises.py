"""How an object is shown to a pool. To the core, one that names no pool is its own."""

from typing import NamedTuple, TypeVar

from headrace.core.state import DEFAULT_POOL
from headrace_schemas.groups import Collected, Membership
from headrace_schemas.objects import AnyObject, Obstacle, Pod
from headrace_schemas.queues import Queue

Wishing = TypeVar("Wishing", bound=Collected | Membership)


class Guise(NamedTuple):
    guest_from: str | None = None
    """The pool that has the pod's job. Here it only takes room, like another scheduler's."""
    barred: str | None = None
    """Why the pod may not be placed here."""


PLAIN = Guise()


def shown_pod(pod: Pod, guise: Guise) -> Pod:
    changes: dict[str, object] = {}
    if pod.membership:
        changes["membership"] = _without_pool(pod.membership)
    if guise.guest_from:
        changes["scheduler_name"] = f"{pod.scheduler_name}/{guise.guest_from}"
    if guise.barred and not pod.needs.obstacle:
        obstacle = Obstacle(reason="Unsupported", detail=guise.barred)
        changes["needs"] = pod.needs.model_copy(update={"obstacle": obstacle})
    return pod.model_copy(update=changes) if changes else pod


def shown_to(pool: str, item: AnyObject) -> AnyObject:
    """For the kinds that every pool is told of."""
    if isinstance(item, Queue):
        its = item.pool or DEFAULT_POOL
        return item.model_copy(update={"pool": None if its == pool else its})
    return _without_pool(item) if isinstance(item, Collected) else item


def _without_pool(item: Wishing) -> Wishing:
    if item.wishes and item.wishes.pool:
        wishes = item.wishes.model_copy(update={"pool": None})
        return item.model_copy(update={"wishes": wishes})  # type: ignore[return-value]
    return item
