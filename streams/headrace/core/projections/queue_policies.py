"""What QueuePolicies say of a queue. A parent's policy also binds the queues below it."""

from headrace.core.ledger.ledger import Catalog
from headrace_schemas.queues import QueuePolicy


def policies_over(catalog: Catalog, queue: str) -> list[QueuePolicy]:
    """The queue's own, and then those of its ancestors."""
    path: dict[str, None] = {}
    name: str | None = queue
    while name is not None and name not in path:
        path[name], declared = None, catalog.queues.get(name)
        name = declared.parent if declared else None
    return [catalog.queue_policies[name] for name in path if name in catalog.queue_policies]
