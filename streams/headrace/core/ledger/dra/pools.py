"""A pool of DRA devices, translated into the device model's counters.

    a device                      its one SLOT, or one of any number if it is shareable
    a share of it                 also some of each of its capacities
    a partition                   its counter sets, once, however many shares it has
    a GPU, or a part of one       thousandths of its card, which limit nothing

The counters belong to the pool and not to a node, since many nodes may reach one device.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter

from headrace.core.ledger.device_model import SLOTS, CounterId, Counters
from headrace.core.ledger.nodes import EMPTY, NOW, View, added
from headrace.core.ledger.resources import UNLIMITED
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.dra import Capacity, Device, ResourceSlice
from headrace_schemas.rules import NodeSelector

PoolId = tuple[str, str]
"""A driver, and the name of one of its pools."""
Amounts = tuple[tuple[CounterId, int], ...]

_MANY_SHARES = 1 << 32


@dataclass(frozen=True, slots=True, eq=False)
class PoolDevice:
    pool: PoolId
    index: int
    object: Device
    slice: ResourceSlice
    position: int
    """In its slice."""
    draws: Amounts
    """On the pool's counter sets."""
    slot: CounterId
    card: str
    """The counter of the GPU that it is a part of, if it is of any."""

    @property
    def model(self) -> str | None:
        return self.object.gpu.model if self.object.gpu else None

    @property
    def node(self) -> str | None:
        return self.slice.node or self.object.node

    @property
    def node_selector(self) -> NodeSelector | None:
        """Of a device that has no `node`. None is every node."""
        for each in (self.slice, self.object):
            if each.all_nodes or each.node_selector is not None:
                return each.node_selector
        return ()

    def attribute(self, name: str) -> str | None:
        """By its name with a domain, which a driver may leave out for its own."""
        short = name.removeprefix(f"{self.pool[0]}/")
        for attributes in (self.object.attributes, self.slice.attributes):
            if attributes and (value := attributes.get(name) or attributes.get(short)):
                return value
        return None

    def share_for(self, requested: Mapping[str, int]) -> dict[str, int] | None:
        """What a request would consume of each capacity. None if this could never serve it."""
        capacities = self.object.capacity or {}
        if any(
            name not in capacities or n > capacities[name].value for name, n in requested.items()
        ):
            return None
        share = {}
        for name, capacity in sorted(capacities.items()) if self.object.shareable else ():
            if (amount := _rounded(requested.get(name), capacity)) is None:
                return None
            share[name] = amount
        return share

    def gpu_milli(self, share: Mapping[str, int] | None) -> int:
        """A share costs its part of the scarcest capacity. Rounded down, as other shares are."""
        if (gpu := self.object.gpu) is None:
            return 0
        if not share:
            return gpu.milli
        capacities = (self.object.capacity or {}).items()
        parts = [gpu.milli * share.get(name, 0) // c.value for name, c in capacities if c.value]
        return max(1, min(gpu.milli, max(parts, default=gpu.milli)))

    def amounts(self, share: Mapping[str, int] | None) -> Amounts:
        """What one allocation consumes, apart from `draws`."""
        amounts: list[tuple[CounterId, int]] = [(self.slot, 1)]
        if self.object.shareable:
            # One from before the device became shareable has it to itself.
            amounts = [(self.slot, _MANY_SHARES if share is None else 1)]
            known = (
                item for item in (share or {}).items() if item[0] in (self.object.capacity or ())
            )
            amounts += (((self.index, f"capacity {name}"), amount) for name, amount in known)
        if self.object.gpu:
            amounts.append((self.card, self.gpu_milli(share)))
        return tuple(amounts)


def _rounded(requested: int | None, capacity: Capacity) -> int | None:
    """Up, by the capacity's request policy."""
    if requested is None:
        amount = capacity.value if capacity.default is None else capacity.default
    elif capacity.valid_values:
        amount = next((each for each in capacity.valid_values if each >= requested), UNLIMITED)
    else:
        least, step = capacity.min or 0, capacity.step or 1
        amount = least + -(-max(0, requested - least) // step) * step
    most = capacity.value if capacity.max is None else min(capacity.value, capacity.max)
    return amount if amount <= most else None


@dataclass(slots=True, eq=False)
class DevicePool:
    id: PoolId
    slices: dict[str, ResourceSlice] = field(default_factory=dict)
    """Of every generation."""

    # Translated from the newest generation.
    devices: dict[str, PoolDevice] = field(default_factory=dict)
    limits: Counters = field(default_factory=dict)
    problem: str | None = None
    """Why nothing is allocated from it, in words that follow "a pool that"."""
    has_partitions: bool = False
    nodes: set[str] = field(default_factory=set)
    """Those that reach any of it."""

    staying: Counters = field(default_factory=dict)
    leaving: Counters = field(default_factory=dict)
    nominated: Counters = field(default_factory=dict)

    def describe(self) -> None:
        """Its claims must hold nothing meanwhile, since the counters change."""
        newest = max((each.generation for each in self.slices.values()), default=0)
        slices = [each for _, each in sorted(self.slices.items()) if each.generation == newest]
        self.devices, self.limits, self.problem = {}, {}, None
        owners: dict[str, str] = {}
        for each in slices:
            for name, counters in (each.counters or {}).items():
                owners.setdefault(name, each.name)
                self.limits |= {f"{each.name}/{name}/{c}": n for c, n in counters.items()}
        for each in slices:
            # Kubernetes 1.34 keeps a set in its devices' own slice, and later ones in another.
            own = owners | dict.fromkeys(each.counters or (), each.name)
            for position, device in enumerate(each.devices):
                self._add(device, each, position, own)
        self.has_partitions = any(each.draws for each in self.devices.values())
        if any(each.slice_count != len(slices) for each in slices):
            self.problem = "lacks some of its ResourceSlices"
        if unread := next((each for each in slices if each.problem), None):
            self.problem = f"has a ResourceSlice that could not be read ({unread.problem})"

    def _add(
        self, device: Device, home: ResourceSlice, position: int, owners: dict[str, str]
    ) -> None:
        if device.name in self.devices:
            self.problem = "names a device twice"
            return
        draws = tuple(
            (f"{owners.get(name)}/{name}/{counter}", amount)
            for name, counters in sorted((device.consumes or {}).items())
            for counter, amount in sorted(counters.items())
        )
        index, card = len(self.devices), f"gpu {device.gpu.card}" if device.gpu else ""
        new = PoolDevice(self.id, index, device, home, position, draws, (index, SLOTS), card)
        self.devices[device.name] = new
        self.limits[new.slot] = _MANY_SHARES if device.shareable else 1
        if device.shareable:
            capacities = (device.capacity or {}).items()
            self.limits |= {(new.index, f"capacity {name}"): c.value for name, c in capacities}
        if device.gpu:
            self.limits[new.card] = UNLIMITED

    def moments(self, view: View) -> list[Counters]:
        """What is in use at each time when an allocation must fit. Callers never write to them."""
        if view is EMPTY:
            return [{}]
        if not (self.leaving or self.nominated or self.has_partitions):
            return [self.staying]
        passing = (
            [self.nominated, self.leaving] if view is NOW and self.leaving else [self.nominated]
        )
        moments = [added(self.staying, each) if each else self.staying for each in passing]
        return list(map(self._with_draws, moments)) if self.has_partitions else moments

    def _with_draws(self, booked: Counters) -> Counters:
        used = booked.copy()
        for device in self.devices.values():
            for counter, amount in device.draws if device.slot in booked else ():
                used[counter] = used.get(counter, 0) + amount
        return used


class Usage:
    """The pools' counters in one view, with what a search has taken on top."""

    def __init__(self, pools: Mapping[PoolId, DevicePool], view: View) -> None:
        self._pools, self._view = pools, view
        self._moments: dict[PoolId, list[Counters]] = {}

    def of(self, pool: PoolId) -> list[Counters]:
        if (moments := self._moments.get(pool)) is None:
            moments = self._moments[pool] = [
                m.copy() for m in self._pools[pool].moments(self._view)
            ]
        return moments

    def fits(self, device: PoolDevice, amounts: Amounts) -> bool:
        limits = self._pools[device.pool].limits
        for used in self.of(device.pool):
            is_idle = device.draws and device.slot not in used
            for counter, amount in amounts + device.draws if is_idle else amounts:
                if amount + used.get(counter, 0) > limits.get(counter, 0):
                    return False
        return True

    def take(self, device: PoolDevice, amounts: Amounts, sign: int = 1) -> None:
        for used in self.of(device.pool):
            was_idle = device.slot not in used
            count(used, amounts, sign)
            if device.draws and was_idle != (device.slot not in used):
                count(used, device.draws, sign)

    def figures(self, pool: PoolId, counter: CounterId) -> tuple[int, ...]:
        """Its limit, and what is in use at each moment."""
        limit = self._pools[pool].limits.get(counter, 0)
        return limit, *(used.get(counter, 0) for used in self.of(pool))

    def times(self, device: PoolDevice, amounts: Amounts) -> int:
        """At most how many more such allocations the device could take."""
        limits, moments = self._pools[device.pool].limits, self.of(device.pool)
        left = ((limits[c] - used.get(c, 0)) // n for used in moments for c, n in amounts if n)
        return min(left) if self.fits(device, amounts) else 0


def count(used: Counters, amounts: Amounts, sign: int) -> None:
    for counter, amount in amounts:
        if total := used.get(counter, 0) + sign * amount:
            used[counter] = total
        else:
            used.pop(counter, None)


def cards_of(devices: Iterable[PoolDevice]) -> list[tuple[PoolDevice, int]]:
    """Each GPU's largest device, and how many thousandths of the GPU its devices offer.

    They are in the order of their names, with gpu-9 before gpu-10.
    """
    cards: dict[tuple[PoolId, str], list[tuple[int, PoolDevice]]] = {}
    for device in devices:
        if gpu := device.object.gpu:
            cards.setdefault((device.pool, gpu.card), []).append((gpu.milli, device))
    found = [
        (max(parts, key=itemgetter(0))[1], min(WHOLE_CARD_MILLI, sum(n for n, _ in parts)))
        for parts in cards.values()
    ]
    return sorted(found, key=lambda each: (each[0].pool, _natural(each[0].object.name)))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part) * part.isdigit(), part) for part in name.split("-")]
