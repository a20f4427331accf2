"""The kinds that we read, and where the API serves each."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.kube.objects.namespaces import read_namespace
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import read_pod
from headrace.kube.objects.reading import Reading
from headrace.kube.objects.storage import read_claim, read_class, read_volume
from headrace.kube.objects.validation import Raw
from headrace_schemas.objects import Kind

__all__ = ["SOURCES", "Reading", "Source"]


@dataclass(frozen=True, slots=True)
class Source:
    kind: Kind
    api_kind: str
    api_version: str
    resource: str
    read: Callable[[Raw], Reading]
    """Never raises for an object that has a name and a UID, and never changes its argument."""


SOURCES: tuple[Source, ...] = (
    Source("Node", "Node", "v1", "nodes", read_node),
    Source("Pod", "Pod", "v1", "pods", read_pod),
    Source("Namespace", "Namespace", "v1", "namespaces", read_namespace),
    Source("VolumeClaim", "PersistentVolumeClaim", "v1", "persistentvolumeclaims", read_claim),
    Source("Volume", "PersistentVolume", "v1", "persistentvolumes", read_volume),
    Source("StorageClass", "StorageClass", "storage.k8s.io/v1", "storageclasses", read_class),
)
