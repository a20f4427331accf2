"""Which devices the claims hold.

A device is booked to a claim and not to a pod, so a shared claim holds it once. A claim holds what
its status says, whoever wrote that, and what accepted steps have given its pods.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from headrace.core.ledger.device_model import ClaimDevices, DeviceAllocation
from headrace.core.ledger.dra.inventory import Inventory
from headrace.core.ledger.dra.pools import Amounts, PoolId, count
from headrace.core.ledger.pods import PodState
from headrace_schemas.dra import MAX_CLAIM_CONSUMERS, Allocation, PodClaim, ResourceClaim

_STAYING, _LEAVING, _NOMINATED = "staying", "leaving", "nominated"
# A claim's name may have 253 characters.
_MAX_POD_PART = 200


@dataclass(frozen=True, slots=True)
class Lag:
    """What is known of a claim ahead of its own watch."""

    departed: tuple[str, ...] = ()
    """The UIDs of consumers that have ended. A controller is about to remove them."""
    unwritten: Allocation | None = None
    """What a bind is to write, until the claim shows it."""
    until_ms: int | None = None
    """Set, in `steady_ms`, once that bind's pod has gone. The write may still land until then."""


NO_LAG = Lag()


@dataclass(frozen=True, slots=True)
class _Booking:
    allocation: Allocation
    stages: tuple[str, ...]
    """Which of a pool's counters it is in."""
    amounts: tuple[tuple[PoolId, Amounts], ...]


@dataclass(slots=True, eq=False)
class ClaimState:
    object: ResourceClaim | None = None
    users: dict[str, PodState] = field(default_factory=dict)
    """The unfinished pods that name it."""
    holders: dict[str, PodState] = field(default_factory=dict)
    """The placed pods that have it."""
    lag: Lag = NO_LAG
    bookings: tuple[_Booking, ...] = ()

    @property
    def written(self) -> Allocation | None:
        return self.object.allocation if self.object else None


class Standing(NamedTuple):
    """All of a claim that matters to one more pod that would use it."""

    uid: str | None = None
    written: Allocation | None = None
    assumed: Allocation | None = None
    """What its placed pods were given, if that is not what is written."""
    is_replaceable: bool = False
    """No pod has a use for what is written."""
    has_failed: bool = False
    is_full: bool = False
    is_paid: bool = False


