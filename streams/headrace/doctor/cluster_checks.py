"""The API server, its CRDs and nodes, and what this user may do there."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Container, Mapping, Set
from dataclasses import dataclass
from http import HTTPStatus

from headrace.doctor.findings import Finding, failed
from headrace.doctor.grants import Grant, dialect_grants, lease_grant, role_grants
from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError, Json, connect
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.discovery import discover
from headrace.kube.objects.kinds import SOURCES, sources_for
from headrace.kube.objects.pod_groups import KAI
from headrace.kube.paths import collection
from headrace.kube.permissions import permits, require
from headrace.kube.reflector import PAGE_SIZE
from headrace.pipeline.roles import Role
from headrace_schemas.events import Policy
from headrace_schemas.objects import Kind, Node

PAGE_TIMEOUT_S = 15
_TRY_AGAIN = "Check the API server's health, and try again."
_WITHOUT = {
    "Queue": "all jobs share one queue",
    KAI: "gangs come only from other kinds of PodGroup and from workloads",
    "Topology": "no job can ask for a rack or a zone",
}


@dataclass(frozen=True, slots=True)
class Intent:
    """How `headrace run` is to be started."""

    kubeconfig: str | None
    context: str | None
    roles: Set[Role]
    policy: Policy
    agents: AgentSettings
    shadow: bool
    lease_prefix: str | None
    """None where one process runs alone."""
    lease_namespace: str | None


async def check_cluster(intent: Intent) -> AsyncIterator[Finding]:
    if intent.roles.isdisjoint((Role.INFORMER, Role.BINDER)):
        yield Finding("api server", "skipped", "these roles never call it")
        return
    try:
        async with connect(intent.kubeconfig, intent.context) as api:
            # With no role, it says only whether the server answers and accepts us.
            await require(api, intent.policy, ())
            async for finding in _check_within(api, intent):
                yield finding
        return
    except HeadraceError as error:
        yield failed("api server", error)
    except ApiError as error:
        yield Finding("api server", "fault", str(error), _TRY_AGAIN)
    yield Finding("permissions", "skipped", "they, the CRDs and the nodes need the API server")


async def _check_within(api: Api, intent: Intent) -> AsyncIterator[Finding]:
    version = (await api.get("/version")).json().get("gitVersion")
    served, failures = await discover(api, SOURCES)
    yield Finding("api server", "ok", f"{api.host} answers; Kubernetes {version}")
    if Role.INFORMER in intent.roles:
        failures |= await _list_failures(api, served)
    for finding in _crds(served, failures):
        yield finding
    nodes = []
    try:
        nodes = await _nodes(api, intent.agents)
        yield _gpus(nodes)
    except ApiError as error:
        yield (
            Finding("nodes", "skipped", "this user may not list them to see their dialects")
            if error.status == HTTPStatus.FORBIDDEN
            else Finding("nodes", "fault", str(error), _TRY_AGAIN)
        )
    grants = role_grants(intent.roles, intent.policy, served, shadow=intent.shadow)
    if intent.lease_prefix is not None:
        namespace = intent.lease_namespace or api.namespace
        grants.append(lease_grant(intent.roles, intent.lease_prefix, namespace))
    if Role.BINDER in intent.roles:
        grants += dialect_grants(nodes, intent.agents)
    for grant in grants:
        yield await _permissions(api, grant)


async def _list_failures(api: Api, served: Mapping[Kind, str]) -> dict[Kind, str]:
    custom = [each for each in SOURCES if each.optional and each.kind in served]
    paths = (collection(served[each.kind], each.resource) for each in custom)
    causes = await asyncio.gather(*(_list_failure(api, path) for path in paths))
    return {each.kind: cause for each, cause in zip(custom, causes, strict=True) if cause}


async def _list_failure(api: Api, path: str) -> str | None:
    """It reads every page, since a single object that cannot be converted fails the list."""
    try:
        async for _ in _pages(api, path):
            pass
    except ApiError as error:
        return str(error)
    return None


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


def _crds(served: Container[Kind], failures: Mapping[Kind, str]) -> list[Finding]:
    findings = []
    for source in SOURCES:
        check = f"crd {source.resource}.{source.group}"
        if cause := failures.get(source.kind):
            message = f"{source.kind} cannot be listed, so the pods that depend on it wait: {cause}"
            remedy = "Check its conversion webhook, and that this user may list and watch it."
            findings.append(Finding(check, "fault", message, remedy))
        elif source.kind in _WITHOUT:
            lack = f"{source.api_version} is not served, so {_WITHOUT[source.kind]}"
            findings.append(
                Finding(check, "ok", f"{source.api_version} is served")
                if source.kind in served
                else Finding(check, "warning", lack, "kubectl apply -f deploy/crds")
            )
    return findings


async def _nodes(api: Api, agents: AgentSettings) -> list[Node]:
    read = sources_for(agents)["Node"].read
    nodes: list[Node] = []
    async for page in _pages(api, collection("v1", "nodes")):
        nodes += [n for raw in page["items"] or () if isinstance(n := read(raw).object, Node)]
    return nodes


def _gpus(nodes: list[Node]) -> Finding:
    if troubled := [each for each in nodes if each.problem or each.gpu_problem]:
        first = troubled[0]
        return Finding(
            "nodes",
            "warning",
            f"{len(troubled)} of {len(nodes)} cannot be read in full, such as {first.name}: "
            f"{first.problem or first.gpu_problem}",
            "Check the GPU agent there. See docs/gpu-sharing.md.",
        )
    with_gpus = [each for each in nodes if each.cards or each.slice_milli]
    if not with_gpus:
        remedy = "Install NVIDIA's device plugin, HAMi, TKE's agent or nos on the GPU nodes."
        return Finding("nodes", "warning", f"none of {len(nodes)} offers a GPU", remedy)
    counts = sorted(Counter(each.dialect or "nvidia" for each in with_gpus).items())
    kinds = ", ".join(f"{count} {dialect}" for dialect, count in counts)
    return Finding("nodes", "ok", f"{len(with_gpus)} of {len(nodes)} have GPUs: {kinds}")


async def _permissions(api: Api, grant: Grant) -> Finding:
    try:
        answers = await asyncio.gather(*(permits(api, [each]) for each in grant.needed))
    except HeadraceError as error:
        return failed(grant.check, error)
    return grant.finding([each for each, ok in zip(grant.needed, answers, strict=True) if not ok])
