"""TKE's gpu-manager: shares and whole cards, by `vcuda-core` and `vcuda-memory`.

It registers nothing but its capacity, picks cards itself, and fails a pod that names others.
"""

import re
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from headrace.kube.device_plugins.adapter import (
    Adapter,
    Annotations,
    CardRequests,
    GarbledError,
    GpuContainer,
    GpuNode,
    GpuPod,
    NodeGpus,
    NotYetError,
    PodGpus,
    UndeliverableError,
    alike,
    annotation,
    annotations_of,
    awaits_kubelet,
    card_indexes,
    key_of,
    peak_cards,
    read_requests,
)
from headrace.kube.device_plugins.nvidia import PRODUCT_LABEL, is_advertised
from headrace.kube.objects.validation import Findings, Raw
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_CORES,
    Card,
    ContainerGpus,
    GpuRequest,
    Portion,
)

if TYPE_CHECKING:
    from headrace.kube.device_plugins.delivery import Delivery

CORES_RESOURCE = "tencent.com/vcuda-core"
MEMORY_RESOURCE = "tencent.com/vcuda-memory"
MEMORY_UNIT_MIB = 256

# It ends in the container's position in `spec.containers`.
INDEXES_ANNOTATION_PREFIX = "tencent.com/predicate-gpu-idx-"
NODE_ANNOTATION = "tencent.com/predicate-node"
TIME_ANNOTATION = "tencent.com/predicate-time"
ASSIGNED_ANNOTATION = "tencent.com/gpu-assigned"

_NANOSECONDS = re.compile("[0-9]{1,19}")


def read_node(node: GpuNode) -> NodeGpus | None:
    cores, units = node.count(CORES_RESOURCE), node.count(MEMORY_RESOURCE)
    # The kubelet keeps a removed plugin's capacity for some minutes, and then leaves a zero.
    if CORES_RESOURCE not in node.allocatable and (not cores or is_advertised(node)):
        return None
    count = cores // WHOLE_CARD_CORES
    if not count:
        raise GarbledError(f"{CORES_RESOURCE} is {cores}, but one card has {WHOLE_CARD_CORES}")
    memory_mib = units // count * MEMORY_UNIT_MIB
    if not 0 < memory_mib <= MAX_CARD_FIGURE:
        raise GarbledError(
            f"{MEMORY_RESOURCE} is {units:,}, but should count the memory of {count:,} cards "
            f"in units of {MEMORY_UNIT_MIB} MiB"
        )
    card = Card(
        model=node.labels.get(PRODUCT_LABEL) or None,
        memory_mib=memory_mib,
        cores=WHOLE_CARD_CORES,
        fault=None if CORES_RESOURCE in node.allocatable else "not offered by the device plugin",
    )
    return NodeGpus(alike(card, count, CORES_RESOURCE), "tke")


def read_pod(pod: GpuPod) -> PodGpus | None:
    if pod.requests.keys().isdisjoint(ADAPTER.resources):
        return None
    if not (requested := read_requests(pod.spec, _read_request, pod.findings)):
        return None
    containers = pod.listed(requested)
    request = GpuRequest(count=peak_cards(containers), dialect="tke", containers=containers)
    read = partial(_read_shares, pod.annotations, requested)
    return PodGpus(request, portions=pod.if_bound(read, requested))


