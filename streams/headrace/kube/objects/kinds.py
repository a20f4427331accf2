"""The kinds that we read, and where the API serves each."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.device_plugins.mig_models import load_mig_models
from headrace.kube.objects import pod_groups
from headrace.kube.objects.csi import read_attachment, read_capacity, read_csi_driver, read_csi_node
from headrace.kube.objects.disruptions import read_budget
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.owners import OWNER_KINDS, read_workload
from headrace.kube.objects.pods import read_pod
from headrace.kube.objects.queue_policies import read_queue_policy
from headrace.kube.objects.queues import (
    read_namespace,
    read_priority_class,
    read_queue,
    read_topology,
)
from headrace.kube.objects.reservations import read_next_job, read_reservation
from headrace.kube.objects.resource_claims import (
    Expressions,
    read_device_class,
    read_resource_claim,
)
from headrace.kube.objects.resource_slices import read_slice, read_taint_rule
from headrace.kube.objects.storage import read_claim, read_class, read_volume
from headrace.kube.objects.validation import Raw, Reading
from headrace_schemas.objects import Kind

DRA_GROUP = "resource.k8s.io"
DRA_VERSION = f"{DRA_GROUP}/v1"


@dataclass(frozen=True, slots=True)
class ApiKind:
    kind: Kind
    """The `collection` of its objects, such as `Pod` or `Job.batch`."""
    api_kind: str
    api_versions: tuple[str, ...]
    """Of one API group, in order of preference."""
    namespaced: bool = field(default=True, kw_only=True)

    @property
    def api_version(self) -> str:
        return self.api_versions[0]

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def resource(self) -> str:
        singular = self.api_kind.lower()
        return singular[:-1] + {"s": "ses", "y": "ies"}.get(singular[-1], singular[-1] + "s")

    @property
    def built_in(self) -> bool:
        """It comes from no CRD, and has a stable version."""
        if self.group.endswith(".k8s.io"):
            return self.api_version.endswith("/v1")
        return "." not in self.group

    @property
    def optional(self) -> bool:
        """A cluster may lack it, or may not let us read it."""
        return not self.built_in or self.group == DRA_GROUP


@dataclass(frozen=True, slots=True)
class Source(ApiKind):
    read: Callable[[Raw], Reading]
    """Never raises for an object that has a name and a UID, and never changes its argument."""


def _grouped(collection: str, versions: Iterable[str], read: Callable[[Raw], Reading]) -> Source:
    api_kind, _, group = collection.partition(".")
    return Source(collection, api_kind, tuple(f"{group}/{each}" for each in versions), read)


_cluster_wide = partial(Source, namespaced=False)
_OURS = ("headrace.io/v1alpha1",)
_STORAGE = ("storage.k8s.io/v1",)
_DRA = (DRA_VERSION,)
_TAINT_RULES = (DRA_VERSION, f"{DRA_GROUP}/v1beta2", f"{DRA_GROUP}/v1alpha3")

SOURCES: tuple[Source, ...] = (
    _cluster_wide("Node", "Node", ("v1",), read_node),
    Source("Pod", "Pod", ("v1",), read_pod),
    _cluster_wide("Namespace", "Namespace", ("v1",), read_namespace),
    Source("VolumeClaim", "PersistentVolumeClaim", ("v1",), read_claim),
    _cluster_wide("Volume", "PersistentVolume", ("v1",), read_volume),
    _cluster_wide("StorageClass", "StorageClass", _STORAGE, read_class),
    _cluster_wide("CSINode", "CSINode", _STORAGE, read_csi_node),
    _cluster_wide("CSIDriver", "CSIDriver", _STORAGE, read_csi_driver),
    Source("CSIStorageCapacity", "CSIStorageCapacity", _STORAGE, read_capacity),
    _cluster_wide("VolumeAttachment", "VolumeAttachment", _STORAGE, read_attachment),
    _cluster_wide("ResourceSlice", "ResourceSlice", _DRA, read_slice),
    _cluster_wide("DeviceClass", "DeviceClass", _DRA, read_device_class),
    _cluster_wide("DeviceTaintRule", "DeviceTaintRule", _TAINT_RULES, read_taint_rule),
    Source("ResourceClaim", "ResourceClaim", _DRA, read_resource_claim),
    _cluster_wide("PriorityClass", "PriorityClass", ("scheduling.k8s.io/v1",), read_priority_class),
    Source("DisruptionBudget", "PodDisruptionBudget", ("policy/v1",), read_budget),
    _cluster_wide("Queue", "Queue", ("scheduling.run.ai/v2",), read_queue),
    _cluster_wide("QueuePolicy", "QueuePolicy", _OURS, read_queue_policy),
    _cluster_wide("Reservation", "Reservation", _OURS, read_reservation),
    _cluster_wide("NextJob", "NextJob", _OURS, read_next_job),
    _cluster_wide("Topology", "Topology", ("kai.scheduler/v1alpha1",), read_topology),
    _grouped(pod_groups.KAI, ["v2alpha2"], pod_groups.read_kai_group),
    _grouped(pod_groups.COSCHEDULING, ["v1alpha1"], pod_groups.read_coscheduling_group),
    _grouped(pod_groups.VOLCANO, ["v1beta1"], pod_groups.read_volcano_group),
    _grouped(pod_groups.NATIVE, ["v1beta1", "v1alpha3", "v1alpha2"], pod_groups.read_native_group),
    _grouped(pod_groups.NATIVE_WORKLOAD, ["v1alpha1"], pod_groups.read_native_workload),
    *(_grouped(key, row.versions, partial(read_workload, row)) for key, row in OWNER_KINDS.items()),
)
SOURCE_OF = {each.kind: each for each in SOURCES}
DRA_KINDS = tuple(each.kind for each in SOURCES if each.group == DRA_GROUP)


def sources_for(
    agents: AgentSettings,
    scheduler_names: Container[str] = (),
    expressions: Expressions | None = None,
) -> dict[Kind, Source]:
    """`SOURCES` as this installation reads them. Raises `HeadraceError` for a bad file."""
    mig_models = load_mig_models(agents.mig_profiles)
    readers: dict[Kind, Callable[[Raw], Reading]] = {
        "Node": partial(read_node, mig_models=mig_models),
        "ResourceSlice": partial(read_slice, mig_models=mig_models),
        "DeviceClass": partial(read_device_class, expressions=expressions),
        "DeviceTaintRule": partial(read_taint_rule, expressions=expressions),
        "ResourceClaim": partial(read_resource_claim, expressions=expressions),
        "Pod": partial(read_pod, agents=agents, scheduler_names=scheduler_names),
    }
    return {each.kind: replace(each, read=readers.get(each.kind, each.read)) for each in SOURCES}
