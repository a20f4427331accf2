"""What `audit --list` gives for a period: its decisions, and GPU-hours by queue."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple, get_args

from headrace.clock import timestamp, to_ms
from headrace.errors import HeadraceError
from headrace.history.audit.accounting import Accountant
from headrace.history.audit.accounts import Accounts, PodAccount, ancestry
from headrace.history.audit.findings import Report
from headrace.history.audit.fold_view import (
    Folded,
    FoldView,
    Moment,
    OnProgress,
    reached_by,
    view_at,
)
from headrace.kube.objects.validation import quote
from headrace.log.interface import Log, TrimmedError
from headrace_schemas.decisions import Action, Evict, Group, Partition, Release, Seat, Step
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.queues import Queue
from headrace_schemas.records import Decision

HOUR_MS = 3_600_000
# An informer writes each minute, so a longer leap is an outage, or a clock that jumped.
LEAP_MS = 2 * 60_000


@dataclass(frozen=True, slots=True)
class Period:
    """Both ends are included."""

    since: Moment = None
    until: Moment = None

    @property
    def before(self) -> Moment:
        """The last moment before it."""
        if isinstance(self.since, datetime):
            return self.since - timedelta(milliseconds=1) if to_ms(self.since) > 0 else -1
        return None if self.since is None else self.since - 1

    @property
    def since_ms(self) -> int | None:
        return to_ms(self.since) if isinstance(self.since, datetime) else None

    @property
    def until_ms(self) -> int | None:
        return to_ms(self.until) if isinstance(self.until, datetime) else None


@dataclass(frozen=True, slots=True)
class Selection:
    """An empty set lets everything through. A queue stands for those below it too.

    In a node's name, `*` matches anything.
    """

    queues: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()
    nodes: frozenset[str] = frozenset()
    actions: frozenset[str] = frozenset()

    def has_queue(self, declared: dict[str, Queue], name: str | None) -> bool:
        return not self.queues or not self.queues.isdisjoint(ancestry(declared, name))

    def has_place(self, pod: str | None, *nodes: str | None) -> bool:
        return (not self.namespaces or (pod or "").partition("/")[0] in self.namespaces) and (
            not self.nodes
            or any(fnmatchcase(n, p) for n in filter(None, nodes) for p in self.nodes)
        )


def check_actions(actions: frozenset[str]) -> None:
    known = sorted({*get_args(Action), "bind", "hold", "evict"})
    if unknown := sorted(actions.difference(known)):
        raise HeadraceError(
            f"there is no action {quote(unknown[0])}", f"Give one of {', '.join(known)}."
        )


class StepRow(NamedTuple):
    offset: int
    time: str
    seq: int
    action: str
    step: str
    pod: str | None
    queue: str | None
    node: str | None
    cards: tuple[int, ...]
    moves_to: str | None
    job: str
    """The job that the step's group is for. For an eviction, the one that gains by it."""
    accepted: bool


class QueueHours(NamedTuple):
    queue: str
    parent: str | None
    gpu_hours: float
    """Of the pods that name this very queue, so the rows add up to the total."""


@dataclass(frozen=True, slots=True)
class GpuHours:
    since_ms: int | None
    until_ms: int | None
    """Both are None if the log has no time in the period."""
    queues: list[QueueHours]


async def list_decisions(
    log: Log, period: Period, selection: Selection, on_progress: OnProgress
) -> AsyncGenerator[StepRow]:
    """Fenced and resent decisions are left out, since they changed nothing."""
    view = await view_at(log, period.before, on_progress)
    async for _, folded in _read_period(log, view, period, on_progress):
        view.forget_regrouped()
        decision = folded.record
        if not isinstance(decision, Decision) or folded.rejection:
            continue
        for position, group in enumerate(decision.groups):
            for step in group.steps:
                row = _row(view, decision, group, step, position not in folded.refused_groups)
                if _is_selected(view, row, selection):
                    yield row


async def gpu_hours(
    log: Log, period: Period, selection: Selection, on_progress: OnProgress
) -> GpuHours:
    view = await view_at(log, period.since, on_progress)
    since_ms = (period.since_ms or view.now_ms) if view.has_time else None
    now_ms, stepped_ms = view.now_ms, view.now_ms - view.steady_ms
    # The meter goes by steady time, which no step of the clock moves.
    start_ms = since_ms and since_ms - stepped_ms
    meter = _Meter(selection, start_ms)
    accountant = Accountant(meter.accounts, view, Report())
    async for offset, folded in _read_period(log, view, period, on_progress):
        meter.note_time(now_ms, view.now_ms, view.steady_ms - meter.accounts.now.time_ms)
        now_ms, stepped_ms = view.now_ms, view.now_ms - view.steady_ms
        accountant.enter(offset, folded)
        if since_ms is None and view.has_time:
            since_ms, start_ms = view.now_ms, view.steady_ms
    until_ms = view.now_ms if period.until_ms is None else min(view.now_ms, period.until_ms)
    end_ms = min(until_ms - stepped_ms, view.steady_ms)
    if since_ms is None or start_ms is None or start_ms > end_ms:
        return GpuHours(None, None, [])
    if since_ms > until_ms:
        since_ms = until_ms - (end_ms - start_ms)
    return GpuHours(since_ms, until_ms, meter.read(end_ms))


