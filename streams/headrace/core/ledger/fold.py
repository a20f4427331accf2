"""The fold: one stored record at a time, in order, and the events of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import assert_never

from pydantic import ValidationError

from headrace.core.ledger import claim_events, clock_steps, decisions, pod_events, repartitions
from headrace.core.ledger.allocations import DRA_KINDS
from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.ledger import DEFAULT_POOL, Ledger
from headrace_schemas.commands import Command
from headrace_schemas.events import (
    ObjectsConfirmed,
    Policy,
    SyncFinished,
    SyncStarted,
    WatchLost,
    WatchResumed,
)
from headrace_schemas.objects import AnyObject, Kind, Node
from headrace_schemas.records import (
    Claimed,
    Decision,
    DecisionPart,
    EventBatch,
    Record,
    decode_record,
)

WatchEvent = SyncStarted | ObjectsConfirmed | SyncFinished | WatchLost | WatchResumed


@dataclass(frozen=True, slots=True)
class Folded:
    record: Record | None
    """An accepted decision has the contents of its parts."""
    rejection: Rejection | None = None
    """Set if the record changed nothing but the chain."""
    commands: tuple[Command, ...] = ()
    refused_groups: tuple[int, ...] = ()
    """Positions of the groups that events since the decision's basis had overtaken."""
    diverged: bool = False
    """The allocator made this decision from another ledger than ours."""


def fold(ledger: Ledger, offset: int, value: bytes) -> Folded:
    """Advance the ledger by the next record. It takes the stored bytes, since those are hashed."""
    try:
        record = decode_record(value)
    except ValidationError:
        record = None
    chain = ledger.chain
    chain.extend(offset, value)
    was_whole = chain.batches.whole
    folded = _apply(ledger, record, value)
    settle(ledger)
    ledger.revision += chain.batches.whole != was_whole
    if chain.format >= 2:
        ledger.digest.changed["Ledger"] = ledger
    return folded


def settle(ledger: Ledger) -> None:
    """Ends a record. Call it too after any `upsert` or `delete` that is outside the log."""
    if ledger.allocations.claims.unsettled:
        revision = ledger.revision
        pod_events.take_over_nominations(ledger, claim_events.settle(ledger))
        ledger.allocations.claims.unsettled.clear()
        if ledger.revision != revision:
            ledger.changed_at = ledger.chain.offset


def _apply(ledger: Ledger, record: Record | None, value: bytes) -> Folded:
    chain = ledger.chain
    match record:
        case Claimed():
            _apply_claim(ledger, record)
        case EventBatch():
            if rejection := chain.admit(record):
                return Folded(record, rejection)
            revision = ledger.revision
            _apply_batch(ledger, record)
            if ledger.revision != revision:
                ledger.changed_at = chain.offset
        case Decision():
            if isinstance(whole := chain.admit_decision(record, value), Rejection):
                return Folded(record, whole)
            # A difference lasts, so the decisions that come straight after their basis suffice.
            comparable = chain.format >= 2 and record.follows_its_basis(chain.offset)
            diverged = comparable and record.state_digest != ledger.digest.hex()
            return Folded(whole, None, *decisions.apply_decision(ledger, whole), diverged)
        case DecisionPart():
            return Folded(record, chain.admit_part(record, value))
        case None:
            chain.pass_over(value)
            return Folded(None, Rejection.UNREADABLE)
    return Folded(record)


def _apply_claim(ledger: Ledger, claim: Claimed) -> None:
    level = ledger.chain.format
    ledger.chain.claim(claim)
    if ledger.chain.format != level:
        ledger.hash_all()
        ledger.on_grouping_changed()
    # Level 1 left it to the reader, so a log meant something else in a pool of another name.
    ledger.pool = claim.pool or (DEFAULT_POOL if claim.version >= 2 else ledger.pool)
    ledger.revision += 1
    ledger.changed_at = ledger.chain.offset
    if claim.role == "informer":
        ledger.watches.clear()
        ledger.listed.clear()
        if ledger.unavailable:
            ledger.unavailable.clear()
            claim_events.note_watches(ledger)
            ledger.on_grouping_changed()
        # The new informer has not read it, so the next decision must say it again.
        ledger.wake_ms = None


def _apply_batch(ledger: Ledger, batch: EventBatch) -> None:
    # One clock moves log time: the informer's.
    if batch.epoch is not None:
        _pass_time(ledger, batch)
    # At level 1 the binder's clock dated the pause after a failure.
    time_ms = ledger.now_ms if ledger.chain.format >= 2 else max(ledger.now_ms, batch.time_ms)
    # By their tags, since asking for a model's class is several times slower.
    for event in batch.events:
        match event.type:
            case "ObjectUpserted":
                upsert(ledger, event.object)
            case "BindSucceeded" | "BindFailed" | "EvictionSucceeded" | "EvictionFailed":
                decisions.apply_outcome(ledger, event, time_ms)
            case "ObjectDeleted":
                delete(ledger, event.kind, event.key, event.uid)
            case "PartitionSucceeded" | "PartitionFailed":
                repartitions.apply_outcome(ledger, event, time_ms)
            case "PolicyChanged":
                _change_policy(ledger, event.policy)
            case "StartsForecast":
                ledger.on_forecasts(event.by_job)
            case "Ticked":
                pass
            case _:
                _track_watch(ledger, event)


