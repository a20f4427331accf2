"""Claims, volumes and storage classes."""

from typing import Literal

from pydantic import Field, StrictBool

from headrace.kube.objects.containers import Resources
from headrace.kube.objects.csi import MIGRATED_TO, DiskSources
from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, Metadata, Name, in_key_order
from headrace.kube.objects.quantities import ResourceList, whole_units
from headrace.kube.objects.selectors import (
    LabelSelector,
    SelectorTerms,
    canonical,
    label_selector,
    node_selector,
)
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas import NodeTerm, Requirement, StorageClass, Volume, VolumeClaim
from headrace_schemas.rules import NodeSelector

BETA_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
BIND_COMPLETED_ANNOTATION = "pv.kubernetes.io/bind-completed"
SELECTED_NODE_ANNOTATION = "volume.kubernetes.io/selected-node"
NO_PROVISIONER = "kubernetes.io/no-provisioner"

_ZONE = "topology.kubernetes.io/zone"
_REGION = "topology.kubernetes.io/region"
_SUCCESSORS = {
    "failure-domain.beta.kubernetes.io/zone": _ZONE,
    "failure-domain.beta.kubernetes.io/region": _REGION,
}
_TOPOLOGY_LABELS = (*_SUCCESSORS, _ZONE, _REGION)
_LIST_SEPARATOR = "__"

_NO_TOPOLOGY = NodeTerm(
    labels=tuple(Requirement(key=key, operator="DoesNotExist") for key in _TOPOLOGY_LABELS)
)


class StorageAnnotations(Shape):
    beta_class: Name | None = Field(None, alias=BETA_CLASS_ANNOTATION)
    bind_completed: object = Field(None, alias=BIND_COMPLETED_ANNOTATION)
    selected_node: Name = Field("", alias=SELECTED_NODE_ANNOTATION)


class Owner(Shape):
    uid: Name = ""
    controller: StrictBool = False


class StorageMetadata(Metadata):
    annotations: StorageAnnotations = StorageAnnotations()
    owner_references: tuple[Owner, ...] = ()


class StorageSpec(Shape):
    storage_class_name: Name = ""
    volume_attributes_class_name: Name = ""
    access_modes: tuple[str, ...] = ()
    volume_mode: Literal["Filesystem", "Block"] = "Filesystem"


class StorageStatus(Shape):
    phase: str = ""


class ClaimSpec(StorageSpec):
    resources: Resources = Resources()
    selector: LabelSelector | None = None
    volume_name: Name = ""


class ClaimReference(Shape):
    namespace: Name = ""
    name: Name = ""
    uid: Name = ""


class VolumeAffinity(Shape):
    required: SelectorTerms | None = None


class CSISource(Shape):
    driver: Name
    volume_handle: str


class VolumeSpec(StorageSpec, DiskSources):
    csi: CSISource | None = None
    capacity: ResourceList = Field(default_factory=dict)
    claim_ref: ClaimReference | None = None
    node_affinity: VolumeAffinity = VolumeAffinity()


class TopologyExpression(Shape):
    key: str = Field(min_length=1)
    values: tuple[str, ...] = Field(min_length=1)


class TopologyTerm(Shape):
    match_label_expressions: tuple[TopologyExpression, ...] = ()


class RawClass(Shape):
    metadata: Metadata
    provisioner: Name = ""
    volume_binding_mode: Literal["Immediate", "WaitForFirstConsumer"] = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


