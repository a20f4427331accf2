"""The devices that one node would give a pod's claims, or the reason that it has none."""

from collections.abc import Iterable, Sequence

from headrace.core.ledger.device_model import ClaimDevices, DeviceAllocation, Misfit
from headrace.core.ledger.dra.claims import Claims, Standing, same_devices
from headrace.core.ledger.dra.inventory import Inventory, Matches
from headrace.core.ledger.dra.pools import PoolDevice, Usage
from headrace.core.ledger.dra.search import MAX_STEPS, Option, Pick, Search, likeness
from headrace.core.ledger.label_selectors import selects_node
from headrace.core.ledger.nodes import EMPTY, LATER, NodeState, View
from headrace.core.ledger.resources import WHOLE_GPUS, Shape
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_MILLI
from headrace_schemas.dra import (
    MAX_CLAIM_CONSUMERS,
    MAX_DEVICES_PER_CLAIM,
    Allocation,
    ClaimAllocation,
    ClaimSpec,
    DeviceRequest,
)
from headrace_schemas.rules import NodeSelector, NodeTerm, Requirement

MAX_REMEMBERED_SEARCHES = 1024

_Held = tuple[ClaimDevices, ...]
_GAVE_UP = Misfit("Other", f"where no devices were found for it within {MAX_STEPS} steps")


