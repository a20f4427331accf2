"""What a bill is made from."""

from typing import Literal

from headrace_schemas.base import Model

Ending = Literal["Succeeded", "Failed", "Evicted", "Deleted", "Unbound", "Changed"]


class Run(Model):
    """One pod's time on a node, at one charge to one queue. It is published once it has ended."""

    version: Literal[1] = 1
    id: str
    """Also its key. A run may be published again, with the same id."""
    pool: str
    """The node pool, whose log the offsets are of."""
    offset: int
    """Of the record that ended it."""
    start_offset: int
    """Of the record that began it."""
    pod: str
    """`namespace/name`"""
    uid: str
    """The pod's."""
    job: str
    """`namespace/name`, as in every topic and command."""
    owners: tuple[str, ...] = ()
    """`Kind/name` of the pod's controller, of that one's, and so on."""
    labels: dict[str, str]
    """The pod's, when the run ended."""
    queue: str
    """The queue that is charged."""
    node: str
    """Where it ran."""
    resources: dict[str, int]
    """`gpu` in thousandths of a GPU, `cpu` in millicores and `memory` in bytes."""
    gpus_by_model: dict[str, int]
    """In thousandths. GPUs whose model is not known are only in `resources`."""
    start_ms: int
    """The log time at which it was bound, or was first seen on its node."""
    end_ms: int
    """The log time at which it gave up its resources. A pod that is terminating still has them."""
    duration_ms: int
    """What to bill. It differs from the end less the start if the clock was set in between."""
    gpu_hours: float
    """Its GPUs times its duration."""
    ending: Ending
    """`Unbound` if its bind failed or was undone. `Changed` if another run goes on from here."""
