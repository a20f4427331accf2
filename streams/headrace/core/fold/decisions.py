"""Folding a decision that the chain has accepted: recheck, reserve, and derive its commands."""

from collections.abc import Iterator
from itertools import count, pairwise

from headrace.core.fold import learning, partitions, replacements
from headrace.core.fold.recheck import still_holds, subject
from headrace.core.ledger.devices.bound_pods import delivery
from headrace.core.ledger.devices.selection import devices_at
from headrace.core.ledger.pods import PodState, Report
from headrace.core.messages import eviction_wording, same_cause, wording
from headrace.core.state import ClusterState
from headrace_schemas.commands import BindPod, Command, CommandId, EvictPod, ReportPending
from headrace_schemas.decisions import Bind, Deferral, Evict, Group, Hold
from headrace_schemas.records import Decision

BIND_LIFETIME_MS = 5 * 60_000
# Log time can be a minute behind the clock. Later than this, the reason may no longer hold.
EVICTION_LIFETIME_MS = 2 * 60_000


def apply_decision(
    state: ClusterState, decision: Decision
) -> tuple[tuple[Command, ...], tuple[int, ...]]:
    """Return the commands to send, and the positions of the groups that were refused."""
    ids = (
        CommandId(log=state.chain.log_id, pool=state.pool, seq=decision.seq, index=index)
        for index in count()
    )
    commands: list[Command] = []
    refused: list[int] = []
    refused_jobs: set[str] = set()
    for start, groups in _joined(decision.groups):
        jobs, steps = {group.job for group in groups}, [s for g in groups for s in g.steps]
        if jobs.isdisjoint(refused_jobs) and still_holds(state, steps, decision.basis_offset):
            for group in groups:
                commands += _carry_out(state, group, ids)
        else:
            refused += range(start, start + len(groups))
            # Its pods above the minimum would otherwise start without the minimum.
            refused_jobs |= jobs - {""}
    for deferral in decision.deferrals:
        commands += _defer(state, deferral, decision.basis_offset, ids)
    state.wake_ms, state.pause = decision.wake_ms, decision.pause
    if decision.groups:
        state.changed_at = state.chain.offset
    state.revision += 1
    return tuple(commands), tuple(refused)


def _joined(groups: tuple[Group, ...]) -> Iterator[tuple[int, tuple[Group, ...]]]:
    """The runs of groups that are accepted as one, each with the position of its first."""
    starts = [i for i, group in enumerate(groups) if not (i and group.joins_previous)]
    return ((start, groups[start:end]) for start, end in pairwise([*starts, len(groups)]))


def _carry_out(state: ClusterState, group: Group, ids: Iterator[CommandId]) -> Iterator[Command]:
    for step in group.steps:
        if step.step == "partition":
            yield partitions.begin(state, step, next(ids))
            continue
        pod = subject(state, step)
        if pod is None:
            continue
        match step.step:
            case "release":
                _release(state, pod)
            case "evict":
                yield _evict(state, pod, step, group, next(ids))
            case "hold":
                node = state.nodes[step.node]
                with state.editing(pod):
                    state.allocations.book(
                        pod, node, devices_at(node, pod.shape, step), nominated=True
                    )
                    pod.is_preemptor = group.action != "allocate" and _job_id(pod) == group.job
                    _note_backfill(pod, step)
                if pod.is_preemptor:
                    state.eviction_loops.note_win(pod)
            case "bind":
                yield _reserve(state, pod, step, next(ids))


def _release(state: ClusterState, pod: PodState) -> None:
    if pod.replaces:
        state.remove_pod(pod)
    elif pod.nominated:
        with state.editing(pod):
            state.allocations.release(pod)
            pod.is_preemptor = False


def _reserve(state: ClusterState, pod: PodState, bind: Bind, command_id: CommandId) -> BindPod:
    node = state.nodes[bind.node]
    with state.editing(pod):
        state.allocations.book(pod, node, devices_at(node, pod.shape, bind), bind.volumes or ())
        dialect, portions = delivery(node, pod)
        _note_backfill(pod, bind)
        if (
            pod.job
            and pod.job.started_ms is None
            and pod.job.placed_count == pod.job.nominated_count
        ):
            pod.job.started_ms = state.now_ms
        pod.command = BindPod(
            id=command_id,
            pod=pod.key,
            uid=pod.uid,
            resource_version=pod.resource_version,
            node=bind.node,
            node_uid=node.object.uid if node.object and state.chain.format >= 2 else None,
            offset=state.chain.offset if state.chain.format >= 2 else None,
            cards=bind.cards,
            dialect=dialect,
            portions=portions,
            volumes=bind.volumes,
            expires_ms=state.now_ms + BIND_LIFETIME_MS,
        )
    learning.note(state, pod, arrived=False)
    return pod.command


def _evict(
    state: ClusterState, pod: PodState, step: Evict, group: Group, command_id: CommandId
) -> EvictPod:
    job = state.job_index.jobs.get(group.job)
    state.eviction_loops.note_loss(pod, state.now_ms)
    # First, so that a job whose only pod is moved never looks as if it had stopped.
    if step.move_to:
        replacements.appoint(state, pod, step.move_to)
    with state.editing(pod):
        state.allocations.set_evicted(pod, True)
        pod.evicted_at = state.chain.offset
        pod.eviction = EvictPod(
            id=command_id,
            pod=pod.key,
            uid=pod.uid,
            action="evict_stale" if step.rule == "stale_gang" else group.action,
            message=eviction_wording(group.action, job.spec if job else None, step),
            job=group.job if state.chain.format >= 2 else None,
            expires_ms=state.now_ms + EVICTION_LIFETIME_MS,
        )
    return pod.eviction


def _note_backfill(pod: PodState, step: Bind | Hold) -> None:
    if pod.job and step.backfill_for:
        pod.job.backfill_for = step.backfill_for


def _job_id(pod: PodState) -> str | None:
    return pod.job.spec.id if pod.job else None


def _defer(
    state: ClusterState, deferral: Deferral, basis_offset: int, ids: Iterator[CommandId]
) -> Iterator[ReportPending]:
    verdict = deferral.verdict
    message = wording(verdict)
    stage = "waiting" if verdict.reason == "WaitingForRoom" else "pending"
    for key in deferral.pods:
        pod = state.pods.get(key)
        if pod is None or pod.stage != stage or pod.described_at > basis_offset:
            continue
        command = ReportPending(
            id=next(ids),
            pod=key,
            uid=pod.uid,
            reason=verdict.reason,
            message=message,
            marks_unschedulable=pod.job is None or pod.job.spec.marks_unschedulable,
        )
        pod.report = Report(verdict, command, state.now_ms, _refreshes(pod, deferral))
        state.touch(pod)
        yield command


def _refreshes(pod: PodState, deferral: Deferral) -> int:
    if pod.report and same_cause(pod.report.verdict, deferral.verdict):
        return pod.report.refreshes + 1
    return 0
