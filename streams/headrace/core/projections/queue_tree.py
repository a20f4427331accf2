"""The tree of queues with everybody's shares, as of one cycle."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from headrace.core.ledger.resources import NOTHING, Resources, resources_of, total
from headrace.core.projections.fair_share import Claimant, divide
from headrace.core.projections.grouping import IMPLICIT_QUEUE
from headrace.core.projections.job_index import Demand
from headrace.core.projections.jobs import Job
from headrace.core.projections.queue_shares import QueueShares
from headrace_schemas.decisions import Verdict
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.queues import Allowance, Queue

MAX_NAMED_IN_CYCLE = 8

_ALL = Allowance(quota=-1, limit=-1, weight_milli=1000)
IMPLICIT = Queue(name=IMPLICIT_QUEUE, uid="", gpu=_ALL, cpu=_ALL, memory=_ALL)
_NO_QUOTA = Allowance(limit=-1)
_NO_DEMAND = Demand()
_UNITS = (WHOLE_CARD_MILLI, 1, 1)


class QueueTree:
    def __init__(self, queues: Iterable[Queue], cluster: Resources) -> None:
        self.cluster, self.made_from = cluster, tuple(queues)
        self.declared = {
            queue.name: queue for queue in sorted(self.made_from, key=lambda q: q.name)
        }
        self.declared = self.declared or {IMPLICIT.name: IMPLICIT}
        self._link(closed=[])

    def _link(self, closed: list[str]) -> None:
        self._divided: dict[str, object] = {}
        """For each set of siblings, all that their present shares were worked out from."""
        self._rooted: dict[str, QueueShares] = {}
        """Those that hang together from the top."""
        below: defaultdict[str | None, list[QueueShares]] = defaultdict(list)
        for queue in self.declared.values():
            if not (queue.problem or queue.pool):
                below[queue.parent].append(QueueShares.of(queue))
        self.tops = below[None]
        reached = list(self.tops)
        for shares in reached:
            shares.path = (shares, *(shares.parent.path if shares.parent else ()))
            shares.children = below[shares.name]
            for child in shares.children:
                child.parent = shares
            reached += shares.children
            self._rooted[shares.name] = shares
        self.closed = {name: self._close(name) for name in closed}
        self.queues = self._rooted | {
            f"{name}/" if name in self._rooted else name: each for name, each in self.closed.items()
        }
        """Parents before their children."""

    def _close(self, name: str) -> QueueShares:
        """A leaf for the pods that still run in a queue that is gone, cut off or now a parent."""
        parent, queue = self._rooted.get(name), self.declared.get(name)
        if parent or queue is None:
            queue = Queue(name=name, uid="", gpu=_NO_QUOTA, cpu=_NO_QUOTA, memory=_NO_QUOTA)
        elif queue.problem:
            # Its guarantee is unknown, so nothing is taken from it.
            queue = queue.model_copy(update={"gpu": _ALL, "cpu": _ALL, "memory": _ALL})
        shares = QueueShares.of(queue)
        shares.is_closed, shares.parent = True, parent
        shares.path = (shares, *(parent.path if parent else ()))
        (parent.children if parent else self.tops).append(shares)
        return shares

    def tally(self, demand: Mapping[str, Demand], usage: Mapping[str, Resources]) -> None:
        """Add up each subtree."""
        closed = sorted(
            name
            for name, own in demand.items()
            if any(own.allocated.basic) and self.leaf(name) is None
        )
        if closed != list(self.closed):
            self._link(closed)
        for shares in reversed(self.queues.values()):
            own, used = demand.get(shares.name, _NO_DEMAND), usage.get(shares.name, NOTHING)
            if below := shares.children:
                shares.allocated = total([each.allocated for each in below])
                shares.non_preemptible = total([each.non_preemptible for each in below])
                shares.request = total([each.request for each in below])
                shares.usage = total([used, *[each.usage for each in below if not each.is_closed]])
            else:
                shares.allocated, shares.non_preemptible = own.allocated, own.non_preemptible
                shares.request = own.allocated if shares.is_closed else own.request
                shares.usage = used
            shares.kept = shares.allocated

    def divide(self, usage_weight_milli: int) -> None:
        self._divide(self.cluster, self.tops, usage_weight_milli)
        for shares in self.queues.values():
            if shares.children:
                self._divide(shares.fair_share, shares.children, usage_weight_milli)

    def leaf(self, name: str) -> QueueShares | None:
        """The queue of this name, if it may start jobs."""
        shares = self._rooted.get(name)
        return shares if shares and not shares.children else None

    def charged_for(self, job: Job) -> QueueShares | None:
        """The leaf that its placed pods count in."""
        return self.closed.get(job.spec.queue) or self._rooted.get(job.spec.queue)

    def refusal(self, name: str) -> Verdict:
        """Why a queue that is no leaf of the tree runs no jobs."""
        if name not in self.declared:
            return Verdict(reason="QueueDoesNotExist", detail=f'Queue "{name}" does not exist')
        fault = self.fault(name) or "it has child queues, and only leaves run jobs"
        return Verdict(reason="InvalidQueue", detail=f'Queue "{name}" runs no jobs: {fault}')

    def fault(self, name: str) -> str | None:
        """Why a queue is outside the tree, if it is."""
        if name not in self.declared:
            return f'queue "{name}" does not exist, so it guarantees its pods nothing'
        trail: dict[str, None] = {}
        while name not in self._rooted:
            queue = self.declared[name]
            if queue.problem:
                return f'queue "{name}" could not be read: {queue.problem}'
            if queue.pool:
                return f'queue "{name}" belongs to node pool "{queue.pool}"'
            if name in trail:
                loop = list(trail)[list(trail).index(name) :][:MAX_NAMED_IN_CYCLE]
                return f"the parent queues form a cycle: {' -> '.join([*loop, name])}"
            if queue.parent not in self.declared:
                return f'the parent "{queue.parent}" of queue "{name}" does not exist'
            trail[name], name = None, queue.parent
        return None

    def _divide(self, whole: Resources, siblings: list[QueueShares], usage_weight: int) -> None:
        given = whole, self.cluster, usage_weight, [(each.request, each.usage) for each in siblings]
        if not siblings or self._divided.get(siblings[0].name) == given:
            return
        self._divided[siblings[0].name] = given
        requestable = [shares.requestable for shares in siblings]
        by_resource = []
        for resource, unit in enumerate(_UNITS):
            claimants = [
                Claimant(
                    shares.deserved.basic[resource],
                    wanted.basic[resource],
                    shares.weight_milli.basic[resource],
                    shares.usage.basic[resource],
                    shares.priority,
                    shares.seniority,
                )
                for shares, wanted in zip(siblings, requestable, strict=True)
            ]
            divide(whole.basic[resource], claimants, unit, usage_weight)
            by_resource.append(claimants)
        for shares, *claims in zip(siblings, *by_resource, strict=True):
            shares.grant(resources_of(claim.share for claim in claims), self.cluster)
