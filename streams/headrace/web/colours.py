"""A number for each queue, by which every view colours it at every moment."""

from threading import Lock

from headrace.core.projections.queue_tree import QueueTree


class Colours:
    """Numbers go to queues in the order of their creation, and are never taken back."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._lock = Lock()

    def of(self, tree: QueueTree) -> dict[str, int]:
        """A parent runs no jobs, so it would waste one of the few colours that differ clearly."""
        parents = {queue.parent for queue in tree.declared.values()}
        leaves = sorted((q.created_ms, q.name) for q in tree.made_from if q.name not in parents)
        with self._lock:
            for _, name in leaves:
                self._numbers.setdefault(name, len(self._numbers) + 1)
        return {name: self.number(name) for name in tree.declared if name not in parents}

    def number(self, name: str) -> int:
        """0 is for the queue that stands in while a cluster has none."""
        return self._numbers.get(name, 0)
