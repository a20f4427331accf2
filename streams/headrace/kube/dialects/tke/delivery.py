"""Binding a pod for gpu-manager, which picks cards itself and fails a pod that names others."""

import re

from headrace.kube.api import Api, Json
from headrace.kube.binding import Outcome
from headrace.kube.dialects import handover
from headrace.kube.dialects.handover import NotYetError, Ready, UndeliverableError
from headrace.kube.dialects.raw_pods import awaits_kubelet, key_of
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.dialects.texts import annotation, annotations_of
from headrace.kube.dialects.tke import names
from headrace.kube.dialects.tke.forecast import Forecast
from headrace.kube.dialects.tke.pods import read_asks
from headrace.kube.node_pods import pods_on
from headrace.kube.objects.nodes import read_node
from headrace.kube.paths import namespaced
from headrace.kube.revocation import Recheck
from headrace_schemas.commands import BindPod
from headrace_schemas.objects import Node

_NANOSECONDS = re.compile("[0-9]{1,19}")


async def deliver(api: Api, command: BindPod, recheck: Recheck, agents: AgentSettings) -> Outcome:
    return await handover.hand_over(api, command, recheck, _prepare)


async def _prepare(api: Api, command: BindPod, pod: Json) -> Ready:
    asks, portions = handover.asks_of(pod, read_asks), command.portions or ()
    handover.check_portions(command, asks)
    if any(each.card is None for each in portions):
        raise UndeliverableError("the command does not give the indexes of the cards")
    others = await pods_on(api, command.node)
    for other in others:
        if _is_in_flight(other):
            raise NotYetError(f"gpu-manager to serve {key_of(other)}")
    forecast = _forecast(await handover.node_of(api, command), others)
    for portion in portions:
        forecast.place(portion)

    annotations = {names.NODE_ANNOTATION: command.node, names.ASSIGNED_ANNOTATION: "false"}
    for position, (container, _) in enumerate(asks):
        cards = ",".join(str(each.card) for each in portions if each.container == position)
        annotations[f"{names.INDEXES_ANNOTATION_PREFIX}{container.position}"] = cards
    # Without a time the agent compares nothing, and writes its own pick over ours.
    if forecast.is_sure:
        latest_ns = max(map(_time_ns, others), default=0)
        annotations[names.TIME_ANNOTATION] = str(max(api.server_time_ns(), latest_ns + 1))
    elif names.TIME_ANNOTATION in annotations_of(pod):
        # A copy of a bound pod has that one's time, which a Binding cannot remove.
        untimed = {"metadata": {"annotations": {names.TIME_ANNOTATION: None}}}
        await api.patch(f"{namespaced('pods', command.pod)}/status", pod, untimed)
        raise NotYetError(f"the pod to lose its {names.TIME_ANNOTATION}")
    return Ready(pod["metadata"]["resourceVersion"], annotations)


def _is_in_flight(pod: Json) -> bool:
    """Whoever bound it. `gpu-assigned` alone would have us wait for its images to be pulled."""
    return (
        awaits_kubelet(pod)
        and annotations_of(pod).get(names.ASSIGNED_ANNOTATION) != "true"
        and bool(handover.asks_of(pod, read_asks))
    )


def _forecast(raw_node: Json, pods: list[Json]) -> Forecast:
    node = read_node(raw_node).object
    assert isinstance(node, Node)
    if node.dialect != "tke" or not node.cards:
        raise UndeliverableError(f"gpu-manager no longer offers cards on {node.name}")
    return Forecast(len(node.cards), node.cards[0].memory_mib or 0, pods)


def _time_ns(pod: Json) -> int:
    text = annotation(annotations_of(pod), names.TIME_ANNOTATION)
    return int(text) if _NANOSECONDS.fullmatch(text) else 0
