"""Pods."""

from collections.abc import Iterator
from typing import Literal

from pydantic import AwareDatetime, Field, StrictBool

from headrace.kube.dialects.fractions.statuses import annotations_as_granted
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.kube.dialects.texts import Annotations
from headrace.kube.objects.affinity import (
    NodeAffinity,
    PodAffinity,
    RawToleration,
    SpreadConstraint,
    Subject,
    node_rules,
    pod_rules,
)
from headrace.kube.objects.containers import SizedSpec, SizedStatus, host_ports, pod_requests
from headrace.kube.objects.membership import MemberAnnotations, membership
from headrace.kube.objects.metadata import (
    DEFAULT_NAMESPACE,
    Int32,
    Int64,
    Name,
    epoch_ms,
    in_key_order,
)
from headrace.kube.objects.owners import OwnedMetadata
from headrace.kube.objects.pod_gpus import NO_GPUS, GpuPod, PodGpus, mentions_gpus, take_gpus
from headrace.kube.objects.quantities import ResourceList, amounts
from headrace.kube.objects.validation import (
    Findings,
    Raw,
    Reading,
    Shape,
    main_resources,
    salvage,
    within_limit,
)
from headrace_schemas import ClaimUse, Needs, Obstacle, Pod, PodRules
from headrace_schemas.objects import Phase

_SEGMENT_PLACEMENT = "kai.scheduler/segment-topology-required-placement"
_NO_DRA = "DRA (dynamic resource allocation) is not supported"
_NO_SEGMENTS = "segments are not supported: give a PodGroup a subgroup for each"

DEFAULT_SCHEDULER = "default-scheduler"


class UnsupportedAnnotations(Shape):
    """Only their presence matters, so their values are neither checked nor quoted."""

    segment_placement: object = Field(None, alias=_SEGMENT_PLACEMENT)


def unsupported_feature(
    has_resource_claims: bool, annotations: UnsupportedAnnotations | None
) -> str | None:
    if has_resource_claims:
        return f"spec.resourceClaims is set, and {_NO_DRA}"
    if annotations is not None and annotations.segment_placement not in (None, ""):
        return f"the annotation {_SEGMENT_PLACEMENT} is set, and {_NO_SEGMENTS}"
    return None


class PodAnnotations(MemberAnnotations, UnsupportedAnnotations):
    pass


class PodMetadata(OwnedMetadata):
    resource_version: Name = ""
    deletion_deadline: AwareDatetime | None = Field(None, alias="deletionTimestamp")
    deletion_grace_period_seconds: Int64 | None = None
    annotations: PodAnnotations | None = None


class Affinity(Shape):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class ClaimSource(Shape):
    claim_name: str = Field(min_length=1)


class PodVolume(Shape):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Shape | None = None


class Gate(Shape):
    name: str


