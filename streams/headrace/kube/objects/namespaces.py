"""Namespaces."""

from headrace.kube.objects.metadata import Metadata, in_key_order
from headrace.kube.objects.reading import Reading, within_limit
from headrace.kube.objects.validation import Findings, Raw, Shape, salvage
from headrace_schemas import Namespace

NAME_LABEL = "kubernetes.io/metadata.name"


class RawNamespace(Shape):
    metadata: Metadata


def read_namespace(raw: Raw) -> Reading:
    findings = Findings()
    metadata = salvage(RawNamespace, raw, findings).metadata
    labels = in_key_order(metadata.labels | {NAME_LABEL: metadata.name})
    slim = Namespace(name=metadata.name, uid=metadata.uid, labels=labels)
    return within_limit(slim, findings.any_fault, _smaller_forms)


def _smaller_forms(namespace: Namespace, _problem: str) -> list[Namespace]:
    return [namespace.model_copy(update={"labels": {NAME_LABEL: namespace.name}})]