class Claims:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.by_key: dict[str, ClaimState] = {}
        self.leaving = 0
        """How many hold devices that are on their way to being free."""
        self.lagging: set[str] = set()
        self.expiring: dict[str, int] = {}
        """Each lag's `until_ms`."""
        self.touched: set[str] = set()
        """The nodes for which something has changed. `Allocations` empties it."""
        self.unsettled: set[str] = set()
        """The pods to look at again when the record ends."""
        self._in_pool: dict[PoolId, set[str]] = {}
        self._standings: dict[str, Standing] = {}
        """A cache, since a search asks again for every node."""

    @contextmanager
    def editing(self, key: str) -> Iterator[ClaimState]:
        claim = self.by_key.get(key) or self.by_key.setdefault(key, ClaimState())
        yield claim
        self._rebook(key, claim)

    def set_lag(self, key: str, lag: Lag) -> None:
        claim = self.by_key.get(key) or self.by_key.setdefault(key, ClaimState())
        before, claim.lag = claim.lag, lag
        # Most are of a bind whose pod is there, and so holds the devices itself.
        if not claim.holders or lag.until_ms or before.until_ms or lag.departed != before.departed:
            self._rebook(key, claim)
        (self.lagging.discard if lag == NO_LAG else self.lagging.add)(key)
        if lag.until_ms is None:
            self.expiring.pop(key, None)
        else:
            self.expiring[key] = lag.until_ms

    def count(self, pod: PodState, sign: int) -> None:
        """Call as a placed pod begins or ceases to count, in its present stage."""
        for held in pod.allocation.claims:
            claim = self.by_key.get(held.key) or self.by_key.setdefault(held.key, ClaimState())
            if sign > 0:
                claim.holders[pod.key] = pod
            else:
                del claim.holders[pod.key]
            self._rebook(held.key, claim)

    def named(self, pod: PodState, allocation: DeviceAllocation) -> DeviceAllocation:
        """The allocation, with the keys of this pod's claims."""
        pairs = zip(allocation.claims, _keys_with_extended(pod), strict=False)
        return allocation._replace(claims=tuple(held._replace(key=key) for held, key in pairs))

    def changes_of_payer(self, pod: PodState) -> Iterator[tuple[PodState, DeviceAllocation]]:
        """For its claims, once it has come, gone or been evicted. Apply each before the next.

        One pod pays for a claim: one that stays, if any does.
        """
        for key in claims_by_key(pod.namespace, pod.resource_claims):
            claim = self.by_key.get(key)
            if claim is None or (len(claim.holders) < 2 and _are_all_paying(claim, key)):
                continue
            holders = [each for _, each in sorted(claim.holders.items())]
            payer = min(holders, key=partial(_payer_order, key))
            for each in holders:
                if held_by(each, key).pays != (each is payer):
                    claims = (
                        held._replace(pays=each is payer) if held.key == key else held
                        for held in each.allocation.claims
                    )
                    yield each, each.allocation.with_claims(tuple(claims))

    def standing(self, key: str, *, is_cached: bool = False) -> Standing:
        """The fold does without the cache."""
        if is_cached and key in self._standings:
            return self._standings[key]
        claim, standing = self.by_key.get(key), Standing()
        if claim and claim.object:
            written, reserved = claim.written, set(claim.object.reserved_for)
            given = [held_by(pod, key).allocation for _, pod in sorted(claim.holders.items())]
            unwritten = [each for each in given if not same_devices(each, written)]
            waiting = {pod.uid for pod in claim.users.values() if pod.key not in claim.holders}
            own = {pod.uid for pod in claim.users.values()} if len(claim.users) == 1 else set()
            consumers = (reserved - waiting) | {pod.uid for pod in claim.holders.values()}
            standing = Standing(
                uid=claim.object.uid,
                written=written,
                assumed=unwritten[0] if unwritten else None,
                is_replaceable=reserved <= own and len(unwritten) == len(given),
                has_failed=bool(claim.object.failed),
                is_full=len(consumers) >= MAX_CLAIM_CONSUMERS,
                is_paid=not all(pod.leaving for pod in claim.holders.values()),
            )
        if is_cached and claim:
            self._standings[key] = standing
        return standing

    def in_pool(self, pool_id: PoolId) -> list[str]:
        return sorted(self._in_pool.get(pool_id, ()))

    @contextmanager
    def rebooking(self, pool_id: PoolId) -> Iterator[None]:
        """Its claims hold nothing meanwhile, so the pool may change."""
        keys = self.in_pool(pool_id)
        for key in keys:
            self._set_bookings(key, self.by_key[key], ())
        yield
        for key in keys:
            self._rebook(key, self.by_key[key])
            self.unsettled.update(self.by_key[key].holders)

    @contextmanager
    def without(self, held: Iterable[tuple[str, Allocation]]) -> Iterator[None]:
        """As if these claims did not hold these devices. Nothing may be cached meanwhile."""
        bookings = [
            booking
            for key, allocation in held
            for booking in (self.by_key[key].bookings if key in self.by_key else ())
            if same_devices(booking.allocation, allocation)
        ]
        self._count(bookings, -1)
        try:
            yield
        finally:
            self._count(bookings, +1)

    def _rebook(self, key: str, claim: ClaimState) -> None:
        wanted = _stages_of(key, claim)
        self._set_bookings(key, claim, tuple(self._booking(*each) for each in wanted))
        self._standings.pop(key, None)
        if not (claim.object or claim.users or claim.holders or claim.lag != NO_LAG):
            del self.by_key[key]

    def _booking(self, allocation: Allocation, stages: set[str]) -> _Booking:
        amounts = []
        for result in allocation.devices:
            device = None if result.admin_access else self._inventory.find(result)
            taken = device.amounts(result.consumed) if device else ()
            amounts.append(((result.driver, result.pool), taken))
        kept = (_STAYING,) if _STAYING in stages else tuple(sorted(stages))
        return _Booking(allocation, kept, tuple(amounts))

    def _set_bookings(self, key: str, claim: ClaimState, new: tuple[_Booking, ...]) -> None:
        old, claim.bookings = claim.bookings, new
        if len(old) == len(new) and all(map(_counts_alike, old, new)):
            return
        for bookings, sign in ((old, -1), (new, +1)):
            self._count(bookings, sign)
            self.leaving += sign * any(_LEAVING in each.stages for each in bookings)
            for pool_id in {pool_id for each in bookings for pool_id, _ in each.amounts}:
                if pool := self._inventory.pools.get(pool_id):
                    self.touched |= pool.nodes
                keys = self._in_pool.setdefault(pool_id, set())
                (keys.add if sign > 0 else keys.remove)(key)
                if not keys:
                    del self._in_pool[pool_id]

    def _count(self, bookings: Iterable[_Booking], sign: int) -> None:
        for booking in bookings:
            for pool_id, amounts in booking.amounts:
                for stage in booking.stages if amounts else ():
                    count(getattr(self._inventory.pools[pool_id], stage), amounts, sign)


