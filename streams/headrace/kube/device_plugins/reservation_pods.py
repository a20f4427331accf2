"""The pods that take shared cards from the kubelet, and the pods that share those cards.

A reservation's init container leaves the card's UUID as its termination message, which the kubelet
copies into the pod's status. So the pod needs no credentials, and the binder no access to logs.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count, zip_longest

import structlog

from headrace.kube.api import (
    Api,
    Json,
    cluster_scoped,
    collection,
    namespaced,
    patch_pod_status,
    pods_on,
)
from headrace.kube.binding import CONFLICT
from headrace.kube.device_plugins import fractions
from headrace.kube.device_plugins.adapter import (
    AgentSettings,
    UndeliverableError,
    has_ended,
    key_of,
)
from headrace.kube.device_plugins.delivery import get_node, requests_of
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE
from headrace.kube.objects.quantities import MILLI, parse_milli
from headrace.kube.objects.validation import quote
from headrace.kube.revocation import EXPIRED, Recheck

# On reservations and sharers alike, so that one watch sees both and nothing else. On a sharer its
# value is the number of the decision that bound it.
WATCHED_LABEL = "headrace.io/gpu-fractions"
PRIORITY_CLASS = "headrace-reservation"

# The container runtime mounts nvidia-smi. The plugin's own variable is no guide: it may hold an
# index or a path, and CDI leaves it out.
_IDENTIFY = "nvidia-smi --query-gpu=uuid --format=csv,noheader >/dev/termination-log"
_NOBODY = 65534
# The namespace enforces the restricted Pod Security Standard.
RESTRICTED_POD: Json = {
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,
    "securityContext": {
        "runAsNonRoot": True,
        "runAsUser": _NOBODY,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}
RESTRICTED_CONTAINER: Json = {
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
}

_MAX_INDEX_DIGITS = 4

# Long enough to pull the image.
REPORT_TIMEOUT_MS = 120_000
POLL_S = 0.25
PODS = collection("v1", "pods")

logger = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class ReservationPod:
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


Holder = ReservationPod | Sharer


def read_holder(pod: Json, agents: AgentSettings) -> Holder | None:
    if not pod["spec"].get("nodeName"):
        return None
    return read_reservation_pod(pod, agents) or _read_sharer(pod)


def _read_sharer(pod: Json) -> Sharer | None:
    annotations = fractions.annotations_as_granted(pod)
    keys = (fractions.CARDS_ANNOTATION, fractions.UUIDS_ANNOTATION, fractions.GROUPS_ANNOTATION)
    columns = (str(annotations.get(key, "")).split(",") for key in keys)
    uuids = {
        int(card): uuid
        for card, uuid, group in zip_longest(*columns, fillvalue="")
        if card.isdecimal() and len(card) <= _MAX_INDEX_DIGITS and uuid and not group
    }
    if not uuids or has_ended(pod):
        return None
    recorded = fractions.true_condition(pod, fractions.GRANTED_CONDITION) is not None
    warned = fractions.true_condition(pod, fractions.UNRESERVED_CONDITION) is not None
    return Sharer(key_of(pod), pod["metadata"]["uid"], uuids, warned, recorded)


class SharedCards:
    def __init__(self, holders: Iterable[Holder | None]) -> None:
        holders = list(holders)
        self.reservations = [each for each in holders if isinstance(each, ReservationPod)]
        live = {(r.card, r.uuid) for r in self.reservations if not (r.ended or r.leaving)}
        # Anybody can write annotations, so by themselves they count only where they are borne out.
        self.sharers = [
            each
            for each in holders
            if isinstance(each, Sharer)
            and (each.recorded or each.warned or live.issuperset(each.uuids.items()))
        ]
        self.uuids = {card: uuid for each in self.sharers for card, uuid in each.uuids.items()}
        """The UUID of each card that has sharers."""

    def reservation(self, card: int, newest: str | None) -> ReservationPod | None:
        """The one that serves the card, or else the one with the UID `newest`, or else any."""
        named = [each for each in self.reservations if each.card == card]
        return max(named, key=lambda each: (self._serves(each), each.uid == newest), default=None)

    def misnamed(self) -> list[tuple[ReservationPod, int]]:
        """Those that were given the GPU of another card's sharers, each with that card."""
        cards: dict[str | None, int] = {uuid: card for card, uuid in self.uuids.items()}
        return [
            (each, cards[each.uuid])
            for each in self.reservations
            if each.uuid in cards and not (self._serves(each) or each.ended or each.leaving)
        ]

    def unused(self) -> list[ReservationPod]:
        return [each for each in self.reservations if not (each.leaving or self._serves(each))]

    def lost(self) -> set[int]:
        """The shared cards that the kubelet may think are free."""
        held = {each.card for each in self.reservations if each.uuid and self._serves(each)}
        return self.uuids.keys() - held

    def misinformed(self) -> list[Sharer]:
        """Those that have lost a card and were not warned, or were warned and have it back."""
        lost = self.lost()
        return [each for each in self.sharers if each.warned == lost.isdisjoint(each.uuids)]

    def unrecorded(self) -> list[Sharer]:
        return [each for each in self.sharers if not each.recorded]

    def _serves(self, reservation: ReservationPod) -> bool:
        return (
            not (reservation.ended or reservation.leaving)
            and reservation.card in self.uuids
            and reservation.uuid in (None, self.uuids[reservation.card])
        )


