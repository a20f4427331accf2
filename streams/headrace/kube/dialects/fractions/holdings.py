"""Which cards of a node are reserved and which are shared, and where the two disagree."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from headrace.kube.api import Json
from headrace.kube.dialects.fractions import statuses
from headrace.kube.dialects.fractions.names import (
    CARDS_ANNOTATION,
    GROUPS_ANNOTATION,
    UUIDS_ANNOTATION,
)
from headrace.kube.dialects.fractions.reservation_pod import Reservation, read_reservation
from headrace.kube.dialects.raw_pods import has_ended, key_of
from headrace.kube.dialects.settings import AgentSettings

_MAX_INDEX_DIGITS = 4


@dataclass(frozen=True, slots=True)
class Sharer:
    """A bound pod with a fraction. It uses its cards until it has ended or is gone."""

    key: str
    uid: str
    uuids: dict[int, str]
    """By card, without those that KAI-Scheduler's reservations hold."""
    warned: bool
    recorded: bool
    """Its status has a binder's record of its fraction."""


Holder = Reservation | Sharer


def read_holder(pod: Json, agents: AgentSettings) -> Holder | None:
    if not pod["spec"].get("nodeName"):
        return None
    return read_reservation(pod, agents) or _read_sharer(pod)


def _read_sharer(pod: Json) -> Sharer | None:
    annotations = statuses.annotations_as_granted(pod)
    keys = (CARDS_ANNOTATION, UUIDS_ANNOTATION, GROUPS_ANNOTATION)
    columns = (str(annotations.get(key, "")).split(",") for key in keys)
    uuids = {
        int(card): uuid
        for card, uuid, group in zip_longest(*columns, fillvalue="")
        if card.isdecimal() and len(card) <= _MAX_INDEX_DIGITS and uuid and not group
    }
    if not uuids or has_ended(pod):
        return None
    recorded = statuses.true_condition(pod, statuses.GRANTED_CONDITION) is not None
    return Sharer(key_of(pod), pod["metadata"]["uid"], uuids, statuses.is_warned(pod), recorded)


class Holdings:
    def __init__(self, holders: Iterable[Holder | None]) -> None:
        holders = list(holders)
        self.reservations = [each for each in holders if isinstance(each, Reservation)]
        live = {(r.card, r.uuid) for r in self.reservations if not (r.ended or r.leaving)}
        # Anybody can write annotations, so by themselves they count only where they are borne out.
        self.sharers = [
            each
            for each in holders
            if isinstance(each, Sharer)
            and (each.recorded or each.warned or live.issuperset(each.uuids.items()))
        ]
        self.shared = {card: uuid for each in self.sharers for card, uuid in each.uuids.items()}
        """The UUID of each card that has sharers."""

    def reservation(self, card: int, newest: str | None) -> Reservation | None:
        """The one that serves the card, or else the one with the UID `newest`, or else any."""
        named = [each for each in self.reservations if each.card == card]
        return max(named, key=lambda each: (self._serves(each), each.uid == newest), default=None)

    def misnamed(self) -> list[tuple[Reservation, int]]:
        """Those that were given the GPU of another card's sharers, each with that card."""
        cards: dict[str | None, int] = {uuid: card for card, uuid in self.shared.items()}
        return [
            (each, cards[each.uuid])
            for each in self.reservations
            if each.uuid in cards and not (self._serves(each) or each.ended or each.leaving)
        ]

    def unused(self) -> list[Reservation]:
        return [each for each in self.reservations if not (each.leaving or self._serves(each))]

    def lost(self) -> set[int]:
        """The shared cards that the kubelet may think are free."""
        held = {each.card for each in self.reservations if each.uuid and self._serves(each)}
        return self.shared.keys() - held

    def misinformed(self) -> list[Sharer]:
        """Those that have lost a card and were not warned, or were warned and have it back."""
        lost = self.lost()
        return [each for each in self.sharers if each.warned == lost.isdisjoint(each.uuids)]

    def unrecorded(self) -> list[Sharer]:
        return [each for each in self.sharers if not each.recorded]

    def _serves(self, reservation: Reservation) -> bool:
        return (
            not (reservation.ended or reservation.leaving)
            and reservation.card in self.shared
            and reservation.uuid in (None, self.shared[reservation.card])
        )
