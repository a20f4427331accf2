"""Pods, cut down to what scheduling needs. The informer runs this for every change to one."""

from collections.abc import Container, Iterator
from typing import Final, Literal

from pydantic import AwareDatetime, Field, StrictBool

from headrace.kube.device_plugins.adapter import (
    DEFAULT_AGENTS,
    AgentSettings,
    Annotations,
    GpuPod,
    PodGpus,
)
from headrace.kube.device_plugins.fractions import annotations_as_granted
from headrace.kube.device_plugins.registry import NO_GPUS, mentions_gpus, read_pod_gpus
from headrace.kube.objects.affinity import (
    Affinity,
    RawToleration,
    SpreadConstraint,
    node_rules,
    pod_rules,
)
from headrace.kube.objects.containers import SizedSpec, SizedStatus, host_ports, pod_requests
from headrace.kube.objects.csi import DiskSources
from headrace.kube.objects.membership import MemberSpec, PodMetadata, membership
from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, Int32, Name, epoch_ms, in_key_order
from headrace.kube.objects.quantities import ResourceList, amounts
from headrace.kube.objects.validation import (
    Findings,
    Raw,
    Reading,
    Shape,
    main_resources,
    validate,
    within_limit,
)
from headrace_schemas import ClaimUse, Needs, Obstacle, Pod
from headrace_schemas.dra import PodClaim
from headrace_schemas.objects import Phase

DEFAULT_SCHEDULER = "default-scheduler"
# Their device plugins wait for annotations that only Volcano's scheduler writes.
_VOLCANO_GPUS = frozenset(
    f"volcano.sh/{name}"
    for name in (
        "gpu-memory",
        "gpu-number",
        "vgpu-cores",
        "vgpu-memory",
        "vgpu-memory-percentage",
        "vgpu-number",
    )
)


class ClaimSource(Shape):
    claim_name: str = Field(min_length=1)


class PodVolume(DiskSources):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Shape | None = None


class Gate(Shape):
    name: str


class ClaimEntry(Shape):
    """In a pod's spec, or in its status."""

    name: Name = ""
    resource_claim_name: Name = ""
    resource_claim_template_name: Name = ""


