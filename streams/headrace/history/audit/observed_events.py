"""Entering in the accounts what the informer and the binder have seen."""

from dataclasses import replace

from headrace.history.audit.accounts import Accounts, NodeAccount, OpenCommand, PodAccount
from headrace.history.audit.claim_holders import ClaimHolders
from headrace.history.audit.findings import Report
from headrace.history.audit.fold_view import FoldView
from headrace.history.audit.invariants import late_outcome, overcommits, shows
from headrace.history.audit.pod_usage import Resource, capacity
from headrace_schemas import events
from headrace_schemas.commands import CommandId
from headrace_schemas.decisions import Seat
from headrace_schemas.dra import ResourceClaim, ResourceSlice
from headrace_schemas.groups import DisruptionBudget
from headrace_schemas.objects import AnyObject, Namespace, Node, Pod
from headrace_schemas.queues import Queue, QueuePolicy
from headrace_schemas.records import EventBatch
from headrace_schemas.reservations import NextJob, Reservation

# The binder looks at the log just before it writes, and a watch that lags by 5 s counts as lost.
IN_FLIGHT_MS = 10_000

_WATCH_BREAKS = events.SyncStarted, events.SyncFinished, events.WatchLost, events.WatchResumed


class ObservedEvents:
    def __init__(self, accounts: Accounts, view: FoldView, report: Report) -> None:
        self._accounts, self._view, self._report = accounts, view, report
        self.listed: dict[str, set[str]] = {}
        """The keys seen so far by each list that is under way."""
        self._arrivals: list[PodAccount] = []
        self._late_binds = LateBinds(accounts, report)
        self.claims = ClaimHolders(accounts, view, report)

    def enter(self, batch: EventBatch) -> None:
        if batch.seq is not None and "Pod" in self.listed:
            self._enter_undone_binds(batch)
        for event in batch.events:
            if isinstance(event, events.ObjectUpserted):
                self.upsert(event.object)
            elif isinstance(event, events.ObjectDeleted):
                if event.kind != "Pod":
                    self._accounts.objects_changed_at = self._accounts.now.offset
                # A late deletion must not take the object's namesake with it.
                found = self._accounts.collection(event.kind).get(event.key)
                if found and found.uid == event.uid:
                    self._accounts.drop(event.kind, event.key)
            elif not isinstance(event, events.Ticked):
                self._late_binds.note(event)
                self._enter_other(event)
        self._accounts.regroup(self._view.regrouped())
        if self._accounts.moves:
            self._end_moves()
        self._arrivals.clear()
        self.claims.settle()

    def upsert(self, item: AnyObject) -> None:
        if self.listed and item.collection in self.listed:
            self.listed[item.collection].add(item.key)
        if isinstance(item, Pod):
            self._see_pod(item)
        elif isinstance(item, ResourceClaim):
            self.claims.see_claim(item)
        else:
            self._see_other(item)

    def _see_other(self, item: AnyObject) -> None:
        accounts = self._accounts
        accounts.objects_changed_at = accounts.now.offset
        if isinstance(item, ResourceSlice):
            self.claims.see_slice(item)
        elif isinstance(item, Node):
            self._see_node(item)
        elif isinstance(item, Queue):
            accounts.queues.declare(accounts.now.offset, item.name, item)
        elif isinstance(item, QueuePolicy):
            accounts.queues.policies.declared[item.name] = item
            accounts.queues.tightened_at = accounts.now.offset
        elif isinstance(item, Namespace):
            accounts.queues.policies.namespaces[item.name] = item
        elif isinstance(item, DisruptionBudget):
            accounts.budgets[item.key] = item
        elif isinstance(item, Reservation):
            accounts.reservations.declared[item.name] = item
        elif isinstance(item, NextJob):
            for notice in accounts.reservations.see_next_job(accounts.now.offset, item):
                self._report.notices.add(notice)

    def _enter_undone_binds(self, batch: EventBatch) -> None:
        """By a restore of etcd. The list must show it, and the fold must find the list younger."""
        accounts, view = self._accounts, self._view
        for event in batch.events:
            match event:
                case events.ObjectUpserted(object=Pod(node=None) as seen):
                    pod = accounts.find(seen.key, seen.uid)
                    is_bound = pod and pod.placement and not (pod.nominated or pod.bind)
                    if pod and is_bound and not view.assignment(pod.key):
                        pod.unconfirmed_ms = pod.denied = None
                        accounts.place(pod, None)

    def _revive_victims(self) -> None:
        """As a list of pods ends: those that it showed alive, if the fold finds it younger."""
        for pod in self._accounts.pods.values():
            if pod.evicted and not (pod.eviction or pod.terminating):
                assignment = self._view.assignment(pod.key)
                self._accounts.mark_evicted(pod, bool(assignment and assignment.evicted))

    def _enter_other(self, event: events.Event) -> None:
        accounts = self._accounts
        match event:
            case events.BindSucceeded() | events.BindFailed():
                self._end_bind(event)
            case events.EvictionSucceeded() | events.EvictionFailed():
                self._end_eviction(event)
            case events.PartitionSucceeded() | events.PartitionFailed():
                node = accounts.nodes.get(event.node)
                if node and self._answers(node.partition, event.command):
                    node.partition, node.cleared_ms = None, accounts.now.time_ms
            case events.PolicyChanged():
                accounts.policy, accounts.policy_ms = event.policy, accounts.now.time_ms
            case events.SyncStarted():
                self.listed[event.kind] = set()
            case events.ObjectsConfirmed() if event.kind in self.listed:
                self.listed[event.kind].update(event.keys)
            case events.SyncFinished() if event.kind in self.listed:
                self._finish_list(event.kind)

    def _finish_list(self, kind: str) -> None:
        accounts = self._accounts
        accounts.objects_changed_at = accounts.now.offset
        if kind == "Pod":
            self._revive_victims()
        for key in accounts.collection(kind).keys() - self.listed.pop(kind):
            accounts.drop(kind, key)

    def _see_node(self, seen: Node) -> None:
        accounts = self._accounts
        before = accounts.node(seen.name).object
        accounts.describe(seen.name, seen)
        node = accounts.node(seen.name)
        if node.partition and shows(seen, node.partition.command):
            node.partition, node.cleared_ms = None, accounts.now.time_ms
        shrunk = {
            resource: used
            for resource, used in node.used.items()
            if used and (before is None or capacity(before, resource) != capacity(seen, resource))
        }
        self._check_room(node, shrunk, None, "the node came or changed after its pods")

    def _check_room(
        self, node: NodeAccount, resources: dict[Resource, int], pod: str | None, excuse: str
    ) -> None:
        # From level 2 an open bind is withdrawn, so it is judged only if it lands.
        if self._view.level >= 2:
            node = self._late_binds.overtake(node, resources)
        found = overcommits(self._accounts.now.offset, node, resources, pod)
        self._report.add(*found, excuse=excuse)

    def _see_pod(self, seen: Pod) -> None:
        accounts, key = self._accounts, seen.key
        pod = accounts.pods.get(key)
        if pod and pod.uid != seen.uid:
            accounts.remove(pod)
            pod = None
        if pod is None:
            owner = seen.membership.owner if seen.membership else None
            owner_uid = owner.uid if owner else None
            leader = bool(seen.membership and seen.membership.leader)
            pod = accounts.pods[key] = PodAccount(
                key, seen.uid, seen.needs, owner_uid, seen.priority, leader
            )
            pod.is_daemon = bool(owner and owner.collection == "DaemonSet.apps")
            pod.yields_to = seen.yields_to
            self._arrivals.append(pod)
            for each in seen.needs.slices or ():
                accounts.slice_mib[each.resource] = each.memory_mib or 0
        self.claims.see_names(pod, seen)
        finished = seen.phase in ("Succeeded", "Failed")
        if seen.node or finished:
            was_open = pod.bind is not None
            pod.bind = pod.unconfirmed_ms = pod.denied = None
            self._late_binds.judge(pod, seen.node, is_first_news=was_open)
        elif pod.unconfirmed_ms is not None:
            pod.denied = accounts.now
        seen = _unedited(seen, pod.placement) if seen.portions and self._view.level >= 2 else seen
        placement, nominated = (None, False) if finished else _place(pod, seen)
        if pod.unbacked or seen.unverified:
            self._note_backing(pod)
        # Most updates are of our own bind coming back, and of the pod starting.
        if (
            placement is not pod.placement
            or finished
            or pod.finished
            or seen.terminating != pod.terminating
            or seen.needs != pod.needs
        ):
            self._change(pod, seen, placement, nominated)
        self.claims.follow_status(pod)
        if placement and seen.needs.gpus and seen.needs.gpus.placeholder:
            neighbours = accounts.node(placement.node).pods.values()
            for other in [each for each in neighbours if each.unbacked]:
                self._note_backing(other)

    def _note_backing(self, pod: PodAccount) -> None:
        """Which reservation pod backs a fraction is the fold's finding, like the pod's job."""
        assignment = self._view.assignment(pod.key)
        unbacked = not (assignment and assignment.placement.cards)
        if unbacked != pod.unbacked:
            self._accounts.count(pod, -1)
            pod.unbacked = unbacked
            self._accounts.count(pod, +1)

    def _change(self, pod: PodAccount, seen: Pod, placement: Seat | None, nominated: bool) -> None:
        accounts, old = self._accounts, pod.placement
        stays = old and placement and old.node == placement.node and not pod.nominated
        before = pod.usage.amounts if stays and pod.usage else {}
        accounts.count(pod, -1)
        pod.needs, pod.phase, pod.terminating = seen.needs, seen.phase, seen.terminating
        if placement is None or (placement is not old and not stays):
            pod.claims = {}
            pod.extended_claim = pod.extended_claim if placement and seen.extended_claim else None
        pod.placement, pod.nominated = placement, nominated
        accounts.count(pod, +1)
        if placement is None or nominated or (node := accounts.node(placement.node)).object is None:
            return
        if placement.portions and placement is not old:
            accounts.forget_cards(node, placement.cards)
        assert pod.usage is not None
        grown = {m: n for m, n in pod.usage.amounts.items() if n > before.get(m, 0)}
        if grown:
            node.foreign_pod_at = accounts.now.offset
        self._check_room(node, grown, pod.key, "no decision gave it that")

    def _end_bind(self, outcome: events.BindSucceeded | events.BindFailed) -> None:
        pod = self._accounts.pods.get(outcome.pod)
        if pod and self._answers(pod.bind, outcome.command):
            pod.bind = None
            if isinstance(outcome, events.BindFailed):
                self._accounts.place(pod, None)
            else:
                pod.unconfirmed_ms = self._accounts.now.time_ms
                self._late_binds.judge(pod, outcome.node, is_first_news=True)

    def _end_eviction(self, outcome: events.EvictionSucceeded | events.EvictionFailed) -> None:
        pod = self._accounts.pods.get(outcome.pod)
        if pod and self._answers(pod.eviction, outcome.command):
            pod.eviction = None
            if isinstance(outcome, events.EvictionFailed):
                self._accounts.mark_evicted(pod, False)

    def _answers(self, opened: OpenCommand | None, command: CommandId) -> bool:
        """Outcomes repeat and come late, and only that of the open command counts."""
        if opened is None or opened.command.id != command:
            return False
        if finding := late_outcome(opened, self._accounts.now):
            self._report.notices.add(finding)
        return True

    def _end_moves(self) -> None:
        """Which new pod replaces a moved one is the fold's choice, like the pod's job."""
        accounts, view = self._accounts, self._view
        ended = [move for key, move in accounts.moves.items() if not view.has_replacement(key)]
        for move in ended:
            accounts.remove(move)
        # A pod takes its nomination over only once its claims are there.
        if ended:
            self._arrivals += (
                p for p in accounts.pods.values() if p.claim_keys and not p.placement
            )
        for pod in self._arrivals:
            found = view.assignment(pod.key)
            if found and found.nominated and accounts.find(found.pod, found.uid) is pod:
                self.claims.give(pod, found.placement)
                accounts.place(pod, found.placement, nominated=True)


