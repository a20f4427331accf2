"""What each role must be allowed, checked at the start instead of at the first bind."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError
from headrace.kube.objects.kinds import SOURCES

CHECK_TIMEOUT_S = 15
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Permission(NamedTuple):
    verb: str
    resource: str
    group: str = ""


INFORMER_PERMISSIONS = tuple(
    Permission(verb, source.resource, source.api_version.rpartition("/")[0])
    for source in SOURCES
    for verb in ("list", "watch")
)
BINDER_PERMISSIONS = (
    Permission("create", "pods/binding"),
    Permission("get", "pods"),
    Permission("patch", "pods/status"),
    Permission("create", "events"),
    Permission("get", "nodes"),
    Permission("get", "persistentvolumeclaims"),
    Permission("patch", "persistentvolumeclaims"),
    Permission("get", "persistentvolumes"),
    Permission("patch", "persistentvolumes"),
)


async def require(api: Api, permissions: Sequence[Permission]) -> None:
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_S):
            missing = [each for each in permissions if not await _allowed(api, each)]
    except (ApiError, TimeoutError) as error:
        if isinstance(error, ApiError) and error.status in (401, 403):
            raise HeadraceError(
                f"the API server at {api.host} does not accept the credentials: {error}",
                "Renew those in the kubeconfig.",
            ) from None
        raise HeadraceError(
            f"cannot reach the API server at {api.host}: {str(error) or 'it did not answer'}",
            "Check that it is running, and the server and certificate in the kubeconfig.",
        ) from None
    if missing:
        verbs: dict[str, list[str]] = {}
        for each in missing:
            verbs.setdefault(each.resource, []).append(each.verb)
        listed = "; ".join(f"{', '.join(names)} {resource}" for resource, names in verbs.items())
        raise HeadraceError(
            f"this user lacks permission to {listed}",
            "Bind it to the ClusterRole in deploy/rbac.yaml.",
        )


async def _allowed(api: Api, permission: Permission) -> bool:
    resource, _, subresource = permission.resource.partition("/")
    attributes = permission._asdict() | {"resource": resource, "subresource": subresource}
    reply = await api.post(_REVIEWS, {"spec": {"resourceAttributes": attributes}})
    match reply.json():
        case {"status": {"allowed": bool(allowed)}}:
            return allowed
    raise ApiError("its answer is not that of a Kubernetes API server")
