"""Changes to try in the QueuePolicies over a pending pod's queue."""

from collections.abc import Iterator, Mapping

from headrace.core.message_texts import queue_amount
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import BARRED, Bound, policies_over, refusal
from headrace.history.explain.edits import Degrees, Edit, PendingJob
from headrace.history.explain.instructions import in_turn, patch
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.queues import QueuePolicy

POLICIES = "QueuePolicy.headrace.io"

_Patched = tuple[QueuePolicy, Mapping[str, object]]
"""A policy as it would be, and what is merged into its spec to make it so."""


def policy_edits(pending: PendingJob) -> Iterator[Degrees]:
    catalog, namespace = pending.state.catalog, pending.pod.namespace
    policies = policies_over(catalog, pending.job.spec.queue.removesuffix(BARRED))
    if pending.reason == "QueuePaused":
        resumed = (each.model_copy(update={"paused": False}) for each in policies if each.paused)
        yield _edit("resume_queue", "Resume", [(each, {"paused": False}) for each in resumed])
    if pending.reason == "NamespaceNotAllowed":
        admitting: list[_Patched] = []
        for each in policies:
            if (found := refusal(catalog, [each], namespace)) and found.reason == pending.reason:
                listed = {"namespaces": (*(each.namespaces or ()), namespace)}
                admitting.append((each.model_copy(update=listed), listed))
        yield _edit("admit_namespace", f'Admit namespace "{namespace}" to', admitting)
    if pending.leaf and pending.leaf.has_bounds:
        yield from _raised_limits(pending, pending.leaf)


def _edit(kind: str, what: str, patched: list[_Patched]) -> Degrees:
    names = " and ".join(f'queue "{policy.name}"' for policy, _ in patched)
    command = in_turn(patch(POLICIES, [policy.name], {"spec": spec}) for policy, spec in patched)
    policies = [policy for policy, _ in patched]
    return [Edit.of(kind, f"{what} {names}", *policies, command=command)] if patched else []


def _raised_limits(pending: PendingJob, leaf: QueueShares) -> Iterator[Degrees]:
    """One at a time, since a job that has a choice of models needs only one of them."""
    models = pending.cycle.charges.models
    choices = models.choices(pending.batch) if models else []
    for queue in leaf.path:
        for limit in queue.limits:
            is_a_choice = any(map(limit.covers, choices))
            wanted = pending.wanted.gpu if is_a_choice else limit.part_of(pending.wanted)
            needed = limit.part_of(queue.allocated) + wanted
            if queue.policy and wanted and needed > limit.amount:
                old, new = (queue_amount(limit.resource, n) for n in (limit.amount, needed))
                what = f"Raise the {limit.subject} limit from {old} to {new} in the policy of"
                yield _edit("raise_limit", what, [_with_limit(queue.policy, limit, needed)])


def _with_limit(policy: QueuePolicy, limit: Bound, amount: int) -> _Patched:
    if limit.resource != "gpu":
        written = {"limit": f"{amount}m" if limit.resource == "cpu" else amount}
        raised = policy.model_copy(update={"limits": {**policy.limits, limit.resource: amount}})
        return raised, {"resources": {limit.resource: written}}
    models = tuple(
        each.model_copy(update={"limit": amount}) if each.pattern == limit.pattern else each
        for each in policy.models
    )
    spec = {"models": {limit.pattern: {"limit": amount / WHOLE_CARD_MILLI}}}
    return policy.model_copy(update={"models": models}), spec
