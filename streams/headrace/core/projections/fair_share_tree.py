"""The tree of queues, and how the cluster is divided among them by quota, weight and past usage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Context
from fractions import Fraction
from functools import lru_cache
from itertools import groupby, repeat

from headrace.core.ledger.resources import (
    NOTHING,
    UNLIMITED,
    Resources,
    most,
    plus,
    resources_of,
    total,
)
from headrace.core.projections.grouping import IMPLICIT_QUEUE
from headrace.core.projections.job_index import Demand
from headrace.core.projections.jobs import Job
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import BARRED
from headrace_schemas.decisions import Verdict
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import Policy
from headrace_schemas.queues import Allowance, Queue, QueuePolicy

MAX_NAMED_IN_CYCLE = 8

_ALL = Allowance(quota=-1, limit=-1, weight_milli=1000)
IMPLICIT = Queue(name=IMPLICIT_QUEUE, uid="", gpu=_ALL, cpu=_ALL, memory=_ALL)
_NO_QUOTA = Allowance(limit=-1)
_NO_DEMAND = Demand()
_UNITS = (WHOLE_CARD_MILLI, 1, 1)

USAGE_SCALE = 1_000_000
_MILLI = 1000

SAMPLE_MS = 60_000
# The window slides a bucket at a time: an hour, for a week.
BUCKETS = 168
# Past this many half-lives a bucket weighs nothing at `_WEIGHT_SCALE`.
_MAX_HALVINGS = 40
_WEIGHT_SCALE = 10**9
# No queue has this name.
_CAPACITY = ""


class QueueTree:
    def __init__(
        self,
        queues: Iterable[Queue],
        cluster: Resources,
        policies: tuple[QueuePolicy, ...] = (),
        exhausted: tuple[str, ...] = (),
    ) -> None:
        """`exhausted` are the queues that have spent their budgets."""
        self.cluster, self.made_from = cluster, tuple(queues)
        self.made_under, self.exhausted = (policies, exhausted), exhausted
        self.declared = {
            queue.name: queue for queue in sorted(self.made_from, key=lambda q: q.name)
        }
        self.declared = self.declared or {IMPLICIT.name: IMPLICIT}
        self.policies = {policy.name: policy for policy in policies if policy.name in self.declared}
        by_model = [each for policy in self.policies.values() for each in policy.models]
        self.has_models = bool(by_model)
        self.has_model_quotas = any(each.quota is not None for each in by_model)
        self.unpaid: dict[str, dict[QueueShares, Resources]] = {}
        """By shared claim, what `non_preemptible` has of it beyond the pods' own charges."""
        self._link(closed=[])

    def _link(self, closed: list[str]) -> None:
        self._divided: dict[str, object] = {}
        """For each set of siblings, all that their present shares were worked out from."""
        self._rooted: dict[str, QueueShares] = {}
        """Those that hang together from the top."""
        below: defaultdict[str | None, list[QueueShares]] = defaultdict(list)
        for queue in self.declared.values():
            if not (queue.problem or queue.pool):
                below[queue.parent].append(QueueShares.of(queue, self.policies.get(queue.name)))
        self.tops = below[None]
        reached = list(self.tops)
        for shares in reached:
            shares.attach(
                self._rooted.get(shares.queue.parent or ""), shares.name in self.exhausted
            )
            shares.children = below[shares.name]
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
        is_own = queue is self.declared.get(name)
        shares = QueueShares.of(queue, self.policies.get(name) if is_own else None)
        shares.is_closed = True
        shares.attach(parent, is_own and name in self.exhausted)
        (parent.children if parent else self.tops).append(shares)
        return shares

    def tally(
        self,
        demand: Mapping[str, Demand],
        usage: Mapping[str, Resources],
        infeasible: Mapping[str, Resources],
    ) -> None:
        """Add up each subtree."""
        closed = sorted(
            name
            for name, own in demand.items()
            if self.leaf(name) is None and any(own.allocated.basic)
        )
        if closed != list(self.closed):
            self._link(closed)
        self.unpaid = {}
        for shares in reversed(self.queues.values()):
            own, used = demand.get(shares.name, _NO_DEMAND), usage.get(shares.name, NOTHING)
            if below := shares.children:
                shares.allocated = total([each.allocated for each in below])
                shares.non_preemptible = total([each.non_preemptible for each in below])
                shares.request = total([each.request for each in below])
                shares.infeasible = total([each.infeasible for each in below if infeasible])
                shares.usage = total([used, *[each.usage for each in below if not each.is_closed]])
            else:
                shares.allocated, shares.non_preemptible = own.allocated, own.non_preemptible
                shares.request = own.allocated if shares.is_closed else own.request
                shares.usage, shares.infeasible = used, NOTHING
                if not shares.is_closed and (left_out := infeasible.get(shares.name)):
                    shares.infeasible = resources_of(left_out.basic)
                    shares.request = plus(own.request, shares.infeasible, -1)
            shares.unevicted = shares.allocated_at_first = shares.allocated
            shares.reserved = NOTHING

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
        if name.endswith(BARRED):
            queue_name = name.removesuffix(BARRED)
            return f'these pods\' namespaces may not use queue "{queue_name}", nor its guarantee'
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
        figures = [(each.request, each.usage, each.reserved) for each in siblings]
        spent = [each.non_preemptible for each in siblings] if self.exhausted else None
        given = whole, self.cluster, usage_weight, figures, spent
        if not siblings or self._divided.get(siblings[0].name) == given:
            return
        self._divided[siblings[0].name] = given
        claims = [_claimants(shares) for shares in siblings]
        for resource, (amount, unit) in enumerate(zip(whole.basic, _UNITS, strict=True)):
            divide(amount, [each[resource] for each in claims], unit, usage_weight)
        for shares, (gpu, cpu, memory) in zip(siblings, claims, strict=True):
            shares.set_fair_share(Resources(gpu.share, cpu.share, memory.share), self.cluster)


