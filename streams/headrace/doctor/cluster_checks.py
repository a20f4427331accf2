"""The API server, its CRDs, nodes and Leases, and what this user may do there."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from headrace.doctor.findings import Finding, failed
from headrace.doctor.queue_checks import check_queues
from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError, Json, collection, connect, namespaced
from headrace.kube.autoscalers import KARPENTER_LABEL
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.discovery import discover
from headrace.kube.leases import DURATION_S, GROUP, lease_name, lease_needs
from headrace.kube.objects.kinds import DRA_GROUP, DRA_KINDS, SOURCES, sources_for
from headrace.kube.objects.pod_groups import KAI, NATIVE, NATIVE_WORKLOAD
from headrace.kube.permissions import (
    NEEDS_OF_ROLE,
    Permission,
    permits,
    require,
    role_remedy,
    spell_permissions,
)
from headrace.kube.reflector import PAGE_SIZE
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.dra import ResourceSlice
from headrace_schemas.objects import Kind, Node
from headrace_schemas.queues import Queue, QueuePolicy

Slim = TypeVar("Slim")

_LIST_PODS, _PATCH_NODES = Permission("list", "pods"), Permission("patch", "nodes")

PAGE_TIMEOUT_S = 15
_TRY_AGAIN = "Check the API server's health, and try again."
_SEE_CORDONS = "See docs/gpu-sharing.md."
_WITHOUT = {
    "QueuePolicy": "queues have no quotas by model, budgets or lists of namespaces",
    "Queue": "all jobs share one queue",
    KAI: "gangs come only from other kinds of PodGroup and from workloads",
    "Topology": "no job can ask for a rack or a zone",
}

POLL_S = 0.5
# Time for a standby to see that the holder has gone, and to take over.
RENEWAL_TIMEOUT_S = DURATION_S + 4
_ROLES = (Role.INFORMER, Role.BINDER)


@dataclass(frozen=True, slots=True)
class PermissionSet:
    purpose: str
    needed: list[Permission]
    remedy: str
    loss: str | None = None
    """What is lost without it, if Headrace can do without."""


_FOR_KARPENTER = PermissionSet(
    "karpenter",
    [_PATCH_NODES],
    "Upgrade the chart, or bind headrace-karpenter of deploy/rbac.yaml.",
    "Karpenter may remove a node that was cleared for a pod",
)


def _role_permissions(
    settings: RunSettings, served: Container[Kind], namespace: str
) -> Iterator[PermissionSet]:
    roles = [role for role in NEEDS_OF_ROLE if role in settings.roles]
    remedy = role_remedy(f"deploy/rbac{'-shadow' * settings.shadow}.yaml")
    for_claims: list[Permission] = []
    for role in roles:
        needed = NEEDS_OF_ROLE[role](settings.policy, served)
        for_claims += [each for each in needed if each.group == DRA_GROUP]
        yield PermissionSet(role, [each for each in needed if each.group != DRA_GROUP], remedy)
    if for_claims:
        yield PermissionSet("dra", for_claims, remedy, "pods with ResourceClaims stay pending")
    if prefix := settings.lease_prefix:
        needed = [
            each for role in roles for each in lease_needs(namespace, lease_name(prefix, role))
        ]
        remedy = (
            f"Grant them with a Role in {namespace}, as the chart does, or give --lease-namespace."
        )
        loss = "only one informer and one binder may run"
        yield PermissionSet("leases", needed, remedy, loss)


def device_plugin_permissions(nodes: Iterable[Node], agents: AgentSettings) -> list[PermissionSet]:
    """Only for the device plugins that these nodes have."""
    plugins = {each.dialect for each in nodes if each.cards}
    map_namespace, _, map_name = agents.mps_config_map.partition("/")
    sets = []
    if "hami" in plugins:
        sets.append(PermissionSet("hami", [_LIST_PODS, _PATCH_NODES], _remedy("hami", "hami")))
    if "tke" in plugins:
        sets.append(PermissionSet("tke", [_LIST_PODS], "Set gpuSharing.tke=true in the chart."))
    if plugins & {"nos-mig", "nos-mps"}:
        sets.append(PermissionSet("nos", [_LIST_PODS, _PATCH_NODES], _remedy("nos", "nos")))
    if "nos-mps" in plugins:
        needed = [
            Permission(v, "configmaps", "", map_namespace, map_name) for v in ("get", "patch")
        ]
        sets.append(PermissionSet("nos-mps", needed, _remedy("nosMps", "nos-mps", map_namespace)))
    if None in plugins:
        namespace = agents.reservation_namespace
        needed = [Permission(verb, "pods", "", namespace) for verb in ("create", "delete")]
        needed += [_LIST_PODS, Permission("watch", "pods")]
        remedy = _remedy("fractions", "fractions", namespace)
        sets.append(
            PermissionSet("fractions", needed, remedy, "no pod can have a fraction of a card")
        )
    return sets


def _remedy(value: str, role: str, namespace: str = "") -> str:
    where = f" in {namespace}" if namespace else ""
    return (
        f"Set gpuSharing.{value}=true in the chart, or bind headrace-{role} of "
        f"deploy/rbac.yaml{where}."
    )


async def check_cluster(settings: RunSettings) -> AsyncIterator[Finding]:
    if settings.roles.isdisjoint(_ROLES):
        yield Finding("api server", "skipped", "these roles never call it")
        return
    try:
        async with connect(settings.kubeconfig, settings.context) as api:
            # With no role, it says only whether the server answers and accepts us.
            await require(api, settings.policy, ())
            async for finding in _check_within(api, settings):
                yield finding
        return
    except HeadraceError as error:
        yield failed("api server", error)
    except ApiError as error:
        yield Finding("api server", "fault", str(error), _TRY_AGAIN)
    yield Finding("permissions", "skipped", "they, the CRDs and the nodes need the API server")


async def _check_within(api: Api, settings: RunSettings) -> AsyncIterator[Finding]:
    version = (await api.get("/version")).json().get("gitVersion")
    served, failures = await discover(api, SOURCES)
    yield Finding("api server", "ok", f"{api.host} answers; Kubernetes {version}")
    if Role.INFORMER in settings.roles:
        failures |= await _list_failures(api, served)
    for finding in _crds(served, failures):
        yield finding
    nodes, slices = [], []
    # The check of the permissions tells of this.
    with suppress(ApiError):
        slices = await _read_all(api, "ResourceSlice", ResourceSlice, settings.agents)
    if slices:
        yield _devices(slices)
    try:
        nodes = await _read_all(api, "Node", Node, settings.agents)
        yield _gpus(nodes, slices)
        for each in (node for node in nodes if node.cordon_problem):
            yield Finding(f"node {each.name}", "warning", each.cordon_problem or "", _SEE_CORDONS)
        rules = await _queue_objects(api, served.keys() - failures.keys(), settings.agents)
        for finding in check_queues([*nodes, *slices, *rules] if rules else []):
            yield finding
    except ApiError as error:
        yield (
            Finding("nodes", "skipped", "this user may not list them to see their device plugins")
            if error.status == HTTPStatus.FORBIDDEN
            else Finding("nodes", "fault", str(error), _TRY_AGAIN)
        )
    sets = list(_role_permissions(settings, served, settings.lease_namespace or api.namespace))
    if Role.BINDER in settings.roles:
        sets += device_plugin_permissions(nodes, settings.agents)
        if any(KARPENTER_LABEL in each.labels for each in nodes):
            sets.append(_FOR_KARPENTER)
    for wanted in sets:
        yield await _permissions(api, wanted)


async def _list_failures(api: Api, served: Mapping[Kind, str]) -> dict[Kind, str]:
    """It reads every page, since a single object that cannot be converted fails the list."""
    failures = {}

    async def read(kind: Kind, resource: str) -> None:
        try:
            async for _ in _pages(api, collection(served[kind], resource)):
                pass
        except ApiError as error:
            if kind not in DRA_KINDS or error.status != HTTPStatus.FORBIDDEN:
                failures[kind] = str(error)

    custom = (each for each in SOURCES if each.optional and each.kind in served)
    await asyncio.gather(*(read(each.kind, each.resource) for each in custom))
    return failures


async def _pages(api: Api, path: str) -> AsyncIterator[Json]:
    query = {"continue": ""}
    while True:
        try:
            async with asyncio.timeout(PAGE_TIMEOUT_S):
                page = (await api.get(path, limit=PAGE_SIZE, **query)).json()
        except TimeoutError:
            raise ApiError(f"the API server did not answer in {PAGE_TIMEOUT_S} s") from None
        yield page
        query["continue"] = page["metadata"].get("continue", "")
        if not query["continue"]:
            return


def _crds(served: Mapping[Kind, str], failures: Mapping[Kind, str]) -> list[Finding]:
    findings = []
    for source in SOURCES:
        check = f"crd {source.resource}.{source.group}"
        if cause := failures.get(source.kind):
            message = f"{source.kind} cannot be listed, so the pods that depend on it wait: {cause}"
            if source.kind == "QueuePolicy":
                message += ". A policy that is not in the log yet has no effect"
            remedy = "Check its conversion webhook, and that this user may list and watch it."
            findings.append(Finding(check, "fault", message, remedy))
        elif source.kind in _WITHOUT:
            lack = f"{source.api_version} is not served, so {_WITHOUT[source.kind]}"
            findings.append(
                Finding(check, "ok", f"{source.api_version} is served")
                if source.kind in served
                else Finding(check, "warning", lack, "kubectl apply -f deploy/crds")
            )
        elif source.kind in (NATIVE, NATIVE_WORKLOAD) and source.kind in served:
            findings.append(Finding(check, "ok", f"{served[source.kind]} is served"))
    return findings


async def _read_all(api: Api, kind: Kind, model: type[Slim], agents: AgentSettings) -> list[Slim]:
    source = sources_for(agents)[kind]
    found: list[Slim] = []
    async for page in _pages(api, collection(source.api_version, source.resource)):
        read = (source.read(raw).object for raw in page["items"] or ())
        found += [each for each in read if isinstance(each, model)]
    return found


async def _queue_objects(
    api: Api, readable: Container[Kind], agents: AgentSettings
) -> list[Queue | QueuePolicy]:
    found: list[Queue | QueuePolicy] = []
    # The checks of the CRDs and of the permissions tell of this.
    with suppress(ApiError):
        found += await _read_all(api, "Queue", Queue, agents) if "Queue" in readable else []
        if "QueuePolicy" in readable:
            found += await _read_all(api, "QueuePolicy", QueuePolicy, agents)
    return found


def _devices(slices: list[ResourceSlice]) -> Finding:
    for each in slices:
        if problem := each.problem or next((d.problem for d in each.devices if d.problem), None):
            message = (
                f"the ResourceSlice {each.name} has devices that are never allocated: {problem}"
            )
            return Finding("dra", "warning", message, "See what is supported in docs/dra.md.")
    counts = sorted(Counter(each.driver for each in slices for _ in each.devices).items())
    drivers = ", ".join(f"{count} of {driver}" for driver, count in counts)
    return Finding("dra", "ok", f"slices offer these devices: {drivers or 'none'}")


def _gpus(nodes: list[Node], slices: list[ResourceSlice]) -> Finding:
    if troubled := [each for each in nodes if each.problem or each.gpu_problem]:
        first = troubled[0]
        return Finding(
            "nodes",
            "warning",
            f"{len(troubled)} of {len(nodes)} cannot be read in full, such as {first.name}: "
            f"{first.problem or first.gpu_problem}",
            "Check the GPU agent there. See docs/gpu-sharing.md.",
        )
    by_dra = {each.node or device.node for each in slices for device in each.devices if device.gpu}
    with_gpus = [
        each.dialect or "nvidia" if each.cards or each.slice_milli else "dra"
        for each in nodes
        if each.cards or each.slice_milli or each.name in by_dra
    ]
    if not with_gpus:
        remedy = "Install a DRA driver, NVIDIA's device plugin, HAMi, TKE's agent or nos."
        return Finding("nodes", "warning", f"none of {len(nodes)} offers a GPU", remedy)
    counts = sorted(Counter(with_gpus).items())
    kinds = ", ".join(f"{count} {dialect}" for dialect, count in counts)
    return Finding("nodes", "ok", f"{len(with_gpus)} of {len(nodes)} have GPUs: {kinds}")


async def _permissions(api: Api, wanted: PermissionSet) -> Finding:
    check = f"permissions for {wanted.purpose}"
    try:
        answers = await asyncio.gather(*(permits(api, [each]) for each in wanted.needed))
    except HeadraceError as error:
        return failed(check, error)
    if all(answers):
        return Finding(check, "ok", "all are granted")
    missing = [each for each, ok in zip(wanted.needed, answers, strict=True) if not ok]
    lack = f"this user may not {spell_permissions(missing)}"
    if wanted.loss:
        return Finding(check, "warning", f"{lack}, so {wanted.loss}", wanted.remedy)
    return Finding(check, "fault", lack, wanted.remedy)


async def check_leases(settings: RunSettings) -> AsyncIterator[Finding]:
    if settings.lease_prefix is None or settings.roles.isdisjoint(_ROLES):
        return
    findings: list[Finding] = []
    # The checks of the API server and of the permissions tell of these.
    with suppress(HeadraceError, ApiError):
        async with connect(settings.kubeconfig, settings.context) as api:
            namespace = settings.lease_namespace or api.namespace
            keys = {
                role: f"{namespace}/{lease_name(settings.lease_prefix, role)}" for role in _ROLES
            }
            # With neither, nothing has run yet, or it runs without Leases.
            if any([await _spec(api, key) for key in keys.values()]):
                findings = await asyncio.gather(
                    *(_check_lease(api, *each) for each in keys.items())
                )
    for finding in findings:
        yield finding


async def _check_lease(api: Api, role: Role, key: str) -> Finding:
    """It waits for a renewal, since the holder's time stamps are from another clock."""
    first = await _spec(api, key)
    for _ in range(int(RENEWAL_TIMEOUT_S / POLL_S)):
        await asyncio.sleep(POLL_S)
        if (spec := await _spec(api, key)) != first and (holder := spec.get("holderIdentity")):
            return Finding(f"active {role}", "ok", f"{holder} holds the Lease {key}")
    return Finding(
        f"active {role}",
        "fault",
        f"scheduling has stopped: nobody has renewed the Lease {key} in {RENEWAL_TIMEOUT_S} s",
        f"Start a {role}, or read the last line of the one that ended.",
    )


async def _spec(api: Api, key: str) -> Json:
    lease = await api.find(namespaced("leases", key, f"{GROUP}/v1"))
    return (lease or {}).get("spec") or {}
