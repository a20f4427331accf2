"""The audit's own account of QueuePolicies, and the placements that they forbid."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import NamedTuple

from headrace.history.audit.findings import Finding, FindingKind
from headrace.history.audit.fold_view import Spec
from headrace.history.audit.reservations import holds
from headrace_schemas.objects import Namespace
from headrace_schemas.queues import Period, QueuePolicy

HOUR_MS = 3_600_000
GPU = "gpu"
# Of the year 9999.
_LAST_SECOND = 253_402_300_799

Amounts = dict[tuple[str, str], int]
"""By resource and model. Only GPUs have a model, and an unknown one is empty."""
Ancestry = Callable[[str], list[str]]


class _Meter(NamedTuple):
    period: tuple[int, ...]
    milli_ms: int = 0
    spent_at: int | None = None
    """The first record that showed the budget to be spent."""


class PolicyAccounts:
    def __init__(self, ancestry: Ancestry) -> None:
        self.declared: dict[str, QueuePolicy] = {}
        self.namespaces: dict[str, Namespace] = {}
        self.bound_milli = Counter[str]()
        """By queue, the GPUs of pods that are bound or leaving."""
        self._ancestry = ancestry
        self._given: dict[tuple[str, bool], Counter[tuple[str, str]]] = {}
        """By queue, and by whether the work is preemptible."""
        self._meters: dict[str, _Meter] = {}
        self._clocks = 0, 0

    def charge(self, spec: Spec, amounts: Amounts, sign: int) -> None:
        given = self._given.get(key := (spec.queue, spec.preemptible))
        given = self._given.setdefault(key, Counter()) if given is None else given
        for what, amount in amounts.items():
            given[what] += sign * amount

    def pass_time(self, offset: int, now_ms: int, steady_ms: int) -> None:
        """It counts only what it is sure of: since it saw the budget, or the clock was set."""
        passed_ms, is_set = steady_ms - self._clocks[1], now_ms - steady_ms != self._clocks[0]
        before, self._meters, self._clocks = self._meters, {}, (now_ms - steady_ms, steady_ms)
        for name, policy in self.declared.items():
            if budget := policy.budget:
                meter, last = _Meter(_period(budget.per, now_ms)), before.get(name)
                if last and last.period == meter.period and not is_set:
                    below = (n for q, n in self.bound_milli.items() if name in self._ancestry(q))
                    meter = last._replace(milli_ms=last.milli_ms + passed_ms * sum(below))
                is_spent = meter.milli_ms >= budget.gpu_hours_milli * HOUR_MS
                since = offset if meter.spent_at is None else meter.spent_at
                self._meters[name] = meter._replace(spent_at=since if is_spent else None)

    def start_faults(
        self, offset: int, basis: int, pod: str, queue: str, needs_guarantee: bool
    ) -> Iterator[Finding]:
        """`queue` is the one that it names, and `needs_guarantee` is for a job that is new."""
        namespace = pod.partition("/")[0]
        for policy in self._over(queue):
            meter = self._meters.get(policy.name)
            is_spent = (
                policy.budget and meter and meter.spent_at is not None and meter.spent_at <= basis
            )
            causes = {
                "its QueuePolicy cannot be read": policy.problem,
                "it is paused": policy.paused,
                f"namespace {namespace} may not use it": not self._admits(policy, namespace),
                "its budget is spent, and the pod is not preemptible": is_spent and needs_guarantee,
            }
            if cause := next(filter(causes.get, causes), None):
                message = f"{pod} is placed, though {cause}"
                yield Finding(offset, "ClosedQueue", policy.name, message, {"pod": pod})

    def breaches(self, offset: int, pod: str, spec: Spec, amounts: Amounts) -> Iterator[Finding]:
        """Of the bounds that this pod, which is charged already, has added to."""
        for policy in self._over(spec.queue):
            for kind, resource, pattern, bound in _bounds(policy, spec.preemptible):
                if not _sum(amounts.items(), resource, pattern):
                    continue
                used = sum(
                    _sum(given.items(), resource, pattern)
                    for (queue, preemptible), given in self._given.items()
                    if (kind == "PassedLimit" or not preemptible)
                    and policy.name in self._ancestry(queue)
                )
                if used > bound:
                    name = "limit" if kind == "PassedLimit" else "quota"
                    work = "its work" if kind == "PassedLimit" else "its non-preemptible work"
                    unit = f"thousandths of a {pattern} GPU" if resource == GPU else resource
                    message = f"With {pod}, {work} has {used:,} {unit}; the {name} is {bound:,}"
                    subject = f"{GPU} {pattern}" if resource == GPU else resource
                    figures = {"pod": pod, "resource": subject, "used": used, name: bound}
                    yield Finding(offset, kind, policy.name, message, figures)

    def gpu_quota(self, queue: str, own: int) -> int:
        """At most, since quotas by model may add up to more than the Queue's. -1 is unlimited."""
        models = self.declared[queue].models if queue in self.declared else ()
        quotas = [each.quota for each in models if each.quota is not None]
        return -1 if min([own, *quotas]) < 0 else max(own, sum(quotas))

    def _over(self, queue: str) -> Iterator[QueuePolicy]:
        return filter(None, map(self.declared.get, self._ancestry(queue)))

    def _admits(self, policy: QueuePolicy, namespace: str) -> bool:
        selector, seen = policy.namespace_selector, self.namespaces.get(namespace)
        if selector is not None and seen and all(holds(each, seen.labels) for each in selector):
            return True
        return selector is None if policy.namespaces is None else namespace in policy.namespaces


def _bounds(policy: QueuePolicy, preemptible: bool) -> Iterator[tuple[FindingKind, str, str, int]]:
    for resource, limit in policy.limits.items():
        yield "PassedLimit", resource, "*", limit
    for each in policy.models:
        if each.limit is not None:
            yield "PassedLimit", GPU, each.pattern, each.limit
        if each.quota is not None and each.quota >= 0 and not preemptible:
            yield "PassedQuota", GPU, each.pattern, each.quota


def _sum(amounts: Iterable[tuple[tuple[str, str], int]], resource: str, pattern: str) -> int:
    pattern = re.sub(r"[?\[]", r"[\g<0>]", pattern.upper())
    return sum(
        n for (r, model), n in amounts if r == resource and fnmatchcase(model.upper(), pattern)
    )


def _period(per: Period, now_ms: int) -> tuple[int, ...]:
    day = datetime.fromtimestamp(min(max(now_ms // 1000, 0), _LAST_SECOND), UTC)
    parts = {
        "day": (day.year, day.month, day.day),
        "week": day.isocalendar()[:2],
        "month": (day.year, day.month),
        "quarter": (day.year, (day.month - 1) // 3),
        "year": (day.year,),
    }
    return list(parts).index(per), *parts[per]