class PodSpec(SizedSpec, MemberSpec):
    scheduler_name: Name = ""
    node_name: Name = ""
    priority: Int32 = 0
    host_network: StrictBool = False
    node_selector: dict[str, str] | None = None
    affinity: Affinity = Affinity()
    tolerations: tuple[RawToleration, ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    scheduling_gates: tuple[Gate, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    resource_claims: tuple[ClaimEntry, ...] = ()


class PodStatus(SizedStatus):
    phase: Literal["", Phase] = ""
    start_time: AwareDatetime | None = None
    nominated_node_name: Name = ""
    resource_claim_statuses: tuple[ClaimEntry, ...] = ()
    extended_resource_claim_status: ClaimEntry | None = None


class RawPod(Shape):
    metadata: PodMetadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


def read_pod(
    raw: Raw, agents: AgentSettings = DEFAULT_AGENTS, scheduler_names: Container[str] = ()
) -> Reading:
    findings = Findings()
    pod = validate(RawPod, raw, findings)
    metadata = pod.metadata
    extended = pod.status.extended_resource_claim_status
    # Before the needs, which take their obstacle from all that was found.
    member = membership(raw, metadata, pod.spec, findings)
    claims = tuple(_resource_claims(pod, findings)) if pod.spec.resource_claims else None
    requests, annotations = pod_requests(pod.spec, pod.status), annotations_as_granted(raw)
    gpus = NO_GPUS
    if mentions_gpus(requests, annotations):
        gpus = read_pod_gpus(_gpu_pod(raw, pod, annotations, requests, findings, agents))
    grace_s = metadata.deletion_grace_period_seconds
    scheduler_name = pod.spec.scheduler_name or DEFAULT_SCHEDULER
    # Our own nomination, coming back as a change, would void the decisions made meanwhile.
    is_foreign_pending = not pod.spec.node_name and scheduler_name not in scheduler_names
    yields_to = pod.spec.node_name and metadata.annotations and metadata.annotations.yields_to
    slim = Pod(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        resource_version=metadata.resource_version,
        created_ms=metadata.created_ms,
        labels=in_key_order(metadata.labels),
        scheduler_name=scheduler_name,
        priority=pod.spec.priority,
        phase=pod.status.phase or "Pending",
        terminating=bool(metadata.deletion_timestamp),
        deletion_ms=epoch_ms(metadata.deletion_deadline),
        grace_ms=None if grace_s is None else grace_s * 1000,
        node=pod.spec.node_name or None,
        nominated_node=(is_foreign_pending and pod.status.nominated_node_name) or None,
        started_ms=epoch_ms(pod.status.start_time),
        needs=_needs(pod, requests, gpus, findings),
        membership=member,
        portions=gpus.portions,
        unverified=gpus.unverified,
        resource_claims=claims or None,
        extended_claim=(extended and extended.resource_claim_name) or None,
        yields_to=tuple(yields_to.split(",")) if yields_to else None,
    )
    return within_limit(slim, findings.malformed, lambda why: _cuts(slim.needs, why))


def _gpu_pod(
    raw: Raw,
    pod: RawPod,
    annotations: Annotations,
    requests: ResourceList,
    findings: Findings,
    agents: AgentSettings,
) -> GpuPod:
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
        requests,
        findings,
        agents,
        bound=bool(spec.node_name),
        stored=bool(pod.metadata.resource_version),
        initialised=initialised,
        may_be_reservation_pod=bool(may_reserve),
    )


def _needs(pod: RawPod, requests: ResourceList, gpus: PodGpus, findings: Findings) -> Needs:
    metadata, spec = pod.metadata, pod.spec
    if not spec.containers:
        findings.note_malformed("spec.containers is missing or empty")
    if not _VOLCANO_GPUS.isdisjoint(requests):
        name = min(_VOLCANO_GPUS.intersection(requests))
        findings.note_unsupported(f"it requests {name}, and Volcano's GPU sharing is not supported")
    if requests.pop("pods", 0):
        findings.note_malformed("resources.requests.pods is set, but only nodes have that resource")
    sidecars = [container for container in spec.init_containers if container.is_sidecar]
    on_nodes = node_rules(
        spec.node_selector, spec.affinity.node_affinity, spec.tolerations, findings
    )
    on_pods = pod_rules(spec.affinity, spec.topology_spread_constraints, metadata, findings)
    reason: Final = "Malformed" if findings.malformed else "Unsupported"
    return Needs(
        requests=amounts(requests),
        gpus=gpus.request,
        slices=gpus.slices,
        node_rules=on_nodes,
        pod_rules=on_pods,
        host_ports=host_ports((*sidecars, *spec.containers), spec.host_network) or None,
        claims=_claims(metadata.name, spec.volumes) or None,
        disks=tuple([disk for volume in spec.volumes for disk in volume.disks()]) or None,
        gates=tuple([gate.name for gate in spec.scheduling_gates]) or None,
        obstacle=Obstacle(reason=reason, detail=fault) if (fault := findings.any_fault) else None,
    )


def _claims(pod_name: str, volumes: tuple[PodVolume, ...]) -> tuple[ClaimUse, ...]:
    uses = []
    for volume in volumes:
        if volume.persistent_volume_claim is not None:
            uses.append(ClaimUse(name=volume.persistent_volume_claim.claim_name))
        elif volume.ephemeral is not None:
            uses.append(ClaimUse(name=f"{pod_name}-{volume.name}", ephemeral=True))
    return tuple(dict.fromkeys(uses))


def _resource_claims(pod: RawPod, findings: Findings) -> Iterator[PodClaim]:
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for index, each in enumerate(pod.spec.resource_claims):
        if bool(each.resource_claim_name) == bool(each.resource_claim_template_name):
            findings.note_unsupported(
                f"spec.resourceClaims[{index}] should have either resourceClaimName "
                "or resourceClaimTemplateName"
            )
        elif each.resource_claim_name:
            yield PodClaim(entry=each.name, claim=each.resource_claim_name)
        # A status with no name says that no claim is needed.
        elif made.get(each.name) != "":
            yield PodClaim(entry=each.name, claim=made.get(each.name), generated=True)


def _cuts(needs: Needs, problem: str) -> Iterator[dict[str, object]]:
    """First what matters only to this pod, and last the resources that it holds."""
    gpus = needs.gpus and needs.gpus.model_copy(update={"rules": None})
    requests = main_resources(needs.requests)
    slices = tuple(each for each in needs.slices or () if each.resource in requests) or None
    own = {"node_rules": None, "claims": None, "gates": None, "gpus": gpus}
    obstacle = Obstacle(reason="Malformed", detail=problem)
    needs = needs.model_copy(update={**own, "obstacle": obstacle})
    yield {"needs": needs}
    needs = needs.model_copy(update={"pod_rules": None})
    yield {"needs": needs}
    yield {"labels": {}}
    held = {"host_ports": None, "disks": None, "requests": requests, "slices": slices}
    yield {"needs": needs.model_copy(update=held), "portions": None}
    yield {"resource_claims": None}
