"""Folding a decision that the chain has accepted: recheck, reserve, and derive its commands."""

from collections.abc import Iterator
from itertools import count

from headrace.core.fold.recheck import still_holds
from headrace.core.pods import PodState, Report
from headrace.core.state import ClusterState
from headrace.core.verdicts import same_cause, wording
from headrace_schemas.commands import BindPod, Command, CommandId, ReportPending
from headrace_schemas.decisions import Bind, Deferral
from headrace_schemas.records import Decision

BIND_LIFETIME_MS = 5 * 60_000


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
    for position, group in enumerate(decision.groups):
        if still_holds(state, group, decision.basis_offset):
            commands += [_reserve(state, bind, next(ids)) for bind in group.steps]
        else:
            refused.append(position)
    for deferral in decision.deferrals:
        commands += _defer(state, deferral, decision.basis_offset, ids)
    state.wake_ms = decision.wake_ms
    state.revision += 1
    return tuple(commands), tuple(refused)


def _reserve(state: ClusterState, bind: Bind, command_id: CommandId) -> BindPod:
    pod = state.pods[bind.pod]
    with state.editing(pod):
        state.ledger.book(pod, state.ledger.nodes[bind.node], bind.cards, bind.volumes or ())
        pod.command = BindPod(
            id=command_id,
            pod=pod.key,
            uid=pod.uid,
            resource_version=pod.resource_version,
            node=bind.node,
            cards=bind.cards,
            volumes=bind.volumes,
            expires_ms=state.now_ms + BIND_LIFETIME_MS,
        )
    return pod.command


def _defer(
    state: ClusterState, deferral: Deferral, basis_offset: int, ids: Iterator[CommandId]
) -> Iterator[ReportPending]:
    verdict = deferral.verdict
    message = wording(verdict)
    for key in deferral.pods:
        pod = state.pods.get(key)
        if pod is None or pod.stage != "pending" or pod.described_at > basis_offset:
            continue
        command = ReportPending(
            id=next(ids), pod=key, uid=pod.uid, reason=verdict.reason, message=message
        )
        with state.editing(pod):
            pod.report = Report(verdict, command, state.now_ms, _refreshes(pod, deferral))
        yield command


def _refreshes(pod: PodState, deferral: Deferral) -> int:
    if pod.report and same_cause(pod.report.verdict, deferral.verdict):
        return pod.report.refreshes + 1
    return 0