@dataclass(slots=True, eq=False)
class Claimant:
    deserved: int
    requestable: int
    weight: int
    usage: int
    """Past use, in millionths of the cluster."""
    priority: int
    seniority: tuple[int, str]
    share: int = 0
    remainder: Fraction | None = None

    @property
    def want(self) -> int:
        return self.requestable - self.share


def _claimants(shares: QueueShares) -> list[Claimant]:
    """One for each resource."""
    deserved = shares.deserved
    # Nobody else can have what its non-preemptible work still holds.
    if shares.is_spent:
        deserved = deserved._replace(gpu=shares.non_preemptible.gpu)
    if shares.reserved is not NOTHING:
        deserved = most(deserved, shares.reserved)
    figures = deserved[:3], shares.requestable[:3], shares.weight_milli[:3], shares.usage[:3]
    return list(map(Claimant, *figures, repeat(shares.priority), repeat(shares.seniority)))


def divide(total: int, claimants: Sequence[Claimant], unit: int, usage_weight_milli: int) -> int:
    """Set each claimant's share of one resource, and return what is left.

    It does in integers what KAI-Scheduler does in floats. Surplus goes in whole units if it can.
    """
    for each in claimants:
        each.share = min(total if each.deserved == UNLIMITED else each.deserved, each.requestable)
    left = max(0, total - sum(each.share for each in claimants))
    by_priority = sorted(claimants, key=lambda each: -each.priority)
    tiers = [list(tier) for _, tier in groupby(by_priority, lambda each: each.priority)]
    for tier in tiers:
        again = True
        while again and left:
            given, again = _round(left, tier, unit, usage_weight_milli)
            left -= given
    for tier in tiers:
        owed = [(-each.remainder, each.seniority, each) for each in tier if each.remainder]
        for *_, each in sorted(owed):
            # Never past what it may have, though that leaves part of a unit.
            given = min(unit, left, each.want)
            each.share += given
            left -= given
    return left


