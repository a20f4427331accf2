"""The parts of a decision: what to place, and why the rest must wait."""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Model

Reason = Literal["NoNodeFits", "Gated", "VolumeNotReady", "BindFailed", "Unsupported", "Malformed"]

Constraint = Literal[
    "Unreadable",
    "Cordoned",
    "NotReady",
    "Taint",
    "NodeSelector",
    "NodeAffinity",
    "Gpus",
    "Resource",
    "HostPort",
    "VolumeAffinity",
    "VolumeSupply",
    "TopologySpread",
    "PodAffinity",
    "PodAntiAffinity",
    "OthersAntiAffinity",
]


class VolumeBinding(Model):
    """How to satisfy a claim that waits for its first consumer."""

    claim: str
    claim_uid: str
    volume: str | None = None
    """Null has one provisioned for the node."""


class Bind(Model):
    action: Literal["bind"] = "bind"
    pod: str
    uid: str
    node: str
    cards: tuple[Annotated[int, Field(ge=0)], ...] = ()
    volumes: tuple[VolumeBinding, ...] | None = None


class Group(Model):
    """Steps that the fold accepts together or not at all."""

    steps: tuple[Bind, ...]


class Cause(Model):
    """How many nodes a constraint ruled out. A node counts once, for the first that it fails."""

    constraint: Constraint
    subject: str = ""
    """The resource, taint, port, claim or topology key concerned."""
    nodes: int
    needed: int | None = None
    most_free: int | None = None
    """The most that any of these nodes has. For GPUs both figures are in thousandths."""


class Verdict(Model):
    """Why a pod has no place."""

    reason: Reason
    detail: str = ""
    causes: tuple[Cause, ...] = ()


class Deferral(Model):
    """Pods whose reason for waiting is new."""

    verdict: Verdict
    pods: tuple[str, ...]
