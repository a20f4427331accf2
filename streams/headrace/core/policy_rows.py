"""What QueuePolicies add to the queues' rows."""

from headrace.core.engine.gpu_models import GpuModels
from headrace.core.engine.model_shares import ModelShares, model_shares
from headrace.core.ledger.resources import UNLIMITED
from headrace.core.projections.budgets import HOUR_MS, period_around
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import Bound, policies_over
from headrace.core.state import ClusterState
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.queues import Budget, ModelAllowance
from headrace_schemas.rows import BudgetRow, LimitRow, ModelRow, QueueRow

LOW_PERCENT = 80


def with_policies(
    rows: dict[str, QueueRow], state: ClusterState, tree: QueueTree
) -> dict[str, QueueRow]:
    shares = model_shares(state, tree, GpuModels(state, tree)) if tree.has_models else {}
    return {
        name: row.model_copy(update=_fields(state, tree.queues.get(name), name, shares))
        for name, row in rows.items()
    }


def _fields(
    state: ClusterState, queue: QueueShares | None, name: str, shares: ModelShares
) -> dict[str, object]:
    policies = policies_over(state.catalog, name)
    fields: dict[str, object] = {
        "paused": any(each.paused for each in policies) or None,
        "policy_problem": next(
            (f'QueuePolicy "{p.name}" cannot be read: {p.problem}' for p in policies if p.problem),
            None,
        ),
    }
    if queue is None or (own := queue.policy) is None:
        return fields
    others = (limit for limit in queue.limits if limit.resource != "gpu")
    limits = {
        e.resource: LimitRow(limit=e.amount, allocated=e.part_of(queue.allocated)) for e in others
    }
    return fields | {
        "namespaces": own.namespaces,
        "namespace_selector": own.namespace_selector,
        "models": {each.pattern: _model_row(queue, each, shares) for each in own.models} or None,
        "resources": limits or None,
        "budget": own.budget and _budget_row(state, name, own.budget),
    }


def _budget_row(state: ClusterState, queue: str, budget: Budget) -> BudgetRow:
    spent, whole = state.spending.spent(queue, budget), budget.gpu_hours_milli * HOUR_MS
    hours = [round(n / (WHOLE_CARD_MILLI * HOUR_MS), 6) for n in (whole, spent, whole - spent)]
    is_low = spent * 100 >= whole * LOW_PERCENT
    return BudgetRow(
        gpu_hours=hours[0],
        per=budget.per,
        spent=hours[1],
        left=max(0, hours[2]),
        renews_ms=period_around(budget.per, state.now_ms)[1],
        standing="spent" if spent >= whole else "low" if is_low else "ok",
    )


def _model_row(queue: QueueShares, allowance: ModelAllowance, shares: ModelShares) -> ModelRow:
    bound = Bound(
        UNLIMITED if allowance.limit is None else allowance.limit, "gpu", allowance.pattern
    )
    own = [share.fair for (q, model), share in shares.items() if q is queue and bound.covers(model)]
    quota = 0 if queue.is_spent and allowance.quota else allowance.quota
    return ModelRow(
        quota=quota and _gpus(quota),
        limit=allowance.limit and _gpus(allowance.limit),
        # A pod that could use several of these models has asked for each.
        fair_share=_gpus(min(sum(own), bound.amount, queue.request.gpu)),
        allocated=_gpus(bound.part_of(queue.allocated)),
        non_preemptible=_gpus(bound.part_of(queue.non_preemptible)),
    )


def _gpus(milli: int) -> float:
    return milli / WHOLE_CARD_MILLI if milli >= 0 else -1
