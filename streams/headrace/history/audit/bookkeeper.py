"""Keeping the books, one record at a time."""

from headrace.history.audit.books import Books, Moment, NodeAccount, PodAccount
from headrace.history.audit.findings import Report
from headrace.history.audit.fold_view import Folded, FoldView
from headrace.history.audit.observed_events import ObservedEvents
from headrace.history.audit.steps import Steps
from headrace_schemas.events import ObjectUpserted, SyncFinished
from headrace_schemas.objects import Pod
from headrace_schemas.records import Claimed, Decision, EventBatch


class Bookkeeper:
    def __init__(self, books: Books, fold_view: FoldView, report: Report) -> None:
        """The books open with whatever the witness has heard already, and take that on trust."""
        self._books, self._fold_view = books, fold_view
        self._sightings = ObservedEvents(books, fold_view, report)
        self._steps = Steps(books, fold_view, report)
        books.now = Moment(fold_view.next_offset - 1, fold_view.steady_ms)
        self._copy_from(fold_view)

    def enter(self, offset: int, folded: Folded) -> None:
        books, record = self._books, folded.record
        if folded.rejection:
            return
        # The books measure only durations, and a clock that is set must not change those.
        books.now = Moment(offset, self._fold_view.steady_ms)
        if isinstance(record, EventBatch):
            if record.seq is not None and "Pod" in self._sightings.listed:
                self._enter_what_was_undone(record)
            self._sightings.enter(record)
        elif isinstance(record, Decision):
            self._steps.enter(record, folded)
        elif isinstance(record, Claimed) and record.role == "informer":
            self._sightings.listed.clear()

    def _enter_what_was_undone(self, batch: EventBatch) -> None:
        """By a restore of etcd. The list must show it, and the fold must find the list younger."""
        books, fold_view = self._books, self._fold_view
        for event in batch.events:
            match event:
                case ObjectUpserted(object=Pod(node=None) as seen):
                    pod = books.find(seen.key, seen.uid)
                    is_bound = pod and pod.seat and not (pod.nominated or pod.bind)
                    if pod and is_bound and not fold_view.booking(pod.key):
                        pod.unconfirmed_ms = pod.denied = None
                        books.seat(pod, None)
                case SyncFinished(kind="Pod"):
                    for pod in books.tenants.values():
                        if pod.evicted and not (pod.eviction or pod.terminating):
                            booking = fold_view.booking(pod.key)
                            books.mark_evicted(pod, bool(booking and booking.evicted))

    def _copy_from(self, fold_view: FoldView) -> None:
        books = self._books
        for item in fold_view.objects():
            self._sightings.upsert(item)
        books.policy, books.policy_ms = fold_view.policy, fold_view.steady_ms
        for pod, key, node in fold_view.moves():
            left = books.host(node) if node else NodeAccount("")
            books.moves[key] = PodAccount(key, pod.uid, pod.needs, moves_from=left)
        books.regroup(fold_view.regrouped())
        for booking in fold_view.bookings():
            if tenant := books.find(booking.pod, booking.uid):
                gpus, seat = tenant.needs.gpus, booking.seat
                tenant.unbacked = bool(gpus and not (gpus.dialect or seat.cards or seat.portions))
                books.seat(tenant, booking.seat, nominated=booking.nominated)
                books.mark_evicted(tenant, booking.evicted)
        self._steps.open(fold_view.open_commands())
        self._sightings.listed.update(fold_view.lists_under_way())
