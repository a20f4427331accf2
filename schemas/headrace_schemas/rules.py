"""Placement rules, with Kubernetes' defaults and shorthands already resolved."""

from typing import Literal

from headrace_schemas.base import Model

Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
TaintEffect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class Requirement(Model):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()


# All must hold, so an empty selector matches everything. Where one is optional, null matches
# nothing unless the field says otherwise.
Selector = tuple[Requirement, ...]


class NodeTerm(Model):
    """Matches a node if both selectors do. The only field is `metadata.name`."""

    labels: Selector = ()
    fields: Selector = ()


# One must match, so an empty one matches no node.
NodeSelector = tuple[NodeTerm, ...]


class NodePreference(Model):
    weight: int
    term: NodeTerm


class Taint(Model):
    key: str
    value: str = ""
    effect: TaintEffect


class Toleration(Model):
    """A null field matches any key, value or effect."""

    key: str | None = None
    value: str | None = None
    effect: TaintEffect | None = None


class NodeRules(Model):
    """The rules that can be judged from a node's own description."""

    selector: Selector = ()
    affinity: NodeSelector | None = None
    """Null allows every node."""
    preferences: tuple[NodePreference, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


class PodTerm(Model):
    """Matches pods in `namespaces`, or in a namespace that `namespace_selector` matches."""

    selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    topology_key: str


class PodPreference(Model):
    weight: int
    """Negative for anti-affinity."""
    term: PodTerm


class Spread(Model):
    selector: Selector | None = None
    topology_key: str
    max_skew: int
    min_domains: int = 1
    required: bool = True
    honors_affinity: bool = True
    honors_taints: bool = False


class PodRules(Model):
    """The rules that depend on where other pods are."""

    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    preferences: tuple[PodPreference, ...] = ()
    spread: tuple[Spread, ...] = ()


class HostPort(Model):
    port: int
    protocol: str = "TCP"
    ip: str | None = None
    """Null is every address of the node."""
