"""The devices that drivers publish: which nodes reach them, and which requests they would serve."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.core.ledger.dra.pools import Amounts, DevicePool, PoolDevice, PoolId, cards_of
from headrace.core.ledger.label_selectors import selects_node, tolerates
from headrace.core.ledger.nodes import Published
from headrace.core.ledger.resources import NOTHING, WHOLE_GPUS, Resources, Shape, tally
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.dra import (
    MAX_DEVICES_PER_CLAIM,
    AllocatedDevice,
    DeviceClass,
    DeviceRequest,
    DeviceTaintRule,
    ResourceSlice,
    SelectorResult,
    SelectorResults,
)
from headrace_schemas.objects import Node

# Every class serves an extended resource of this name and its own.
IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"
MAX_CACHED_REQUESTS = 256

_TRUE, _FALSE, _UNKNOWN = "1", "0", "?"


@dataclass(frozen=True, slots=True)
class Reach:
    """All that one node reaches."""

    devices: tuple[PoolDevice, ...]
    pools: tuple[PoolId, ...]
    cards: tuple[tuple[PoolDevice, int], ...]
    """Its own first. Their positions are the indexes that users see."""
    cordoned: frozenset[tuple[PoolId, str]] = frozenset()
    """The devices that the node's annotation keeps new pods off, by name."""

    def is_cordoned(self, device: PoolDevice) -> bool:
        return (device.pool, device.object.name) in self.cordoned


class Candidate(NamedTuple):
    """A device that would serve a request, if it is free."""

    device: PoolDevice
    result: AllocatedDevice
    amounts: Amounts
    gpu_milli: int


class Matches(NamedTuple):
    candidates: tuple[Candidate, ...]
    """In the order in which they are tried."""
    barred: str | None
    """Set if others match, or may, but cannot be had. It ends "3 nodes"."""
    is_unknown: bool
    """Some selector's result has not been logged yet."""
    error: str | None
    selectors: tuple[str, ...]


class Quote(NamedTuple):
    """Bounds on what a request costs, in thousandths of a GPU."""

    whole: int = 0
    """The least that it takes in whole cards."""
    most: int = 0


@dataclass(frozen=True, slots=True)
class _Logged:
    """One selector's result on one slice, by the object that has it. The first by name counts."""

    by_name: dict[str, SelectorResult]

    def without(self, name: str) -> dict[str, SelectorResult]:
        return {each: result for each, result in self.by_name.items() if each != name}


_NO_REACH = Reach((), (), ())


