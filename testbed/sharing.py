"""Builders of queues, groups and budgets as plain dicts. Extra keywords become fields of `spec`."""

from collections.abc import Mapping
from copy import deepcopy
from http import HTTPStatus
from pathlib import Path
from typing import Any

import yaml

from testbed.api import Api, ApiError
from testbed.manifests import Json
from testbed.waiting import eventually

CRD_FOLDER = Path(__file__).parent.parent / "deploy" / "crds"
UNLIMITED = -1


def queue(
    name: str,
    parent: str | None = None,
    quota: float = 0,
    limit: float = UNLIMITED,
    weight: float = 1,
    priority: int | None = None,
    **spec: Any,
) -> Json:
    """The figures are for GPUs. CPU and memory are unlimited."""
    unlimited = {"quota": UNLIMITED, "limit": UNLIMITED, "overQuotaWeight": 1}
    gpu = {"quota": quota, "limit": limit, "overQuotaWeight": weight}
    resources = {"gpu": gpu, "cpu": dict(unlimited), "memory": dict(unlimited)}
    return {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": _stated(parentQueue=parent, priority=priority, resources=resources) | spec,
    }


def queue_policy(name: str, **spec: Any) -> Json:
    return _ours("QueuePolicy", name, spec)


def reservation(name: str, start: str, end: str, **spec: Any) -> Json:
    return _ours("Reservation", name, {"start": start, "end": end, **spec})


def next_job(name: str, job: str) -> Json:
    return _ours("NextJob", name, {"job": job})


def _ours(kind: str, name: str, spec: Json) -> Json:
    return {
        "apiVersion": "headrace.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    }


def pod_group(
    name: str,
    queue: str | None,
    min_member: int = 1,
    priority_class: str | None = None,
    namespace: str = "default",
    **spec: Any,
) -> Json:
    return {
        "apiVersion": "scheduling.run.ai/v2alpha2",
        "kind": "PodGroup",
        "metadata": {"name": name, "namespace": namespace},
        "spec": _stated(queue=queue, minMember=min_member, priorityClassName=priority_class) | spec,
    }


def member(pod_dict: Json, group: str, subgroup: str | None = None) -> Json:
    """A copy of the pod that belongs to the PodGroup of this name."""
    joined = deepcopy(pod_dict)
    joined["metadata"].setdefault("annotations", {})["pod-group-name"] = group
    if subgroup is not None:
        joined["metadata"].setdefault("labels", {})["kai.scheduler/subgroup-name"] = subgroup
    return joined


def priority_class(name: str, value: int) -> Json:
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    }


def disruption_budget(
    name: str, labels: Mapping[str, str], namespace: str = "default", **spec: Any
) -> Json:
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": dict(labels)}, **spec},
    }


def topology(name: str, *levels: str) -> Json:
    """`levels` are node labels, widest first."""
    return {
        "apiVersion": "kai.scheduler/v1alpha1",
        "kind": "Topology",
        "metadata": {"name": name},
        "spec": {"levels": [{"nodeLabel": level} for level in levels]},
    }


def minimal_crd(kind: str, api_version: str) -> Json:
    """For another project's namespaced kind. It takes any fields."""
    group, _, version = api_version.partition("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def shipped_crds() -> list[Json]:
    return [yaml.safe_load(path.read_bytes()) for path in sorted(CRD_FOLDER.glob("*.yaml"))]


def install_crds(api: Api, *definitions: Json) -> None:
    """Install these CRDs, or else ours, unless they are there. Wait until they are served."""
    definitions = definitions or tuple(shipped_crds())
    for definition in definitions:
        try:
            api.create(definition)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    eventually(lambda: set(map(_name, definitions)) <= served_resources(api))


def remove_crds(api: Api, *definitions: Json) -> None:
    """Remove those that are there, with all their objects."""
    names = set(map(_name, definitions))
    for name in names & _installed(api):
        api.delete("CustomResourceDefinition", name)
    eventually(lambda: names.isdisjoint(_installed(api) | served_resources(api)))


def _installed(api: Api) -> set[str]:
    return set(map(_name, api.list("CustomResourceDefinition")))


def served_resources(api: Api) -> set[str]:
    return {f"{each.plural}.{each.group}" for each in api.discover()}


def _name(item: Json) -> str:
    return str(item["metadata"]["name"])


def _stated(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
