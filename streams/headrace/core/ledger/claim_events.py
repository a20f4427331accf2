"""Folding DRA's objects, and keeping each pod's shape and devices in step with its claims."""

from collections.abc import Iterable
from dataclasses import replace

from headrace.core.ledger.allocations import DRA_KINDS, Allocations
from headrace.core.ledger.claim_shapes import is_misquoted, resolve
from headrace.core.ledger.device_model import ClaimDevices, DeviceAllocation
from headrace.core.ledger.devices.selection import without_cards
from headrace.core.ledger.dra.allocator import extended_milli
from headrace.core.ledger.dra.claims import NO_LAG, Lag, claims_by_key, extended_key, same_devices
from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace_schemas.dra import (
    Allocation,
    ClaimAllocation,
    ClaimSpec,
    ResourceClaim,
)
from headrace_schemas.objects import AnyObject, Pod

# After its pod has gone, for the watch of claims to show what a bind wrote.
UNWRITTEN_WAIT_MS = 10_000


def change_object(ledger: Ledger, before: AnyObject | None, after: AnyObject | None) -> None:
    item, allocations = after or before, ledger.allocations
    assert item is not None
    if before == after:
        return
    changed_nodes = allocations.change_dra(before, after)
    if item.kind == "ResourceClaim":
        _follow_claim(ledger, item.key, before, after)
        return
    for node in changed_nodes:
        # A decision that was made without this change may have counted on what it took away.
        node.described_at = node.updated_at = ledger.chain.offset
        ledger.hash_node(node)
    if item.kind == "DeviceClass":
        _unsettle_all(ledger)
    allocations.inventory.has_changed = True
    _settle_soon(ledger)


def note_watches(ledger: Ledger) -> None:
    """Call when other kinds are unavailable than before."""
    allocations = ledger.allocations
    if allocations.dra.is_blind != (is_blind := not DRA_KINDS.isdisjoint(ledger.unavailable)):
        allocations.dra.is_blind = is_blind
        allocations.changed_nodes.note_all()
        _unsettle_all(ledger)
        _settle_soon(ledger)


def finish_restore(ledger: Ledger) -> None:
    """Rebuild what a snapshot leaves out."""
    allocations = ledger.allocations
    allocations.dra.is_blind = not DRA_KINDS.isdisjoint(ledger.unavailable)
    for pod in ledger.pods.values():
        for key in _named_by(pod) if not pod.finished else ():
            allocations.set_user(key, pod, is_user=True)
    allocations.claims.unsettled.clear()


def _settle_soon(ledger: Ledger) -> None:
    """The fold looks only at whether any pod is unsettled, and none has the empty key."""
    ledger.allocations.claims.unsettled.add("")


def settle(ledger: Ledger) -> list[PodState]:
    """Call as a record ends. Return the pods that may have become ready."""
    claims, inventory = ledger.allocations.claims, ledger.allocations.inventory
    if inventory.has_changed:
        inventory.has_changed = False
        shapes = {pod.shape for pod in ledger.pods.values() if pod.shape.needs.devices}
        if stale := {shape for shape in shapes if is_misquoted(inventory, shape)}:
            claims.unsettled.update(key for key, pod in ledger.pods.items() if pod.shape in stale)
    pods = [pod for key in sorted(claims.unsettled) if (pod := ledger.pods.get(key))]
    changed = [pod for pod in pods if _refresh(ledger, pod)]
    for pod in pods:
        _settle_payers(ledger, pod)
    return changed


def pass_time(ledger: Ledger) -> None:
    claims = ledger.allocations.claims
    for key in sorted(key for key, ms in claims.expiring.items() if ms <= ledger.steady_ms):
        _stamp_nodes(ledger, filter(None, [claims.by_key[key].lag.unwritten]))
        _stop_awaiting(ledger, key)
        ledger.revision += 1


def shape_of(ledger: Ledger, seen: Pod, plain: Shape, pod: PodState | None) -> Shape:
    """A pod that has its place keeps what it was given that for."""
    if pod is None or pod.node is None or pod.nominated:
        return resolve(ledger, seen, plain, is_placed=seen.node is not None)
    if plain is (pod.shape.plain or pod.shape):
        return pod.shape
    return ledger.shapes.of(plain.needs.model_copy(update={"devices": pod.shape.needs.devices}))


