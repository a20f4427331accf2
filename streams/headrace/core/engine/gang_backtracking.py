"""Each pod's choices in a search of free resources, without those that cannot lead to a placement.

Before each pod it counts whether the pods that are left could still fit. After a node has led to
a dead end, it skips the nodes that are like it, for that pod and for the rest of its role. Counts
only ever rule a choice out: whether a pod fits is judged by the filters, as for any other pod.
"""

from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.gang_roles import Role
from headrace.core.engine.placement.affinity_and_spread import domain_limits, selected_pods
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import FILTERS, Area, NodeSearch, blocker
from headrace.core.ledger.device_model import allocation_of_cards
from headrace.core.ledger.nodes import LATER, NOW, View
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_labels import Domains
from headrace.core.projections.node_masks import Ints, Mask

# The next so many roles are counted before each pod.
MAX_COUNTED_ROLES = 12
# Of one resource on a node, in the largest unit that divides all requests for it.
MAX_SUMMED_UNITS = 1024
# Amounts are scaled down to this, so that no sum over all nodes overflows.
_AMOUNT_BITS = 40


class Backtracking:
    def __init__(self, cycle: Cycle, roles: list[Role], view: View, steps: int) -> None:
        """The roles are in the order in which they are placed."""
        self._cycle, self._state, self._view = cycle, cycle.state, view
        self._roles = roles
        self._position = {pod: index for index, role in enumerate(roles) for pod in role.pods}
        self._untried = dict.fromkeys(roles, cycle.state.columns.facts.labels.present)
        """Without the nodes where one more of its pods is known to lead nowhere."""
        self.steps, self.last_step, self.gave_up = 1, steps, False
        self.dead_ends = dict.fromkeys(roles, 0)

    def take_step(self) -> bool:
        self.gave_up |= self.steps >= self.last_step
        self.steps += (may := self.steps < self.last_step)
        return may

    def placements(self, pod: PodState, area: Area) -> Iterator[None]:
        cycle, roles = self._cycle, self._roles[self._position[pod] :][:MAX_COUNTED_ROLES]
        role, savepoint = roles[0], cycle.trial.savepoint()
        if not (room := self._room(roles)):
            return
        before, untried, kinds = self._untried[role], room.places[0] > 0, None
        # Thousands of pods may be waiting here, and each would hold a row for every node.
        del room
        while untried.any() and self.take_step():
            if not cycle.place_free(pod, area.narrowed(untried), self._view is LATER):
                self.dead_ends[role] += 1
                break
            self._untried[role], row = untried, cycle.trial.placement_of(pod).node.row
            yield
            if pod.shape.is_fraction:
                yield from self._on_other_cards(pod)
            cycle.trial.roll_back(savepoint)
            self._untried[role] = before
            if self.steps < self.last_step:
                kinds = self._kinds_of_node(roles) if kinds is None else kinds
                untried = untried & (kinds != kinds[row])

    def _on_other_cards(self, pod: PodState) -> Iterator[None]:
        """Of the node that it is on: one card for each amount that is free, the fullest first."""
        trial, shape, is_nominated = self._cycle.trial, pod.shape, pod.nominated
        first, view = trial.placement_of(pod), LATER if pod.nominated else NOW
        node = first.node
        # These leave a pod no free choice of cards.
        if node.is_short_of_slots(view) or node.name in self._state.foreign_nominees:
            return
        trial.release(pod)
        free, savepoint = node.free_per_card(view), trial.savepoint()
        others = {left: card for card, left in reversed(list(enumerate(free)))}
        others.pop(free[first.allocation.cards[-1]])
        for _, card in sorted(others.items()):
            cards = tuple(sorted((*first.allocation.cards[:-1], card)))
            allocation = allocation_of_cards(node.cards, node.rates, shape, cards)
            is_no_dearer = allocation.charge <= first.allocation.charge
            if is_no_dearer and node.can_fit(shape, allocation, view) and self.take_step():
                trial.book(pod, first._replace(allocation=allocation), is_nominated)
                yield
                trial.roll_back(savepoint)

    def _room(self, roles: list[Role]) -> "_Room | None":
        """None if these roles' pods cannot all fit."""
        places, counts = [], [role.unplaced for role in roles]
        for role, count in zip(roles, counts, strict=True):
            if (each := self._places(role, count)) is None:
                self.dead_ends[role] += 1
                return None
            places.append(each)
        room = _Room(self._cycle, self._view, roles, np.array(places), counts)
        self.dead_ends[roles[0]] += not (is_enough := room.is_enough())
        return room if is_enough else None

    def _places(self, role: Role, count: int) -> Ints | None:
        """At most how many more of its pods each node could take. None if that is too few."""
        state, pod = self._state, role.pods[-1]
        if blocker(state, pod):
            return None
        search = NodeSearch(state, pod, self._view, role.area)
        places = np.minimum(slots(state.columns, role.shape, self._view), count)
        places = places * self._untried[role]
        if role.shape.needs.host_ports:
            places = np.minimum(places, 1)
        # Placing other pods can open a node that these two close.
        awaits = any(each.unplaced for each in role.wanted)
        may_open = ("TopologySpread", "PodAffinity") if awaits else ("TopologySpread",)
        for each in FILTERS:
            for check in each.checks(search) if not each.in_costs and each.applies(search) else ():
                places = places if check.constraint in may_open else places * check.passes
        for domains in self._shared_domains(role):
            places = places * (domains.totals(places) >= count)
        others = [each.pods[-1] for each in self._roles if each is not role] if search.rules else []
        for domains, most in domain_limits(state, pod, count, places, others):
            places = np.minimum(places, most[domains.of_row])
            outside = places[~domains.labelled].sum()
            if np.minimum(domains.sums(places), most).sum() + outside < count:
                return None
        return places if places.sum() >= count else None

    def _shared_domains(self, role: Role) -> Iterator[Domains]:
        """Of each, one domain must hold all of its pods."""
        labels = self._state.columns.facts.labels
        for part in role.parts:
            if (rule := part.confinement) and rule.required_depth:
                yield labels.nested(rule.levels, rule.required_depth)
        for term in role.rules.affinity if role.companions else ():
            yield labels.domains(term.topology_key)

    def _kinds_of_node(self, roles: list[Role]) -> Ints:
        """Equal for nodes that would serve the pods that are left equally."""
        state, view, room = self._state, self._view, self._room(roles)
        assert room is not None
        labels = state.columns.facts.labels
        traits = [*room.places, *room.usable]
        for role in roles:
            traits += (domains.of_row for domains in self._shared_domains(role))
            traits += (
                labels.domains(r.topology_key).of_row for r in role.rules.spread if r.required
            )
            for term in role.rules.affinity + role.rules.anti_affinity:
                domains = labels.domains(term.topology_key)
                # A node that is a domain of its own differs from another such only by its pods.
                is_alone = domains.totals(np.ones_like(domains.of_row)) == 1
                traits.append(
                    np.where(is_alone, -1 - selected_pods(state, (term,), view), domains.of_row)
                )
        if any(role.shape.is_fraction for role in roles):
            traits += list(np.sort(state.columns.free_per_card(view)).T)
        table = np.array(traits)
        order = np.lexsort(table)
        kinds = np.zeros_like(order)
        kinds[order[1:]] = np.diff(table[:, order]).any(axis=0).cumsum()
        return kinds


