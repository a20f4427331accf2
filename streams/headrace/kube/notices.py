"""What a pod's owner sees in `kubectl describe`: its PodScheduled condition and its Events."""

from hashlib import blake2b

from headrace.clock import now_ms, timestamp
from headrace.kube.api import Api, Json
from headrace.kube.paths import cluster_scoped, namespaced
from headrace_schemas.commands import BindPod, Command, ReportPending
from headrace_schemas.decisions import Reason

COMPONENT = "headrace"
MAX_MESSAGE_CHARS = 1024
# Leaves room for the suffix within Kubernetes' 253 characters.
_MAX_NAME_PREFIX = 200
_ALREADY_EXISTS = 409

# Cluster autoscalers add nodes for "Unschedulable", so it is kept from what no node would cure.
_CONDITION_REASONS: dict[Reason, str] = {"Gated": "SchedulingGated", "BindFailed": "SchedulerError"}


async def announce_bound(api: Api, command: BindPod) -> None:
    message = f"Successfully assigned {command.pod} to {command.node}"
    await _record_event(api, command, "Normal", "Scheduled", message, occasion="")


async def announce_pending(api: Api, command: ReportPending) -> None:
    path, message = namespaced("pods", command.pod), command.message[:MAX_MESSAGE_CHARS]
    reason = _CONDITION_REASONS.get(command.reason, "Unschedulable")
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    while True:
        pod = await api.find(path)
        if pod is None or pod["metadata"]["uid"] != command.uid or pod["spec"].get("nodeName"):
            return
        old = _scheduled_condition(pod)
        if condition.items() <= old.items():
            break
        since = old.get("lastTransitionTime") or timestamp(now_ms())
        status = {"conditions": [condition | {"lastTransitionTime": since}]}
        # Under a precondition, so that a pod bound meanwhile is never called unschedulable.
        if await api.patch(f"{path}/status", pod, {"status": status}):
            break
    occasion = command.id.model_dump_json()
    await _record_event(api, command, "Warning", "FailedScheduling", message, occasion)


def _scheduled_condition(pod: Json) -> Json:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == "PodScheduled"), {})


async def _record_event(
    api: Api, command: Command, severity: str, reason: str, message: str, occasion: str
) -> None:
    namespace, _, name = command.pod.partition("/")
    # The same name each time, so that a command read twice gives one Event.
    suffix = blake2b(f"{command.uid} {reason} {occasion}".encode(), digest_size=8).hexdigest()
    now = timestamp(now_ms())
    event = {
        "metadata": {"name": f"{name[:_MAX_NAME_PREFIX].rstrip('.-')}.{suffix}"},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": namespace,
            "name": name,
            "uid": command.uid,
        },
        "type": severity,
        "reason": reason,
        "message": message,
        "source": {"component": COMPONENT},
        "reportingComponent": COMPONENT,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    reply = await api.post(f"{cluster_scoped('namespaces', namespace)}/events", event)
    if reply.status != _ALREADY_EXISTS:
        reply.raise_for_status()