class Allocator:
    """It is each node's `dra`."""

    def __init__(self, inventory: Inventory, claims: Claims) -> None:
        self.inventory, self.claims = inventory, claims
        self.is_blind = False
        """One of DRA's kinds cannot be followed, so any device may be taken."""

    def allocate(self, node: NodeState, shape: Shape, view: View) -> _Held | Misfit:
        """One for each claim, and then one for the extended resources that the node lacks."""
        if self.is_blind:
            return Misfit("Other", "whose DRA devices cannot be followed for now")
        if any(need.key for need in shape.claims):
            return self._with_named(node, shape, view)
        # A node is costed first, and asked again if it is chosen.
        known = node.available(view).allocated
        if known is None or known[0] is not shape:
            usage = Usage(self.inventory.pools, view)
            known = shape, self._search(node, shape, _specs(node, shape), usage, view)
            node.available(view).allocated = known
        return known[1]

    def _with_named(self, node: NodeState, shape: Shape, view: View) -> _Held | Misfit:
        """As kube-scheduler does, it gives up an allocation that no pod uses rather than wait."""
        keys = {at: need.key for at, need in enumerate(shape.claims) if need.key}
        standings = {at: self.claims.standing(key, is_cached=True) for at, key in keys.items()}
        found = self._beside(node, shape, standings, view)
        unused = {
            at: each._replace(written=None)
            for at, each in standings.items()
            if each.written and each.is_replaceable and not each.assumed
        }
        if not (unused and isinstance(found, Misfit)):
            return found
        if isinstance(anew := self._beside(node, shape, standings | unused, view), Misfit):
            return found
        return tuple(h._replace(replaces=True) if at in unused else h for at, h in enumerate(anew))

    def given(self, node: NodeState, shape: Shape, step: Iterable[ClaimAllocation]) -> _Held:
        """What a decision's step has given."""
        return tuple(
            self.held(
                Allocation(devices=each.devices, node_selector=each.node_selector),
                extended_milli(node, shape) if each.classes else 0,
            )._replace(replaces=bool(each.replaces), pays=not each.paid_by_another)
            for each in step
        )

    def held(self, allocation: Allocation, least_milli: int = 0) -> ClaimDevices:
        """With what it costs. Devices that are no longer published cost nothing."""
        gpus = [
            (device.model, milli)
            for result in allocation.devices
            if not result.admin_access
            and (device := self.inventory.find(result))
            and (milli := device.gpu_milli(result.consumed))
        ]
        if (lacking := least_milli - sum(milli for _, milli in gpus)) > 0:
            gpus.append((gpus[0][0] if gpus else None, lacking))
        return ClaimDevices(allocation, tuple(gpus))

    def fault(
        self, node: NodeState, shape: Shape, allocation: DeviceAllocation, view: View
    ) -> str | None:
        """Why the pod cannot have these devices, whether or not it is booked with them."""
        specs, claims = _specs(node, shape), allocation.claims
        if len(claims) != len(specs):
            return "now serves its requests in another way"
        keys = [*(need.key for need in shape.claims), None]
        keyed = [(held.key or key or "", held) for key, held in zip(keys, claims, strict=False)]
        usage = self._usage_without(((key, held.allocation) for key, held in keyed), view)
        for position, ((key, held), spec) in enumerate(zip(keyed, specs, strict=True)):
            standing = self.claims.standing(key)
            is_written = same_devices(held.allocation, standing.written)
            # A claim for extended resources is made anew by each bind.
            if position < len(shape.claims) and not _allows(standing, held, is_written):
                return "cannot use its claim, which is now allocated otherwise or has no room"
            if fault := self._take(node, held.allocation, usage) or (
                None if is_written else self._unsuited(node, spec, held.allocation)
            ):
                return fault
        return None

    def free_cards(self, node: NodeState, view: View) -> list[int]:
        """The thousandths that are free of each GPU that it reaches."""
        reach, pools = self.inventory.reach(node.name), self.inventory.pools
        moments = {pool_id: pools[pool_id].moments(view) for pool_id in reach.pools}
        free = []
        for device, milli in reach.cards:
            now, *others = moments[device.pool]
            used = now.get(device.card, 0)
            used = max(used, others[0].get(device.card, 0)) if others else used
            free.append(milli - used if used < milli else 0)
        return free

    def most_pods(self, node: NodeState, shape: Shape, view: View) -> int:
        """At most how many such pods it has devices for, given that it has them for one."""
        usage, bounds = Usage(self.inventory.pools, view), [MAX_CARD_FIGURE]
        shared = {position for position, need in enumerate(shape.claims) if need.key}
        for position, spec in enumerate(_specs(node, shape)):
            for alternatives in spec.requests if position not in shared else ():
                bounds.append(sum(self._times(node, each, usage) for each in alternatives))
        return min(bounds)

    def models(self, node: NodeState, shape: Shape) -> set[str | None]:
        """Of the GPUs there that its requests match."""
        requests = (r for spec in _specs(node, shape) for options in spec.requests for r in options)
        matches = (self.inventory.matches(node.name, request) for request in requests)
        return {c.device.model for each in matches for c in each.candidates if c.gpu_milli}

    def selector_error(self, node: NodeState, shape: Shape) -> str | None:
        """The first that any of its devices gives, for a claim that is yet to be allocated."""
        for need in shape.claims:
            standing = self.claims.standing(need.key, is_cached=True) if need.key else Standing()
            for alternatives in () if standing.written or standing.assumed else need.spec.requests:
                for request in alternatives:
                    if error := self.inventory.matches(node.name, request).error:
                        return f'A selector of request "{request.name}" fails on device {error}'
        return None

    def _times(self, node: NodeState, request: DeviceRequest, usage: Usage) -> int:
        candidates = self.inventory.matches(node.name, request).candidates
        if request.admin_access:
            return MAX_CARD_FIGURE
        times = [usage.times(each.device, each.amounts) for each in candidates]
        return min(times, default=0) if request.all else sum(times) // request.count

    def _beside(
        self, node: NodeState, shape: Shape, standings: dict[int, Standing], view: View
    ) -> _Held | Misfit:
        """The claims that have their devices keep them, and the others get theirs beside those."""
        keys = {at: shape.claims[at].key or "" for at in standings}
        given = {at: has for at, s in standings.items() if (has := s.assumed or s.written)}
        usage = self._usage_without(((keys[at], each) for at, each in given.items()), view)
        kept: dict[int, ClaimDevices] = {}
        for at, allocation in given.items():
            standing, name = standings[at], keys[at].partition("/")[2]
            kept[at] = self.held(allocation)._replace(
                replaces=bool(standing.assumed and standing.written), pays=not standing.is_paid
            )
            if standing.is_full and view is not EMPTY:
                return Misfit(
                    "Other", f"barred since claim {name} has {MAX_CLAIM_CONSUMERS} consumers"
                )
            if not _allows(standing._replace(is_full=False), kept[at], not standing.assumed):
                return Misfit("Other", f"barred until claim {name} has been allocated anew")
            if not selects_node(allocation.node_selector, node.name, _labels(node)):
                return Misfit("Other", f"out of reach of the devices that claim {name} has")
            if self._take(node, allocation, usage):
                return Misfit("Other", f"where the devices of claim {name} are gone or taken")
        rest = [ClaimSpec() if at in kept else spec for at, spec in enumerate(_specs(node, shape))]
        found = self._search(node, shape, rest, usage, view)
        if isinstance(found, Misfit):
            return found
        return tuple(kept.get(at, held) for at, held in enumerate(found))

    def _usage_without(self, held: Iterable[tuple[str, Allocation]], view: View) -> Usage:
        held, pools = list(held), self.inventory.pools
        usage = Usage(pools, view)
        with self.claims.without(held):
            for result in (result for _, allocation in held for result in allocation.devices):
                if (result.driver, result.pool) in pools:
                    usage.of((result.driver, result.pool))
        return usage

    def _take(self, node: NodeState, allocation: Allocation, usage: Usage) -> str | None:
        if not selects_node(allocation.node_selector, node.name, _labels(node)):
            return "no longer reaches the devices of its claim"
        for result in allocation.devices:
            if (device := self.inventory.find(result)) is None:
                return f"no longer has the device {result.pool}/{result.device}"
            if not result.admin_access:
                if not usage.fits(device, amounts := device.amounts(result.consumed)):
                    return f"has the device {result.pool}/{result.device} in another claim too"
                usage.take(device, amounts)
        return None

    def _unsuited(self, node: NodeState, spec: ClaimSpec, allocation: Allocation) -> str | None:
        requests = {each.name: each for alternatives in spec.requests for each in alternatives}
        for result in allocation.devices:
            request, device = requests.get(result.request), self.inventory.find(result)
            candidates = self.inventory.matches(node.name, request).candidates if request else ()
            if not any(each.device is device for each in candidates):
                return f"can no longer give the device {result.pool}/{result.device} to its claim"
        return None

    def _search(
        self, node: NodeState, shape: Shape, specs: list[ClaimSpec], usage: Usage, view: View
    ) -> _Held | Misfit:
        requests: list[list[Option]] = []
        for claim, spec in enumerate(specs):
            for alternatives in spec.requests:
                options, misfit = [], None
                for request in alternatives:
                    matches = self.inventory.matches(node.name, request)
                    if matches.error:
                        return Misfit("Other", f"where a selector of {_title(request)} fails")
                    if matches.is_unknown:
                        return Misfit("Other", "whose devices have not met its selectors yet")
                    found = self._option(claim, spec, request, matches, usage, view)
                    if isinstance(found, Misfit):
                        misfit = found if misfit is None or misfit.free is None else misfit
                    else:
                        options.append(found)
                if misfit and not options:
                    return misfit
                requests.append(options)
        if isinstance(picks := self._solve(shape, requests, usage), Misfit):
            return picks
        extra = extended_milli(node, shape) if len(specs) > len(shape.claims) else 0
        return tuple(
            self.held(_allocation(node, picks, claim), extra * (claim == len(shape.claims)))
            for claim in range(len(specs))
        )

    def _solve(
        self, shape: Shape, requests: list[list[Option]], usage: Usage
    ) -> list[Pick] | Misfit:
        """Most nodes are alike, so a search that runs out of steps is not repeated on each."""
        too_long = self.inventory.cache.too_long
        if shape in too_long and likeness(requests, usage) in too_long[shape]:
            return _GAVE_UP
        search = Search(usage)
        if (picks := search.solve(requests)) is not None:
            return picks
        if not search.gave_up:
            return Misfit("Other", "whose free devices cannot meet all its requests together")
        if sum(map(len, too_long.values())) >= MAX_REMEMBERED_SEARCHES:
            too_long.clear()
        too_long.setdefault(shape, set()).add(likeness(requests, usage))
        return _GAVE_UP

    def _option(
        self,
        claim: int,
        spec: ClaimSpec,
        request: DeviceRequest,
        matches: Matches,
        usage: Usage,
        view: View,
    ) -> Option | Misfit:
        candidates, barred = matches.candidates, matches.barred
        names = request.name, request.name.partition("/")[0]
        constraints = tuple(
            (position, each)
            for position, each in enumerate(spec.constraints)
            if not each.requests or any(name in each.requests for name in names)
        )
        count, suited = max(1, len(candidates)) if request.all else request.count, candidates
        for _, each in constraints:
            suited = tuple(c for c in suited if c.device.attribute(each.attribute))
        free = [c for c in suited if not c.amounts or usage.fits(c.device, c.amounts)]
        if count > MAX_DEVICES_PER_CLAIM:
            return Misfit(
                "Other", f"where {_title(request)} takes over {MAX_DEVICES_PER_CLAIM} devices"
            )
        if barred and (request.all or len(suited) < count):
            return Misfit("Other", barred)
        if len(free) < count:
            return _shortage(request, count, len(candidates), len(suited), len(free))
        # A pod that has to wait anyway takes the devices being vacated, and leaves the idle ones.
        if view is LATER and self.claims.leaving:
            pools = self.inventory.pools
            free.sort(key=lambda c: c.device.slot not in pools[c.device.pool].leaving)
        return Option(claim, request, count, free, constraints)