def read_claim(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(StorageMetadata, raw, findings, "metadata")
    spec = validate(ClaimSpec, raw, findings, "spec")
    phase = validate(StorageStatus, raw, findings, "status").phase
    selector = label_selector(spec.selector, "spec.selector", findings)
    controllers = (owner.uid for owner in metadata.owner_references if owner.controller)
    slim = VolumeClaim(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        storage_class=_class_name(metadata, spec),
        attributes_class=spec.volume_attributes_class_name,
        size_bytes=whole_units(spec.resources.requests.get("storage", 0)),
        access_modes=tuple(sorted(set(spec.access_modes))),
        volume_mode=spec.volume_mode,
        selector=selector or (),
        volume=spec.volume_name or None,
        bound=bool(spec.volume_name) and metadata.annotations.bind_completed is not None,
        lost=phase == "Lost",
        terminating=bool(metadata.deletion_timestamp),
        selected_node=metadata.annotations.selected_node or None,
        owner_uid=next(controllers, None),
        problem=findings.any_fault,
    )
    cut = {"selector": (), "access_modes": ()}
    return within_limit(slim, slim.problem, lambda why: [{**cut, "problem": why}])


def read_volume(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(StorageMetadata, raw, findings, "metadata")
    spec = validate(VolumeSpec, raw, findings, "spec")
    phase = validate(StorageStatus, raw, findings, "status").phase
    claim, affinity = spec.claim_ref, _volume_affinity(spec.node_affinity, findings)
    problem, (driver, handle) = findings.any_fault, _driver_and_handle(spec)
    slim = Volume(
        name=metadata.name,
        uid=metadata.uid,
        labels=in_key_order(metadata.labels),
        storage_class=_class_name(metadata, spec),
        attributes_class=spec.volume_attributes_class_name,
        size_bytes=whole_units(spec.capacity.get("storage", 0)),
        access_modes=tuple(sorted(set(spec.access_modes))),
        volume_mode=spec.volume_mode,
        affinity=() if problem else affinity,
        zones=_zone_selectors(metadata.labels),
        available=not problem and phase == "Available",
        terminating=bool(metadata.deletion_timestamp),
        claim=f"{claim.namespace}/{claim.name}" if claim else None,
        claim_uid=claim.uid if claim and claim.uid else None,
        driver=driver,
        handle=handle,
    )
    unusable = {"affinity": (), "available": False, "labels": {}, "zones": (), "access_modes": ()}
    return within_limit(slim, problem, lambda _: [unusable, {"handle": metadata.name}])


def _driver_and_handle(spec: VolumeSpec) -> tuple[str | None, str | None]:
    if spec.csi:
        return spec.csi.driver, spec.csi.volume_handle
    return next(((disk.driver, disk.handle) for disk in spec.disks() if disk.driver), (None, None))


def _volume_affinity(raw: VolumeAffinity, findings: Findings) -> NodeSelector | None:
    if raw.required is None:
        return None
    terms = node_selector(raw.required, "spec.nodeAffinity.required", findings)
    # kube-scheduler tries these on a nameless node, for which every matchFields passes.
    return tuple(NodeTerm(labels=term.labels) for term in terms)


def _class_name(metadata: StorageMetadata, spec: StorageSpec) -> str:
    beta_class = metadata.annotations.beta_class
    return spec.storage_class_name if beta_class is None else beta_class


def read_class(raw: Raw) -> Reading:
    findings = Findings()
    storage_class = validate(RawClass, raw, findings)
    problem = findings.any_fault
    slim = StorageClass(
        name=storage_class.metadata.name,
        uid=storage_class.metadata.uid,
        waits_for_consumer=storage_class.volume_binding_mode == "WaitForFirstConsumer",
        provisions=not problem and storage_class.provisioner not in ("", NO_PROVISIONER),
        topologies=() if problem else _topologies(storage_class.allowed_topologies),
        provisioner=storage_class.provisioner or None,
        migrated_to=MIGRATED_TO.get(storage_class.provisioner),
    )
    return within_limit(slim, problem, lambda _: [{"provisions": False, "topologies": ()}])


def _topologies(terms: tuple[TopologyTerm, ...]) -> NodeSelector | None:
    if not terms:
        return None
    return tuple(
        NodeTerm(
            labels=canonical(
                Requirement(key=each.key, operator="In", values=tuple(sorted(set(each.values))))
                for each in term.match_label_expressions
            )
        )
        for term in terms
        if term.match_label_expressions
    )


def _zone_selectors(volume_labels: dict[str, str]) -> tuple[NodeSelector, ...]:
    selectors = []
    for key in _TOPOLOGY_LABELS:
        places = {place.strip() for place in volume_labels.get(key, "").split(_LIST_SEPARATOR)}
        # kube-scheduler disregards the whole label if any entry is empty.
        if "" not in places:
            selectors.append(_selector(key, tuple(sorted(places))))
    return tuple(selectors)


def _selector(key: str, places: tuple[str, ...]) -> NodeSelector:
    terms = [NodeTerm(labels=(Requirement(key=key, operator="In", values=places),))]
    if successor := _SUCCESSORS.get(key):
        lacks_beta = Requirement(key=key, operator="DoesNotExist")
        has_successor = Requirement(key=successor, operator="In", values=places)
        terms.append(NodeTerm(labels=(lacks_beta, has_successor)))
    return (*terms, _NO_TOPOLOGY)
