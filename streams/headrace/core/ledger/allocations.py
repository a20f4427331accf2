"""Who holds what: nodes, the pods placed on them, and the claims that those pods use."""

from bisect import bisect_left, insort

from headrace.core.ledger.device_model import NO_DEVICES, DeviceAllocation, QuotaCharges
from headrace.core.ledger.dra.allocator import Allocator
from headrace.core.ledger.dra.claims import Claims, Lag
from headrace.core.ledger.dra.inventory import Inventory
from headrace.core.ledger.nodes import NodeState, consume
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, UNLIMITED, plus, tally
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import AnyObject, Node
from headrace_schemas.rules import PodTerm

# Growing resizes every column, so it happens a block at a time.
ROWS_PER_BLOCK = 64

DRA_KINDS = frozenset(
    ("ResourceSlice", "DeviceClass", "DeviceTaintRule", "ResourceClaim", "SelectorResults")
)

_Deadline = tuple[int, str, PodState]


class ChangedNodes:
    def __init__(self) -> None:
        self.mark = 0
        """Grows with every change. A reader keeps the one that it has caught up with."""
        self._all_changed_at = 0
        self._changed_at: dict[int, int] = {}
        """By row, the latest last."""

    def note(self, row: int) -> None:
        self.mark += 1
        self._changed_at.pop(row, None)
        self._changed_at[row] = self.mark

    def note_all(self) -> None:
        self.mark = self._all_changed_at = self.mark + 1

    def since(self, mark: int, most: int = UNLIMITED) -> list[int] | None:
        """The rows changed after `mark`, or None if all have, or more than `most`."""
        if mark < self._all_changed_at:
            return None
        rows: list[int] = []
        for row, changed_at in reversed(self._changed_at.items()):
            if changed_at <= mark:
                break
            if len(rows) == most:
                return None
            rows.append(row)
        return rows


