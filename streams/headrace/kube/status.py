"""The statuses of Queues, PodGroups, Reservations and NextJobs, which others may write too."""

from collections.abc import Callable, Mapping
from functools import partial

from headrace.clock import now_ms, timestamp
from headrace.core.message_texts import quantity
from headrace.core.next_job_status import NextJobStatus
from headrace.core.reservation_status import ReservationStatus
from headrace.kube.api import MERGE, Api, Json, cluster_scoped, namespaced
from headrace.kube.event_recorder import MAX_MESSAGE_CHARS
from headrace.kube.objects.kinds import SOURCE_OF
from headrace.kube.objects.metadata import DEFAULT_POOL_NAME, POOL_LABEL
from headrace.kube.objects.pod_groups import KAI, RETRIES_FOREVER, VOLCANO, SchedulingCondition
from headrace.kube.objects.reservations import MAX_NODES
from headrace_schemas.decisions import Reason
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.reservations import NextJob, Reservation
from headrace_schemas.rows import BudgetRow, JobRow, PodRow, QueueRow, Share

GPU = "nvidia.com/gpu"
# KAI-Scheduler's CRD prunes the fields that it does not know, and keeps any condition.
CONDITION_TYPE = "FairShare"
BUDGET_CONDITION_TYPE = "WithinBudget"
_BUDGET_REASONS = {"ok": "BudgetLeft", "low": "BudgetLow", "spent": "BudgetSpent"}

_PLACED = ("waiting", "reserved", "bound")
# The job has not been tried, or did fit. A condition would use up a schedulingBackoff of 1.
_NOT_UNSCHEDULABLE = (
    None,
    "NotReady",
    "Gated",
    "WaitingForRoom",
    "BindFailed",
    "QueuePaused",
    "BudgetSpent",
)


async def write_queue_status(api: Api, row: QueueRow) -> None:
    path = cluster_scoped("queues", row.name, SOURCE_OF["Queue"].api_version)
    await _update_status(api, f"{path}/status", partial(_queue_fields, row))


def _queue_fields(row: QueueRow, queue: Json) -> Json:
    shares = {
        "allocated": row.allocated,
        "allocatedNonPreemptible": row.non_preemptible,
        "requested": row.request,
        "deserved": row.deserved,
        "fairShare": row.fair_share,
        "limit": row.limit,
        "requestable": row.requestable,
        "allocatable": row.allocatable,
    }
    return {name: _resource_list(share) or None for name, share in shares.items()} | {
        "childQueues": list(row.children) or None,
        "dominantShare": f"{row.dominant_share:.3f}",
        "conditions": _queue_conditions(row, _conditions_of(queue, "conditions")),
    }


def _queue_conditions(row: QueueRow, old: list[Json]) -> list[Json]:
    if problem := row.problem or row.policy_problem:
        ours = {"status": "False", "reason": "InvalidQueue", "message": problem}
    else:
        amounts = (f"{name}: {amount}" for name, amount in _resource_list(row.fair_share).items())
        ours = {"status": "True", "reason": "Computed", "message": ", ".join(amounts)}
    conditions = _with_condition(old, CONDITION_TYPE, ours)
    if row.budget is None:
        return [each for each in conditions if each["type"] != BUDGET_CONDITION_TYPE]
    return _with_condition(conditions, BUDGET_CONDITION_TYPE, _budget_condition(row.budget))


def _budget_condition(budget: BudgetRow) -> Json:
    """In whole percent, so that it is seldom written."""
    is_spent = budget.standing == "spent"
    percent = 100 if is_spent else int(100 * budget.spent / budget.gpu_hours)
    return {
        "status": str(not is_spent),
        "reason": _BUDGET_REASONS[budget.standing],
        "message": f"{percent}% of {budget.gpu_hours:.15g} GPU-hours are spent. "
        f"The budget is renewed at {timestamp(budget.renews_ms)}",
    }


def _with_condition(old: list[Json], kind: str, ours: Json) -> list[Json]:
    last = next((each for each in old if each["type"] == kind), {})
    since = last.get("lastTransitionTime") if last.get("status") == ours["status"] else None
    ours = ours | {"type": kind, "lastTransitionTime": since or timestamp(now_ms())}
    return [ours if each is last else each for each in old] if last else [*old, ours]


async def write_group_status(
    api: Api,
    key: str,
    job: JobRow | None,
    queues: Mapping[str, QueueRow],
    pool: str = DEFAULT_POOL_NAME,
) -> None:
    """`job` is None once the group has no pods in this pool."""
    path = namespaced("podgroups", key, SOURCE_OF[KAI].api_version)
    await _update_status(api, f"{path}/status", partial(_group_fields, job, queues, pool))


async def write_volcano_status(api: Api, key: str, uid: str, fields: Json) -> None:
    """To the object itself, since Volcano's CRD has no subresource for it."""
    path = namespaced("podgroups", key, SOURCE_OF[VOLCANO].api_version)
    await _update_status(api, path, lambda found: fields if found["metadata"]["uid"] == uid else {})


async def write_own_status(api: Api, item: Reservation | NextJob, fields: Json) -> None:
    source = SOURCE_OF[item.kind]
    path = f"{cluster_scoped(source.resource, item.name, source.api_version)}/status"
    await _update_status(api, path, lambda it: fields if it["metadata"]["uid"] == item.uid else {})


