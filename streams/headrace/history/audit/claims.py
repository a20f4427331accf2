"""The audit's own account of DRA's devices: which claims have them, and what those cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from headrace.history.audit.findings import Finding
from headrace_schemas.dra import AllocatedDevice, Device, ResourceClaim, ResourceSlice

Pool = tuple[str, str]
Devices = tuple[AllocatedDevice, ...]


class Holding(NamedTuple):
    """A placed pod's part in one claim."""

    devices: Devices
    gpu_milli: int
    pays: bool = True


class ClaimAccounts:
    def __init__(self) -> None:
        self.slices: dict[str, ResourceSlice] = {}
        self.claims: dict[str, ResourceClaim] = {}
        self.holders: defaultdict[str, dict[str, Devices]] = defaultdict(dict)
        """By claim, what it has for each pod that is bound or being bound."""
        self._pools: defaultdict[Pool, dict[str, ResourceSlice]] = defaultdict(dict)
        self._published: dict[Pool, dict[str, tuple[Device, ResourceSlice]]] = {}
        self._in_pool: defaultdict[Pool, Counter[str]] = defaultdict(Counter)

    def see_slice(self, name: str, seen: ResourceSlice | None) -> None:
        if before := self.slices.pop(name, None):
            del self._pools[before.driver, before.pool][name]
            self._published.pop((before.driver, before.pool), None)
        if seen:
            self.slices[name] = self._pools[seen.driver, seen.pool][name] = seen
            self._published.pop((seen.driver, seen.pool), None)

    def see_claim(self, key: str, seen: ResourceClaim | None) -> None:
        self._index(key, self.written(key), -1)
        self.claims.pop(key, None)
        if seen:
            self.claims[key] = seen
        self._index(key, self.written(key), +1)

    def hold(self, key: str, pod: str, devices: Devices, sign: int) -> None:
        self._index(key, devices, sign)
        if sign > 0:
            self.holders[key][pod] = devices
            return
        del self.holders[key][pod]
        if not self.holders[key]:
            del self.holders[key]

    def written(self, key: str) -> Devices:
        claim = self.claims.get(key)
        return claim.allocation.devices if claim and claim.allocation else ()

    def claims_in(self, pool: Pool) -> list[str]:
        return sorted(self._in_pool.get(pool, ()))

    def gpu_milli(self, devices: Devices) -> int:
        total = 0
        for each in devices:
            device = self._device(each)
            if device and device.gpu and not each.admin_access:
                shares = [
                    device.gpu.milli * each.consumed.get(name, 0) // capacity.value
                    for name, capacity in (device.capacity or {}).items()
                    if each.consumed and capacity.value
                ]
                total += min(device.gpu.milli, max([1, *shares])) if shares else device.gpu.milli
        return total

    def gpus_by_model(self, devices: Devices) -> Iterator[tuple[str, int]]:
        for each in devices:
            if (device := self._device(each)) and device.gpu:
                yield device.gpu.model or "", self.gpu_milli((each,))

    def overcommits(self, offset: int, key: str, devices: Devices) -> Iterator[Finding]:
        """One at most: for the first of these devices that the claims, all together, overdraw."""
        for own in (each for each in devices if not each.admin_access):
            pool, subject = (own.driver, own.pool), f"{own.driver}/{own.pool}"
            taken = [
                (other, each)
                for other in self.claims_in(pool)
                for each in self._devices_of(other)
                if (each.driver, each.pool) == pool and not each.admin_access
            ]
            if excess := self._excess(own, taken):
                what, used, capacity = excess
                claims = sorted({other for other, each in taken if each.device == own.device})
                message = f"With {key}, claims have {used:,} of {what}, which has {capacity:,}"
                figures = {"claim": key, "device": own.device, "claims": claims, "used": used}
                yield Finding(
                    offset, "Overcommit", subject, message, figures | {"capacity": capacity}
                )
                return

    def unpublished(self, offset: int, key: str, devices: Devices) -> Iterator[Finding]:
        for each in [each for each in devices if self._device(each) is None][:1]:
            message = f"{key} is given the device {each.device}, which no slice has"
            figures = {"claim": key, "device": each.device}
            yield Finding(offset, "Overcommit", f"{each.driver}/{each.pool}", message, figures)

    def _excess(
        self, own: AllocatedDevice, taken: list[tuple[str, AllocatedDevice]]
    ) -> tuple[str, int, int] | None:
        if (found := self._devices(pool := (own.driver, own.pool)).get(own.device)) is None:
            return None
        (device, home), uses = found, [each for _, each in taken if each.device == own.device]
        if len(uses) > 1 and not (device.shareable and all(u.consumed is not None for u in uses)):
            return f"the device {device.name}", len(uses), 1
        for name, capacity in (device.capacity or {}).items() if device.shareable else ():
            if (used := sum((u.consumed or {}).get(name, 0) for u in uses)) > capacity.value:
                return f"{name} of the device {device.name}, in thousandths", used, capacity.value
        in_use = filter(None, map(self._devices(pool).get, sorted({u.device for _, u in taken})))
        drawn = Counter[tuple[str | None, str, str]]()
        for other, its_home in in_use:
            for name, amounts in (other.consumes or {}).items():
                owner = self._owner(pool, its_home, name)
                drawn.update(
                    {(owner.name if owner else None, name, c): n for c, n in amounts.items()}
                )
        for name, amounts in (device.consumes or {}).items():
            owner = self._owner(pool, home, name)
            for counter in amounts:
                limit = (owner.counters or {})[name].get(counter, 0) if owner else 0
                if (used := drawn[owner.name if owner else None, name, counter]) > limit:
                    return f"the counter {name}/{counter}, in thousandths", used, limit
        return None

    def _devices_of(self, key: str) -> Iterable[AllocatedDevice]:
        """What is written and what its pods were given count once if they are the same."""
        versions = (self.written(key), *self.holders.get(key, {}).values())
        distinct = {tuple(sorted(map(identity, each))): each for each in versions}
        return (device for each in distinct.values() for device in each)

    def _newest(self, pool: Pool) -> list[ResourceSlice]:
        slices = sorted(self._pools.get(pool, {}).values(), key=lambda each: each.name)
        return [each for each in slices if each.generation == max(s.generation for s in slices)]

    def _owner(self, pool: Pool, home: ResourceSlice, counter_set: str) -> ResourceSlice | None:
        return next(
            (s for s in (home, *self._newest(pool)) if counter_set in (s.counters or ())), None
        )

    def _devices(self, pool: Pool) -> dict[str, tuple[Device, ResourceSlice]]:
        if pool not in self._published:
            slices = reversed(self._newest(pool))
            self._published[pool] = {d.name: (d, each) for each in slices for d in each.devices}
        return self._published[pool]

    def _device(self, allocated: AllocatedDevice) -> Device | None:
        found = self._devices((allocated.driver, allocated.pool)).get(allocated.device)
        return found[0] if found else None

    def _index(self, key: str, devices: Devices, sign: int) -> None:
        for pool in {(each.driver, each.pool) for each in devices}:
            self._in_pool[pool][key] += sign
            if not self._in_pool[pool][key]:
                del self._in_pool[pool][key]


def identity(device: AllocatedDevice) -> tuple[str, str, str, bool, str]:
    consumed = str(sorted((device.consumed or {}).items()))
    return device.driver, device.pool, device.device, bool(device.admin_access), consumed


def are_same(one: Devices, other: Devices) -> bool:
    return sorted(map(identity, one)) == sorted(map(identity, other))
