"""What `headrace run` was asked to do."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS, AgentSettings
from headrace.log.address import Address, KafkaAddress

# The command line imports this for its help, which must not wait for pydantic.
if TYPE_CHECKING:
    from headrace_schemas.events import Policy


class Role(StrEnum):
    INFORMER = "informer"
    PROCESSOR = "processor"
    ALLOCATOR = "allocator"
    BINDER = "binder"


@dataclass(frozen=True, slots=True)
class RunSettings:
    log: Address
    roles: Set[Role]
    policy: Policy
    kubeconfig: str | None = None
    context: str | None = None
    agents: AgentSettings = DEFAULT_AGENTS
    shadow: bool = False
    forecasts: bool = False
    pools: Sequence[str] = ()
    """With none, the log keeps those that it has."""
    lease_namespace: str | None = None
    metrics_address: tuple[str, int] | None = None

    @property
    def lease_prefix(self) -> str | None:
        """None where one process runs alone."""
        return self.log.prefix if isinstance(self.log, KafkaAddress) and not self.shadow else None
