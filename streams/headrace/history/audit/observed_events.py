"""Entering in the books what the informer and the binder have seen."""

from dataclasses import replace

from headrace.history.audit.accounts import Books, NodeAccount, OpenCommand, PodAccount
from headrace.history.audit.findings import Report
from headrace.history.audit.fold_view import FoldView
from headrace.history.audit.invariants import late_outcome, overcommits, shows
from headrace.history.audit.pod_usage import Measure, capacity
from headrace_schemas import events
from headrace_schemas.commands import CommandId
from headrace_schemas.decisions import Seat
from headrace_schemas.events import Event, SyncFinished, SyncStarted, WatchLost, WatchResumed
from headrace_schemas.groups import DisruptionBudget
from headrace_schemas.objects import AnyObject, Node, Pod
from headrace_schemas.queues import Queue
from headrace_schemas.records import EventBatch

# The binder looks at the log just before it writes, and a watch that lags by 5 s counts as lost.
IN_FLIGHT_MS = 10_000

_WATCH_BREAKS = SyncStarted, SyncFinished, WatchLost, WatchResumed


class LateBinds:
    def __init__(self, books: Books, report: Report) -> None:
        self._books, self._report = books, report
        self._unwatched_at = -1
        """The last record around which a pod may have been bound unseen."""

    def note(self, event: Event) -> None:
        if isinstance(event, _WATCH_BREAKS) and event.kind == "Pod":
            self._unwatched_at = self._books.now.offset

    def overtake(self, host: NodeAccount, measures: dict[Measure, int]) -> NodeAccount:
        """Note the open binds that no longer fit, and return the host as it is without any."""
        if not (overdrawn := dict(host.excesses(measures)).keys()):
            return host
        for tenant in host.tenants.values():
            if tenant.bind and tenant.footprint and overdrawn & tenant.footprint.takes.keys():
                tenant.overtaken = self._books.now
        return _without_open_binds(host)

    def judge(self, tenant: PodAccount, node: str | None, *, is_first_news: bool) -> None:
        """Call when the binder or the informer says that it is bound to this node.

        The binder's outcome does not move log time, so only the informer's news may show how late.
        """
        now, since = self._books.now, tenant.overtaken
        if not (since and tenant.seat and tenant.seat.node == node and tenant.footprint):
            return
        late_ms = now.time_ms - since.time_ms
        is_late = late_ms > IN_FLIGHT_MS and self._unwatched_at < since.offset
        if is_late or tenant.unconfirmed_ms is None:
            tenant.overtaken = None
        if not (is_late or is_first_news):
            return
        host = _without_open_binds(self._books.host(tenant.seat.node))
        for found in overcommits(now.offset, host, tenant.footprint.takes, tenant.key):
            shown = f"the log had shown no room for it since offset {since.offset}"
            figures = {**found.figures, "overtaken_at": since.offset, "late_ms": late_ms}
            self._report.add(
                replace(found, message=f"{found.message}; {shown}", figures=figures),
                None if is_late else "its bind may have been under way by then",
            )


def _without_open_binds(host: NodeAccount) -> NodeAccount:
    landed = NodeAccount(host.name, host.node, used=dict(host.used))
    for tenant in host.tenants.values():
        if tenant.bind and tenant.footprint:
            landed.charge(tenant.footprint.takes, -1)
    return landed


