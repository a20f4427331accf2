"""Queues and their policies, against the nodes of their pools."""

from collections.abc import Container, Iterator, Sequence

from headrace.core.engine.demand import queue_tree
from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.core.ledger.resources import RESOURCES, UNLIMITED, Resources, total
from headrace.core.message_texts import gpus, queue_amount
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.grouping import DEFAULT_QUEUE
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import (
    Bound,
    fits_pattern,
    gpus_by_flavor,
    guaranteed_in_all,
)
from headrace.core.state import ClusterState
from headrace.doctor.findings import Finding
from headrace.simulation.cluster import Simulation
from headrace_schemas.events import Policy
from headrace_schemas.objects import AnyObject, Node
from headrace_schemas.queues import Queue, QueuePolicy

MAX_MODELS_NAMED = 8

_SEE = "See docs/queue-policies.md."


def check_queues(objects: Sequence[AnyObject]) -> list[Finding]:
    """Of nodes, ResourceSlices, Queues and QueuePolicies."""
    queues = [each for each in objects if isinstance(each, Queue)]
    policies = [each for each in objects if isinstance(each, QueuePolicy)]
    found = [
        Finding(
            f"queue policy {policy.name}",
            "fault",
            f"it cannot be read, so its queue starts no jobs: {policy.problem}",
            _SEE,
        )
        for policy in policies
        if policy.problem
    ]
    for pool in sorted({DEFAULT_POOL, *(queue.pool or DEFAULT_POOL for queue in queues)}):
        found += _check_pool(_state_of(objects, pool), pool, {queue.name for queue in queues})
    if found or not (queues or policies):
        return found
    return [Finding("queues", "ok", f"all {len(queues) or 1} can run jobs, and their quotas fit")]


def idle_rules(objects: Sequence[AnyObject]) -> list[str]:
    """For `plan`: the policies, and the patterns in them, that bind nothing."""
    if not any(isinstance(each, QueuePolicy) for each in objects):
        return []
    state = _state_of([each for each in objects if each.kind != "Pod"], DEFAULT_POOL)
    found = _idle_rules(state, {each.name for each in objects if isinstance(each, Queue)})
    return [f"{each.check}: {each.message}. {each.remedy}" for each in found]


def _idle_rules(state: ClusterState, all_queues: Container[str]) -> Iterator[Finding]:
    tree, models = queue_tree(state), _models(state)
    for name, policy in sorted(state.catalog.queue_policies.items()):
        check = f"queue policy {name}"
        if name not in tree.declared:
            if name not in all_queues:
                lack = f'there is no Queue "{name}", so it has no effect'
                yield Finding(check, "warning", lack, "Give it the name of its Queue.")
            continue
        for each in policy.models:
            if not any(fits_pattern(model, each.pattern) for model in models):
                known = ", ".join(list(filter(None, models))[:MAX_MODELS_NAMED]) or "none"
                lack = f'no node has a GPU model that matches "{each.pattern}"'
                yield Finding(check, "warning", lack, f"The models there are: {known}.")


def _state_of(objects: Sequence[AnyObject], pool: str) -> ClusterState:
    simulation = Simulation(Policy())
    simulation.create(filter(None, (_in_pool(each, pool) for each in objects)))
    return simulation.state


def _in_pool(item: AnyObject, pool: str) -> AnyObject | None:
    if not isinstance(item, Node | Queue):
        return item
    return item.model_copy(update={"pool": None}) if (item.pool or DEFAULT_POOL) == pool else None


def _capacity(state: ClusterState) -> Resources:
    """Of all nodes, since one that is cordoned or not ready is expected back."""
    return total(node.capacity for node in state.nodes.values())


def _models(state: ClusterState) -> list[str]:
    return sorted(model for model, _ in gpus_by_flavor(_capacity(state)))


def _check_pool(state: ClusterState, pool: str, all_queues: set[str]) -> Iterator[Finding]:
    tree, models = queue_tree(state), _models(state)
    for finding in _idle_rules(state, all_queues):
        # Every pool is told of a policy that has no Queue.
        if pool == DEFAULT_POOL or finding.check.rpartition(" ")[2] in tree.declared:
            yield finding
    if not state.catalog.queues:
        return
    if pool == DEFAULT_POOL and tree.leaf(DEFAULT_QUEUE) is None:
        yield Finding(
            "default queue",
            "warning",
            f"pods that name no queue stay pending. {tree.refusal(DEFAULT_QUEUE).detail}",
            f'Create a Queue "{DEFAULT_QUEUE}" without children, unless that is intended.',
        )
    for name in tree.declared:
        if why := _why_idle(tree, name, models):
            yield Finding(f"queue {name}", "warning", why, "Change it, unless that is intended.")
    whole = "the cluster" if pool == DEFAULT_POOL else f'pool "{pool}"'
    yield from _excesses(tree.tops, _capacity(state), None, whole)
    for parent in (each for each in tree.queues.values() if each.children):
        yield from _excesses(parent.children, _capacity(state), parent, f'queue "{parent.name}"')


def _why_idle(tree: QueueTree, name: str, models: list[str]) -> str | None:
    """By what it says itself. A fault of a parent is told of that parent."""
    if fault := tree.fault(name):
        return f"it runs no jobs: {fault}"
    queue = tree.queues[name]
    if policy := queue.policy:
        if policy.paused:
            return "it starts no jobs: it is paused"
        if policy.namespaces == () and policy.namespace_selector is None:
            return "it starts no jobs: its QueuePolicy admits no namespace"
    for resource in ("cpu", "memory"):
        if not getattr(queue.limit, resource) or Bound(0, resource) in queue.limits:
            return f"it runs nothing that asks for {resource}: its limit is 0"
    if not queue.limit.gpu:
        unnamed = queue.queue.gpu.limit is None
        return f"it gets no GPUs: {'it has no resources.gpu' if unnamed else 'its limit is 0'}"
    zeros = [limit for limit in queue.limits if not limit.amount]
    if models and all(any(limit.covers(model) for limit in zeros) for model in models):
        return "it gets no GPUs: its limit is 0 for every model that the nodes have"
    return None


def _excesses(
    siblings: list[QueueShares], capacity: Resources, parent: QueueShares | None, whole: str
) -> Iterator[Finding]:
    """An unlimited quota promises no amount, and so is left out."""

    def excess(what: str, promised: str, there: str) -> Finding:
        message = f"the {what} quotas in {whole} add up to {promised}, and it has {there}"
        return Finding("quotas", "warning", message, "Lower some, or not all of them can be kept.")

    for index, resource in enumerate(RESOURCES):
        quotas = (each.quota.basic[index] for each in siblings)
        promised = sum(quota for quota in quotas if quota != UNLIMITED)
        if promised > (there := (parent.quota if parent else capacity).basic[index]):
            yield excess(resource, *(queue_amount(resource, n) for n in (promised, there)))
    for pattern in sorted({quota.pattern for each in siblings for quota in each.model_quotas}):
        within = ([q for q in e.model_quotas if fits_pattern(q.pattern, pattern)] for e in siblings)
        promised = sum(n for n in map(guaranteed_in_all, within) if n != UNLIMITED)
        above = [
            q for q in (parent.model_quotas if parent else ()) if fits_pattern(pattern, q.pattern)
        ]
        in_cluster = Bound(0, pattern=pattern).part_of(capacity)
        there = min([in_cluster, *(quota.amount for quota in above)])
        # A model that no node has is told of apart.
        if in_cluster and promised > there:
            yield excess(f'"{pattern}"', gpus(promised), gpus(there))