def _round(left: int, tier: list[Claimant], unit: int, k_milli: int) -> tuple[int, bool]:
    """Return how much was given, and whether anybody left part of an offer for the others."""
    members = [each for each in tier if each.want > 0 and each.weight]
    weights = sum(each.weight for each in members)
    # w + k(w - usage), where w is the weight's part of all weights, over a common denominator.
    pulls = [
        max(0, each.weight * USAGE_SCALE * (_MILLI + k_milli) - k_milli * each.usage * weights)
        for each in members
    ]
    whole, given, again = sum(pulls), 0, False
    for each, pull in zip(members, pulls, strict=True):
        if not pull:
            continue
        offer = left * pull
        if each.want * whole <= offer:
            again |= each.want * whole < offer
            amount, each.remainder = each.want, None
        else:
            units, rest = divmod(offer, whole * unit)
            amount = units * unit
            if rest:
                each.remainder = Fraction(rest, whole * unit)
        each.share += amount
        given += amount
    return given, again


class UsageHistory:
    """Each queue's past use of the cluster, sampled from the log as it is folded."""

    def __init__(self) -> None:
        self.buckets: dict[int, dict[str, Resources]] = {}
        self.bucket_ms = 0
        self.sampled_ms: int | None = None
        self.usage: dict[str, Resources] = {}
        """By queue, in millionths of the cluster's capacity over the same time."""

    def advance(
        self, now_ms: int, policy: Policy, demand: Mapping[str, Demand], capacity: Resources
    ) -> bool:
        """Charge the time since the last sample at today's allocation. True if usage changed."""
        before, bucket_ms = self.usage, (policy.usage_window_ms or 0) // BUCKETS
        if bucket_ms != self.bucket_ms:
            self.buckets, self.bucket_ms, self.sampled_ms, self.usage = {}, bucket_ms, None, {}
        if self.sampled_ms is None:
            self.sampled_ms = now_ms
        elif bucket_ms and now_ms - self.sampled_ms >= SAMPLE_MS:
            sample = {name: each.allocated for name, each in demand.items() if any(each.request)}
            self._charge(self.sampled_ms, now_ms, sample | {_CAPACITY: capacity})
            self.sampled_ms = now_ms
            self.usage = self._weighed(now_ms // bucket_ms, policy.usage_half_life_ms)
        return self.usage != before

    def shift(self, by_ms: int) -> None:
        self.buckets = {at + by_ms // self.bucket_ms: each for at, each in self.buckets.items()}

    def forget_after(self, now_ms: int) -> None:
        self.buckets = {
            at: each for at, each in self.buckets.items() if at * self.bucket_ms <= now_ms
        }

    def _charge(self, start_ms: int, end_ms: int, sample: Mapping[str, Resources]) -> None:
        size, last = self.bucket_ms, end_ms // self.bucket_ms
        oldest = last - BUCKETS
        self.buckets = {at: bucket for at, bucket in self.buckets.items() if at >= oldest}
        for at in range(max(start_ms // size, oldest), last + 1):
            span_ms = min(end_ms, (at + 1) * size) - max(start_ms, at * size)
            bucket = self.buckets.setdefault(at, {})
            for name, amounts in sample.items():
                bucket[name] = plus(bucket.get(name, NOTHING), resources_of(amounts.basic), span_ms)

    def _weighed(self, newest: int, half_life_ms: int | None) -> dict[str, Resources]:
        totals: dict[str, Resources] = {}
        for at, bucket in self.buckets.items():
            weight = _decay((newest - at) * self.bucket_ms, half_life_ms) if half_life_ms else 1
            for name, amounts in bucket.items():
                totals[name] = plus(totals.get(name, NOTHING), amounts, weight)
        capacity = totals.pop(_CAPACITY)
        return {
            name: resources_of(
                used * USAGE_SCALE // whole if whole else 0
                for used, whole in zip(amounts.basic, capacity.basic, strict=True)
            )
            for name, amounts in totals.items()
        }


@lru_cache(2 * BUCKETS)
def _decay(age_ms: int, half_life_ms: int) -> int:
    if age_ms > _MAX_HALVINGS * half_life_ms:
        return 0
    # Decimal's ln and exp are correctly rounded, so they agree on every CPU. Floats' are not.
    exact = Context(prec=30)
    exponent = exact.multiply(exact.ln(2), exact.divide(-age_ms, half_life_ms))
    return int(exact.multiply(exact.exp(exponent), _WEIGHT_SCALE))
