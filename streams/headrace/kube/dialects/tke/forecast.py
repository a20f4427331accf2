"""Which cards gpu-manager will pick for a pod, worked out from the pods that the node has."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace.kube.api import Json
from headrace.kube.dialects.handover import NotYetError, UndeliverableError, asks_of
from headrace.kube.dialects.raw_pods import key_of
from headrace.kube.dialects.texts import GarbledError, annotations_of
from headrace.kube.dialects.tke.names import ASSIGNED_ANNOTATION
from headrace.kube.dialects.tke.pods import read_asks, read_portions
from headrace_schemas.devices import WHOLE_CARD_CORES, Portion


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
