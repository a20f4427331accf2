"""Who carries a command out, by its dialect.

Each of them needs the node's turn, rechecks the command while it waits, and raises `ApiError`
while the outcome is not known. Calling again is always safe.
"""

from collections.abc import Awaitable, Callable

from headrace.kube.api import Api
from headrace.kube.binding import Outcome
from headrace.kube.dialects.fractions import delivery as fractions
from headrace.kube.dialects.fractions.sweeper import sweep_forever
from headrace.kube.dialects.hami import delivery as hami
from headrace.kube.dialects.nos.delivery import partition
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.dialects.tke import delivery as tke
from headrace.kube.revocation import Recheck
from headrace_schemas.commands import BindPod

__all__ = ["DELIVERERS", "FOLLOW_UPS", "partition", "sweep_forever"]

Deliverer = Callable[[Api, BindPod, Recheck, AgentSettings], Awaitable[Outcome]]

# In any other dialect, binding the pod is all that it takes.
DELIVERERS: dict[str | None, Deliverer] = {
    "fraction": fractions.deliver,
    "hami": hami.deliver,
    "tke": tke.deliver,
}
# What follows a bind that succeeded. It needs no turn, and the outcome does not wait for it.
FOLLOW_UPS: dict[str | None, Callable[[Api, BindPod], Awaitable[None]]] = {"hami": hami.see_through}
