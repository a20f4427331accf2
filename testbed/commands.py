"""Commands as an allocator would send them, for a pod as the API server returned it."""

from typing import Any

from headrace.clock import now_ms
from headrace.kube.revocation import EXPIRED, Recheck
from headrace_schemas.commands import BindPod, CommandId, EvictPod, PartitionNode, ReportPending
from testbed.manifests import Json

LIFETIME_MS = 600_000


def bind_pod(pod: Json, node: str = "n1", seq: int = 1, log: str = "log", **fields: Any) -> BindPod:
    usual = {
        "resource_version": pod["metadata"]["resourceVersion"],
        "expires_ms": now_ms() + LIFETIME_MS,
    }
    return BindPod(**_addressed(pod, seq, log), node=node, **usual | fields)


def evict_pod(pod: Json, seq: int = 1, log: str = "log", **fields: Any) -> EvictPod:
    usual = {"action": "reclaim", "message": "Reclaimed", "expires_ms": now_ms() + LIFETIME_MS}
    return EvictPod(**_addressed(pod, seq, log), **usual | fields)


def report_pending(
    pod: Json, message: str, seq: int = 1, log: str = "log", **fields: Any
) -> ReportPending:
    usual = {"reason": "PodSchedulingErrors", "message": message}
    return ReportPending(**_addressed(pod, seq, log), **usual | fields)


def until_expiry(command: BindPod | PartitionNode) -> Recheck:
    """For a test that has no log: nothing overtakes the command, and the wall clock expires it."""

    async def recheck() -> str | None:
        return EXPIRED if now_ms() > command.expires_ms else None

    return recheck


def _addressed(pod: Json, seq: int, log: str) -> Json:
    metadata = pod["metadata"]
    return {
        # The version serves as an index that differs from pod to pod.
        "id": CommandId(log=log, pool="default", seq=seq, index=int(metadata["resourceVersion"])),
        "pod": f"{metadata['namespace']}/{metadata['name']}",
        "uid": metadata["uid"],
    }