class PodSpec(SizedSpec):
    scheduler_name: Name = ""
    node_name: Name = ""
    priority: Int32 = 0
    priority_class_name: Name = ""
    preemption_policy: Literal["", "PreemptLowerPriority", "Never"] = ""
    host_network: StrictBool = False
    node_selector: dict[str, str] | None = None
    affinity: Affinity = Affinity()
    tolerations: tuple[RawToleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    scheduling_gates: tuple[Gate, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    resource_claims: tuple[Shape, ...] = ()


class PodStatus(SizedStatus):
    phase: Literal["", Phase] = ""
    start_time: AwareDatetime | None = None


class RawPod(Shape):
    metadata: PodMetadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


def read_pod(raw: Raw, agents: AgentSettings = DEFAULT_AGENTS) -> Reading:
    findings = Findings()
    pod = salvage(RawPod, raw, findings)
    metadata = pod.metadata
    # Before the needs, which take their obstacle from all that was found.
    member = membership(
        metadata,
        metadata.annotations,
        pod.spec.priority_class_name,
        pod.spec.preemption_policy == "Never",
        findings,
    )
    requests, annotations = pod_requests(pod.spec, pod.status), annotations_as_granted(raw)
    gpus = NO_GPUS
    if mentions_gpus(requests, annotations):
        gpus = take_gpus(requests, _gpu_pod(raw, pod, annotations, agents), findings)
    grace_s = metadata.deletion_grace_period_seconds
    slim = Pod(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        resource_version=metadata.resource_version,
        created_ms=metadata.created_ms,
        labels=in_key_order(metadata.labels),
        scheduler_name=pod.spec.scheduler_name or DEFAULT_SCHEDULER,
        priority=pod.spec.priority,
        phase=pod.status.phase or "Pending",
        terminating=bool(metadata.deletion_timestamp),
        deletion_ms=epoch_ms(metadata.deletion_deadline),
        grace_ms=None if grace_s is None else grace_s * 1000,
        node=pod.spec.node_name or None,
        started_ms=epoch_ms(pod.status.start_time),
        needs=_needs(pod, requests, gpus, findings),
        membership=member,
        portions=gpus.portions,
        unverified=gpus.unverified,
    )
    return within_limit(slim, findings.malformed, _smaller_forms)


def _gpu_pod(raw: Raw, pod: RawPod, annotations: Annotations, agents: AgentSettings) -> GpuPod:
    spec, status = pod.spec, pod.status
    initialised = status.phase == "Running" or any(
        each.type == "Initialized" and each.status == "True" for each in status.conditions
    )
    # A reservation pod is created with its node, and no queue pays for it.
    may_reserve = spec.node_name and spec.scheduler_name in ("", DEFAULT_SCHEDULER)
    return GpuPod(
        raw,
        pod.metadata,
        annotations,
        spec,
        bound=bool(spec.node_name),
        stored=bool(pod.metadata.resource_version),
        initialised=initialised,
        needs_our_variables=agents.delivers_fractions,
        reservation_namespace=agents.reservation_namespace if may_reserve else None,
    )


def _needs(pod: RawPod, requests: ResourceList, gpus: PodGpus, findings: Findings) -> Needs:
    metadata, spec = pod.metadata, pod.spec
    if not spec.containers:
        findings.note_malformed("spec.containers is missing or empty")
    feature = unsupported_feature(bool(spec.resource_claims), metadata.annotations)
    if feature:
        findings.note_unsupported(feature)
    if requests.pop("pods", 0):
        findings.note_malformed("resources.requests.pods is set, but only nodes have that resource")
    sidecars = [container for container in spec.init_containers if container.is_sidecar]
    on_nodes = node_rules(
        spec.node_selector, spec.affinity.node_affinity, spec.tolerations, findings
    )
    on_pods = _pod_rules(pod, findings)
    return Needs(
        requests=amounts(requests),
        gpus=gpus.request,
        slices=gpus.slices,
        node_rules=on_nodes,
        pod_rules=on_pods,
        host_ports=host_ports((*sidecars, *spec.containers), spec.host_network) or None,
        claims=_claims(metadata.name, spec.volumes) or None,
        gates=tuple([gate.name for gate in spec.scheduling_gates]) or None,
        obstacle=_obstacle(findings),
    )


def _pod_rules(pod: RawPod, findings: Findings) -> PodRules | None:
    metadata, affinity = pod.metadata, pod.spec.affinity
    constraints = pod.spec.topology_spread_constraints
    if not (affinity.pod_affinity or affinity.pod_anti_affinity or constraints):
        return None
    subject = Subject(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        labels=metadata.labels,
        stored=bool(metadata.resource_version),
    )
    return pod_rules(
        affinity.pod_affinity, affinity.pod_anti_affinity, constraints, subject, findings
    )


def _claims(pod_name: str, volumes: tuple[PodVolume, ...]) -> tuple[ClaimUse, ...]:
    uses = []
    for volume in volumes:
        if volume.persistent_volume_claim is not None:
            uses.append(ClaimUse(name=volume.persistent_volume_claim.claim_name))
        elif volume.ephemeral is not None:
            uses.append(ClaimUse(name=f"{pod_name}-{volume.name}", ephemeral=True))
    return tuple(dict.fromkeys(uses))


def _obstacle(findings: Findings) -> Obstacle | None:
    if findings.malformed:
        return Obstacle(reason="Malformed", detail=findings.malformed)
    if findings.unsupported:
        return Obstacle(reason="Unsupported", detail=findings.unsupported)
    return None


def _smaller_forms(pod: Pod, problem: str) -> Iterator[Pod]:
    """Shed first what matters only to this pod, and last the room that it holds."""
    obstacle = Obstacle(reason="Malformed", detail=problem)
    needs = pod.needs
    gpus = needs.gpus and needs.gpus.model_copy(update={"rules": None})
    requests = main_resources(needs.requests)
    slices = tuple(each for each in needs.slices or () if each.resource in requests) or None
    stages: tuple[tuple[dict[str, object], dict[str, object]], ...] = (
        (
            {},
            {"obstacle": obstacle, "node_rules": None, "claims": None, "gates": None, "gpus": gpus},
        ),
        ({}, {"pod_rules": None}),
        ({"labels": {}}, {}),
        ({"portions": None}, {"host_ports": None, "requests": requests, "slices": slices}),
    )
    for of_pod, of_needs in stages:
        needs = needs.model_copy(update=of_needs)
        pod = pod.model_copy(update=of_pod | {"needs": needs})
        yield pod