def note_pod(ledger: Ledger, pod: PodState, seen: Pod | None) -> None:
    """Call after each report of the pod, and with None once it has gone."""
    before = _named_by(pod)
    if seen:
        pod.resource_claims, pod.extended_claim = seen.resource_claims, seen.extended_claim
    after = _named_by(pod) if seen and not pod.finished else []
    claims = ledger.allocations.claims
    for key in dict.fromkeys(before + after):
        known = claims.by_key.get(key)
        if (key in after) != bool(known and known.users.get(pod.key) is pod):
            ledger.allocations.set_user(key, pod, is_user=key in after)
            _unsettle_users(ledger, key)
    if seen:
        claims.unsettled.add(pod.key)


def note_bind(ledger: Ledger, pod: PodState) -> None:
    claims = ledger.allocations.claims.by_key
    for held in pod.allocation.claims:
        claim = claims[held.key]
        if not same_devices(held.allocation, claim.written):
            _set_lag(ledger, held.key, Lag(claim.lag.departed, held.allocation))


def note_failure(ledger: Ledger, pod: PodState) -> None:
    """The binder has undone its writes. Call before the pod gives up its place."""
    claims = ledger.allocations.claims.by_key
    for held in pod.allocation.claims:
        if len(claims[held.key].holders) == 1:
            _stop_awaiting(ledger, held.key)


def note_departure(ledger: Ledger, pod: PodState) -> None:
    """Call before it gives up its place."""
    claims = ledger.allocations.claims.by_key
    held = () if pod.nominated else (each.key for each in pod.allocation.claims)
    for key in dict.fromkeys((*_named_by(pod), *held)):
        if (claim := claims.get(key)) is None:
            continue
        _unsettle_users(ledger, key)
        lag, reserved = claim.lag, claim.object.reserved_for if claim.object else ()
        is_consumer = pod.uid in reserved or (pod.key in claim.holders and not pod.nominated)
        if is_consumer and pod.uid not in lag.departed and (claim.written or lag.unwritten):
            lag = replace(lag, departed=(*lag.departed, pod.uid))
        if lag.unwritten and claim.holders.get(pod.key) is pod:
            lag = replace(lag, until_ms=ledger.steady_ms + UNWRITTEN_WAIT_MS)
        _set_lag(ledger, key, lag)


def claim_allocations(books: Allocations, pod: PodState) -> tuple[ClaimAllocation, ...]:
    """What a step says of a placed pod's claims."""
    allocations, node = [], books.nodes[pod.node or ""]
    classes = {each.name: each.device_class for each in node.served_by_claim(pod.shape)}
    for position, held in enumerate(pod.allocation.claims):
        is_extended = position == len(pod.shape.claims)
        claim = None if is_extended else books.claims.by_key[held.key].object
        allocations.append(
            ClaimAllocation(
                devices=held.allocation.devices,
                node_selector=held.allocation.node_selector,
                claim="" if pod.replaces else held.key.partition("/")[2],
                uid=claim.uid if claim else None,
                classes=classes if is_extended else None,
                replaces=held.replaces or None,
                paid_by_another=not held.pays or None,
            )
        )
    return tuple(allocations)


def _follow_claim(
    ledger: Ledger, key: str, before: AnyObject | None, after: AnyObject | None
) -> None:
    old, new = (each if isinstance(each, ResourceClaim) else None for each in (before, after))
    _stamp_nodes(ledger, (each.allocation for each in (old, new) if each and each.allocation))
    if (claim := ledger.allocations.claims.by_key.get(key)) is None:
        return
    lag, is_another = claim.lag, not new or bool(old and old.uid != new.uid)
    if is_another:
        lag = NO_LAG
    elif new and lag.unwritten and same_devices(lag.unwritten, new.allocation):
        lag = Lag(lag.departed)
    if new and not lag.unwritten:
        lag = Lag(tuple(uid for uid in lag.departed if uid in new.reserved_for))
    if is_another:
        # Its steps name the claim by a UID that is gone.
        for pod in claim.users.values():
            pod.described_at = ledger.chain.offset
            ledger.touch(pod)
    _set_lag(ledger, key, lag)
    if not (old and new) or _matters(old) != _matters(new):
        _unsettle_users(ledger, key)


def _matters(claim: ResourceClaim) -> tuple[object, ...]:
    """To its pods' shapes and devices. A shared claim's consumers change far more often."""
    return (
        claim.allocation,
        claim.uid,
        claim.terminating,
        claim.problem,
        claim.owner_uid,
        claim.spec,
    )


def _stamp_nodes(ledger: Ledger, allocations: Iterable[Allocation]) -> None:
    """Their rows show who has each device."""
    for result in (result for each in allocations for result in each.devices):
        device = ledger.allocations.inventory.find(result)
        if device and (node := ledger.nodes.get(device.node or "")):
            node.updated_at = ledger.chain.offset


