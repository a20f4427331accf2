"""The sets of permissions that an installation needs, and how each is granted."""

from collections.abc import Container, Iterable, Set
from dataclasses import dataclass

from headrace.doctor.findings import Finding
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.leases import lease_name, lease_needs
from headrace.kube.permissions import NEEDS_OF_ROLE, Permission, spell_permissions
from headrace.pipeline.roles import Role
from headrace_schemas.events import Policy
from headrace_schemas.objects import Kind, Node

_LIST_PODS, _PATCH_NODES = Permission("list", "pods"), Permission("patch", "nodes")


@dataclass(frozen=True, slots=True)
class Grant:
    purpose: str
    needed: list[Permission]
    remedy: str
    loss: str | None = None
    """What is lost without it, if Headrace can do without."""

    @property
    def check(self) -> str:
        return f"permissions for {self.purpose}"

    def finding(self, missing: list[Permission]) -> Finding:
        if not missing:
            return Finding(self.check, "ok", "all are granted")
        lack = f"this user may not {spell_permissions(missing)}"
        if self.loss:
            return Finding(self.check, "warning", f"{lack}, so {self.loss}", self.remedy)
        return Finding(self.check, "fault", lack, self.remedy)


def role_grants(
    roles: Set[Role], policy: Policy, served: Container[Kind], *, shadow: bool
) -> list[Grant]:
    remedy = f"Bind it to the ClusterRole in deploy/rbac{'-shadow' * shadow}.yaml."
    return [
        Grant(role, needs(policy, served), remedy)
        for role, needs in NEEDS_OF_ROLE.items()
        if role in roles
    ]


def lease_grant(roles: Set[Role], prefix: str, namespace: str) -> Grant:
    names = [lease_name(prefix, role) for role in NEEDS_OF_ROLE if role in roles]
    needed = [each for name in names for each in lease_needs(namespace, name)]
    remedy = f"Grant them with a Role in {namespace}, as the chart does, or give --lease-namespace."
    return Grant("leases", needed, remedy, "only one informer and one binder may run")


def dialect_grants(nodes: Iterable[Node], agents: AgentSettings) -> list[Grant]:
    """Only for the dialects that these nodes speak."""
    spoken = {each.dialect for each in nodes if each.cards}
    map_namespace, _, map_name = agents.mps_config_map.partition("/")
    grants = []
    if "hami" in spoken:
        grants.append(Grant("hami", [_LIST_PODS, _PATCH_NODES], _remedy("hami", "hami")))
    if "tke" in spoken:
        grants.append(Grant("tke", [_LIST_PODS], "Set gpuSharing.tke=true in the chart."))
    if spoken & {"nos-mig", "nos-mps"}:
        grants.append(Grant("nos", [_LIST_PODS, _PATCH_NODES], _remedy("nos", "nos")))
    if "nos-mps" in spoken:
        needed = [
            Permission(v, "configmaps", "", map_namespace, map_name) for v in ("get", "patch")
        ]
        grants.append(Grant("nos-mps", needed, _remedy("nosMps", "nos-mps", map_namespace)))
    if None in spoken:
        namespace = agents.reservation_namespace
        needed = [Permission(verb, "pods", "", namespace) for verb in ("create", "delete")]
        needed += [_LIST_PODS, Permission("watch", "pods")]
        remedy = _remedy("fractions", "fractions", namespace)
        grants.append(Grant("fractions", needed, remedy, "no pod can have a fraction of a card"))
    return grants


def _remedy(value: str, role: str, namespace: str = "") -> str:
    where = f" in {namespace}" if namespace else ""
    return (
        f"Set gpuSharing.{value}=true in the chart, or bind headrace-{role} of "
        f"deploy/rbac.yaml{where}."
    )