class ReservationPods:
    """Those of one node. Every call needs that node's lock."""

    def __init__(self, api: Api, agents: AgentSettings, node: str) -> None:
        self._api, self._agents, self._node = api, agents, node

    async def pods(self) -> list[Json]:
        return await self._api.items(PODS, fieldSelector=f"spec.nodeName={self._node}")

    async def read(self) -> SharedCards:
        """Those of the node now, once each reservation has the index of the card that it holds."""
        while True:
            shared = SharedCards(read_holder(pod, self._agents) for pod in await self.pods())
            if not (misnamed := shared.misnamed()):
                return shared
            await self._rename(*misnamed[0])

    async def secure(self, card: int, recheck: Recheck | None = None) -> str:
        """The UUID of the card, once a reservation holds it. Raises `UndeliverableError`.

        Nothing can make the kubelet choose the GPU of a card that has lost its reservation. So
        those that get another GPU stay until it runs out of others.
        """
        deadline_s, created = time.monotonic() + REPORT_TIMEOUT_MS / 1000, None
        while True:
            shared = await self.read()
            reservation = shared.reservation(card, created)
            news = "its pod did not report its GPU in time"
            if reservation is None:
                created = await self._create(card, shared)
            elif reservation.leaving:
                news = f"{reservation.key} is still terminating"
            elif reservation.ended and reservation.uid != created:
                await self._delete(reservation)
            elif reservation.ended or reservation.faulty:
                raise self._failure(card, f"{reservation.key} failed, as {reservation.news}")
            elif reservation.uuid is None:
                news = f"{reservation.key} did not report its GPU in time, as {reservation.news}"
            elif (uuid := shared.uuids.get(card, reservation.uuid)) == reservation.uuid:
                await self._release_spares(shared, card)
                return uuid
            else:
                created = await self._create_another(card, shared)
            cause = await recheck() if recheck else None
            if cause == EXPIRED or time.monotonic() > deadline_s:
                raise self._failure(card, news)
            if cause:
                raise UndeliverableError(cause)
            await asyncio.sleep(POLL_S)

    async def release_unused(self) -> None:
        for reservation in (await self.read()).unused():
            await self._delete(reservation)

    async def _release_spares(self, shared: SharedCards, card: int) -> None:
        for each in shared.unused() if card in shared.uuids else ():
            if each.card == card:
                await self._delete(each)

    async def _create_another(self, card: int, shared: SharedCards) -> str | None:
        """Only while the kubelet has a GPU left, since it would reject the pod."""
        node, pods = await get_node(self._api, self._node), await pods_on(self._api, self._node)
        taken = sum(requests_of(pod).get(GPU_RESOURCE, 0) for pod in pods)
        if taken * MILLI >= parse_milli(
            node["status"].get("allocatable", {}).get(GPU_RESOURCE, "0")
        ):
            cause = f"the pod that held {shared.uuids[card]} was lost, and that GPU is not free"
            raise self._failure(card, cause)
        return await self._create(card, shared)

    async def _create(self, card: int, shared: SharedCards) -> str | None:
        """The new pod's UID, or None if another binder was quicker."""
        namespace = self._agents.reservation_namespace
        # Two binders arrive at the same name, so only one of them takes a GPU.
        prefix = f"card-{blake2b(self._node.encode(), digest_size=8).hexdigest()}"
        taken = {each.key.partition("/")[2] for each in shared.reservations}
        name = next(name for slot in count() if (name := f"{prefix}-{slot}") not in taken)
        pod = manifest(self._agents, await get_node(self._api, self._node), name, card)
        reply = await self._api.post(f"{cluster_scoped('namespaces', namespace)}/pods", pod)
        if reply.status == CONFLICT:
            return None
        if 400 <= reply.status < 500:
            remedy = "Apply deploy/fractions.yaml, and bind the role headrace-fractions"
            raise self._failure(card, f"{reply.message}. {remedy}")
        return str(reply.json()["metadata"]["uid"])

    async def _rename(self, reservation: ReservationPod, card: int) -> None:
        pod = await self._api.find(namespaced("pods", reservation.key))
        if pod and pod["metadata"]["uid"] == reservation.uid:
            labels = {fractions.RESERVED_CARD_LABEL: str(card)}
            await patch_pod_status(self._api, pod, {"metadata": {"labels": labels}})

    async def _delete(self, reservation: ReservationPod) -> None:
        if await self._api.delete(namespaced("pods", reservation.key), reservation.uid):
            logger.info("released a shared card", node=self._node, card=reservation.card)

    def _failure(self, card: int, cause: str) -> UndeliverableError:
        return UndeliverableError(f"cannot reserve card {card} of {self._node}: {cause}")


