"""What an adapter for a device plugin is, what it is given, and its tools for reading.

Nothing has validated the text of annotations and labels. No module that reads them may import the
API client, which `plan` does not need and is slow to load.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.core.ledger.device_model import peak
from headrace.core.ledger.pods import FINISHED
from headrace.kube.device_plugins.mig_models import MigModels
from headrace.kube.objects.containers import Resources, SizedSpec
from headrace.kube.objects.metadata import Metadata
from headrace.kube.objects.quantities import ResourceList, whole_units
from headrace.kube.objects.validation import MAX_OBJECT_BYTES, Findings, Raw, quote
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import (
    MAX_CARDS_PER_NODE,
    MAX_GPU_CONTAINERS,
    Card,
    ContainerGpus,
    Dialect,
    GpuRequest,
    Partitioning,
    Portion,
    Slice,
    UnhealthyDevices,
)

if TYPE_CHECKING:
    from headrace.kube.api import Api
    from headrace.kube.binding import Outcome
    from headrace.kube.device_plugins.delivery import Delivery

Annotations = Mapping[str, object]

MAX_LABEL_CHARS = 63

_Held = TypeVar("_Held")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Adapter:
    """All that Headrace needs of one device plugin. `registry.py` lists them."""

    read_node: Callable[["GpuNode"], "NodeGpus | None"] | None = None
    """None for another plugin's node. It may raise `GarbledError`."""
    read_pod: Callable[["GpuPod"], "PodGpus | None"] | None = None
    """None for a pod that asks nothing of this plugin."""
    resources: tuple[str, ...] = ()
    """Those by which a pod asks it for cards."""
    annotations: tuple[str, ...] = ()
    """Those that it reads on a pod that asks only for `nvidia.com/gpu`."""
    dialect: str | None = None
    """Of the commands that it delivers. For any other, the Binding is all that it takes."""
    deliver: Callable[["Delivery"], Awaitable["Outcome"]] | None = None
    """It has the node's lock, and raises `ApiError` while the outcome is not known.

    Calling again is always safe.
    """
    follow_up: Callable[["Api", BindPod], Awaitable[None]] | None = None
    """After a bind that succeeded. It has no lock, and the outcome does not wait for it."""


def imported_late(function: str) -> Callable[..., Any]:
    """For a `module:function` of this package that imports the API client."""
    return lambda *arguments: resolve_name(f"{__package__}.{function}")(*arguments)


@dataclass(frozen=True, slots=True)
class AgentSettings:
    """What differs between installations. None of it reaches a decision unlogged."""

    mig_profiles: str | None = None
    """A file of further GPU models."""
    mps_config_map: str = "nebuly-nvidia/nos-device-plugin-configs"
    reservation_namespace: str = "headrace-reservations"
    reservation_image: str = "docker.io/library/debian:12-slim"
    """Any image with a shell, `sleep` and glibc, which nvidia-smi needs."""
    reservation_runtime_class: str | None = None
    delivers_fractions: bool = True
    """False where another scheduler's binder does, which needs none of our variables."""


DEFAULT_AGENTS = AgentSettings()


class GarbledError(ValueError):
    """Its message names the annotation, label or field, and says what is wrong with it."""


class NotYetError(Exception):
    """Says what is waited for."""


class UndeliverableError(Exception):
    """Says why a command can go no further."""


@dataclass(slots=True)
class GpuNode:
    labels: dict[str, str]
    annotations: Annotations
    allocatable: dict[str, int]
    """In whole units, without zeros."""
    capacity: ResourceList
    """In thousandths."""
    mig_models: MigModels

    def count(self, resource: str) -> int:
        """How many devices its plugin has listed, healthy or not."""
        return whole_units(self.capacity.get(resource, 0)) or self.allocatable.get(resource, 0)


@dataclass(frozen=True, slots=True)
class NodeGpus:
    cards: tuple[Card, ...] = ()
    dialect: Dialect | None = None
    slice_milli: dict[str, int] = field(default_factory=dict)
    partitioning: Partitioning | None = None
    slots: int | None = None
    single_replicas: bool = False
    problem: str | None = None
    unhealthy: UnhealthyDevices | None = None
    """An adapter says what such a card is. The registry counts them."""
    unsupported: tuple[str, ...] = ()


@dataclass(slots=True)
class GpuContainer:
    """A container with resources."""

    init: bool
    passing: bool
    position: int
    """In its own list of the spec."""
    resources: Resources

    def amount(self, resource: str) -> int | None:
        """Null if it is not stated."""
        milli = self.resources.limits.get(resource, self.resources.requests.get(resource))
        return None if milli is None else whole_units(milli)

    def field(self, resource: str) -> str:
        listed = "initContainers" if self.init else "containers"
        side = "limits" if resource in self.resources.limits else "requests"
        return f"spec.{listed}[{self.position}].resources.{side}.{quote(resource)[1:-1]}"

    def cards(self, count: int, resource: str, findings: Findings) -> int:
        if count > MAX_CARDS_PER_NODE:
            findings.note_unsupported(
                f"{self.field(resource)} asks for {count:,} cards, "
                f"over the limit of {MAX_CARDS_PER_NODE} a node"
            )
        return min(count, MAX_CARDS_PER_NODE)


