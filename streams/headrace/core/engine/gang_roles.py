"""A batch as roles, whose pods could swap places, in the order in which a search places them."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from headrace.core.engine.cycle_state import Batch
from headrace.core.engine.placement.affinity_and_spread import (
    domain_limits,
    imposed_on,
    selected_pods,
    selects,
)
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import Area
from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.nodes import LATER, View
from headrace.core.ledger.resources import Shape
from headrace.core.projections.jobs import Job, Part
from headrace.core.state import ClusterState
from headrace_schemas.rules import PodRules, PodTerm

_NO_RULES = PodRules()


@dataclass(slots=True, eq=False)
class Role:
    shape: Shape
    parts: tuple[Part, ...]
    """Those that hold it and have a topology rule, the widest first."""
    area: Area
    """The search narrows it as it chooses domains."""
    pods: Batch = field(default_factory=list)
    wanted: list["Role"] = field(default_factory=list)
    """The roles that its affinity asks for, and whose pods may open nodes to it."""
    companions: list["Role"] = field(default_factory=list)
    """Itself and those with which it must share a domain of each of its affinity terms."""

    @property
    def rules(self) -> PodRules:
        return self.shape.needs.pod_rules or _NO_RULES

    @property
    def unplaced(self) -> int:
        """Its pods are placed in order."""
        return len(self.pods) - bisect_left(self.pods, True, key=lambda pod: pod.node is None)


def roles_of(state: ClusterState, job: Job, batch: Batch, area: Area) -> list[Role]:
    rules = [
        rules for shape in dict.fromkeys(p.shape for p in batch) if (rules := shape.needs.pod_rules)
    ]
    terms = dict.fromkeys(term for each in rules for term in each.affinity + each.anti_affinity)
    selectors = dict.fromkeys(rule.selector for each in rules for rule in each.spread)
    parts = dict(_confined_parts(job.spec.layout, ()))
    roles: dict[Hashable, Role] = {}
    for pod in batch:
        own = parts[job.set_of(pod).name]
        # Most labels, such as a pod's index, make no difference to where it may go.
        labels = [selects(state, term, pod) for term in terms]
        labels += (matches(selector, pod.labels) for selector in selectors)
        innermost = own[-1].name if own else None
        barring = tuple(term for term, weight in imposed_on(state, pod) if weight is None)
        key = pod.shape, innermost, pod.membership.exclusive_label, barring, *labels
        roles.setdefault(key, Role(pod.shape, own, area)).pods.append(pod)
    found = list(roles.values())
    for terms_of_some in dict.fromkeys(each.affinity for each in rules if each.affinity):
        _link(state, found, terms_of_some)
    return found


def _confined_parts(part: Part, above: tuple[Part, ...]) -> Iterator[tuple[str, tuple[Part, ...]]]:
    """By leaf."""
    above = (*above, part) if part.confinement else above
    if not part.children:
        yield part.name, above
    for child in part.children:
        yield from _confined_parts(child, above)


def _link(state: ClusterState, roles: list[Role], terms: tuple[PodTerm, ...]) -> None:
    holders = [role for role in roles if role.rules.affinity == terms]
    matching = [role for role in roles if all(selects(state, t, role.pods[0]) for t in terms)]
    others = [role for role in matching if role not in holders]
    # With nobody to join, the first pod that matches fixes the domain of all that come after it.
    is_first = not selected_pods(state, terms, LATER).any()
    companions: list[Role] = []
    if is_first and len(others) < len(matching):
        companions, others = holders, []
    elif is_first and sum(len(role.pods) for role in others) == 1:
        companions = others + holders
    for role in holders:
        role.wanted, role.companions = others if role in matching else matching, companions


def order_matters(roles: list[Role]) -> bool:
    """If not, placing each pod on its best node finds room for as many as any way would."""
    rules = roles[0].rules
    limits = len(rules.anti_affinity) + sum(rule.required for rule in rules.spread)
    return len(roles) > 1 or bool(rules.affinity) or limits > 1


def hardest_first(state: ClusterState, roles: list[Role], view: View) -> list[Role]:
    """Those for which the nodes have the fewest places, and among those the largest.

    A subgroup with a topology rule stays together, since its domain is chosen for all of it.
    """
    places = {}
    for role in roles:
        each, nodes = slots(state.columns, role.shape, view), role.area.nodes
        each = each if nodes is None else each * nodes
        limits = domain_limits(state, role.pods[0], len(role.pods), each, ())
        in_limits = (np.minimum(domains.sums(each), most).sum() for domains, most in limits)
        places[role] = int(min((each.sum(), *in_limits)))
    members: dict[str, list[Role]] = {}
    for role in roles:
        for part in role.parts:
            members.setdefault(part.name, []).append(role)

    def hardness(some: Sequence[Role], pods_each: int | None = None) -> tuple[int, ...]:
        sizes = [[n * len(r.pods[:pods_each]) for n in r.shape.min_resources.basic] for r in some]
        return min(map(places.__getitem__, some)), *(-sum(n) for n in zip(*sizes, strict=True))

    of_part = {name: (False, hardness(some), name) for name, some in members.items()}
    return sorted(
        roles,
        key=lambda r: [*(of_part[part.name] for part in r.parts), (True, hardness([r], 1), "")],
    )


def wanted_first(roles: Sequence[Role]) -> list[Role]:
    """In their order, except that each comes after those that its affinity asks for."""
    ordered: dict[Role, None] = {}
    seen: set[Role] = set()
    stack = list(reversed(roles))
    while stack:
        seen.add(role := stack[-1])
        # One that has been seen is placed already, or waits for this one in its turn.
        if earlier := next((each for each in role.wanted if each not in seen), None):
            stack.append(earlier)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