class LateBinds:
    def __init__(self, accounts: Accounts, report: Report) -> None:
        self._accounts, self._report = accounts, report
        self._unwatched_at = -1
        """The last record around which a pod may have been bound unseen."""

    def note(self, event: events.Event) -> None:
        if isinstance(event, _WATCH_BREAKS) and event.kind == "Pod":
            self._unwatched_at = self._accounts.now.offset

    def overtake(self, node: NodeAccount, resources: dict[Resource, int]) -> NodeAccount:
        """Note the open binds that no longer fit, and return the node as it is without any."""
        if not (overdrawn := dict(node.excesses(resources)).keys()):
            return node
        for pod in node.pods.values():
            if pod.bind and pod.usage and overdrawn & pod.usage.amounts.keys():
                pod.overtaken = self._accounts.now
        return _without_open_binds(node)

    def judge(self, pod: PodAccount, bound_to: str | None, *, is_first_news: bool) -> None:
        """Call when the binder or the informer says that it is bound to this node.

        The binder's outcome does not move log time, so only the informer's news may show how late.
        """
        now, since = self._accounts.now, pod.overtaken
        if not (since and pod.placement and pod.placement.node == bound_to and pod.usage):
            return
        late_ms = now.time_ms - since.time_ms
        is_late = late_ms > IN_FLIGHT_MS and self._unwatched_at < since.offset
        if is_late or pod.unconfirmed_ms is None:
            pod.overtaken = None
        if not (is_late or is_first_news):
            return
        node = _without_open_binds(self._accounts.node(pod.placement.node))
        on_node = overcommits(now.offset, node, pod.usage.amounts, pod.key)
        for found in (*on_node, *self._accounts.claim_overcommits(pod)):
            shown = f"the log had shown no room for it since offset {since.offset}"
            figures = {**found.figures, "overtaken_at": since.offset, "late_ms": late_ms}
            self._report.add(
                replace(found, message=f"{found.message}; {shown}", figures=figures),
                excuse=None if is_late else "its bind may have been under way by then",
            )


