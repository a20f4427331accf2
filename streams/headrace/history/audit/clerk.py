"""Keeping the books, one record at a time."""

from headrace.history.audit.accounts import Host, Moment, Tenant
from headrace.history.audit.books import Books
from headrace.history.audit.findings import Report
from headrace.history.audit.sightings import Sightings
from headrace.history.audit.steps import Steps
from headrace.history.audit.witness import Folded, Witness
from headrace_schemas.records import Claimed, Decision, EventBatch


class Clerk:
    def __init__(self, books: Books, witness: Witness, report: Report) -> None:
        """The books open with whatever the witness has heard already, and take that on trust."""
        self._books = books
        self._sightings = Sightings(books, witness, report)
        self._steps = Steps(books, witness, report)
        books.now = Moment(witness.next_offset - 1, witness.now_ms)
        self._copy_from(witness)

    def enter(self, offset: int, folded: Folded) -> None:
        books, record = self._books, folded.record
        if folded.rejection:
            return
        time_ms = books.now.time_ms
        # One clock moves log time: the informer's.
        if isinstance(record, EventBatch) and record.epoch is not None:
            time_ms = max(time_ms, record.time_ms)
        books.now = Moment(offset, time_ms)
        if isinstance(record, EventBatch):
            self._sightings.enter(record)
        elif isinstance(record, Decision):
            self._steps.enter(record, folded)
        elif isinstance(record, Claimed) and record.role == "informer":
            self._sightings.listed.clear()

    def _copy_from(self, witness: Witness) -> None:
        books = self._books
        for item in witness.objects():
            self._sightings.upsert(item)
        books.policy, books.policy_ms = witness.policy, witness.now_ms
        for pod, key, node in witness.moves():
            left = books.host(node) if node else Host("")
            books.moves[key] = Tenant(key, pod.uid, pod.needs, moves_from=left)
        books.regroup(witness.regrouped())
        for booking in witness.bookings():
            if tenant := books.find(booking.pod, booking.uid):
                gpus, seat = tenant.needs.gpus, booking.seat
                tenant.unbacked = bool(gpus and not (gpus.dialect or seat.cards or seat.portions))
                books.seat(tenant, booking.seat, held=booking.held)
                books.mark_evicted(tenant, booking.evicted)
        self._steps.open(witness.open_commands())
        self._sightings.listed.update(witness.lists_under_way())
