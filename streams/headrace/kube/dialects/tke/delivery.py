"""Binding a pod for gpu-manager, which picks cards itself and fails a pod that names others."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from headrace.kube.api import Api, Json, namespaced, pods_on
from headrace.kube.binding import Outcome
from headrace.kube.dialects import handover
from headrace.kube.dialects.handover import NotYetError, Ready, UndeliverableError, asks_of
from headrace.kube.dialects.raw_pods import awaits_kubelet, key_of
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.dialects.texts import GarbledError, annotation, annotations_of
from headrace.kube.dialects.tke import names
from headrace.kube.dialects.tke.names import ASSIGNED_ANNOTATION
from headrace.kube.dialects.tke.pods import read_asks, read_portions
from headrace.kube.objects.nodes import read_node
from headrace.kube.revocation import Recheck
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import WHOLE_CARD_CORES, Portion
from headrace_schemas.objects import Node

_NANOSECONDS = re.compile("[0-9]{1,19}")


class _Free(NamedTuple):
    """In the order in which the agent sorts cards."""

    cores: int
    memory_mib: int


class Forecast:
    def __init__(self, cards: int, memory_mib: int, pods: Iterable[Json]) -> None:
        self._idle = _Free(WHOLE_CARD_CORES, memory_mib)
        self._free = [self._idle] * cards
        self._exact = True
        """False once the figures may be on other cards than the agent has them on."""
        self.is_sure = True
        """False if the agent may give some share another card than the one that was asked."""
        unconfirmed = [portion for pod in pods for portion in self._count(pod)]
        for portion in unconfirmed:
            self._take_whole(portion)

    def place(self, portion: Portion) -> None:
        """Take the pod's next portion, or raise `UndeliverableError`."""
        if portion.cores >= WHOLE_CARD_CORES:
            if not self._take_whole(portion):
                raise UndeliverableError("gpu-manager has no idle card left")
            return
        wanted = _Free(portion.cores, portion.memory_mib or 0)
        fitting = [
            free
            for free in self._free
            if free.cores >= wanted.cores and free.memory_mib >= wanted.memory_mib
        ]
        if not fitting:
            raise UndeliverableError("gpu-manager has no card with room for the share")
        best = min(fitting)
        picks = [card for card, free in enumerate(self._free) if free == best]
        # The agent breaks a tie by the number of processes, which only an idle card does not hide.
        picks = picks[:1] if best == self._idle else picks
        self._exact &= picks == [portion.card]
        self.is_sure &= self._exact
        self._charge(picks[0], portion)

    def _count(self, pod: Json) -> list[Portion]:
        """Charge a pod, but for the whole cards whose true indexes it does not show yet."""
        if not (asks := asks_of(pod, read_asks)):
            return []
        annotations = annotations_of(pod)
        try:
            portions = read_portions(annotations, asks) or ()
        except GarbledError:
            raise NotYetError(f"gpu-manager to say which cards {key_of(pod)} has") from None
        # The agent frees its cards as soon as its containers stop.
        self._exact &= "deletionTimestamp" not in pod["metadata"]
        assigned, unconfirmed = annotations.get(ASSIGNED_ANNOTATION) == "true", []
        for portion in portions:
            if portion.cores >= WHOLE_CARD_CORES and not assigned:
                unconfirmed.append(portion)
            elif portion.card is not None and portion.card < len(self._free):
                self._charge(portion.card, portion)
        return unconfirmed

    def _take_whole(self, portion: Portion) -> bool:
        # The agent goes by the links between cards, which it does not publish.
        self._exact = False
        if found := self._idle in self._free:
            self._charge(self._free.index(self._idle), portion)
        return found

    def _charge(self, card: int, portion: Portion) -> None:
        cores, memory_mib = self._free[card]
        memory_mib -= portion.memory_mib or memory_mib
        self._free[card] = _Free(max(cores - portion.cores, 0), max(memory_mib, 0))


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
