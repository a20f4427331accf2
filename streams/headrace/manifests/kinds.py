"""The kinds that manifests are read for, and which of them a document is, if any."""

import unicodedata
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from headrace.kube.documents import closest
from headrace.kube.objects.kinds import DRA_VERSION, SOURCES, ApiKind
from headrace.kube.objects.validation import MAX_NAME_CHARS, quote

LIMIT_RANGE = "LimitRange"
RUNTIME_CLASS = "RuntimeClass"
CLAIM_TEMPLATE = "ResourceClaimTemplate"

# "Pods" is this much like "Pod", and no other kind that Kubernetes has comes as close to ours.
_MISSPELLING_LIKENESS = 0.85
# Kubernetes has a kind of this name too, which is the one meant unless the group says otherwise.
_SHADOWED = {"Service.serving.knative.dev"}


KINDS = (
    *SOURCES,
    ApiKind(CLAIM_TEMPLATE, CLAIM_TEMPLATE, (DRA_VERSION,)),
    ApiKind(LIMIT_RANGE, LIMIT_RANGE, ("v1",)),
    ApiKind(RUNTIME_CLASS, RUNTIME_CLASS, ("node.k8s.io/v1",), namespaced=False),
)


class Recognised(NamedTuple):
    kind: str
    """Spelled as it should be."""
    source: ApiKind | None
    """Of the object or of a list's items. None for a `List`, which may hold any kind."""

    @property
    def is_list(self) -> bool:
        return self.kind.endswith("List")

    def mistake(self, kind: str, api_version: object) -> str | None:
        """Say how the document's own kind or API version is wrong, if it is."""
        wanted = self.source.api_version if self.source else "v1"
        if api_version and _group(api_version) != _group(wanted):
            return f"apiVersion is {quote(api_version)}, but should be {wanted}"
        return None if kind == self.kind else f"kind is {quote(kind)}, but should be {self.kind}"


def recognise(kind: str, api_version: object) -> Recognised | None:
    """Another project's kind of the same name is not ours, but one of ours with a typo in it is."""
    return _recognise(kind[:MAX_NAME_CHARS], _group(api_version))


def _group(api_version: object) -> str:
    return api_version.rpartition("/")[0] if isinstance(api_version, str) else ""


def _is_like(group: str, ours: str) -> bool:
    # Kubernetes' own groups are much alike, such as scheduling.k8s.io and scheduling.x-k8s.io.
    return group == ours or (
        not group.endswith(".k8s.io") and closest(group, [ours], _MISSPELLING_LIKENESS) is not None
    )


@lru_cache
def _recognise(kind: str, group: str) -> Recognised | None:
    plain = unicodedata.normalize("NFKC", kind).lower()
    # The suffix alone would make lists of different kinds look alike.
    suffix = "List" if "list" in plain else ""
    stem = plain.replace("list", "").strip(" .")
    # A group without a dot cannot be another project's.
    foreign = "." in group
    if suffix and not stem and not foreign:
        return Recognised("List", None)
    sources: dict[str, ApiKind] = {}
    for source in KINDS:
        if _is_like(group, source.group) or not (foreign or source.kind in _SHADOWED):
            sources.setdefault(source.api_kind.lower(), source)
    close = get_close_matches(stem, sources, n=1, cutoff=_MISSPELLING_LIKENESS)
    return Recognised(sources[close[0]].api_kind + suffix, sources[close[0]]) if close else None
