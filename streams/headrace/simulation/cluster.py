"""The real `fold` and `decide`, with a list for a log and commands that always succeed."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from headrace.core.engine.decide import decide
from headrace.core.ledger.epochs_and_hashes import Batches
from headrace.core.ledger.fold import Folded, fold
from headrace.core.ledger.nodes import NodeState
from headrace.core.state import ClusterState
from headrace.log.decision_parts import decision_messages
from headrace.log.interface import Message
from headrace.log.records import batches, new_claim
from headrace.simulation.claims import released_claims, reserved_claims
from headrace.simulation.objects import deletion
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode
from headrace_schemas.devices import Card, Geometry, Slice
from headrace_schemas.events import (
    BindSucceeded,
    Event,
    EvictionSucceeded,
    ObjectUpserted,
    PartitionSucceeded,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
)
from headrace_schemas.objects import AnyObject, Node
from headrace_schemas.records import Decision

OWNER = "simulation"


class Simulation:
    def __init__(
        self,
        policy: Policy,
        now_ms: int = 0,
        on_append: Callable[[Message, Folded], None] | None = None,
        *,
        keep_log: bool = False,
    ) -> None:
        self.state = ClusterState()
        self.now_ms = now_ms
        self.log: list[Message] = []
        self.on_append, self.keeps_log = on_append, keep_log
        self._reported_at, self.gives_reasons = -1, True
        self.append(Message.of(new_claim("informer", owner=OWNER)))
        self.append(Message.of(new_claim("allocator", owner=OWNER)))
        self.publish(
            [PolicyChanged(policy=policy), SyncStarted(kind="Node"), SyncFinished(kind="Node")]
        )

    def resume(self, state: ClusterState) -> None:
        """Go on from this state, under the epochs that it has."""
        self.state, self.now_ms = state, state.now_ms
        # Its own batches have no numbers.
        state.chain.batches = Batches()

    def append(self, message: Message) -> Folded:
        if self.keeps_log:
            self.log.append(message)
        folded = fold(self.state, self.state.chain.offset + 1, message.value)
        if self.on_append:
            self.on_append(message, folded)
        return folded

    def append_decision(self, decision: Decision) -> Folded:
        *_, folded = map(self.append, decision_messages(decision))
        return folded

    def publish(self, events: Sequence[Event]) -> None:
        for message in batches(events, self.state.chain.informer.epoch, self.now_ms):
            self.append(message)

    def create(self, objects: Iterable[AnyObject]) -> None:
        self.publish([ObjectUpserted(object=item) for item in objects])

    def delete(self, objects: Iterable[AnyObject]) -> None:
        self.publish([deletion(item) for item in objects])

    def next_decision(self, whole: bool) -> Decision | None:
        return decide(self.state, whole_cycle=whole, reasons=self.gives_reasons)

    def cycle(self, *, whole: bool = False) -> tuple[Command, ...] | None:
        """Decide once and fold the decision. None if there was nothing to decide."""
        decision = self.next_decision(whole)
        if decision is None:
            return None
        # A whole cycle has no limit, not even that on the number of parts.
        folded = self.append(Message.of(decision)) if whole else self.append_decision(decision)
        # The same decision would be made again, for ever.
        if folded.rejection or folded.refused_groups:
            raise AssertionError(f"the fold refused decision {decision.seq} at its own basis")
        return folded.commands

    def reserve(self) -> list[BindPod]:
        """Decide until there is nothing more to say. The commands are left without outcomes."""
        binds = []
        while (commands := self.cycle()) is not None:
            binds += [command for command in commands if isinstance(command, BindPod)]
        return binds

    def schedule(self) -> list[BindPod]:
        """Evicted pods go on holding their room until they are deleted. Partitions are instant."""
        binds: list[BindPod] = []
        self._report_slices()
        if self.state.allocations.claims.lagging:
            self.publish(list(released_claims(self.state)))
        while True:
            binds += self.reserve()
            if self.state.allocations.claims.by_key:
                opened = (each for each in self.state.open_commands() if isinstance(each, BindPod))
                self.publish(reserved_claims(self.state, opened))
            outcomes = list(map(_success, self.state.open_commands()))
            for message in batches(outcomes, None, self.now_ms):
                self.append(message)
            if not self._report_slices():
                return binds

    def _report_slices(self) -> bool:
        """Play the agents that partition nodes on demand. False if they have no news."""
        allocations, since = self.state.allocations, self._reported_at
        if not allocations.charges.has_partitioning:
            return False
        self._reported_at = self.state.chain.offset
        changed = (h for h in allocations.nodes.values() if h.partitioning and h.updated_at > since)
        reports = list(filter(None, map(_next_report, sorted(changed, key=lambda h: h.name))))
        self.create(reports)
        return bool(reports)


def _success(command: BindPod | EvictPod | PartitionNode) -> Event:
    match command:
        case BindPod():
            return BindSucceeded(command=command.id, pod=command.pod, node=command.node)
        case EvictPod():
            return EvictionSucceeded(command=command.id, pod=command.pod)
        case PartitionNode():
            return PartitionSucceeded(command=command.id, node=command.node)


def _next_report(node: NodeState) -> Node | None:
    """The node with its wanted geometry and its pods' slices in use. None if that is no news."""
    described, partitioning = node.object, node.partitioning
    if described is None or partitioning is None:
        return None
    bound = Counter(partitioning.unclaimed) + node.slices_in(node.running())
    cards, allocatable = described.cards, described.allocatable
    if partitioning.wanted:
        sizes = {s.resource: s.memory_mib for pod in node.pods.values() for s in pod.shape.slices}
        cards = tuple(map(_repartitioned, cards, partitioning.wanted.cards, [sizes] * len(cards)))
        old = {resource for geometry in partitioning.present for resource in geometry}
        made = sum(map(Counter, partitioning.wanted.cards), Counter[str]())
        kept = {resource: amount for resource, amount in allocatable.items() if resource not in old}
        allocatable = dict(sorted((kept | made).items()))
    cards = _in_use(cards, bound)
    if (cards, allocatable) == (described.cards, described.allocatable):
        return None
    return described.model_copy(update={"cards": cards, "allocatable": allocatable})


def _repartitioned(card: Card, geometry: Geometry, sizes: dict[str, int | None]) -> Card:
    before = {each.resource: each for each in card.slices or ()}
    slices = (
        before[resource].model_copy(update={"count": count})
        if resource in before
        else Slice(resource=resource, count=count, memory_mib=sizes.get(resource))
        for resource, count in sorted(geometry.items())
    )
    return card.model_copy(update={"slices": tuple(slices)})


def _in_use(cards: tuple[Card, ...], bound: Counter[str]) -> tuple[Card, ...]:
    """Pods take and leave the slices of the first cards first."""
    change = Counter(bound)
    for card in cards:
        change.subtract({each.resource: each.used for each in card.slices or ()})

    def report(each: Slice) -> Slice:
        used = max(0, min(each.count, each.used + change[each.resource]))
        change[each.resource] -= used - each.used
        return each if used == each.used else each.model_copy(update={"used": used})

    return tuple(c.model_copy(update={"slices": tuple(map(report, c.slices or ()))}) for c in cards)
