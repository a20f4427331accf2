"""Making and removing the reservation pods of one node. Every call needs that node's turn."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count, zip_longest

import structlog

from headrace.kube.api import Api, Json, cluster_scoped, collection, namespaced, pods_on
from headrace.kube.binding import CONFLICT
from headrace.kube.dialects.fractions import statuses
from headrace.kube.dialects.fractions.names import (
    CARDS_ANNOTATION,
    GROUPS_ANNOTATION,
    RESERVED_CARD_LABEL,
    UUIDS_ANNOTATION,
)
from headrace.kube.dialects.fractions.reservation_pod import Reservation, manifest, read_reservation
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE
from headrace.kube.dialects.raw_pods import has_ended, key_of
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.objects.containers import pod_requests
from headrace.kube.objects.pods import RawPod
from headrace.kube.objects.quantities import parse_milli
from headrace.kube.objects.validation import Findings, salvage
from headrace.kube.revocation import EXPIRED, Recheck

_MAX_INDEX_DIGITS = 4

# Long enough to pull the image.
REPORT_TIMEOUT_MS = 120_000
POLL_S = 0.25
PODS = collection("v1", "pods")

logger = structlog.get_logger()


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


class ReservationError(Exception):
    """The card cannot be had."""


class Reservations:
    def __init__(self, api: Api, agents: AgentSettings, node: str) -> None:
        self._api, self._agents, self._node = api, agents, node

    async def pods(self) -> list[Json]:
        return await self._api.items(PODS, fieldSelector=f"spec.nodeName={self._node}")

    async def holdings(self) -> Holdings:
        """Those of the node now, once each reservation has the index of the card that it holds."""
        while True:
            holdings = Holdings(read_holder(pod, self._agents) for pod in await self.pods())
            if not (misnamed := holdings.misnamed()):
                return holdings
            await self._rename(*misnamed[0])

    async def secure(self, card: int, recheck: Recheck | None = None) -> str:
        """The UUID of the card, once a reservation holds it. Raises `ReservationError`.

        Nothing can make the kubelet choose the GPU of a card that has lost its reservation. So
        those that get another GPU stay until it runs out of others.
        """
        deadline_s, created = time.monotonic() + REPORT_TIMEOUT_MS / 1000, None
        while True:
            holdings = await self.holdings()
            reservation = holdings.reservation(card, created)
            news = "its pod did not report its GPU in time"
            if reservation is None:
                created = await self._create(card, holdings)
            elif reservation.leaving:
                news = f"{reservation.key} is still terminating"
            elif reservation.ended and reservation.uid != created:
                await self._delete(reservation)
            elif reservation.ended or reservation.faulty:
                raise self._failure(card, f"{reservation.key} failed, as {reservation.news}")
            elif reservation.uuid is None:
                news = f"{reservation.key} did not report its GPU in time, as {reservation.news}"
            elif (shared := holdings.shared.get(card, reservation.uuid)) == reservation.uuid:
                await self._release_spares(holdings, card)
                return shared
            else:
                created = await self._create_another(card, holdings)
            cause = await recheck() if recheck else None
            if cause == EXPIRED or time.monotonic() > deadline_s:
                raise self._failure(card, news)
            if cause:
                raise ReservationError(cause)
            await asyncio.sleep(POLL_S)

    async def release_unused(self) -> None:
        for reservation in (await self.holdings()).unused():
            await self._delete(reservation)

    async def node(self) -> Json:
        if node := await self._api.find(cluster_scoped("nodes", self._node)):
            return node
        raise ReservationError(f"the node {self._node} is gone")

    async def _release_spares(self, holdings: Holdings, card: int) -> None:
        for each in holdings.unused() if card in holdings.shared else ():
            if each.card == card:
                await self._delete(each)

    async def _create_another(self, card: int, holdings: Holdings) -> str | None:
        """Only while the kubelet has a GPU left, since it would reject the pod."""
        offered = (await self.node())["status"].get("allocatable", {}).get(GPU_RESOURCE, "0")
        pods = (salvage(RawPod, pod, Findings()) for pod in await pods_on(self._api, self._node))
        taken = sum(pod_requests(pod.spec, pod.status).get(GPU_RESOURCE, 0) for pod in pods)
        if taken >= parse_milli(offered):
            cause = f"the pod that held {holdings.shared[card]} was lost, and that GPU is not free"
            raise self._failure(card, cause)
        return await self._create(card, holdings)

    async def _create(self, card: int, holdings: Holdings) -> str | None:
        """The new pod's UID, or None if another binder was quicker."""
        namespace = self._agents.reservation_namespace
        # Two binders arrive at the same name, so only one of them takes a GPU.
        prefix = f"card-{blake2b(self._node.encode(), digest_size=8).hexdigest()}"
        taken = {each.key.partition("/")[2] for each in holdings.reservations}
        name = next(name for slot in count() if (name := f"{prefix}-{slot}") not in taken)
        pod = manifest(self._agents, await self.node(), name, card)
        reply = await self._api.post(f"{cluster_scoped('namespaces', namespace)}/pods", pod)
        if reply.status == CONFLICT:
            return None
        if 400 <= reply.status < 500:
            remedy = "Apply deploy/fractions.yaml, and bind the role headrace-fractions"
            raise self._failure(card, f"{reply.message}. {remedy}")
        return str(reply.json()["metadata"]["uid"])

    async def _rename(self, reservation: Reservation, card: int) -> None:
        path = namespaced("pods", reservation.key)
        pod = await self._api.find(path)
        if pod and pod["metadata"]["uid"] == reservation.uid:
            labels = {RESERVED_CARD_LABEL: str(card)}
            await self._api.patch(f"{path}/status", pod, {"metadata": {"labels": labels}})

    async def _delete(self, reservation: Reservation) -> None:
        if await self._api.delete(namespaced("pods", reservation.key), reservation.uid):
            logger.info("released a shared card", node=self._node, card=reservation.card)

    def _failure(self, card: int, cause: str) -> ReservationError:
        return ReservationError(f"cannot reserve card {card} of {self._node}: {cause}")
