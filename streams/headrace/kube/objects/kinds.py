"""The kinds that we read, and where the API serves each."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

from headrace.kube.dialects.nvidia.mig_file import load_mig_models
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.objects import pod_groups
from headrace.kube.objects.disruptions import read_budget
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.owners import OWNER_KINDS, read_workload
from headrace.kube.objects.pods import read_pod
from headrace.kube.objects.queues import (
    read_namespace,
    read_priority_class,
    read_queue,
    read_topology,
)
from headrace.kube.objects.storage import read_claim, read_class, read_volume
from headrace.kube.objects.validation import Raw, Reading
from headrace_schemas.objects import Kind


@dataclass(frozen=True, slots=True)
class Source:
    kind: Kind
    """The `collection` of the objects that `read` returns."""
    api_kind: str
    api_versions: tuple[str, ...]
    """Of one API group, in order of preference. `read` takes any of them."""
    resource: str
    read: Callable[[Raw], Reading]
    """Never raises for an object that has a name and a UID, and never changes its argument."""
    _: KW_ONLY
    namespaced: bool = True
    optional: bool = False
    """It comes from a CRD, which a cluster may lack."""

    @property
    def api_version(self) -> str:
        return self.api_versions[0]

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


def _pod_groups(collection: str, version: str, read: Callable[[Raw], Reading]) -> Source:
    api_kind, _, group = collection.partition(".")
    return Source(collection, api_kind, (f"{group}/{version}",), "podgroups", read, optional=True)


_cluster_wide = partial(Source, namespaced=False)

SOURCES: tuple[Source, ...] = (
    _cluster_wide("Node", "Node", ("v1",), "nodes", read_node),
    Source("Pod", "Pod", ("v1",), "pods", read_pod),
    _cluster_wide("Namespace", "Namespace", ("v1",), "namespaces", read_namespace),
    Source("VolumeClaim", "PersistentVolumeClaim", ("v1",), "persistentvolumeclaims", read_claim),
    _cluster_wide("Volume", "PersistentVolume", ("v1",), "persistentvolumes", read_volume),
    _cluster_wide(
        "StorageClass", "StorageClass", ("storage.k8s.io/v1",), "storageclasses", read_class
    ),
    _cluster_wide(
        "PriorityClass",
        "PriorityClass",
        ("scheduling.k8s.io/v1",),
        "priorityclasses",
        read_priority_class,
    ),
    Source(
        "DisruptionBudget",
        "PodDisruptionBudget",
        ("policy/v1",),
        "poddisruptionbudgets",
        read_budget,
    ),
    _cluster_wide("Queue", "Queue", ("scheduling.run.ai/v2",), "queues", read_queue, optional=True),
    _cluster_wide(
        "Topology",
        "Topology",
        ("kai.scheduler/v1alpha1",),
        "topologies",
        read_topology,
        optional=True,
    ),
    _pod_groups(pod_groups.KAI, "v2alpha2", pod_groups.read_kai_group),
    _pod_groups(pod_groups.COSCHEDULING, "v1alpha1", pod_groups.read_coscheduling_group),
    _pod_groups(pod_groups.VOLCANO, "v1beta1", pod_groups.read_volcano_group),
    *(
        Source(
            owner.collection,
            owner.kind,
            tuple(f"{owner.group}/{version}" for version in owner.versions),
            owner.resource,
            partial(read_workload, owner),
            optional=owner.from_crd,
        )
        for owner in OWNER_KINDS.values()
    ),
)


def sources_for(agents: AgentSettings) -> dict[Kind, Source]:
    """`SOURCES` as this installation reads them. Raises `HeadraceError` for a bad file."""
    readers: dict[Kind, Callable[[Raw], Reading]] = {
        "Node": partial(read_node, mig_models=load_mig_models(agents.mig_profiles)),
        "Pod": partial(read_pod, agents=agents),
    }
    return {each.kind: replace(each, read=readers.get(each.kind, each.read)) for each in SOURCES}