def reservation_fields(status: ReservationStatus) -> Json:
    jobs = (
        {"job": each.job, "queue": each.queue, "node": each.node, "expectedEnd": each.expected_end}
        for each in status.in_the_way
    )
    lists = {
        "nodes": list(status.nodes[:MAX_NODES]),
        "inTheWay": [{name: value for name, value in job.items() if value} for job in jobs],
        "overlaps": list(status.overlaps),
        "unknownNodes": list(status.unknown_nodes),
        "unknownQueues": list(status.unknown_queues),
    }
    is_open = status.phase in ("Scheduled", "Active")
    return {name: each or None for name, each in lists.items()} | {
        "phase": status.phase,
        "message": status.message[:MAX_MESSAGE_CHARS],
        "nodeCount": len(status.nodes) if is_open else None,
        "jobsInTheWay": status.jobs_in_the_way if is_open else None,
        "expectedFree": status.expected_free,
    }


def next_job_fields(status: NextJobStatus) -> Json:
    return {"phase": status.phase, "message": status.message[:MAX_MESSAGE_CHARS]}


def quoted_queues(job: JobRow) -> set[str]:
    """Those whose figures go into the group's status."""
    return {pod.blocking_queue for pod in _pending_reasons(job).values() if pod.blocking_queue}


def _group_fields(
    job: JobRow | None, queues: Mapping[str, QueueRow], pool: str, group: Json
) -> Json:
    reasons = _reasons(job, queues) if job else []
    conditions = {"schedulingConditions": _group_conditions(group, pool, reasons) or None}
    if job:
        return {"resourcesStatus": _resources(job)} | conditions
    # A group that has moved on has its figures from its new pool.
    moved_on = (group["metadata"].get("labels", {}).get(POOL_LABEL) or pool) != pool
    return conditions if moved_on else {"resourcesStatus": None} | conditions


def _resources(job: JobRow) -> Json:
    allocated = _resource_list(job.allocated)
    more = {} if job.preemptible else {"allocatedNonPreemptible": allocated}
    return {"requested": _resource_list(job.request), "allocated": allocated, **more}


def _pending_reasons(job: JobRow) -> dict[Reason, PodRow]:
    """One pod for each reason, and none once any pod has a place."""
    if any(pod.stage in _PLACED for pod in job.pods):
        return {}
    return {
        pod.reason: pod for pod in job.pods if pod.reason and pod.reason not in _NOT_UNSCHEDULABLE
    }


def _reasons(job: JobRow, queues: Mapping[str, QueueRow]) -> list[Json]:
    return [
        {"reason": reason, "message": (pod.message or "")[:MAX_MESSAGE_CHARS]}
        | (_details(job, queue) if (queue := queues.get(pod.blocking_queue or "")) else {})
        for reason, pod in _pending_reasons(job).items()
    ]


def _details(job: JobRow, queue: QueueRow) -> Json:
    shares = {
        "queueRequestedResources": queue.request,
        "queueDeservedResources": queue.deserved,
        "queueAllocatedResources": queue.allocated,
        "queueAllocatedNonPreemptibleResources": queue.non_preemptible,
        "queueResourceLimits": queue.limit,
        "podGroupRequestedResources": job.request,
    }
    if not job.preemptible:
        shares["podGroupRequestedNonPreemptibleResources"] = job.request
    lists = {name: _resource_list(share) for name, share in shares.items()}
    return {"details": {"queueDetails": {"name": queue.name, **lists}}}


def _group_conditions(group: Json, pool: str, reasons: list[Json]) -> list[Json]:
    old = _conditions_of(group, "schedulingConditions")
    others = [each for each in old if each.get("nodePool") != pool]
    if not reasons:
        return others
    last = next((each for each in old if each not in others), {})
    # A group that gives up keeps the reason why it did.
    gave_up = group.get("spec", {}).get("schedulingBackoff", RETRIES_FOREVER) != RETRIES_FOREVER
    numbers = [SchedulingCondition.model_validate(each).number for each in old]
    is_latest = bool(last) and numbers[old.index(last)] == max(numbers)
    if is_latest and (gave_up or last.get("reasons") == reasons):
        return old
    ours = {
        "type": "UnschedulableOnNodePool",
        "nodePool": pool,
        "status": "True",
        "reason": "Unschedulable",
        "message": "\n".join(each["message"] for each in reasons),
        "reasons": reasons,
        "transitionID": str(max([0, *numbers]) + 1),
        "lastTransitionTime": last.get("lastTransitionTime") or timestamp(now_ms()),
    }
    return [*others, ours]


async def _update_status(api: Api, path: str, fields_for: Callable[[Json], Json]) -> None:
    """Replace those fields that differ. None removes one, and the rest are left alone."""
    while found := await api.find(path):
        old = found.get("status") or {}
        changes = {
            name: _replacing(old.get(name), value)
            for name, value in fields_for(found).items()
            if value != old.get(name)
        }
        if not changes or await api.patch(path, found, {"status": changes}, MERGE):
            return


def _conditions_of(found: Json, field: str) -> list[Json]:
    return (found.get("status") or {}).get(field) or []


def _replacing(old: object, new: object) -> object:
    """A merge patch keeps every key that it does not name."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: _replacing(old.get(key), new.get(key)) for key in old | new}


def _resource_list(share: Share) -> dict[str, str]:
    """What is unlimited is left out, as in a ResourceQuota."""
    milli = round(share.gpu * WHOLE_CARD_MILLI)
    cards, part = divmod(milli, WHOLE_CARD_MILLI)
    spelled = {
        GPU: f"{milli}m" if part else str(cards),
        "cpu": quantity("cpu", share.cpu),
        "memory": quantity("memory", share.memory),
    }
    return {name: text for name, text in spelled.items() if not text.startswith("-")}