class ObservedEvents:
    def __init__(self, books: Books, fold_view: FoldView, report: Report) -> None:
        self._books, self._fold_view, self._report = books, fold_view, report
        self.listed: dict[str, set[str]] = {}
        """The keys seen so far by each list that is under way."""
        self._arrivals: list[PodAccount] = []
        self._late_binds = LateBinds(books, report)

    def enter(self, batch: EventBatch) -> None:
        for event in batch.events:
            if isinstance(event, events.ObjectUpserted):
                self.upsert(event.object)
            elif isinstance(event, events.ObjectDeleted):
                # A late deletion must not take the object's namesake with it.
                found = self._books.collection(event.kind).get(event.key)
                if found and found.uid == event.uid:
                    self._books.drop(event.kind, event.key)
            elif not isinstance(event, events.Ticked):
                self._late_binds.note(event)
                self._enter_other(event)
        self._books.regroup(self._fold_view.regrouped())
        if self._books.moves:
            self._end_moves()
        self._arrivals.clear()

    def upsert(self, item: AnyObject) -> None:
        books = self._books
        if self.listed and item.collection in self.listed:
            self.listed[item.collection].add(item.key)
        if isinstance(item, Pod):
            self._see_pod(item)
        elif isinstance(item, Node):
            self._see_node(item)
        elif isinstance(item, Queue):
            books.queues.declare(books.now.offset, item.name, item)
        elif isinstance(item, DisruptionBudget):
            books.budgets[item.key] = item

    def _enter_other(self, event: events.Event) -> None:
        books = self._books
        match event:
            case events.BindSucceeded() | events.BindFailed():
                self._end_bind(event)
            case events.EvictionSucceeded() | events.EvictionFailed():
                self._end_eviction(event)
            case events.PartitionSucceeded() | events.PartitionFailed():
                host = books.hosts.get(event.node)
                if host and self._answers(host.partition, event.command):
                    host.partition, host.cleared_ms = None, books.now.time_ms
            case events.PolicyChanged():
                books.policy, books.policy_ms = event.policy, books.now.time_ms
            case events.SyncStarted():
                self.listed[event.kind] = set()
            case events.ObjectsConfirmed() if event.kind in self.listed:
                self.listed[event.kind].update(event.keys)
            case events.SyncFinished() if event.kind in self.listed:
                for key in books.collection(event.kind).keys() - self.listed.pop(event.kind):
                    books.drop(event.kind, key)

    def _see_node(self, node: Node) -> None:
        books = self._books
        before = books.host(node.name).node
        books.describe(node.name, node)
        host = books.host(node.name)
        if host.partition and shows(node, host.partition.command):
            host.partition, host.cleared_ms = None, books.now.time_ms
        shrunk = {
            measure: used
            for measure, used in host.used.items()
            if used and (before is None or capacity(before, measure) != capacity(node, measure))
        }
        self._check_room(host, shrunk, None, "the node came or changed after its pods")

    def _check_room(
        self, host: NodeAccount, measures: dict[Measure, int], pod: str | None, excuse: str
    ) -> None:
        # From level 2 an open bind is withdrawn, so it is judged only if it lands.
        if self._fold_view.level >= 2:
            host = self._late_binds.overtake(host, measures)
        for finding in overcommits(self._books.now.offset, host, measures, pod):
            self._report.add(finding, excuse)

    def _see_pod(self, seen: Pod) -> None:
        books, key = self._books, seen.key
        tenant = books.tenants.get(key)
        if tenant and tenant.uid != seen.uid:
            books.remove(tenant)
            tenant = None
        if tenant is None:
            owner = seen.membership.owner if seen.membership else None
            owner_uid = owner.uid if owner else None
            tenant = books.tenants[key] = PodAccount(
                key, seen.uid, seen.needs, owner_uid, seen.priority
            )
            self._arrivals.append(tenant)
            for each in seen.needs.slices or ():
                books.slice_mib[each.resource] = each.memory_mib or 0
        finished = seen.phase in ("Succeeded", "Failed")
        if seen.node or finished:
            was_open = tenant.bind is not None
            tenant.bind = tenant.unconfirmed_ms = tenant.denied = None
            self._late_binds.judge(tenant, seen.node, is_first_news=was_open)
        elif tenant.unconfirmed_ms is not None:
            tenant.denied = books.now
        seen = (
            _unedited(seen, tenant.seat) if seen.portions and self._fold_view.level >= 2 else seen
        )
        seat, nominated = (None, False) if finished else _place(tenant, seen)
        if tenant.unbacked or seen.unverified:
            self._note_backing(tenant)
        # Most sightings are of our own bind coming back, and of the pod starting.
        if (
            seat is not tenant.seat
            or finished
            or tenant.finished
            or seen.terminating != tenant.terminating
            or seen.needs != tenant.needs
        ):
            self._change(tenant, seen, seat, nominated)
        if seat and seen.needs.gpus and seen.needs.gpus.placeholder:
            for other in [each for each in books.host(seat.node).tenants.values() if each.unbacked]:
                self._note_backing(other)

    def _note_backing(self, tenant: PodAccount) -> None:
        """Which reservation backs a fraction is the fold's finding, like the pod's job."""
        booking = self._fold_view.booking(tenant.key)
        unbacked = not (booking and booking.seat.cards)
        if unbacked != tenant.unbacked:
            self._books.count(tenant, -1)
            tenant.unbacked = unbacked
            self._books.count(tenant, +1)

    def _change(self, tenant: PodAccount, seen: Pod, seat: Seat | None, nominated: bool) -> None:
        books, old = self._books, tenant.seat
        stays = old and seat and old.node == seat.node and not tenant.nominated
        before = tenant.footprint.takes if stays and tenant.footprint else {}
        books.count(tenant, -1)
        tenant.needs, tenant.phase, tenant.terminating = seen.needs, seen.phase, seen.terminating
        tenant.seat, tenant.nominated = seat, nominated
        books.count(tenant, +1)
        if seat is None or nominated or (host := books.host(seat.node)).node is None:
            return
        if seat.portions and seat is not old:
            books.forget_cards(host, seat.cards)
        assert tenant.footprint is not None
        grown = {m: n for m, n in tenant.footprint.takes.items() if n > before.get(m, 0)}
        if grown:
            host.intruded_at = books.now.offset
        self._check_room(host, grown, tenant.key, "no decision gave it that")

    def _end_bind(self, outcome: events.BindSucceeded | events.BindFailed) -> None:
        tenant = self._books.tenants.get(outcome.pod)
        if tenant and self._answers(tenant.bind, outcome.command):
            tenant.bind = None
            if isinstance(outcome, events.BindFailed):
                self._books.seat(tenant, None)
            else:
                tenant.unconfirmed_ms = self._books.now.time_ms
                self._late_binds.judge(tenant, outcome.node, is_first_news=True)

    def _end_eviction(self, outcome: events.EvictionSucceeded | events.EvictionFailed) -> None:
        tenant = self._books.tenants.get(outcome.pod)
        if tenant and self._answers(tenant.eviction, outcome.command):
            tenant.eviction = None
            if isinstance(outcome, events.EvictionFailed):
                self._books.mark_evicted(tenant, False)

    def _answers(self, opened: OpenCommand | None, command: CommandId) -> bool:
        """Outcomes repeat and come late, and only that of the open command counts."""
        if opened is None or opened.command.id != command:
            return False
        if finding := late_outcome(opened, self._books.now):
            self._report.notices.add(finding)
        return True

    def _end_moves(self) -> None:
        """Which new pod takes over a move's room is the fold's choice, like the pod's job."""
        books, fold_view = self._books, self._fold_view
        for move in [
            move for key, move in books.moves.items() if not fold_view.keeps_room_for(key)
        ]:
            books.remove(move)
        for tenant in self._arrivals:
            booking = fold_view.booking(tenant.key)
            if booking and booking.nominated and books.find(booking.pod, booking.uid) is tenant:
                books.seat(tenant, booking.seat, nominated=True)


def _unedited(seen: Pod, seat: Seat | None) -> Pod:
    """The card ids that a bound pod's annotations first named stand, unlike a decision's."""
    first = [each.card_id for each in seat.portions or ()] if type(seat) is Seat else []
    if first and all(first) and any(each.card_id not in first for each in seen.portions or ()):
        return seen.model_copy(update={"portions": None})
    return seen


def _place(tenant: PodAccount, seen: Pod) -> tuple[Seat | None, bool]:
    """Its seat after this sighting, and whether that is only held."""
    seat = tenant.seat
    if seen.node is None:
        if tenant.nominated and (seen.terminating or seen.needs != tenant.needs):
            return None, False
        # A stale "pending" never undoes a reservation.
        return seat, tenant.nominated
    stays = seat and seat.node == seen.node and not tenant.nominated
    same = seat and seen.portions in (None, seat.portions) and seen.needs.gpus == tenant.needs.gpus
    if stays and same:
        return seat, False
    # Its annotations win: init containers end, and some agents choose the cards themselves.
    named = (each.card for each in seen.portions or () if not each.card_id)
    cards = tuple(index for index in named if index is not None)
    return Seat(node=seen.node, cards=cards, portions=seen.portions), False
