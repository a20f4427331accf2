"""What each queue has been given, and whether that passes a limit or a quota."""

from collections import defaultdict
from collections.abc import Iterator

from headrace.history.audit.findings import Finding, Kind
from headrace.history.audit.fold_view import Terms
from headrace.history.audit.pod_usage import Cost
from headrace_schemas.queues import Queue

UNLIMITED = -1

_RESOURCES = {"gpu": "thousandths of a GPU", "cpu": "millicores", "memory": "bytes of memory"}


def ancestry(queues: dict[str, Queue], name: str | None) -> list[str]:
    """The queue, and then those above it. Parents may be missing, or form a cycle."""
    path: list[str] = []
    while name is not None and name not in path:
        path.append(name)
        name = queues[name].parent if name in queues else None
    return path


def _may_pass_quota(terms: Terms, cost: Cost, resource: int) -> bool:
    """Non-preemptible work with GPUs is held to the GPU quota alone."""
    return terms.preemptible or (resource > 0 and cost[0] > 0)


class QueueAccounts:
    def __init__(self) -> None:
        self.declared: dict[str, Queue] = {}
        self.tightened_at = -1
        """The last record that may have lowered a bound, or added to a queue."""
        self._given: defaultdict[tuple[str, bool], list[int]] = defaultdict(lambda: [0, 0, 0])
        """By the queue that the pods name, and by whether it may go beyond the quota."""
        self._families: dict[str, list[str]] | None = None

    def declare(self, offset: int, name: str, queue: Queue | None) -> None:
        self.declared.pop(name, None)
        if queue:
            self.declared[name] = queue
        self.tightened_at, self._families = offset, None

    def charge(self, offset: int, terms: Terms, cost: Cost, sign: int) -> None:
        for index, amount in enumerate(cost):
            self._given[terms.queue, _may_pass_quota(terms, cost, index)][index] += sign * amount
        if sign > 0:
            self.tightened_at = offset

    def breaches(self, offset: int, pod: str, terms: Terms, cost: Cost) -> Iterator[Finding]:
        """Of the resources that this pod, which is charged already, has added to."""
        path = (self.declared.get(name) for name in ancestry(self.declared, terms.queue))
        for queue in filter(None, path):
            for index, (resource, unit) in enumerate(_RESOURCES.items()):
                allowance = getattr(queue, resource)
                bounds: list[tuple[Kind, str, int, tuple[bool, ...]]] = [
                    ("PassedLimit", "limit", allowance.limit or 0, (True, False))
                ]
                if not _may_pass_quota(terms, cost, index):
                    bounds.append(("PassedQuota", "quota", allowance.quota, (False,)))
                for kind, name, bound, classes in bounds:
                    if not cost[index] or bound == UNLIMITED:
                        continue
                    if (used := self._total(queue.name, index, classes)) > bound:
                        work = "its work" if True in classes else "its non-preemptible work"
                        message = f"With {pod}, {work} has {used:,} {unit}; the {name} is {bound:,}"
                        figures = {"pod": pod, "resource": resource, "used": used, name: bound}
                        yield Finding(offset, kind, queue.name, message, figures)

    def _total(self, name: str, index: int, classes: tuple[bool, ...]) -> int:
        if self._families is None:
            self._families = defaultdict(list)
            for member in self.declared:
                for above in ancestry(self.declared, member):
                    self._families[above].append(member)
        family = self._families[name]
        return sum(self._given[member, each][index] for member in family for each in classes)