CardRequests = list[tuple[GpuContainer, ContainerGpus]]
"""The containers that ask for cards, init containers first."""
ReadRequest = Callable[[GpuContainer, Findings], ContainerGpus | None]


@dataclass(slots=True)
class GpuPod:
    raw: Raw
    metadata: Metadata
    annotations: Annotations
    spec: SizedSpec
    requests: ResourceList
    """An adapter removes those that the kubelet does not sum like any other resource."""
    findings: Findings
    agents: AgentSettings
    bound: bool
    stored: bool
    """An API server has admitted it, so any webhook has had its turn."""
    initialised: bool
    may_be_reservation_pod: bool

    def listed(self, requested: CardRequests) -> tuple[ContainerGpus, ...]:
        """Past the limit, the last entry holds whole cards for all the rest."""
        containers = [gpus for _, gpus in requested]
        if len(containers) > MAX_GPU_CONTAINERS:
            self.findings.note_unsupported(
                f"spec.containers and spec.initContainers have {len(containers):,} containers "
                f"with GPUs, over the limit of {MAX_GPU_CONTAINERS}"
            )
            last = MAX_GPU_CONTAINERS - 1
            most = min(peak_cards(containers[last:]), MAX_CARDS_PER_NODE)
            containers[last:] = [ContainerGpus(count=most)]
        return tuple(containers)

    def if_bound(self, read: Callable[[], _Held], requested: Sized = ()) -> _Held | None:
        """What it holds. The core chooses for a bound pod whose cards cannot be read."""
        try:
            return read() if self.bound and len(requested) <= MAX_GPU_CONTAINERS else None
        except GarbledError:
            return None


@dataclass(slots=True)
class PodGpus:
    request: GpuRequest | None = None
    slices: tuple[Slice, ...] | None = None
    portions: tuple[Portion, ...] | None = None
    unverified: bool | None = None


def gpu_containers(spec: SizedSpec) -> list[GpuContainer]:
    return [
        GpuContainer(init, init and not container.is_sidecar, position, container.resources)
        for init, containers in ((True, spec.init_containers), (False, spec.containers))
        for position, container in enumerate(containers)
        if container.resources is not None
    ]


def read_requests(spec: SizedSpec, read: ReadRequest, findings: Findings) -> CardRequests:
    return [(each, gpus) for each in gpu_containers(spec) if (gpus := read(each, findings))]


def peak_cards(containers: Sequence[ContainerGpus]) -> int:
    """The most cards that the containers use at one time, counted as Kubernetes counts."""
    return peak((each.count, each.passing) for each in containers)


def alike(card: Card, count: int, subject: str) -> tuple[Card, ...]:
    if count > MAX_CARDS_PER_NODE:
        raise GarbledError(
            f"{subject} makes {count:,} cards, over the limit of {MAX_CARDS_PER_NODE} a node"
        )
    return (card,) * count


def annotations_of(raw: Raw) -> Annotations:
    """Uncopied and unchecked, since most objects have many and none that we read."""
    annotations = raw["metadata"].get("annotations")
    return annotations if isinstance(annotations, dict) else {}


def annotation(annotations: Annotations, key: str) -> str:
    """Return an annotation without the space around it. A missing one is empty."""
    value = annotations.get(key)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise GarbledError(f"the annotation {key} should be a string: quote it")
    if len(value) > MAX_OBJECT_BYTES:
        raise GarbledError(
            f"the annotation {key} is over the limit of {MAX_OBJECT_BYTES // 1024} KiB"
        )
    if not value.isascii() and _SURROGATE.search(value):
        raise GarbledError(f"the annotation {key} should be valid Unicode")
    return value.strip()


def comma_list(text: str) -> list[str]:
    """Blank items are left out."""
    return [item for part in text.split(",") if (item := part.strip())]


def whole_number(text: str, subject: str, least: int, most: int) -> int:
    if not _WHOLE_NUMBER.fullmatch(text) or not least <= int(text) <= most:
        raise GarbledError(
            f"{subject} is {quote(text)}, but should be a whole number from {least} to {most:,}"
        )
    return int(text)


def card_indexes(text: str, subject: str, count: int) -> list[int]:
    """Read a comma list of exactly `count` different indexes."""
    indexes = [whole_number(item, subject, 0, MAX_CARDS_PER_NODE - 1) for item in comma_list(text)]
    if not len(indexes) == len(set(indexes)) == count:
        raise GarbledError(f"{subject} should list {count} different cards")
    return indexes


def has_ended(pod: Raw) -> bool:
    return pod["status"]["phase"] in FINISHED


def awaits_kubelet(pod: Raw) -> bool:
    """A kubelet writes no status until it has admitted the pod, and Allocate is part of that."""
    return pod["status"]["phase"] == "Pending" and "startTime" not in pod["status"]


def key_of(pod: Raw) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
