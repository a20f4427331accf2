"""What `headrace run` was asked to do."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.log.address import Address
from headrace.pipeline.roles import Role
from headrace_schemas.events import Policy


@dataclass(frozen=True, slots=True)
class RunSettings:
    log: Address
    roles: Set[Role]
    policy: Policy
    kubeconfig: str | None = None
    context: str | None = None
    agents: AgentSettings = DEFAULT_AGENTS
    shadow: bool = False
    pools: Sequence[str] = ()
    """With none, the log keeps those that it has."""
    lease_namespace: str | None = None
    metrics_address: tuple[str, int] | None = None