def _specs(node: NodeState, shape: Shape) -> list[ClaimSpec]:
    specs = [need.spec for need in shape.claims]
    if shape.extended and (extended := node.served_by_claim(shape)):
        specs.append(ClaimSpec(requests=tuple((each,) for each in extended)))
    return specs


def extended_milli(node: NodeState, shape: Shape) -> int:
    """A pod that asks for GPUs by a resource pays for them, whatever its devices say they are."""
    names = {each.name for each in node.served_by_claim(shape)}
    others = sum(each.count * (each.milli or 0) for each in shape.slices if each.resource in names)
    return others + shape.card_count * WHOLE_CARD_MILLI * (WHOLE_GPUS in names)


def _allows(standing: Standing, held: ClaimDevices, is_written: bool) -> bool:
    if standing.assumed and not same_devices(held.allocation, standing.assumed):
        return False
    if standing.is_full and not held.key:
        return False
    if held.replaces and standing.is_replaceable:
        return True
    return not standing.has_failed if is_written else standing.written is None


def _shortage(request: DeviceRequest, count: int, matching: int, suited: int, free: int) -> Misfit:
    if request.name == WHOLE_GPUS:
        return Misfit("Gpus", "", count * WHOLE_CARD_MILLI, free * WHOLE_CARD_MILLI)
    if not matching:
        return Misfit("Other", f"with no device for {_title(request)}")
    if suited < min(count, matching):
        return Misfit("Other", f"whose devices for {_title(request)} lack a constraint's attribute")
    return Misfit("Devices", _title(request), count, free)


def _title(request: DeviceRequest) -> str:
    return f'request "{request.name}" of class {request.device_class}'


def _labels(node: NodeState) -> dict[str, str]:
    return node.object.labels if node.object else {}


def _allocation(node: NodeState, picks: Sequence[Pick], claim: int) -> Allocation:
    own = [candidate for option, candidate in picks if option.claim == claim]
    return Allocation(
        devices=tuple(each.result for each in own),
        node_selector=_node_selector(node, [each.device for each in own]),
    )


def _node_selector(node: NodeState, devices: list[PoolDevice]) -> NodeSelector | None:
    """The nodes that reach all of them. A slice's selector has exactly one term."""
    if any(each.node or each.object.binds_to_node for each in devices):
        name = Requirement(key="metadata.name", operator="In", values=(node.name,))
        return (NodeTerm(fields=(name,)),)
    terms = [term for each in devices for term in each.node_selector or ()]
    labels = dict.fromkeys(requirement for term in terms for requirement in term.labels)
    fields = dict.fromkeys(requirement for term in terms for requirement in term.fields)
    return (NodeTerm(labels=tuple(labels), fields=tuple(fields)),) if terms else None