class Inventory:
    def __init__(self) -> None:
        self.pools: dict[PoolId, DevicePool] = {}
        self.classes: dict[str, DeviceClass] = {}
        self.extended: dict[str, DeviceClass] = {}
        """By extended resource, the class that serves it."""
        self.errors = 0
        """How many results have one."""
        self.conditional = 0
        """How many slices have a device with binding conditions."""
        self.unattached = NOTHING
        """The GPUs that belong to no one node."""
        self._rules: dict[str, DeviceTaintRule] = {}
        self._results: dict[str, dict[str, _Logged]] = {}
        """By selector, and then by content."""
        self._pools_at: dict[str, set[PoolId]] = {}
        """By node name, and under "" those with devices that many nodes may reach."""
        self._pools_with: dict[str, dict[PoolId, int]] = {}
        """By the content of a slice."""
        self._reach: dict[str, Reach] = {}
        self.has_changed = False
        """Since the pods' quotes were last checked, which is at the end of each record."""
        self.cache = Cache()
        """No result depends on what it holds."""

    def reach(self, node_name: str) -> Reach:
        return self._reach.get(node_name, _NO_REACH)

    def published(self, name: str, node: Node | None) -> Published | None:
        """Call when a node has changed, or a pool that it may reach, or a class."""
        reach = self._link(name, node)
        if not (node and reach.pools):
            return None
        advertised = {
            *(r for r, n in node.allocatable.items() if n),
            *[WHOLE_GPUS][: len(node.cards)],
        }
        return Published(
            gpus=tuple((d.model, n) for d, n in reach.cards if d.node and not reach.is_cordoned(d)),
            models=tuple(dict.fromkeys(device.model for device, _ in reach.cards)),
            resources=frozenset(self.extended.keys() - advertised),
        )

    def find(self, result: AllocatedDevice) -> PoolDevice | None:
        pool = self.pools.get((result.driver, result.pool))
        return pool.devices.get(result.device) if pool else None

    def _link(self, name: str, node: Node | None) -> Reach:
        for pool_id in self._reach.pop(name, _NO_REACH).pools:
            if pool := self.pools.get(pool_id):
                pool.nodes.discard(name)
        self.cache.matches.pop(name, None)
        devices: list[PoolDevice] = []
        pool_ids = []
        for pool_id in sorted({*self._pools_at.get(name, ()), *self._pools_at.get("", ())}):
            pool = self.pools[pool_id]
            if node and (reached := list(_reached(pool, node))):
                devices += reached
            elif not (node and any(each.node == name for each in pool.slices.values())):
                continue
            pool_ids.append(pool_id)
            pool.nodes.add(name)
        if pool_ids:
            cards = tuple(sorted(cards_of(devices), key=lambda card: not card[0].node))
            reach = self._reach[name] = Reach(tuple(devices), tuple(pool_ids), cards)
            if node and node.cordoned_gpus:
                named = (
                    each for name in node.cordoned_gpus for each in named_by(name, reach, node)
                )
                cordoned = frozenset((each.pool, each.object.name) for each in named)
                self._reach[name] = replace(reach, cordoned=cordoned)
        return self.reach(name)

    def change_slice(self, item: ResourceSlice, *, is_gone: bool) -> set[str]:
        """Return the names of the nodes concerned, with "" if that may be any."""
        pool_id = item.driver, item.pool
        pool = self.pools.setdefault(pool_id, DevicePool(pool_id))
        before = _homes(pool)
        tally(self._pools_with.setdefault(item.content, {}), pool_id, -1 if is_gone else +1)
        if not self._pools_with[item.content]:
            del self._pools_with[item.content]
        if any(each.binding_conditions for each in item.devices):
            self.conditional += -1 if is_gone else +1
        if is_gone:
            del pool.slices[item.name]
        else:
            pool.slices[item.name] = item
        pool.describe()
        after = _homes(pool)
        for name in after - before:
            self._pools_at.setdefault(name, set()).add(pool_id)
        for name in before - after:
            self._pools_at[name].remove(pool_id)
            if not self._pools_at[name]:
                del self._pools_at[name]
        if not pool.slices:
            del self.pools[pool_id]
        if "" in before | after:
            self.unattached = self._unattached_gpus()
        self.cache.forget_quotes([pool_id])
        return before | after

    def change_class(self, item: DeviceClass, *, is_gone: bool) -> None:
        if is_gone:
            del self.classes[item.name]
        else:
            self.classes[item.name] = item
        self.cache.shapes.clear()
        self.cache.matches.clear()
        usable = [each for each in self.classes.values() if not each.problem]
        self.extended = {IMPLICIT_RESOURCE + each.name: each for each in usable}
        # The latest wins, and of two as late the first by name.
        for each in sorted(usable, key=lambda each: (-each.created_ms, each.name)):
            if each.extended_resource:
                self.extended.setdefault(each.extended_resource, each)

    def change_rule(self, item: DeviceTaintRule, *, is_gone: bool) -> None:
        self.cache.matches.clear()
        if is_gone:
            del self._rules[item.name]
        else:
            self._rules[item.name] = item

    def change_results(self, item: SelectorResults, *, is_gone: bool) -> set[str]:
        """Return the names of the nodes that reach the slices concerned."""
        for result in item.results:
            self.errors += (-1 if is_gone else +1) * ("e" in result.verdicts)
            added = _Logged({} if is_gone else {item.name: result})
            for selector in result.selectors:
                known = self._results.setdefault(selector, {})
                for content in result.contents:
                    others = known.pop(content).without(item.name) if content in known else {}
                    if others or not is_gone:
                        known[content] = _Logged(others | added.by_name) if others else added
                if not known:
                    del self._results[selector]
        contents = (content for result in item.results for content in result.contents)
        pool_ids = {pool_id for each in contents for pool_id in self._pools_with.get(each, ())}
        selectors = {selector for result in item.results for selector in result.selectors}
        self.cache.forget_quotes(pool_ids, selectors)
        names = {name for pool_id in pool_ids for name in self.pools[pool_id].nodes}
        taints = any(rule.selectors or rule.device_class for rule in self._rules.values())
        for cached in filter(None, map(self.cache.matches.get, names)):
            for key, matches in list(cached.items()):
                if taints or not selectors.isdisjoint(matches.selectors):
                    del cached[key]
        return names

    def matches(self, node_name: str, request: DeviceRequest) -> Matches:
        known, key = self.cache.matches.setdefault(node_name, {}), request.encode()
        if (found := known.get(key)) is None:
            if len(known) >= MAX_CACHED_REQUESTS:
                known.clear()
            found = known[key] = self._match(self.reach(node_name), request)
        return found

    def quote(self, request: DeviceRequest) -> Quote:
        """Over all pools, whatever is free or tainted."""
        if request.admin_access:
            return Quote()
        quotes, key = self.cache.quotes, request.encode()
        if key not in quotes:
            if len(quotes) >= MAX_CACHED_REQUESTS:
                del quotes[next(iter(quotes))]
            quotes[key] = _Quotes({}, {}, set(self.pools), request.selectors)
        by_pool, counts, stale, _ = quotes[key]
        while stale:
            if old := by_pool.pop(pool_id := stale.pop(), None):
                tally(counts, old, -1)
            if (pool := self.pools.get(pool_id)) and (new := self._quote_in(pool, request)):
                tally(counts, by_pool.setdefault(pool_id, new), +1)
        return Quote(
            min((each.whole for each in counts), default=0),
            max((each.most for each in counts), default=0),
        )

    def _quote_in(self, pool: DevicePool, request: DeviceRequest) -> Quote | None:
        selected = (
            d for d in pool.devices.values() if self._verdict(request.selectors, d) == _TRUE
        )
        candidates = [each for device in selected if (each := _candidate(device, request))]
        if not candidates:
            return None
        costs = [each.gpu_milli for each in candidates]
        shares = any(each.device.object.shareable for each in candidates)
        whole = WHOLE_CARD_MILLI * (min(costs) == WHOLE_CARD_MILLI and not shares)
        if request.all:
            return Quote(whole, sum(costs[:MAX_DEVICES_PER_CLAIM]))
        count = min(request.count, MAX_DEVICES_PER_CLAIM)
        return Quote(whole * count, max(costs) * count)

    def _match(self, reach: Reach, request: DeviceRequest) -> Matches:
        candidates, barred, error, is_unknown = [], None, None, False
        for pool_id in reach.pools:
            if problem := self.pools[pool_id].problem:
                barred = barred or f"with a pool of {pool_id[0]} that {problem}"
        for device in reach.devices:
            verdict = self._verdict(request.selectors, device)
            if verdict == _FALSE or self.pools[device.pool].problem:
                continue
            if verdict != _TRUE:
                is_unknown |= verdict == _UNKNOWN
                error = error or (None if verdict == _UNKNOWN else verdict)
            elif candidate := _candidate(device, request):
                if obstacle := self._obstacle(reach, device, request):
                    barred = barred or obstacle
                else:
                    candidates.append(candidate)
        # A pod waits for a device with binding conditions. The smallest leave most to others.
        candidates.sort(key=lambda each: (bool(each.result.binding_conditions), each.gpu_milli))
        return Matches(tuple(candidates), barred, is_unknown, error, request.selectors)

    def _verdict(self, selectors: Iterable[str], device: PoolDevice) -> str:
        """The first that is not true decides. An error is given in words."""
        for selector in selectors:
            logged = self._results.get(selector, {}).get(device.slice.content)
            result = logged.by_name[min(logged.by_name)] if logged else None
            if result is None or device.position >= len(result.verdicts):
                return _UNKNOWN
            if (verdict := result.verdicts[device.position]) == _FALSE:
                return _FALSE
            if verdict != _TRUE:
                return f"{'/'.join(device.pool)}/{device.object.name}: {result.error}"
        return _TRUE

    def _obstacle(self, reach: Reach, device: PoolDevice, request: DeviceRequest) -> str | None:
        if reach.is_cordoned(device) and not request.admin_access:
            return "with too few healthy cards, as some are cordoned"
        if device.object.problem:
            return f"with a device that is not understood ({device.object.problem})"
        by_rules = (
            rule.taint for _, rule in sorted(self._rules.items()) if self._taints(rule, device)
        )
        for taint in (*(device.object.taints or ()), *by_rules):
            if taint and not tolerates(request.tolerations or (), taint):
                return f"with the untolerated device taint {taint.key}:{taint.effect}"
        return None

    def _taints(self, rule: DeviceTaintRule, device: PoolDevice) -> bool:
        """A rule whose selectors have not been evaluated yet may well apply, and so it does."""
        names = zip(
            (rule.driver, rule.pool, rule.device), (*device.pool, device.object.name), strict=True
        )
        of_class = self.classes.get(rule.device_class or "")
        if any(wanted not in (None, name) for wanted, name in names) or (
            rule.device_class and not of_class
        ):
            return False
        selectors = *(of_class.selectors if of_class else ()), *rule.selectors
        return self._verdict(selectors, device) in (_TRUE, _UNKNOWN)

    def _unattached_gpus(self) -> Resources:
        pools = (self.pools[pool_id] for pool_id in sorted(self._pools_at.get("", ())))
        cards = cards_of(d for pool in pools for d in pool.devices.values() if not d.node)
        gpus = [(device.model, milli) for device, milli in cards]
        return NOTHING.with_gpus(sum(milli for _, milli in gpus), gpus)