class Allocations:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeState] = {}
        self.rows: list[NodeState] = []
        self.changed_nodes = ChangedNodes()
        self.described_nodes = ChangedNodes()
        """Only the changes to their own objects."""
        self.imposed: dict[tuple[PodTerm, int | None], int] = {}
        """How many placed pods impose each term on later ones."""
        self.nominated_with_spread: dict[PodState, int] = {}
        self.claim_users: dict[str, dict[str, PodState]] = {}
        self.leaving = 0
        """How many pods are on their way out."""
        self.deadlines: list[_Deadline] = []
        """Of the placed pods that are being deleted, the earliest first."""
        self._deadline_of: dict[str, _Deadline] = {}
        self.foreign_victims: dict[str, PodState] = {}
        """Other schedulers' placed pods of negative priority."""
        self.sharing = 0
        """How many pods pay for a part of a GPU."""
        self.shareable = NOTHING
        """What the queues divide among them."""
        self.charges = QuotaCharges()
        self.inventory = Inventory()
        self.claims = Claims(self.inventory)
        self.dra = Allocator(self.inventory, self.claims)
        self._spare_rows: list[int] = []
        self._grow()

    def describe(self, name: str, described: Node | None) -> NodeState:
        """Set or, with None, remove a node's description. Its pods stay booked on it."""
        node = self.node(name)
        before, was, rates = node.shareable(), node.object, node.rates
        if self.inventory.pools or node.published:
            node.published = self.inventory.published(name, described)
        node.describe(described)
        # In this order, so that rates that stay are never seen to go.
        if described:
            self.charges.count(node.rates, +1)
        if was:
            self.charges.count(rates, -1)
        self.shareable = plus(plus(self.shareable, before, -1), node.shareable())
        self.described_nodes.note(node.row)
        self._changed(node)
        return node

    def node(self, name: str) -> NodeState:
        node = self.nodes.get(name)
        if node is None:
            if not self._spare_rows:
                self._grow()
            node = self.nodes[name] = self.rows[self._spare_rows.pop()]
            node.name, node.dra = name, self.dra
        return node

    def change_dra(self, before: AnyObject | None, after: AnyObject | None) -> list[NodeState]:
        """For an object of `DRA_KINDS`. Return the nodes that this has described anew."""
        inventory, claims, unattached = self.inventory, self.claims, self.inventory.unattached
        names: set[str] = set()
        for item, is_gone in ((before, True), (after, False)):
            if item is None:
                continue
            if item.kind == "ResourceSlice":
                with claims.rebooking((item.driver, item.pool)):
                    names |= inventory.change_slice(item, is_gone=is_gone)
            elif item.kind == "DeviceClass":
                inventory.change_class(item, is_gone=is_gone)
                names.add("")
            elif item.kind == "DeviceTaintRule":
                inventory.change_rule(item, is_gone=is_gone)
                names.add("")
            elif item.kind == "SelectorResults":
                claims.touched |= inventory.change_results(item, is_gone=is_gone)
            elif item.kind == "ResourceClaim" and not (is_gone and after):
                with claims.editing(item.key) as claim:
                    claim.object = None if is_gone else item
        if inventory.unattached is not unattached:
            self.shareable = plus(plus(self.shareable, unattached, -1), inventory.unattached)
        self._note_claims()
        known = self.nodes.keys() if "" in names else names & self.nodes.keys()
        described = [(name, self.nodes[name].object) for name in sorted(known)]
        return [self.describe(name, node) for name, node in described if node]

    def set_user(self, key: str, pod: PodState, *, is_user: bool) -> None:
        with self.claims.editing(key) as claim:
            if is_user:
                claim.users[pod.key] = pod
            else:
                del claim.users[pod.key]
        self._note_claims()

    def set_lag(self, key: str, lag: Lag) -> None:
        self.claims.set_lag(key, lag)
        self._note_claims()

    def book(
        self,
        pod: PodState,
        node: NodeState,
        allocation: DeviceAllocation,
        volumes: tuple[VolumeBinding, ...] = (),
        nominated: bool = False,
    ) -> None:
        assert pod.node is None, f"{pod.key} is booked twice"
        pod.node, pod.nominated = node.name, nominated
        if allocation.claims:
            allocation = self.claims.named(pod, allocation)
        pod.allocation, pod.volumes = allocation, volumes
        pod.charge = node.charge_of(pod.shape, allocation)
        node.pods[pod.key] = pod
        self._charge(pod, node, +1)
        if pod.terminating:
            self.file_deadline(pod)
        if not pod.ours and pod.priority < 0:
            self.foreign_victims[pod.key] = pod
        for use in pod.shape.needs.claims or ():
            self.claim_users.setdefault(f"{pod.namespace}/{use.name}", {})[pod.key] = pod

    def release(self, pod: PodState) -> NodeState:
        assert pod.node is not None, f"{pod.key} holds nothing"
        node = self.nodes[pod.node]
        del node.pods[pod.key]
        self.foreign_victims.pop(pod.key, None)
        if uses := pod.shape.needs.claims:
            for claim in {f"{pod.namespace}/{use.name}" for use in uses}:
                del self.claim_users[claim][pod.key]
                if not self.claim_users[claim]:
                    del self.claim_users[claim]
        self._charge(pod, node, -1)
        pod.node, pod.allocation, pod.volumes, pod.nominated = None, NO_DEVICES, (), False
        pod.charge = self.charges.estimate(pod.shape)
        if pod.terminating:
            self.file_deadline(pod)
        return node

    def file_deadline(self, pod: PodState) -> None:
        """Call after its `deletion_ms` has changed."""
        if old := self._deadline_of.pop(pod.key, None):
            del self.deadlines[bisect_left(self.deadlines, old)]
        if pod.node is not None and pod.terminating and pod.deletion_ms is not None:
            new = self._deadline_of[pod.key] = pod.deletion_ms, pod.key, pod
            insort(self.deadlines, new)

    def set_evicted(self, pod: PodState, evicted: bool) -> None:
        if pod.node is None:
            pod.evicted = evicted
            return
        node = self.nodes[pod.node]
        self._charge(pod, node, -1)
        pod.evicted = evicted
        self._charge(pod, node, +1)

    def set_stuck(self, pod: PodState, stuck: bool) -> None:
        node = self.nodes[pod.node or ""]
        self._charge(pod, node, -1)
        pod.stuck = stuck
        self._charge(pod, node, +1)

    def charge_again(self, pod: PodState, allocation: DeviceAllocation | None = None) -> None:
        """As its node now has it, or for the same devices at another charge."""
        node = self.nodes[pod.node or ""]
        self._charge(pod, node, -1)
        pod.allocation = allocation or pod.allocation
        pod.charge = node.charge_of(pod.shape, pod.allocation)
        self._charge(pod, node, +1)

    def _charge(self, pod: PodState, node: NodeState, sign: int) -> None:
        # A reservation pod goes by itself, once the fractions on its card have.
        leaves = (pod.terminating or pod.evicted or pod.shape.is_placeholder) and not pod.stuck
        usage = node.nominated if pod.nominated else node.leaving if leaves else node.staying
        consume(usage, pod.shape, pod.allocation, sign)
        self.leaving += sign * leaves
        if pod.allocation.charge % WHOLE_CARD_MILLI:
            self.sharing += sign
        if not pod.ours:
            before, node.foreign = node.shareable(), plus(node.foreign, pod.charge, sign)
            self.shareable = plus(plus(self.shareable, before, -1), node.shareable())
        for term in pod.shape.imposed:
            tally(self.imposed, term, sign)
        if pod.nominated and (rules := pod.shape.needs.pod_rules) and rules.spread:
            tally(self.nominated_with_spread, pod, sign)
        if pod.allocation.claims:
            self.claims.count(pod, sign)
            self._note_claims()
        self._changed(node)

    def _note_claims(self) -> None:
        """A claim's devices concern every node that reaches them."""
        touched = self.claims.touched
        for name in touched:
            if node := self.nodes.get(name):
                self.changed_nodes.note(node.row)
                node.available_in.clear()
        touched.clear()

    def _changed(self, node: NodeState) -> None:
        self.changed_nodes.note(node.row)
        node.available_in.clear()
        if node.object is None and not node.pods:
            del self.nodes[node.name]
            self.rows[node.row] = NodeState(node.row)
            self._spare_rows.append(node.row)

    def _grow(self) -> None:
        block = range(len(self.rows), len(self.rows) + ROWS_PER_BLOCK)
        self.rows += map(NodeState, block)
        self._spare_rows += reversed(block)
        self.described_nodes.note_all()
        self.changed_nodes.note_all()