def read_reservation_pod(pod: Json, agents: AgentSettings) -> ReservationPod | None:
    metadata, status = pod["metadata"], pod["status"]
    card = metadata.get("labels", {}).get(fractions.RESERVED_CARD_LABEL, "")
    if metadata["namespace"] != agents.reservation_namespace or not card.isdecimal():
        return None
    state = fractions.identification(pod).get("state", {})
    ending, uuid = fractions.report(pod), fractions.reported_uuid(pod)
    if ended := has_ended(pod):
        news = f"it ended: {status.get('reason', status['phase'])} {status.get('message', '')}"
    elif ending:
        news = f"it said {quote(ending.get('message', '').strip())} instead of one GPU's UUID"
    else:
        news = f"it is still {state.get('waiting', {}).get('reason', status['phase'])}"
    return ReservationPod(
        key=key_of(pod),
        uid=metadata["uid"],
        card=int(card),
        uuid=uuid,
        ended=ended,
        leaving="deletionTimestamp" in metadata,
        news=news.strip(),
        faulty=bool(ending) and uuid is None,
    )


def manifest(agents: AgentSettings, node: Json, name: str, card: int) -> Json:
    owner = {key: node["metadata"][key] for key in ("name", "uid")}
    return {
        "metadata": {
            "name": name,
            "labels": {fractions.RESERVED_CARD_LABEL: str(card), WATCHED_LABEL: "reservation"},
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
            **RESTRICTED_POD,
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
        **RESTRICTED_CONTAINER,
    }


async def set_condition(api: Api, pod: Json, condition: Json) -> bool:
    """False if the pod has changed meanwhile."""
    return await patch_pod_status(api, pod, {"status": {"conditions": [condition]}})