class _Quotes(NamedTuple):
    by_pool: dict[PoolId, Quote]
    counts: dict[Quote, int]
    stale: set[PoolId]
    selectors: tuple[str, ...]


class Cache:
    def __init__(self) -> None:
        self.matches: dict[str, dict[bytes, Matches]] = {}
        """By node, and then by request."""
        self.quotes: dict[bytes, _Quotes] = {}
        self.shapes: dict[Hashable, Shape] = {}
        """What a pod's own needs and its claims come to."""
        self.too_long: dict[Shape, set[Hashable]] = {}
        """The `likeness` of each search that ran out of steps."""

    def forget_quotes(self, pool_ids: Iterable[PoolId], selectors: set[str] | None = None) -> None:
        """Of the requests with any of these selectors, or else of all."""
        self.shapes.clear()
        for each in self.quotes.values():
            if selectors is None or not selectors.isdisjoint(each.selectors):
                each.stale.update(pool_ids)


def named_by(name: str, reach: Reach, node: Node) -> list[PoolDevice]:
    """The node's own devices that this index, UUID or device's name means: all of one GPU's."""
    own = [each for each in reach.devices if each.node]
    indexes = enumerate((device for device, _ in reach.cards if device.node), len(node.cards))
    named = [device for index, device in indexes if name == str(index)]
    named += (d for d in own if name in (d.object.name, d.object.gpu and d.object.gpu.card))
    cards = {(each.pool, each.card) for each in named if each.card}
    return [each for each in own if each in named or (each.pool, each.card) in cards]


