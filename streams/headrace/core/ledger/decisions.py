"""Folding a decision: the recheck, the bookings, its commands, and at last their outcomes.

Events may land between a decision's basis and the decision, so each group is rechecked. That leaves
rules such as affinity alone: they held at the basis, for this very pod and node.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count, pairwise

from headrace.core.ledger import claim_events, repartitions
from headrace.core.ledger.device_model import DeviceAllocation
from headrace.core.ledger.devices.selection import delivery, devices_at
from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState, next_backoff
from headrace_schemas.commands import BindPod, Command, CommandId, EvictPod
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Release, Seat, Step
from headrace_schemas.events import BindFailed, BindSucceeded, EvictionFailed, EvictionSucceeded
from headrace_schemas.records import Decision

BIND_LIFETIME_MS = 5 * 60_000
# Log time can be a minute behind the clock. Later than this, the reason may no longer hold.
EVICTION_LIFETIME_MS = 2 * 60_000
# A decision's commands get one more lifetime for every so many, since the last wait for the first.
COMMANDS_PER_LIFETIME = 2_048
# In a larger group, a victim that has ended meanwhile is left out. Among thousands one always has.
MAX_STRICT_STEPS = 256
FIRST_BIND_RETRY_MS = 1_000
FIRST_EVICTION_RETRY_MS = 10_000

Outcome = BindSucceeded | BindFailed | EvictionSucceeded | EvictionFailed


def apply_decision(
    ledger: Ledger, decision: Decision
) -> tuple[tuple[Command, ...], tuple[int, ...]]:
    """Return the commands to send, and the positions of the groups that were refused."""
    ids = (
        CommandId(log=ledger.chain.log_id, pool=ledger.pool, seq=decision.seq, index=index)
        for index in count()
    )
    commands: list[Command] = []
    refused: list[int] = []
    refused_jobs: set[str] = set()
    is_level_2, lifetimes = ledger.chain.format >= 2, 1
    if is_level_2:
        kinds = [step.step for group in decision.groups for step in group.steps]
        lifetimes += (kinds.count("bind") + kinds.count("evict")) // COMMANDS_PER_LIFETIME
    for start, groups in _joined(decision.groups):
        jobs, steps = {group.job for group in groups}, [s for g in groups for s in g.steps]
        if len(steps) > MAX_STRICT_STEPS and is_level_2:
            groups = _without_ended_victims(ledger, groups)
            steps = [step for group in groups for step in group.steps]
        if jobs.isdisjoint(refused_jobs) and recheck(ledger, steps, decision.basis_offset):
            for group in groups:
                commands += _carry_out(ledger, decision, group, ids, lifetimes)
        else:
            refused += range(start, start + len(groups))
            # Its pods above the minimum would otherwise start without the minimum.
            refused_jobs |= jobs - {""}
    commands += ledger.on_decision(decision, ids)
    ledger.wake_ms, ledger.pause = decision.wake_ms, decision.pause
    if decision.groups:
        ledger.changed_at = ledger.chain.offset
    ledger.revision += 1
    return tuple(commands), tuple(refused)


def _joined(groups: tuple[Group, ...]) -> Iterator[tuple[int, tuple[Group, ...]]]:
    """The runs of groups that are accepted as one, each with the position of its first."""
    starts = [i for i, group in enumerate(groups) if not (i and group.joins_previous)]
    return ((start, groups[start:end]) for start, end in pairwise([*starts, len(groups)]))


def _without_ended_victims(ledger: Ledger, groups: tuple[Group, ...]) -> tuple[Group, ...]:
    def counts(step: Step) -> bool:
        return step.step != "evict" or _can_be_evicted(pod_of(ledger, step))

    return tuple(g.model_copy(update={"steps": tuple(filter(counts, g.steps))}) for g in groups)


def _can_be_evicted(pod: PodState | None) -> bool:
    return pod is not None and pod.stage in ("reserved", "bound")


def pod_of(ledger: Ledger, step: Bind | Hold | Release | Evict) -> PodState | None:
    replacement = ledger.replacements.get(step.pod) if step.step == "release" else None
    pod = replacement or ledger.pods.get(step.pod)
    return pod if pod and pod.uid == step.uid else None


def recheck(ledger: Ledger, steps: Sequence[Step], basis: int) -> bool:
    """Whether all of these steps are still safe."""
    if len(steps) == 1 and (only := steps[0]).step == "bind":
        pod = pod_of(ledger, only)
        return bool(pod and _is_unchanged(pod, basis) and _fit_at(ledger, pod, only, basis))
    # Each step is tried on the allocations, since the later ones must fit beside it.
    with ExitStack() as undo:
        # Moves come last, since one may go where any eviction of the group frees resources.
        return all(_try(ledger, step, basis, undo) for step in steps) and all(
            _try_placement(ledger, ledger.pods[step.pod].replacement(), step.move_to, basis, undo)
            for step in steps
            if step.step == "evict" and step.move_to
        )


def _try(ledger: Ledger, step: Step, basis: int, undo: ExitStack) -> bool:
    if step.step == "partition":
        return repartitions.may_begin(ledger, step, basis)
    books, pod = ledger.allocations, pod_of(ledger, step)
    if step.step == "release":
        if pod and pod.nominated and pod.node:
            name, allocation = pod.node, pod.allocation
            books.release(pod)
            undo.callback(lambda: books.book(pod, books.node(name), allocation, nominated=True))
        return True
    if pod is None:
        return False
    if step.step == "evict":
        may_go = pod.ours or (step.rule == "negative_priority" and pod.priority < 0)
        if not (may_go and _can_be_evicted(pod)):
            return False
        books.set_evicted(pod, True)
        undo.callback(books.set_evicted, pod, False)
        return True
    return _is_unchanged(pod, basis) and _try_placement(ledger, pod, step, basis, undo)


def _is_unchanged(pod: PodState, basis: int) -> bool:
    return pod.stage == "pending" and pod.described_at <= basis


def _try_placement(ledger: Ledger, pod: PodState, place: Seat, basis: int, undo: ExitStack) -> bool:
    if found := _fit_at(ledger, pod, place, basis):
        ledger.allocations.book(pod, *found, nominated=type(place) is not Bind)
        undo.callback(ledger.allocations.release, pod)
    return found is not None


def _fit_at(
    ledger: Ledger, pod: PodState, place: Seat, basis: int
) -> tuple[NodeState, DeviceAllocation] | None:
    node = ledger.nodes.get(place.node)
    if node is None or node.object is None or node.described_at > basis:
        return None
    allocation = devices_at(node, pod.shape, place)
    view = View.NOW if type(place) is Bind else View.LATER
    return (node, allocation) if node.can_fit(pod.shape, allocation, view) else None


def _carry_out(
    ledger: Ledger, decision: Decision, group: Group, ids: Iterator[CommandId], lifetimes: int
) -> Iterator[Command]:
    for step in group.steps:
        if step.step == "partition":
            yield repartitions.begin(ledger, step, next(ids))
        elif (pod := pod_of(ledger, step)) is None:
            continue
        elif step.step == "release":
            _release(ledger, pod)
        elif step.step == "evict":
            yield _evict(ledger, pod, step, group, next(ids), lifetimes)
        else:
            node, charge = ledger.nodes[step.node], decision.charge_of(step)
            allocation, volumes = devices_at(node, pod.shape, step), getattr(step, "volumes", None)
            with ledger.editing(pod):
                ledger.allocations.book(pod, node, allocation, volumes or (), step.step == "hold")
                pod.queue = charge.queue if charge else None
                pod.command = (
                    _bind(ledger, pod, step, next(ids), lifetimes) if step.step == "bind" else None
                )
                ledger.on_step(group, step, pod)
            if pod.command:
                if pod.allocation.claims:
                    claim_events.note_bind(ledger, pod)
                yield pod.command


def _release(ledger: Ledger, pod: PodState) -> None:
    if pod.replaces:
        ledger.remove_pod(pod)
    elif pod.nominated:
        with ledger.editing(pod):
            ledger.allocations.release(pod)
            pod.is_preemptor = False


def _bind(
    ledger: Ledger, pod: PodState, step: Bind, command_id: CommandId, lifetimes: int
) -> BindPod:
    node, is_level_2 = ledger.nodes[step.node], ledger.chain.format >= 2
    dialect, portions = delivery(node, pod)
    return BindPod(
        id=command_id,
        pod=pod.key,
        uid=pod.uid,
        resource_version=pod.resource_version,
        node=step.node,
        node_uid=node.object.uid if node.object and is_level_2 else None,
        offset=ledger.chain.offset if is_level_2 else None,
        cards=step.cards,
        dialect=dialect,
        portions=portions,
        volumes=step.volumes,
        claims=step.claims,
        yields_to=step.yields_to,
        expires_ms=ledger.now_ms + BIND_LIFETIME_MS * lifetimes,
    )


def _evict(
    ledger: Ledger, pod: PodState, step: Evict, group: Group, command_id: CommandId, lifetimes: int
) -> EvictPod:
    ledger.on_step(group, step, pod)
    # First, so that a job whose only pod is moved never looks as if it had stopped.
    if step.move_to:
        replacement, node = pod.replacement(), ledger.nodes[step.move_to.node]
        allocation = devices_at(node, pod.shape, step.move_to)
        ledger.allocations.book(replacement, node, allocation, nominated=True)
        ledger.add_pod(replacement)
    with ledger.editing(pod):
        ledger.allocations.set_evicted(pod, True)
        pod.evicted_at = ledger.chain.offset
        pod.eviction = EvictPod(
            id=command_id,
            pod=pod.key,
            uid=pod.uid,
            action=group.action_for(step),
            message=ledger.eviction_message(group, step),
            job=group.job if ledger.chain.format >= 2 else None,
            expires_ms=ledger.now_ms + EVICTION_LIFETIME_MS * lifetimes,
        )
    return pod.eviction


def apply_outcome(ledger: Ledger, outcome: Outcome, time_ms: int) -> None:
    """Outcomes repeat and come late, so only that of the outstanding command counts."""
    pod = ledger.outstanding.get(outcome.pod)
    if pod is None:
        return
    command = pod.command if outcome.type in ("BindSucceeded", "BindFailed") else pod.eviction
    if command is None or vars(command.id) != vars(outcome.command):
        return
    if outcome.type == "BindFailed" or outcome.type == "EvictionFailed":
        _undo(ledger, pod, outcome, time_ms)
        return
    if outcome.type == "BindSucceeded":
        pod.command = pod.backoff = None
    else:
        pod.eviction = None
    # Only an informer that numbers its batches can tell later that it was undone.
    if ledger.chain.batches.next_seq and (outcome.type == "BindSucceeded" or pod.is_live):
        ledger.unconfirmed[pod.key] = ledger.chain.offset
    ledger.touch(pod)
    ledger.on_command_succeeded()


def _undo(
    ledger: Ledger, pod: PodState, failure: BindFailed | EvictionFailed, time_ms: int
) -> None:
    failed = pod.node or "", failure.cause, time_ms
    with ledger.editing(pod):
        if failure.type == "BindFailed":
            ledger.on_bind_failed(pod, failure.cause)
            if pod.allocation.claims:
                claim_events.note_failure(ledger, pod)
            pod.backoff, pod.command = next_backoff(pod.backoff, *failed, FIRST_BIND_RETRY_MS), None
            ledger.allocations.release(pod)
        else:
            backoff = next_backoff(pod.eviction_backoff, *failed, FIRST_EVICTION_RETRY_MS)
            pod.eviction_backoff, pod.eviction = backoff, None
            ledger.allocations.set_evicted(pod, False)
    if failure.type == "EvictionFailed":
        ledger.drop_replacement_of(pod)
    ledger.revision += 1
