"""Who holds what: nodes, the pods placed on them, and the volumes kept for those pods."""

from headrace.core.amounts import NOTHING, plus
from headrace.core.devices.grants import NO_GRANT, Grant
from headrace.core.devices.price_list import PriceList
from headrace.core.journal import Journal
from headrace.core.nodes import NodeState
from headrace.core.pods import PodState
from headrace.core.tally import tally
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Node
from headrace_schemas.rules import PodTerm

# Growing resizes every column, so it happens a block at a time.
ROWS_PER_BLOCK = 64


class Ledger:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeState] = {}
        self.rows: list[NodeState] = []
        self.journal = Journal()
        self.node_revision = 0
        """Grows whenever a node's description changes."""
        self.imposed: dict[tuple[PodTerm, int | None], int] = {}
        """How many placed pods impose each term on later ones."""
        self.claim_users: dict[str, dict[str, PodState]] = {}
        self.kept_volumes: dict[str, int] = {}
        self.leaving = 0
        """How many pods are on their way out."""
        self.terminating: dict[str, PodState] = {}
        """The placed pods that are being deleted."""
        self.foreign_victims: dict[str, PodState] = {}
        """Other schedulers' placed pods of negative priority."""
        self.sharing = 0
        """How many pods pay for a part of a GPU."""
        self.shareable = NOTHING
        """What the queues divide among them."""
        self.prices = PriceList()
        self._spare_rows: list[int] = []
        self._grow()

    def describe(self, name: str, node: Node | None) -> NodeState:
        """Set or, with None, remove a node's description. Its pods go on holding their room."""
        host = self.host(name)
        before, was, tariff = host.shareable(), host.node, host.tariff
        host.describe(node)
        # In this order, so that a tariff that stays is never seen to go.
        if node:
            self.prices.count(host.tariff, +1)
        if was:
            self.prices.count(tariff, -1)
        self.shareable = plus(plus(self.shareable, before, -1), host.shareable())
        self.node_revision += 1
        self._changed(host)
        return host

    def host(self, name: str) -> NodeState:
        host = self.nodes.get(name)
        if host is None:
            if not self._spare_rows:
                self._grow()
            host = self.nodes[name] = self.rows[self._spare_rows.pop()]
            host.name = name
        return host

    def book(
        self,
        pod: PodState,
        host: NodeState,
        grant: Grant,
        volumes: tuple[VolumeBinding, ...] = (),
        held: bool = False,
    ) -> None:
        assert pod.node is None, f"{pod.key} is booked twice"
        pod.node, pod.grant, pod.volumes, pod.held = host.name, grant, volumes, held
        bulk = pod.shape.bulk
        pod.amounts = bulk if grant.price == bulk[0] else (grant.price, bulk[1], bulk[2])
        host.pods[pod.key] = pod
        self._charge(pod, host, +1)
        if pod.terminating:
            self.terminating[pod.key] = pod
        if not pod.ours and pod.priority < 0:
            self.foreign_victims[pod.key] = pod
        for use in pod.shape.needs.claims or ():
            self.claim_users.setdefault(f"{pod.namespace}/{use.name}", {})[pod.key] = pod

    def release(self, pod: PodState) -> NodeState:
        assert pod.node is not None, f"{pod.key} holds nothing"
        host = self.nodes[pod.node]
        del host.pods[pod.key]
        self.terminating.pop(pod.key, None)
        self.foreign_victims.pop(pod.key, None)
        if uses := pod.shape.needs.claims:
            for claim in {f"{pod.namespace}/{use.name}" for use in uses}:
                del self.claim_users[claim][pod.key]
                if not self.claim_users[claim]:
                    del self.claim_users[claim]
        self._charge(pod, host, -1)
        pod.node, pod.grant, pod.volumes, pod.held = None, NO_GRANT, (), False
        pod.amounts = self.prices.estimate(pod.shape)
        return host

    def set_evicted(self, pod: PodState, evicted: bool) -> None:
        assert pod.node is not None, f"{pod.key} holds nothing"
        host = self.nodes[pod.node]
        self._charge(pod, host, -1)
        pod.evicted = evicted
        self._charge(pod, host, +1)

    def set_stuck(self, pod: PodState, stuck: bool) -> None:
        host = self.nodes[pod.node or ""]
        self._charge(pod, host, -1)
        pod.stuck = stuck
        self._charge(pod, host, +1)

    def _charge(self, pod: PodState, host: NodeState, sign: int) -> None:
        # A reservation pod goes by itself, once the fractions on its card have.
        leaves = (pod.terminating or pod.evicted or pod.shape.is_placeholder) and not pod.stuck
        usage = host.held if pod.held else host.leaving if leaves else host.staying
        usage.charge(pod.shape, pod.grant, sign)
        self.leaving += sign * leaves
        if pod.grant.price % WHOLE_CARD_MILLI:
            self.sharing += sign
        if not pod.ours:
            before, host.foreign = host.shareable(), plus(host.foreign, pod.amounts, sign)
            self.shareable = plus(plus(self.shareable, before, -1), host.shareable())
        for term in pod.shape.imposed:
            tally(self.imposed, term, sign)
        for binding in pod.volumes:
            if binding.volume is not None:
                tally(self.kept_volumes, binding.volume, sign)
        self._changed(host)

    def _changed(self, host: NodeState) -> None:
        self.journal.note(host.row)
        host.rooms.clear()
        if host.node is None and not host.pods:
            del self.nodes[host.name]
            self.rows[host.row] = NodeState(host.row)
            self._spare_rows.append(host.row)

    def _grow(self) -> None:
        block = range(len(self.rows), len(self.rows) + ROWS_PER_BLOCK)
        self.rows += map(NodeState, block)
        self._spare_rows += reversed(block)
        self.node_revision += 1
        self.journal.note_all()