async def _read_period(
    log: Log, view: FoldView, period: Period, on_progress: OnProgress
) -> AsyncGenerator[tuple[int, Folded]]:
    """Yield each record's offset once the view has applied it, up to the period's end."""
    end, until_ms = await log.history.end(), period.until_ms
    if isinstance(period.until, int):
        end = min(end, period.until + 1)
    if period.since is None and (end < view.next_offset or _is_past(until_ms, view)):
        raise TrimmedError(view.next_offset)
    reached = -1 if until_ms is None else await reached_by(log, until_ms)
    async with aclosing(view.read(log, end, on_progress)) as records:
        async for entry, folded in records:
            if entry.offset > reached and _is_past(until_ms, view):
                return
            yield entry.offset, folded


def _is_past(until_ms: int | None, view: FoldView) -> bool:
    return until_ms is not None and view.has_time and view.now_ms > until_ms


def _row(view: FoldView, decision: Decision, group: Group, step: Step, accepted: bool) -> StepRow:
    head = view.chain.offset, timestamp(view.now_ms), decision.seq
    row = StepRow(*head, group.action, step.step, None, None, None, (), None, group.job, accepted)
    if isinstance(step, Partition):
        return row._replace(node=step.node)
    # A moved pod's replacement goes by the pod's key, `#` and its UID.
    pod = step.pod.removesuffix(f"#{step.uid}")
    charge = None if isinstance(step, Release) else decision.charge_of(step)
    row = row._replace(pod=pod, queue=charge.queue if charge else view.queue_of(pod))
    if isinstance(step, Seat):
        return row._replace(node=step.node, cards=step.cards)
    if isinstance(step, Evict):
        if (assignment := view.assignment(pod)) and assignment.uid == step.uid:
            row = row._replace(node=assignment.placement.node, cards=assignment.placement.cards)
        row = row._replace(action=group.action_for(step))
        return row._replace(moves_to=step.move_to.node if step.move_to else None)
    return row


def _is_selected(view: FoldView, row: StepRow, selection: Selection) -> bool:
    return (
        (not selection.actions or not selection.actions.isdisjoint((row.action, row.step)))
        and selection.has_place(row.pod, row.node, row.moves_to)
        and selection.has_queue(view.queues, row.queue)
    )


class _Leap(NamedTuple):
    from_ms: int
    to_ms: int
    milli: Counter[str]


class _Meter:
    """A charge that begins counts until the end, and one that stops counts against that."""

    def __init__(self, selection: Selection, since_ms: int | None) -> None:
        self._selection, self._since_ms = selection, since_ms or 0
        self.accounts = Accounts(self._note)
        self._milli = Counter[str]()
        self._milli_ms = Counter[str]()
        self._leaps: list[_Leap] = []

    def note_time(self, from_ms: int, to_ms: int, passed_ms: int) -> None:
        """If log time is set back into a leap, then that much of the leap never passed."""
        if passed_ms > LEAP_MS:
            self._leaps.append(_Leap(from_ms, from_ms + passed_ms, self._milli.copy()))
        while to_ms < from_ms and self._leaps and to_ms < self._leaps[-1].to_ms:
            leap = self._leaps.pop()
            if leap.from_ms <= to_ms:
                for name, milli in leap.milli.items():
                    self._milli_ms[name] -= milli * min(from_ms - to_ms, leap.to_ms - leap.from_ms)

    def _note(self, pod: PodAccount, sign: int) -> None:
        bill, placement = pod.bill, pod.placement
        if bill and placement and self._selection.has_place(pod.key, placement.node):
            milli = sign * bill.gpu_milli
            self._milli[bill.queue] += milli
            self._milli_ms[bill.queue] -= milli * max(self.accounts.now.time_ms, self._since_ms)

    def read(self, until_ms: int) -> list[QueueHours]:
        declared, rows = self.accounts.queues.declared, []
        for name in sorted(self._milli.keys() | declared.keys()):
            if self._selection.has_queue(declared, name):
                milli_ms = self._milli_ms[name] + self._milli[name] * max(until_ms, self._since_ms)
                hours = round(milli_ms / (WHOLE_CARD_MILLI * HOUR_MS), 6)
                rows.append(
                    QueueHours(name, declared[name].parent if name in declared else None, hours)
                )
        return rows