def _payer_order(key: str, pod: PodState) -> tuple[bool, bool, int]:
    """Ties go so that what the latest bind recorded holds, whether or not that was to pay."""
    pays, seq = held_by(pod, key).pays, pod.command.id.seq if pod.command else 0
    return pod.leaving, not pays, -seq if pays else seq


def _are_all_paying(claim: ClaimState, key: str) -> bool:
    return all(held_by(pod, key).pays for pod in claim.holders.values())


def _counts_alike(a: _Booking, b: _Booking) -> bool:
    return a.stages == b.stages and a.amounts == b.amounts


def _stages_of(key: str, claim: ClaimState) -> list[tuple[Allocation, set[str]]]:
    """Each distinct allocation that the claim holds, with the stages of those that it is for."""
    found: list[tuple[Allocation, set[str]]] = []

    def add(allocation: Allocation, stage: str) -> None:
        for known, stages in found:
            if same_devices(known, allocation):
                return stages.add(stage)
        return found.append((allocation, {stage}))

    for _, pod in sorted(claim.holders.items()):
        stage = _NOMINATED if pod.nominated else _LEAVING if pod.vacates else _STAYING
        add(held_by(pod, key).allocation, stage)
    if claim.object and claim.written:
        # Nobody clears an allocation that has no consumer, unless it loses its last.
        going = {*claim.lag.departed, *(p.uid for p in claim.holders.values() if p.vacates)}
        reserved = claim.object.reserved_for
        add(claim.written, _LEAVING if reserved and going.issuperset(reserved) else _STAYING)
    if claim.lag.unwritten and claim.lag.until_ms is not None:
        add(claim.lag.unwritten, _LEAVING)
    return found


def held_by(pod: PodState, key: str) -> ClaimDevices:
    return next(held for held in pod.allocation.claims if held.key == key)


def same_devices(a: Allocation, b: Allocation | None) -> bool:
    """Whatever their order, and the names of their requests."""
    return a is b or (b is not None and _devices(a) == _devices(b))


def _devices(allocation: Allocation) -> list[tuple[str, str, str, bool, list[tuple[str, int]]]]:
    return sorted(
        (d.driver, d.pool, d.device, bool(d.admin_access), sorted((d.consumed or {}).items()))
        for d in allocation.devices
    )


def claims_by_key(namespace: str, entries: Iterable[PodClaim] | None) -> dict[str, PodClaim]:
    """Two entries may name one claim. One that has none yet gets a key that no claim has."""
    return {f"{namespace}/{each.claim or '#' + each.entry}": each for each in entries or ()}


def extended_key(pod: PodState) -> str:
    """It follows from the pod, so a bind that is sent again creates no second claim."""
    stem = pod.name[:_MAX_POD_PART].rstrip(".-")
    return f"{pod.namespace}/{pod.extended_claim or f'{stem}-extended-resources-{pod.uid[-8:]}'}"


def _keys_with_extended(pod: PodState) -> Iterator[str]:
    keys = claims_by_key(pod.namespace, pod.resource_claims)
    if pod.replaces:
        # The pod that it stands for will have claims of its own.
        yield from (f"{pod.key}/{position}" for position in range(len(keys) + 1))
    else:
        yield from keys
        yield extended_key(pod)
