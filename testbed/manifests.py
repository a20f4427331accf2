"""Builders of Kubernetes objects as plain dicts. Extra keywords become fields of `spec`."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

GPU = "nvidia.com/gpu"


def node(
    name: str,
    gpus: int = 8,
    cpu: str = "96",
    memory: str = "1Ti",
    labels: Mapping[str, str] | None = None,
    **spec: Any,
) -> Json:
    """A ready node, with the hostname label and pod limit that a kubelet would give it."""
    room = {"cpu": cpu, "memory": memory, "pods": "110", **_gpus(gpus)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec,
        "status": {
            "capacity": dict(room),
            "allocatable": dict(room),
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def pod(
    name: str,
    gpus: int = 1,
    cpu: str = "1",
    memory: str = "1Gi",
    namespace: str = "default",
    labels: Mapping[str, str] | None = None,
    scheduler: str = "headrace",
    **spec: Any,
) -> Json:
    """A pending pod with one container."""
    # The API server refuses a GPU request that has no equal limit.
    resources = {"requests": {"cpu": cpu, "memory": memory, **_gpus(gpus)}, "limits": _gpus(gpus)}
    container = {"name": "main", "image": "none", "resources": resources}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": dict(labels or {})},
        "spec": {"schedulerName": scheduler, "containers": [container], **spec},
    }


def grant(user: str, cluster_role: str) -> Json:
    """A ClusterRoleBinding that gives a user a role."""
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": f"{user}-as-{cluster_role}"},
        "roleRef": {"kind": "ClusterRole", "name": cluster_role},
        "subjects": [{"kind": "User", "name": user}],
    }


def _gpus(count: int) -> dict[str, str]:
    return {GPU: str(count)} if count else {}
