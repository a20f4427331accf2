"""The status of one of KAI-Scheduler's PodGroups, from its job's row."""

from collections.abc import Mapping
from functools import partial

from headrace.clock import now_ms, timestamp
from headrace.kube.api import Api, Json
from headrace.kube.notices import MAX_MESSAGE_CHARS
from headrace.kube.objects.metadata import DEFAULT_POOL_NAME, POOL_LABEL
from headrace.kube.objects.pod_groups import RETRIES_FOREVER, SchedulingCondition
from headrace.kube.paths import namespaced
from headrace.kube.status import conditions_of, resource_list, update_status
from headrace_schemas.decisions import Reason
from headrace_schemas.rows import JobRow, PodRow, QueueRow

API_VERSION = "scheduling.run.ai/v2alpha2"

_PLACED = ("waiting", "reserved", "bound")
# The job has not been tried, or did fit. A condition would use up a schedulingBackoff of 1.
_NO_VERDICT = (None, "NotReady", "Gated", "WaitingForRoom", "BindFailed")


async def write_group_status(
    api: Api,
    key: str,
    job: JobRow | None,
    queues: Mapping[str, QueueRow],
    pool: str = DEFAULT_POOL_NAME,
) -> None:
    """`job` is None once the group has no pods in this pool."""
    await update_status(
        api, namespaced("podgroups", key, API_VERSION), partial(_fields, job, queues, pool)
    )


def quoted_queues(job: JobRow) -> set[str]:
    """Those whose figures go into the group's status."""
    return {pod.blocking_queue for pod in _verdicts(job).values() if pod.blocking_queue}


def _fields(job: JobRow | None, queues: Mapping[str, QueueRow], pool: str, group: Json) -> Json:
    reasons = (
        [
            {"reason": reason, "message": (pod.message or "")[:MAX_MESSAGE_CHARS]}
            | _details(job, queues.get(pod.blocking_queue or ""))
            for reason, pod in _verdicts(job).items()
        ]
        if job
        else []
    )
    conditions = {"schedulingConditions": _conditions(group, pool, reasons) or None}
    if job:
        return {"resourcesStatus": _resources(job)} | conditions
    # A group that has moved on has its figures from its new pool.
    moved_on = (group["metadata"].get("labels", {}).get(POOL_LABEL) or pool) != pool
    return conditions if moved_on else {"resourcesStatus": None} | conditions


def _resources(job: JobRow) -> Json:
    allocated = resource_list(job.allocated)
    firm = {} if job.preemptible else {"allocatedNonPreemptible": allocated}
    return {"requested": resource_list(job.request), "allocated": allocated, **firm}


def _verdicts(job: JobRow) -> dict[Reason, PodRow]:
    """One pod for each reason, and none once any pod has a place."""
    if any(pod.stage in _PLACED for pod in job.pods):
        return {}
    return {pod.reason: pod for pod in job.pods if pod.reason and pod.reason not in _NO_VERDICT}


def _details(job: JobRow, queue: QueueRow | None) -> Json:
    if queue is None:
        return {}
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
    lists = {name: resource_list(share) for name, share in shares.items()}
    return {"details": {"queueDetails": {"name": queue.name, **lists}}}


def _conditions(group: Json, pool: str, reasons: list[Json]) -> list[Json]:
    old = conditions_of(group, "schedulingConditions")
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