def _stop_awaiting(ledger: Ledger, key: str) -> None:
    claim = ledger.allocations.claims.by_key[key]
    reserved = claim.object.reserved_for if claim.object else ()
    _set_lag(ledger, key, Lag(tuple(uid for uid in claim.lag.departed if uid in reserved)))


def _set_lag(ledger: Ledger, key: str, lag: Lag) -> None:
    if ledger.allocations.claims.by_key[key].lag != lag:
        ledger.allocations.set_lag(key, lag)
        ledger.hash_lag(key, lag)


def _named_by(pod: PodState) -> list[str]:
    keys = list(claims_by_key(pod.namespace, (e for e in pod.resource_claims or () if e.claim)))
    return [*keys, extended_key(pod)] if pod.extended_claim else keys


def _unsettle_users(ledger: Ledger, key: str) -> None:
    claims = ledger.allocations.claims
    if claim := claims.by_key.get(key):
        claims.unsettled.update(claim.users, claim.holders)


def _unsettle_all(ledger: Ledger) -> None:
    ledger.allocations.claims.unsettled.update(ledger.pods)


def _refresh(ledger: Ledger, pod: PodState) -> bool:
    """Return whether its shape has changed."""
    # What an open command says must stay, so that it can be judged by that.
    if pod.finished or pod.command:
        return False
    allocations, is_placed = ledger.allocations, pod.node is not None and not pod.nominated
    plain = pod.shape.plain or pod.shape
    shape = resolve(ledger, pod, plain, is_placed=is_placed)
    allocation = _as_written(ledger, pod) if is_placed else pod.allocation
    is_reshaped, lacked_claims = shape is not pod.shape, not pod.shape.claims
    if not is_reshaped and allocation is pod.allocation:
        return False
    with ledger.editing(pod):
        name, volumes, nominated = pod.node, pod.volumes, pod.nominated
        stays = is_placed or (_specs(shape) == _specs(pod.shape) and not shape.needs.obstacle)
        if name is not None:
            allocations.release(pod)
        pod.shape, pod.charge = shape, allocations.charges.estimate(shape)
        if name is not None and stays:
            allocations.book(pod, allocations.node(name), allocation, volumes, nominated)
        else:
            pod.is_preemptor = False
        if not is_placed:
            pod.described_at = ledger.chain.offset
    ledger.revision += 1
    if lacked_claims and shape.claims:
        ledger.on_claims_ready(pod)
    return is_reshaped


def _specs(shape: Shape) -> list[ClaimSpec]:
    return [need.spec for need in shape.claims]


def _as_written(ledger: Ledger, pod: PodState) -> DeviceAllocation:
    """A bound pod has what its claims say. If one says nothing, the pod keeps what it had."""
    allocations, before, node = ledger.allocations, pod.allocation, ledger.nodes[pod.node or ""]
    known = {held.key: held for held in before.claims}
    keys = list(claims_by_key(pod.namespace, pod.resource_claims))
    if is_extended := bool(pod.extended_claim or len(before.claims) > len(keys)):
        keys.append(extended_key(pod))
    claims = []
    for key in keys:
        claim, held = allocations.claims.by_key.get(key), known.get(key)
        written = claim.written if claim and not claim.lag.unwritten else None
        least = extended_milli(node, pod.shape) if is_extended and key == keys[-1] else 0
        found = allocations.dra.held(written or (held.allocation if held else Allocation()), least)
        # It goes on paying for a device that is no longer published.
        if held is None or not same_devices(held.allocation, found.allocation):
            pays = held.pays if held else not (claim and claim.holders)
            held = found._replace(key=key, pays=pays)
        elif _milli(found) >= _milli(held) and sorted(found.gpus, key=str) != sorted(
            held.gpus, key=str
        ):
            held = held._replace(gpus=found.gpus)
        claims.append(held)
    if all(a is b for a, b in zip(claims, before.claims, strict=False)) and len(claims) == len(
        known
    ):
        return before
    if is_extended and not node.cards:
        # It was taken for a pod with cards, until its claim was known.
        before = without_cards(node, pod.shape)
    return before.with_claims(tuple(claims))


def _milli(held: ClaimDevices) -> int:
    return sum(milli for _, milli in held.gpus)


def _settle_payers(ledger: Ledger, pod: PodState) -> None:
    allocations = ledger.allocations
    for each, allocation in allocations.claims.changes_of_payer(pod) if pod.resource_claims else ():
        with ledger.editing(each):
            allocations.charge_again(each, allocation)
        ledger.revision += 1