def _pass_time(ledger: Ledger, batch: EventBatch) -> None:
    if batch.stepped_ms or batch.time_ms < ledger.now_ms:
        clock_steps.follow_step(ledger, batch)
    ledger.now_ms = max(ledger.now_ms, batch.time_ms)
    ledger.on_time_passed()
    if ledger.partitioning:
        repartitions.pass_time(ledger)
    if ledger.allocations.claims.expiring:
        claim_events.pass_time(ledger)


def upsert(ledger: Ledger, item: AnyObject) -> None:
    if ledger.listed and item.collection in ledger.listed:
        ledger.listed[item.collection].add(item.key)
    if item.kind == "Pod":
        pod_events.upsert(ledger, item)
        return
    ledger.hash_object(item)
    if item.kind == "DisruptionBudget":
        ledger.catalog.budget_offsets[item.key] = ledger.chain.offset
    if item.kind == "Node":
        ledger.on_object_changed(_describe_node(ledger, item.name, item), item)
    else:
        _note_object(ledger, ledger.catalog.put(item), item)


def delete(ledger: Ledger, kind: Kind, key: str, uid: str) -> None:
    # A late deletion must not take the object's namesake with it.
    if _uid(ledger, kind, key) != uid:
        return
    if kind == "Pod":
        pod_events.delete(ledger, ledger.pods[key])
        ledger.on_pod_deleted(key)
        return
    ledger.digest.drop(f"{kind} {key}")
    gone = _describe_node(ledger, key, None) if kind == "Node" else ledger.catalog.remove(kind, key)
    _note_object(ledger, gone, None)


def _note_object(ledger: Ledger, before: AnyObject | None, after: AnyObject | None) -> None:
    if (item := after or before) and item.kind in DRA_KINDS:
        claim_events.change_object(ledger, before, after)
    ledger.on_object_changed(before, after)


def _uid(ledger: Ledger, kind: Kind, key: str) -> str | None:
    item = _objects(ledger, kind).get(key)
    return getattr(getattr(item, "object", None) if kind == "Node" else item, "uid", None)


def _objects(ledger: Ledger, kind: Kind) -> Mapping[str, object]:
    if kind == "Pod":
        return ledger.pods
    return ledger.nodes if kind == "Node" else ledger.catalog.collections.get(kind, {})


def _describe_node(ledger: Ledger, name: str, described: Node | None) -> Node | None:
    """Return what it was before."""
    allocations = ledger.allocations
    node, charges_revision = allocations.node(name), allocations.charges.revision
    before, rates, cards = node.object, node.rates, node.cards
    models = [card.model for card in cards] or node.plugin_models
    allocations.describe(name, described)
    if described:
        node.described_at = node.updated_at = ledger.chain.offset
    repartitions.note_description(ledger, node, before)
    if (
        node.pods
        and described
        and (rates, [c.id for c in cards]) != (node.rates, [c.id for c in node.cards])
    ):
        pod_events.infer_devices_on(ledger, node, was_plain=before is None or not before.dialect)
    if node.pods and models != ([card.model for card in node.cards] or node.plugin_models):
        for pod in node.pods.values():
            ledger.on_pod_changing(pod)
            allocations.charge_again(pod)
            ledger.on_pod_recharged(pod)
    if charges_revision != allocations.charges.revision:
        for pod in ledger.pods.values():
            if pod.node is None and pod.charge != allocations.charges.estimate(pod.shape):
                with ledger.editing(pod):
                    pod.charge = allocations.charges.estimate(pod.shape)
    return before


def _change_policy(ledger: Ledger, policy: Policy) -> None:
    ledger.policy = policy
    ledger.revision += 1
    if ledger.chain.format < 2:
        ledger.digest.put("Policy", str(ledger.chain.offset))
    for pod in ledger.pods.values():
        if pod.ours != (pod.scheduler_name in policy.scheduler_names):
            pod_events.change_scheduler(ledger, pod)
    ledger.on_policy_changed()


def _track_watch(ledger: Ledger, event: WatchEvent) -> None:
    kind = event.kind
    ledger.revision += 1
    match event:
        case SyncStarted():
            ledger.watches[kind] = False
            ledger.listed[kind] = set()
            if kind == "Pod":
                ledger.unconfirmed.clear()
        case ObjectsConfirmed():
            if kind in ledger.listed:
                ledger.listed[kind].update(event.keys)
        case SyncFinished():
            _finish_list(ledger, kind)
        case WatchLost():
            ledger.watches[kind] = False
            if event.isolated:
                ledger.unavailable[kind] = event.cause or "no cause was given"
                ledger.on_grouping_changed()
        case WatchResumed():
            ledger.watches[kind] = kind not in ledger.listed
            if ledger.unavailable.pop(kind, None):
                ledger.on_grouping_changed()
        case _:
            assert_never(event)
    claim_events.note_watches(ledger)


def _finish_list(ledger: Ledger, kind: Kind) -> None:
    # What the list seems to lack may have been in the batch that was lost.
    if kind not in ledger.listed or ledger.chain.batches.lost:
        return
    if kind == "Pod":
        pod_events.revive_victims(ledger)
    for key in sorted(_objects(ledger, kind).keys() - ledger.listed.pop(kind)):
        if (uid := _uid(ledger, kind, key)) is not None:
            delete(ledger, kind, key, uid)
    ledger.watches[kind] = True
    ledger.on_list_finished()