def _homes(pool: DevicePool) -> set[str]:
    by_slices = {each.node for each in pool.slices.values() if each.node}
    return by_slices | {device.node or "" for device in pool.devices.values()}


def _reached(pool: DevicePool, node: Node) -> Iterator[PoolDevice]:
    # The devices of a slice mostly share one selector.
    verdicts: dict[int, bool] = {}
    for device in pool.devices.values():
        if device.node is None and id(selector := device.node_selector) not in verdicts:
            verdicts[id(selector)] = selects_node(selector, node.name, node.labels)
        if device.node == node.name or (device.node is None and verdicts[id(selector)]):
            yield device


def _candidate(device: PoolDevice, request: DeviceRequest) -> Candidate | None:
    if (share := device.share_for(request.capacity or {})) is None:
        return None
    described = device.object
    result = AllocatedDevice(
        request=request.name,
        driver=device.pool[0],
        pool=device.pool[1],
        device=described.name,
        admin_access=request.admin_access or None,
        consumed=share if described.shareable else None,
        binding_conditions=described.binding_conditions,
        binding_failure_conditions=described.binding_failure_conditions,
    )
    if request.admin_access:
        return Candidate(device, result, (), 0)
    return Candidate(
        device, result, device.amounts(result.consumed), device.gpu_milli(result.consumed)
    )
