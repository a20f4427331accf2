"""Carrying out a `PartitionNode` command."""

from headrace.kube.api import Api
from headrace.kube.dialects.settings import AgentSettings
from headrace_schemas.commands import PartitionNode
from headrace_schemas.events import PartitionFailed, PartitionSucceeded

Outcome = PartitionSucceeded | PartitionFailed


async def partition(api: Api, command: PartitionNode, agents: AgentSettings) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    return PartitionFailed(command=command.id, node=command.node, cause="not supported yet")
