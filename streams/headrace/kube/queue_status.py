"""A Queue's status, from its row."""

from functools import partial

from headrace.clock import now_ms, timestamp
from headrace.kube.api import Api, Json
from headrace.kube.paths import cluster_scoped
from headrace.kube.status import conditions_of, resource_list, update_status
from headrace_schemas.rows import QueueRow

API_VERSION = "scheduling.run.ai/v2"
# KAI-Scheduler's CRD prunes the fields that it does not know, and keeps any condition.
CONDITION_TYPE = "FairShare"


async def write_queue_status(api: Api, row: QueueRow) -> None:
    await update_status(api, cluster_scoped("queues", row.name, API_VERSION), partial(_fields, row))


def _fields(row: QueueRow, queue: Json) -> Json:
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
    return {name: resource_list(share) or None for name, share in shares.items()} | {
        "childQueues": list(row.children) or None,
        "dominantShare": f"{row.dominant_share:.3f}",
        "conditions": _conditions(row, conditions_of(queue, "conditions")),
    }


def _conditions(row: QueueRow, old: list[Json]) -> list[Json]:
    if row.problem:
        ours = {"status": "False", "reason": "InvalidQueue", "message": row.problem}
    else:
        amounts = (f"{name}: {amount}" for name, amount in resource_list(row.fair_share).items())
        ours = {"status": "True", "reason": "Computed", "message": ", ".join(amounts)}
    last = next((each for each in old if each["type"] == CONDITION_TYPE), {})
    since = last.get("lastTransitionTime") if last.get("status") == ours["status"] else None
    ours |= {"type": CONDITION_TYPE, "lastTransitionTime": since or timestamp(now_ms())}
    return [ours if each is last else each for each in old] if last else [*old, ours]