def _read_request(container: GpuContainer, findings: Findings) -> ContainerGpus | None:
    cores = container.amount(CORES_RESOURCE) or 0
    memory_mib = (container.amount(MEMORY_RESOURCE) or 0) * MEMORY_UNIT_MIB
    if not (cores or memory_mib):
        return None
    if fault := _fault(container, cores, memory_mib):
        findings.note_unsupported(fault)
    if cores >= WHOLE_CARD_CORES:
        count = container.cards(cores // WHOLE_CARD_CORES, CORES_RESOURCE, findings)
        return ContainerGpus(count=count, passing=container.passing)
    known_mib = memory_mib if 0 < memory_mib <= MAX_CARD_FIGURE else None
    return ContainerGpus(count=1, memory_mib=known_mib, cores=cores, passing=container.passing)


def _fault(container: GpuContainer, cores: int, memory_mib: int) -> str | None:
    """Say why the agent would fail the container, if it would."""
    field = container.field(CORES_RESOURCE if cores else MEMORY_RESOURCE)
    if container.init:
        return f"{field} is set, but gpu-manager does not serve init containers"
    if not cores:
        return f"{field} is set, but a share needs {CORES_RESOURCE} too"
    if cores > WHOLE_CARD_CORES and cores % WHOLE_CARD_CORES:
        return f"{field} is {cores}, but should be below 100 or a multiple of 100"
    if cores < WHOLE_CARD_CORES and not memory_mib:
        return f"{field} is {cores}, but a share needs {MEMORY_RESOURCE} too"
    if memory_mib > MAX_CARD_FIGURE:
        return (
            f"{container.field(MEMORY_RESOURCE)} is {memory_mib // MEMORY_UNIT_MIB:,}, but it "
            f"counts blocks of {MEMORY_UNIT_MIB} MiB and takes no unit: write 64 for 16Gi"
        )
    return None


def _read_shares(annotations: Annotations, requested: CardRequests) -> tuple[Portion, ...] | None:
    shares = []
    for position, (container, gpus) in enumerate(requested):
        if not container.init:
            key = f"{INDEXES_ANNOTATION_PREFIX}{container.position}"
            shares += [
                Portion(container=position, card=card, memory_mib=gpus.memory_mib, cores=gpus.cores)
                for card in card_indexes(annotation(annotations, key), key, gpus.count)
            ]
    return tuple(shares) or None


async def _prepare(delivery: "Delivery", pod: Raw) -> dict[str, str]:
    requested = delivery.requested_by(pod, _read_request)
    shares = delivery.shares_for(requested)
    if any(each.card is None for each in shares):
        raise UndeliverableError("the command does not give the indexes of the cards")
    others = [
        (each, delivery.requested_by(each, _read_request)) for each in await delivery.node_pods()
    ]
    for other, theirs in others:
        # Whoever bound it. `gpu-assigned` alone would have us wait for its images to be pulled.
        if theirs and awaits_kubelet(other) and not _is_assigned(other):
            raise NotYetError(f"gpu-manager to serve {key_of(other)}")
    node = await delivery.node()
    if node.dialect != "tke" or not node.cards:
        raise UndeliverableError(f"gpu-manager no longer offers cards on {node.name}")
    forecast = _Forecast(len(node.cards), node.cards[0].memory_mib or 0, others)
    for share in shares:
        forecast.place(share)

    annotations = {NODE_ANNOTATION: node.name, ASSIGNED_ANNOTATION: "false"}
    for position, (container, _) in enumerate(requested):
        cards = ",".join(str(each.card) for each in shares if each.container == position)
        annotations[f"{INDEXES_ANNOTATION_PREFIX}{container.position}"] = cards
    # Without a time the agent compares nothing, and writes its own pick over ours.
    if forecast.is_sure:
        latest_ns = max((_time_ns(other) for other, _ in others), default=0)
        annotations[TIME_ANNOTATION] = str(max(delivery.api.server_time_ns(), latest_ns + 1))
    elif TIME_ANNOTATION in annotations_of(pod):
        # A copy of a bound pod has that one's time, which a Binding cannot remove.
        await delivery.patch_metadata(pod, {"annotations": {TIME_ANNOTATION: None}})
        raise NotYetError(f"the pod to lose its {TIME_ANNOTATION}")
    return annotations


def _is_assigned(pod: Raw) -> bool:
    return annotations_of(pod).get(ASSIGNED_ANNOTATION) == "true"


def _time_ns(pod: Raw) -> int:
    text = annotation(annotations_of(pod), TIME_ANNOTATION)
    return int(text) if _NANOSECONDS.fullmatch(text) else 0


class _Free(NamedTuple):
    """In the order in which the agent sorts cards."""

    cores: int
    memory_mib: int


class _Forecast:
    """Which cards the plugin will pick."""

    def __init__(self, cards: int, memory_mib: int, pods: list[tuple[Raw, CardRequests]]) -> None:
        self._idle = _Free(WHOLE_CARD_CORES, memory_mib)
        self._free = [self._idle] * cards
        self._exact = True
        """False once the figures may be on other cards than the agent has them on."""
        self.is_sure = True
        """False if the agent may give some share another card than the one that was asked."""
        unconfirmed = [
            share for pod, requested in pods if requested for share in self._count(pod, requested)
        ]
        for share in unconfirmed:
            self._take_whole(share)

    def place(self, share: Portion) -> None:
        """Take the pod's next share, or raise `UndeliverableError`."""
        if share.cores >= WHOLE_CARD_CORES:
            if not self._take_whole(share):
                raise UndeliverableError("gpu-manager has no idle card left")
            return
        wanted = _Free(share.cores, share.memory_mib or 0)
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
        self._exact &= picks == [share.card]
        self.is_sure &= self._exact
        self._charge(picks[0], share)

    def _count(self, pod: Raw, requested: CardRequests) -> list[Portion]:
        """Charge a pod, but for the whole cards whose true indexes it does not show yet."""
        try:
            shares = _read_shares(annotations_of(pod), requested) or ()
        except GarbledError:
            raise NotYetError(f"gpu-manager to say which cards {key_of(pod)} has") from None
        # The agent frees its cards as soon as its containers stop.
        self._exact &= "deletionTimestamp" not in pod["metadata"]
        assigned, unconfirmed = _is_assigned(pod), []
        for share in shares:
            if share.cores >= WHOLE_CARD_CORES and not assigned:
                unconfirmed.append(share)
            elif share.card is not None and share.card < len(self._free):
                self._charge(share.card, share)
        return unconfirmed

    def _take_whole(self, share: Portion) -> bool:
        # The agent goes by the links between cards, which it does not publish.
        self._exact = False
        if found := self._idle in self._free:
            self._charge(self._free.index(self._idle), share)
        return found

    def _charge(self, card: int, share: Portion) -> None:
        cores, memory_mib = self._free[card]
        memory_mib -= share.memory_mib or memory_mib
        self._free[card] = _Free(max(cores - share.cores, 0), max(memory_mib, 0))


ADAPTER = Adapter(
    read_node,
    read_pod,
    resources=(CORES_RESOURCE, MEMORY_RESOURCE),
    dialect="tke",
    deliver=lambda delivery: delivery.bind_when_ready(_prepare),
)
