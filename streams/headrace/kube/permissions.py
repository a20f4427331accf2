"""What each role must be allowed, checked at the start instead of at the first bind."""

import asyncio
from collections.abc import AsyncIterator, Callable, Container, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import structlog

from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError
from headrace.kube.discovery import discover
from headrace.kube.objects.kinds import DRA_GROUP, SOURCE_OF, SOURCES, Source
from headrace.kube.objects.pod_groups import KAI, VOLCANO
from headrace_schemas.events import Policy
from headrace_schemas.objects import Kind

CHECK_TIMEOUT_S = 15
# Each call in flight needs a connection, whose handshake costs more than several calls.
CALLS_IN_FLIGHT = 16
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"

logger = structlog.get_logger()


class Permission(NamedTuple):
    verb: str
    resource: str
    group: str = ""
    namespace: str = ""
    name: str = ""


_BINDING = (
    Permission("create", "pods/binding"),
    Permission("get", "pods"),
    Permission("list", "pods"),
    Permission("patch", "pods/status"),
    Permission("create", "events"),
    Permission("get", "nodes"),
    Permission("get", "persistentvolumeclaims"),
    Permission("patch", "persistentvolumeclaims"),
    Permission("get", "persistentvolumes"),
    Permission("patch", "persistentvolumes"),
)
_EVICTING = (
    Permission("create", "pods/eviction"),
    Permission("get", "jobs", "batch"),
    Permission("list", "poddisruptionbudgets", "policy"),
)
_ALLOCATING = (
    Permission("get", "deviceclasses", DRA_GROUP),
    *(
        Permission(verb, "resourceclaims", DRA_GROUP)
        for verb in ("get", "patch", "update", "create", "delete")
    ),
    Permission("update", "resourceclaims/status", DRA_GROUP),
    Permission("update", "resourceclaims/binding", DRA_GROUP),
)
_OPTIONAL = {(each.group, each.resource) for each in SOURCES if each.optional}
_WITH_STATUS = ("Queue", KAI, "Reservation", "NextJob")

Needs = Callable[[Policy, Container[Kind]], list[Permission]]
"""Of one role, given the kinds that are served."""


def watched_sources(policy: Policy) -> list[Source]:
    return [each for each in SOURCES if policy.evictions or each.kind != "DisruptionBudget"]


def informer_needs(policy: Policy, served: Container[Kind]) -> list[Permission]:
    return [
        Permission(verb, source.resource, source.group)
        for source in watched_sources(policy)
        if source.kind in served
        for verb in ("list", "watch")
    ]


def binder_needs(policy: Policy, served: Container[Kind]) -> list[Permission]:
    """For whole cards. What shared ones need depends on the nodes, and `doctor` checks that."""
    evicting = _EVICTING if policy.evictions else ()
    reporting = [
        Permission(verb, f"{source.resource}/status", source.group)
        for source in SOURCES
        if source.kind in _WITH_STATUS and source.kind in served
        for verb in ("get", "patch")
    ]
    if VOLCANO in served:
        # Its CRD has no subresource for the status.
        group = SOURCE_OF[VOLCANO].group
        reporting += (Permission(verb, "podgroups", group) for verb in ("get", "patch"))
    allocating = _ALLOCATING if "ResourceClaim" in served else ()
    return [*_BINDING, *evicting, *reporting, *allocating]


NEEDS_OF_ROLE: dict[str, Needs] = {"informer": informer_needs, "binder": binder_needs}


def spell_permissions(permissions: Iterable[Permission]) -> str:
    verbs: dict[str, dict[str, None]] = {}
    for each in permissions:
        resource = ".".join(filter(None, (each.resource, each.group)))
        where = f" in {each.namespace}" if each.namespace else ""
        verbs.setdefault(resource + where, {})[each.verb] = None
    return "; ".join(f"{', '.join(names)} {resource}" for resource, names in verbs.items())


def role_remedy(role_file: str) -> str:
    return (
        f"Bind it to the ClusterRole in {role_file}. A new release may need more permissions: "
        "after an upgrade, apply that file again, or run helm upgrade with the new chart."
    )


@asynccontextmanager
async def _asking(api: Api) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_S):
            yield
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


async def permits(api: Api, wanted: Iterable[Permission]) -> bool:
    async with _asking(api):
        return all(await asyncio.gather(*(_allowed(api, each) for each in wanted)))


async def require(
    api: Api, policy: Policy, roles: Sequence[Needs], role_file: str = "deploy/rbac.yaml"
) -> None:
    api = api.limited(CALLS_IN_FLIGHT)
    async with _asking(api):
        # Only this failure is the server's. A group that fails holds up just its own pods.
        (await api.get("/apis")).json()
        served, _ = await discover(api, SOURCES)
        needed = [each for needs in roles for each in needs(policy, served)]
        answers = await asyncio.gather(*(_allowed(api, each) for each in needed))
    if missing := [each for each, allowed in zip(needed, answers, strict=True) if not allowed]:
        lack = f"this user lacks permission to {spell_permissions(missing)}"
        remedy = role_remedy(role_file)
        # Anybody may install a CRD, and that must not keep the scheduler from starting.
        if any((each.group, each.resource.partition("/")[0]) not in _OPTIONAL for each in missing):
            raise HeadraceError(lack, remedy)
        logger.error(lack, remedy=remedy)


async def _allowed(api: Api, permission: Permission) -> bool:
    resource, _, subresource = permission.resource.partition("/")
    attributes = permission._asdict() | {"resource": resource, "subresource": subresource}
    # A question in the form of a POST. Any user may ask it, and the server stores nothing.
    reply = await api.post(_REVIEWS, {"spec": {"resourceAttributes": attributes}})
    match reply.json():
        case {"status": {"allowed": bool(allowed)}}:
            return allowed
    raise ApiError("its answer is not that of a Kubernetes API server")
