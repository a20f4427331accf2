"""The real `fold` and `decide`, with a list for a log and binds that always succeed."""

from collections.abc import Iterable, Sequence

from headrace.core.decide import decide
from headrace.core.fold.records import Folded, fold
from headrace.core.state import ClusterState
from headrace.log.batches import batches
from headrace.log.interface import Message
from headrace_schemas.commands import BindPod
from headrace_schemas.events import (
    BindSucceeded,
    Event,
    ObjectDeleted,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
)
from headrace_schemas.objects import AnyObject
from headrace_schemas.records import Claimed

OWNER = "simulation"


class Simulation:
    def __init__(self, policy: Policy, now_ms: int = 0, *, keep_log: bool = False) -> None:
        self.state = ClusterState()
        self.now_ms = now_ms
        self.log: list[Message] = []
        self._keep_log = keep_log
        self.append(Message.of(Claimed(role="informer", owner=OWNER)))
        self.append(Message.of(Claimed(role="allocator", owner=OWNER)))
        self.publish(
            [PolicyChanged(policy=policy), SyncStarted(kind="Node"), SyncFinished(kind="Node")]
        )

    def append(self, message: Message) -> Folded:
        if self._keep_log:
            self.log.append(message)
        return fold(self.state, self.state.chain.offset + 1, message.value)

    def publish(self, events: Sequence[Event]) -> None:
        for message in batches(events, self.state.chain.informer.epoch, self.now_ms):
            self.append(message)

    def create(self, objects: Iterable[AnyObject]) -> None:
        self.publish([ObjectUpserted(object=item) for item in objects])

    def delete(self, objects: Iterable[AnyObject]) -> None:
        self.publish([ObjectDeleted(kind=o.kind, key=o.key, uid=o.uid) for o in objects])

    def reserve(self) -> list[BindPod]:
        """Decide until there is nothing more to say. The binds are left without outcomes."""
        binds = []
        while decision := decide(self.state):
            folded = self.append(Message.of(decision))
            # The same decision would be made again, for ever.
            if folded.rejection or folded.refused_groups:
                raise AssertionError(f"the fold refused decision {decision.seq} at its own basis")
            binds += [command for command in folded.commands if isinstance(command, BindPod)]
        return binds

    def schedule(self) -> list[BindPod]:
        binds = self.reserve()
        outcomes = [BindSucceeded(command=b.id, pod=b.pod, node=b.node) for b in binds]
        for message in batches(outcomes, None, self.now_ms):
            self.append(message)
        return binds
