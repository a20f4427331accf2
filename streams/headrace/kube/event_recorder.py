"""What `kubectl describe` shows: a pod's PodScheduled condition and nominated node, and Events."""

from collections.abc import Awaitable, Callable
from hashlib import blake2b
from http import HTTPStatus

from headrace.clock import now_ms, timestamp
from headrace.kube.api import Api, Json, cluster_scoped, namespaced, patch_pod_status
from headrace.kube.revocation import read_pod
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode, ReportPending
from headrace_schemas.decisions import Reason

COMPONENT = "headrace"
MAX_MESSAGE_CHARS = 1024
# Leaves room for the suffix within Kubernetes' 253 characters.
_MAX_NAME_PREFIX = 200
# The pool that a pod is leaving says this just as the next gives its own reason, and either may
# come last. So it is only ever an Event.
MOVING = "It is moving to node pool"
# In the condition's message, a forecast follows the reason and begins with this.
FORECAST = "Forecast as of"

UNSCHEDULABLE = "Unschedulable"
# Autoscalers add nodes for "Unschedulable", so it is kept for what a new node would cure. A reason
# that is not here goes into the condition under its own name.
_CONDITION_REASONS: dict[Reason, str] = {
    "PodSchedulingErrors": UNSCHEDULABLE,
    "HeldForAnother": UNSCHEDULABLE,
    "Gated": "SchedulingGated",
    "BindFailed": "SchedulerError",
}
# These waits are no failure, and their Events have KAI-Scheduler's names.
_NORMAL_EVENTS: dict[Reason, str] = {"WaitingForRoom": "Pipelined", "NotReady": "NotReady"}

IsLatest = Callable[[ReportPending], Awaitable[bool]]


async def record_events(
    api: Api, command: Command, failure: str | None = None, is_latest: IsLatest | None = None
) -> None:
    """Tell of a report, of a bind or an eviction that succeeded, or of how a partition ended."""
    match command:
        case BindPod():
            message = f"Successfully assigned {command.pod} to {command.node}"
            await _record_event(api, command, "Normal", "Scheduled", message)
        case EvictPod():
            await _record_event(api, command, "Normal", "Evict", command.message)
        case PartitionNode():
            severity, reason, message = (
                ("Normal", "Partitioned", f"Repartitioned into {_geometries(command)}")
                if failure is None
                else ("Warning", "FailedPartitioning", failure)
            )
            occasion = command.id.model_dump_json()
            await _record_event(api, command, severity, reason, message, occasion)
        case ReportPending():
            if await _mark_pending(api, command, is_latest):
                normal = _NORMAL_EVENTS.get(command.reason)
                severity, reason = ("Normal", normal) if normal else ("Warning", "FailedScheduling")
                occasion = command.id.model_dump_json()
                await _record_event(api, command, severity, reason, command.message, occasion)


async def record_warning(api: Api, command: BindPod, reason: str, message: str) -> None:
    await _record_event(api, command, "Warning", reason, message)


async def clear_nomination(api: Api, command: BindPod) -> None:
    """Older API servers leave it on a bound pod."""
    while (pod := await read_pod(api, command)) and pod["status"].get("nominatedNodeName"):
        if await patch_pod_status(api, pod, {"status": {"nominatedNodeName": None}}):
            return


async def write_forecast(api: Api, key: str, uid: str, words: str) -> None:
    """Also as the pod's own message, since `kubectl describe` leaves out those of conditions."""
    message = f"{FORECAST} {words}"[:MAX_MESSAGE_CHARS]
    while pod := await api.find(namespaced("pods", key)):
        old_message = pod.get("status", {}).get("message") or FORECAST
        is_waiting = pod["metadata"]["uid"] == uid and not pod["spec"].get("nodeName")
        # Another program's message is left alone.
        if not (is_waiting and old_message.startswith(FORECAST)) or old_message == message:
            return
        status: Json = {"message": message}
        if reason := (old := _scheduled_condition(pod)).get("message"):
            both = f"{reason.partition(f'. {FORECAST}')[0]}. {message}"
            status["conditions"] = [old | {"message": both}]
        if await patch_pod_status(api, pod, {"status": status}):
            return


def _with_forecast(reason: str, pod: Json) -> str:
    message = pod.get("status", {}).get("message", "")
    return f"{reason}. {message}" if message.startswith(FORECAST) else reason


def asks_for_node(report: ReportPending) -> bool:
    return report.marks_unschedulable and _condition_reason(report) == UNSCHEDULABLE


def _condition_reason(report: ReportPending) -> str:
    reason = _CONDITION_REASONS.get(report.reason, report.reason)
    return "WaitingForQuota" if reason == UNSCHEDULABLE and report.blocking_queue else reason


def _geometries(command: PartitionNode) -> str:
    return "; ".join(
        f"card {index}: {count} x {resource}"
        for index, geometry in enumerate(command.cards)
        for resource, count in sorted(geometry.items())
    )


async def _mark_pending(api: Api, command: ReportPending, is_latest: IsLatest | None) -> bool:
    """False if the pod no longer waits, or has a later reason."""
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": _condition_reason(command),
    }
    while (pod := await read_pod(api, command)) and not pod["spec"].get("nodeName"):
        old, old_node = _scheduled_condition(pod), pod.get("status", {}).get("nominatedNodeName")
        condition["message"] = _with_forecast(command.message[:MAX_MESSAGE_CHARS], pod)
        # One write for both, so that no autoscaler sees a nominated pod as unschedulable.
        status: Json = {}
        if command.nominated_node != old_node:
            status["nominatedNodeName"] = command.nominated_node
        if command.marks_unschedulable and not condition.items() <= old.items():
            since = old.get("lastTransitionTime") or timestamp(now_ms())
            status["conditions"] = [condition | {"lastTransitionTime": since}]
        if not status or command.message.startswith(MOVING):
            return True
        # Asked after the read, so that a later reason either shows in the log or fails the patch.
        if (old or old_node) and is_latest and not await is_latest(command):
            return False
        # Under a precondition, so that a pod bound meanwhile is never called unschedulable.
        if await patch_pod_status(api, pod, {"status": status}):
            return True
    return False


def _scheduled_condition(pod: Json) -> Json:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == "PodScheduled"), {})


async def _record_event(
    api: Api, command: Command, severity: str, reason: str, message: str, occasion: str = ""
) -> None:
    if isinstance(command, PartitionNode):
        # Events of objects that have no namespace go in the default one.
        namespace, name, subject = "default", command.node, {"kind": "Node"}
    else:
        namespace, _, name = command.pod.partition("/")
        subject = {"kind": "Pod", "namespace": namespace}
    # The same name each time, so that a command read twice gives one Event.
    suffix = blake2b(f"{command.uid} {reason} {occasion}".encode(), digest_size=8).hexdigest()
    now = timestamp(now_ms())
    event = {
        "metadata": {"name": f"{name[:_MAX_NAME_PREFIX].rstrip('.-')}.{suffix}"},
        "involvedObject": {"apiVersion": "v1", "name": name, "uid": command.uid, **subject},
        "type": severity,
        "reason": reason,
        "message": message[:MAX_MESSAGE_CHARS],
        "source": {"component": COMPONENT},
        "reportingComponent": COMPONENT,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    reply = await api.post(f"{cluster_scoped('namespaces', namespace)}/events", event)
    if reply.status != HTTPStatus.CONFLICT:
        reply.raise_for_status()