class _Room:
    """What each node has for some roles. Arrays go by role or by resource, and then by node."""

    def __init__(
        self, cycle: Cycle, view: View, roles: Sequence[Role], places: Ints, counts: list[int]
    ) -> None:
        columns, shapes = cycle.state.columns, [role.shape for role in roles]
        self.places, self._counts = places, np.array(counts)
        names = {name for shape in shapes for name, _ in shape.requests}
        asked = [
            ([dict(shape.requests).get(name, 0) for shape in shapes], columns.free(name, view))
            for name in sorted(names)
            if not any(shape.has_slice(name) for shape in shapes)
        ]
        if columns.has_only_plain_cards:
            gpus = [shape.gpu_milli if shape.is_simple else 0 for shape in shapes]
            asked.append((gpus, columns.free_gpu_milli(view)))
        shifts = [
            max(0, (max(each) * sum(counts)).bit_length() - _AMOUNT_BITS) for each, _ in asked
        ]
        scaled = list(zip(asked, shifts, strict=True))
        self._requests: Ints = np.array([[n >> by for n in each] for (each, _), by in scaled])
        self._free: Ints = np.array([np.maximum(free, 0) >> by for (_, free), by in scaled])
        self.usable = np.minimum(self._free, self._requests @ places)
        """What is free, as far as these pods could use it."""

    def is_enough(self) -> bool:
        """Pods that fit only on some nodes need no more than those nodes have."""
        nodes = self.places > 0
        groups = {tuple((nodes <= own).all(axis=1).tolist()) for own in nodes}
        for group in (*groups, (True,) * len(nodes)):
            if sum(group) > 1 and not self._holds(np.array(group)):
                return False
        return True

    def _holds(self, roles: Mask) -> bool:
        requests, counts = self._requests[:, roles], self._counts[roles]
        usable = np.minimum(self._free, requests @ self.places[roles])
        spare = usable.sum(axis=1) - requests @ counts
        if (spare < 0).any():
            return False
        # Some of what is free may be left over, whichever pods a node takes.
        for sizes, free, most_wasted in zip(requests.tolist(), usable, spare, strict=True):
            if (unit := gcd(*sizes)) and (most := int(free.max()) // unit) <= MAX_SUMMED_UNITS:
                sums = _largest_sums([size // unit for size in sizes], counts.tolist(), most)
                if (free - sums[free // unit] * unit).sum() > most_wasted:
                    return False
        return True


def _largest_sums(sizes: list[int], counts: list[int], most: int) -> Ints:
    """For each amount up to `most`, the largest part of it that some of these add up to."""
    sums = 1  # A bit for each.
    for size, count in zip(sizes, counts, strict=True):
        for _ in range(min(count, most // size) if size else 0):
            sums |= sums << size & (2 << most) - 1
    bits = np.unpackbits(
        np.frombuffer(sums.to_bytes(most // 8 + 1, "little"), np.uint8), bitorder="little"
    )
    return np.maximum.accumulate(np.arange(len(bits)) * bits)
