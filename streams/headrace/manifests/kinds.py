"""The kinds that manifests are read for: the informer's, and those of admission."""

from dataclasses import dataclass

from headrace.kube.objects.kinds import SOURCES

LIMIT_RANGE = "LimitRange"
RUNTIME_CLASS = "RuntimeClass"


@dataclass(frozen=True, slots=True)
class ApiKind:
    kind: str
    """The name of its collection, such as `Pod` or `Job.batch`."""
    api_kind: str
    api_version: str
    namespaced: bool
    built_in: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


KINDS = (
    *(
        ApiKind(each.kind, each.api_kind, each.api_version, each.namespaced, not each.optional)
        for each in SOURCES
    ),
    ApiKind(LIMIT_RANGE, LIMIT_RANGE, "v1", namespaced=True),
    ApiKind(RUNTIME_CLASS, RUNTIME_CLASS, "node.k8s.io/v1", namespaced=False),
)