def _without_open_binds(node: NodeAccount) -> NodeAccount:
    landed = NodeAccount(node.name, node.object, used=dict(node.used))
    for pod in node.pods.values():
        if pod.bind and pod.usage:
            landed.charge(pod.usage.amounts, -1)
    return landed


def _unedited(seen: Pod, placement: Seat | None) -> Pod:
    """The cards and instances that a bound pod first named stand, unlike a decision's."""
    portions = (placement.portions or ()) if type(placement) is Seat else ()
    first = [(each.card_id, each.instance) for each in portions]
    moved = any((each.card_id, each.instance) not in first for each in seen.portions or ())
    if moved and first and all(card_id for card_id, _ in first):
        return seen.model_copy(update={"portions": None})
    return seen


def _place(pod: PodAccount, seen: Pod) -> tuple[Seat | None, bool]:
    """Its placement after this update, and whether that is only a nomination."""
    placement = pod.placement
    if seen.node is None:
        if pod.nominated and (seen.terminating or seen.needs != pod.needs):
            return None, False
        # A stale "pending" never undoes a bind.
        return placement, pod.nominated
    if placement and placement.node == seen.node and not pod.nominated:
        same_shares = seen.portions in (None, placement.portions)
        if same_shares and seen.needs.gpus == pod.needs.gpus:
            return placement, False
    # Its annotations win: init containers end, and some agents choose the cards themselves.
    named = (each.card for each in seen.portions or () if not each.card_id)
    cards = tuple(index for index in named if index is not None)
    return Seat(node=seen.node, cards=cards, portions=seen.portions), False
