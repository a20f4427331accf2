"""What the binder is told to do, on the commands topic. Each may arrive more than once."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from headrace_schemas.base import Model
from headrace_schemas.decisions import Action, Reason, VolumeBinding
from headrace_schemas.devices import Dialect, Geometry, Portion
from headrace_schemas.dra import ClaimAllocation

# No pod can have this name.
FENCE_POD = "-/-"


class CommandId(Model):
    log: str
    pool: str
    seq: int
    """The decision that it came from. Zero in a fence."""
    index: int


class PodCommand(Model):
    version: Literal[1] = 1
    id: CommandId
    pod: str
    """`namespace/name`"""
    uid: str


class BindPod(PodCommand):
    type: Literal["BindPod"] = "BindPod"
    resource_version: str
    node: str
    node_uid: str | None = None
    offset: int | None = None
    """Of its decision, in the log. This and `node_uid` are null at format level 1."""
    cards: tuple[int, ...] = ()
    dialect: Dialect | Literal["fraction"] | None = None
    """The protocol that delivers its GPUs. Null if binding the pod is all that it takes."""
    portions: tuple[Portion, ...] | None = None
    """For `hami`, `tke` and `fraction`."""
    volumes: tuple[VolumeBinding, ...] | None = None
    claims: tuple[ClaimAllocation, ...] | None = None
    """Each is allocated as it says, and reserved for the pod, before the Binding."""
    yields_to: tuple[str, ...] | None = None
    """The Reservations at whose start it will be evicted."""
    expires_ms: int
    """In log time. Later than this the command fails instead of starting."""


class EvictPod(PodCommand):
    type: Literal["EvictPod"] = "EvictPod"
    action: Action
    message: str
    """For whom, and by which rule."""
    job: str | None = None
    """The job that it is for, as its group names it. Null at format level 1."""
    expires_ms: int


class ReportPending(PodCommand):
    """Tell the pod's owner why it waits. It reserves nothing, so it has no outcome record.

    One for the pod `-/-` is a fence. It follows the loss of a log: from there on, only commands
    with its `id.log` count.
    """

    type: Literal["ReportPending"] = "ReportPending"
    reason: Reason
    message: str
    marks_unschedulable: bool = True
    """False leaves the pod's condition alone, as its group asks."""
    nominated_node: str | None = None
    """For its `status.nominatedNodeName`, which null clears."""
    blocking_queue: str | None = None
    """The queue whose limit or quota would keep it waiting, however many nodes there were."""


class PartitionNode(Model):
    type: Literal["PartitionNode"] = "PartitionNode"
    version: Literal[1] = 1
    id: CommandId
    node: str
    uid: str
    dialect: Literal["nos-mig", "nos-mps"]
    cards: tuple[Geometry, ...]
    """Of every card, with the slices that are in use."""
    previous: tuple[Geometry, ...]
    """A node that has neither geometry has been cut by somebody else, and is left alone."""
    expires_ms: int
    """A node that has not confirmed by then has failed."""


Command = BindPod | EvictPod | PartitionNode | ReportPending

_COMMAND: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])


def decode_command(value: bytes) -> Command:
    """Read one value of the commands topic. Raises pydantic's `ValidationError`."""
    return _COMMAND.validate_json(value)
