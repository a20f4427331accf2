"""The pod that takes a whole card from the kubelet, and says which one it got.

Its init container leaves the card's UUID as its termination message, which the kubelet copies into
the pod's status. So the pod needs no credentials, and the binder no access to logs.
"""

from dataclasses import dataclass

from headrace.kube.api import Json
from headrace.kube.dialects.fractions import statuses
from headrace.kube.dialects.fractions.names import RESERVED_CARD_LABEL
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE
from headrace.kube.dialects.raw_pods import has_ended, key_of
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.objects.validation import quote

# On reservations and sharers alike, so that one watch sees both and nothing else. On a sharer its
# value is the number of the decision that bound it.
WATCHED_LABEL = "headrace.io/gpu-fractions"
PRIORITY_CLASS = "headrace-reservation"

# The container runtime mounts nvidia-smi. The plugin's own variable is no guide: it may hold an
# index or a path, and CDI leaves it out.
_IDENTIFY = "nvidia-smi --query-gpu=uuid --format=csv,noheader >/dev/termination-log"
_NOBODY = 65534


@dataclass(frozen=True, slots=True)
class Reservation:
    key: str
    uid: str
    card: int
    uuid: str | None
    """None until it has reported."""
    ended: bool
    """The kubelet has taken its card back."""
    leaving: bool
    news: str
    """Why it has not reported, or why it ended."""
    faulty: bool
    """Its attempt to report failed."""


def manifest(agents: AgentSettings, node: Json, name: str, card: int) -> Json:
    owner = {key: node["metadata"][key] for key in ("name", "uid")}
    return {
        "metadata": {
            "name": name,
            "labels": {RESERVED_CARD_LABEL: str(card), WATCHED_LABEL: "reservation"},
            # `kubectl drain` refuses a node that has a pod without a controller.
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "controller": True, **owner}],
        },
        "spec": {
            "nodeName": owner["name"],
            # The kubelet gives an app container the device that an init container had.
            "initContainers": [_container(agents, "identify", ["sh", "-c", _IDENTIFY])],
            "containers": [_container(agents, "hold", ["sleep", "infinity"])],
            "runtimeClassName": agents.reservation_runtime_class,
            "priorityClassName": PRIORITY_CLASS,
            "tolerations": [{"operator": "Exists"}],
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _NOBODY,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }


def _container(agents: AgentSettings, name: str, command: list[str]) -> Json:
    return {
        "name": name,
        "image": agents.reservation_image,
        "command": command,
        # No CPU or memory: the decision kept none for it, and the sharer may need all that is left.
        "resources": {"limits": {GPU_RESOURCE: "1"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def read_reservation(pod: Json, agents: AgentSettings) -> Reservation | None:
    metadata, status = pod["metadata"], pod["status"]
    card = metadata.get("labels", {}).get(RESERVED_CARD_LABEL, "")
    if metadata["namespace"] != agents.reservation_namespace or not card.isdecimal():
        return None
    state = statuses.identification(pod).get("state", {})
    report, uuid = statuses.report(pod), statuses.reported_uuid(pod)
    if ended := has_ended(pod):
        news = f"it ended: {status.get('reason', status['phase'])} {status.get('message', '')}"
    elif report:
        news = f"it said {quote(report.get('message', '').strip())} instead of one GPU's UUID"
    else:
        news = f"it is still {state.get('waiting', {}).get('reason', status['phase'])}"
    return Reservation(
        key=key_of(pod),
        uid=metadata["uid"],
        card=int(card),
        uuid=uuid,
        ended=ended,
        leaving="deletionTimestamp" in metadata,
        news=news.strip(),
        faulty=bool(report) and uuid is None,
    )
