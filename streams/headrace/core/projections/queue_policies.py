"""What QueuePolicies say of a queue: who may start jobs there, and its further quotas and limits.

A parent's policy also binds the queues below it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.ledger import Catalog
from headrace.core.ledger.resources import RESOURCES, UNLIMITED, FlavorResource, Resources
from headrace_schemas.decisions import Verdict
from headrace_schemas.queues import Queue, QueuePolicy

# Ends the name that a queue's pods run under if their namespace may not use it. No Queue has it.
BARRED = " (barred)"
UNKNOWN_MODEL = ""
ANY_MODEL = "*"
# In the flavor of a pod that has no node yet, it parts the models that it could get.
OR = "\n"

MAX_CACHED_MATCHES = 1 << 14


def ancestry(queues: Mapping[str, Queue], queue: str) -> list[str]:
    """It, and then those above it. A parent may be missing, or lead in a cycle."""
    path: dict[str, None] = {}
    name: str | None = queue
    while name is not None and name not in path:
        path[name], declared = None, queues.get(name)
        name = declared.parent if declared else None
    return list(path)


def policies_over(catalog: Catalog, queue: str) -> list[QueuePolicy]:
    """The queue's own, and then those of its ancestors."""
    return list(filter(None, map(catalog.queue_policies.get, ancestry(catalog.queues, queue))))


def refusal(catalog: Catalog, policies: list[QueuePolicy], namespace: str) -> Verdict | None:
    """Why these policies start no job of this namespace, if they do not."""
    for policy in policies:
        if not _admits(catalog, policy, namespace):
            detail = f'Namespace "{namespace}" may not use queue "{policy.name}"'
            return Verdict(reason="NamespaceNotAllowed", detail=detail, figures=_admitted(policy))
    for policy in policies:
        if policy.problem:
            detail = f'QueuePolicy "{policy.name}" cannot be read, so its queue starts no jobs'
            return Verdict(reason="InvalidQueue", detail=detail, figures=policy.problem)
    if paused := next((policy.name for policy in policies if policy.paused), None):
        return Verdict(reason="QueuePaused", detail=f'Queue "{paused}" is paused')
    return None


def _admits(catalog: Catalog, policy: QueuePolicy, name: str) -> bool:
    if policy.namespaces is None and policy.namespace_selector is None:
        return True
    # One that has not been seen yet may have the very label that a selector rules out.
    seen = catalog.namespaces.get(name)
    selected = seen is not None and matches(policy.namespace_selector, seen.labels)
    return selected or name in (policy.namespaces or ())


def _admitted(policy: QueuePolicy) -> str:
    """It names no namespace, since whoever reads this is from none of them."""
    count = len(policy.namespaces or ())
    ways = [f"{count} listed namespace{'s' * (count > 1)}"] if count else []
    ways += ["those that its namespaceSelector matches"] * (policy.namespace_selector is not None)
    return f"its QueuePolicy admits {' and '.join(ways) or 'no namespace'}"


@lru_cache(MAX_CACHED_MATCHES)
def fits_pattern(model: str, pattern: str) -> bool:
    """Given another pattern for the model, whether all that fits that one does."""
    return fnmatchcase(model.upper(), pattern.upper().replace("[", "[[]").replace("?", "[?]"))


def gpus_by_flavor(resources: Resources) -> Iterator[tuple[str, int]]:
    """All of its GPUs, with those of an unknown model."""
    left = resources.gpu
    for (resource, flavor), amount in resources.keyed.items():
        if flavor and resource == "gpu":
            left -= amount
            yield flavor, amount
    if left:
        yield UNKNOWN_MODEL, left


@dataclass(frozen=True, slots=True)
class Bound:
    """A quota or a limit that is not one of a Queue's own."""

    amount: int
    resource: str = "gpu"
    pattern: str = ANY_MODEL
    excepted: tuple[str, ...] | None = None
    """Set for a general quota: what is left of the Queue's for the models that no quota names."""

    @property
    def subject(self) -> str:
        if self.resource != "gpu":
            return self.resource
        return f'"{self.pattern}" gpu' if self.excepted is None else "other models' gpu"

    def covers(self, flavor: str) -> bool:
        """Whichever of its models it turns out to be."""
        return self.resource == "gpu" and _covers(self.pattern, self.excepted or (), flavor)

    def part_of(self, resources: Resources) -> int:
        """What counts against it."""
        if self.resource == "gpu":
            return sum(n for flavor, n in gpus_by_flavor(resources) if self.covers(flavor))
        if self.resource in RESOURCES:
            return resources.basic[RESOURCES.index(self.resource)]
        return resources.keyed.get(FlavorResource(self.resource), 0)


@lru_cache(MAX_CACHED_MATCHES)
def _covers(pattern: str, excepted: tuple[str, ...], flavor: str) -> bool:
    if excepted and flavor == ANY_MODEL:
        return False
    return all(
        fits_pattern(model, pattern) and not any(fits_pattern(model, each) for each in excepted)
        for model in flavor.split(OR)
    )


def limits_of(policy: QueuePolicy) -> tuple[Bound, ...]:
    by_model = (Bound(m.limit, pattern=m.pattern) for m in policy.models if m.limit is not None)
    return *by_model, *(Bound(limit, resource) for resource, limit in policy.limits.items())


def model_quotas_of(policy: QueuePolicy) -> tuple[Bound, ...]:
    """None is above its own limit."""
    return tuple(
        Bound(
            min(UNLIMITED if n is None or n < 0 else n for n in (each.quota, each.limit)),
            pattern=each.pattern,
        )
        for each in policy.models
        if each.quota is not None
    )


def guaranteed_in_all(quotas: Iterable[Bound]) -> int:
    """A quota whose pattern lies within another's is a part of that one."""
    outermost: list[Bound] = []
    for quota in sorted(quotas, key=lambda each: each.amount):
        if not any(fits_pattern(quota.pattern, each.pattern) for each in outermost):
            outermost = [e for e in outermost if not fits_pattern(e.pattern, quota.pattern)]
            outermost.append(quota)
    return min(UNLIMITED, sum(each.amount for each in outermost))
