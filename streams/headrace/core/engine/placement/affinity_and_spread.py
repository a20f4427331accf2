"""Constraints between pods: affinity and anti-affinity, placed pods' too, and topology spread."""

from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from functools import partial
from typing import NamedTuple

import numpy as np

from headrace.core.engine.placement.node_resources import port_users, uses_port
from headrace.core.engine.placement.other_schedulers import nominated_rows, nominees_on
from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_labels import UNLABELLED, Domains
from headrace.core.projections.node_masks import Check, Ints, Mask
from headrace.core.projections.placed_pods import (
    Imposed,
    ImposedTerms,
    namespaces_of,
    rows_selected,
)
from headrace.core.state import ClusterState
from headrace_schemas.rules import PodRules, PodTerm, Selector, Spread

# More than any count of pods, so that a node outside every domain comes last.
UNLABELLED_SCORE = 1 << 32


class Conflict(NamedTuple):
    """Placed pods that keep a pod out of their domain: by anti-affinity, spread or a host port."""

    key: Hashable
    domain: Ints
    """Of each node."""
    counts: Ints
    """How many of them each node has."""
    excess: Ints
    """How many of them would have to leave each node's domain."""
    is_with: Callable[[PodState], bool]


def imposed_on(state: ClusterState, pod: PodState) -> list[Imposed]:
    """The placed pods' terms that speak of this pod."""
    if not state.allocations.imposed:
        return []
    terms = ImposedTerms.of(state.columns).that_may_select(pod)
    found = [imposed for imposed in terms if selects(state, imposed[0], pod)]
    return sorted(found, key=_imposed_order) if len(found) > 1 else found


def _imposed_order(imposed: Imposed) -> tuple[bytes, bool, int]:
    term, weight = imposed
    return term.encode(), weight is None, weight or 0


def inter_pod_checks(
    state: ClusterState, pod: PodState, rules: PodRules, imposed: list[Imposed], view: View
) -> Iterator[Check]:
    yield from affinity_checks(state, pod, rules.affinity, view)
    for term in rules.anti_affinity:
        near = _near(state, term, selected_pods(state, (term,), view))
        yield Check("PodAntiAffinity", term.topology_key, near == 0)
    barring: dict[str, Ints] = {}
    for term, weight in imposed:
        if weight is None:
            near = _near(state, term, _imposing(state, (term, weight), view))
            barring[term.topology_key] = near + barring.get(term.topology_key, 0)
    for topology_key in sorted(barring):
        yield Check("OthersAntiAffinity", topology_key, barring[topology_key] == 0)


def nominee_affinity_check(state: ClusterState, pod: PodState) -> Check:
    """As in kube-scheduler, another scheduler's nominee counts on its own node alone."""
    passes = np.ones(len(state.allocations.rows), np.bool_)
    for name, nominees in state.foreign_nominees.items():
        if (node := state.nodes.get(name)) and node.object:
            passes[node.row] = not any(
                weight is None
                and term.topology_key in node.object.labels
                and selects(state, term, other)
                for nominee in nominees.values()
                if nominee.priority >= pod.priority
                for one, other in ((pod, nominee), (nominee, pod))
                for term, weight in one.shape.imposed
            )
    return Check("Other", "barred by anti-affinity with another scheduler's nominated pod", passes)


def affinity_weights(
    state: ClusterState, rules: PodRules, imposed: list[Imposed], view: View
) -> Ints:
    """The summed weights of the preferences that each node would meet."""
    total = np.zeros(len(state.allocations.rows), np.int64)
    for preference in rules.preferences:
        term = preference.term
        total += preference.weight * _near(state, term, selected_pods(state, (term,), view))
    for term, weight in imposed:
        if weight is not None:
            total += weight * _near(state, term, _imposing(state, (term, weight), view))
    return total


def affinity_checks(
    state: ClusterState, pod: PodState, terms: tuple[PodTerm, ...], view: View
) -> Iterator[Check]:
    if not terms:
        return
    # As in kube-scheduler, a neighbour counts only if it matches all of the terms.
    neighbours = selected_pods(state, terms, view)
    nearby = [_near(state, term, neighbours) for term in terms]
    # The first of a set of pods that want one another has nobody to join.
    is_first = not any(near.any() for near in nearby) and all(
        selects(state, term, pod) for term in terms
    )
    for term, near in zip(terms, nearby, strict=True):
        labelled = state.columns.facts.labels.domains(term.topology_key).labelled
        yield Check("PodAffinity", term.topology_key, labelled if is_first else near > 0)


def selects(state: ClusterState, term: PodTerm, pod: PodState) -> bool:
    return (
        pod.namespace in term.namespaces
        or matches(term.namespace_selector, state.catalog.namespace_labels(pod.namespace))
    ) and matches(term.selector, pod.labels)


def selected_pods(state: ClusterState, terms: tuple[PodTerm, ...], view: View) -> Ints:
    reads_namespaces = any(term.namespace_selector for term in terms)

    def count(node: NodeState) -> int:
        pods = list(node.pods_in(view))
        for pod in pods if reads_namespaces else ():
            state.columns.rows_by_object["Namespace", pod.namespace].add(node.row)
        return sum(all(selects(state, term, pod) for term in terms) for pod in pods)

    def find() -> tuple[Set[int], int]:
        rows = (rows_selected(state.columns, namespaces_of(term), term.selector) for term in terms)
        return min(rows, key=len), 0

    return state.columns.sparse(("selected", terms, view), count, find)


def _imposing(state: ClusterState, imposed: Imposed, view: View) -> Ints:
    return state.columns.sparse(
        ("imposing", imposed, view),
        lambda node: sum(imposed in pod.shape.imposed for pod in node.pods_in(view)),
        lambda: (ImposedTerms.of(state.columns).rows(imposed), 0),
    )


def _near(state: ClusterState, term: PodTerm, per_node: Ints) -> Ints:
    return state.columns.facts.labels.domains(term.topology_key).totals(per_node)


def spread_checks(state: ClusterState, pod: PodState) -> Iterator[Check]:
    for rule, _, skew in _skews(state, pod):
        labelled = state.columns.facts.labels.domains(rule.topology_key).labelled
        yield Check("TopologySpread", rule.topology_key, labelled & (skew <= rule.max_skew))


def nominated_spread_check(state: ClusterState, pod: PodState) -> Check:
    """Or a victim's replacement would take back the place that its eviction freed, and go again."""
    passes = np.ones(len(state.allocations.rows), np.bool_)
    alike: dict[tuple[Shape, str], list[PodState]] = {}
    for each in state.allocations.nominated_with_spread:
        if each.job is not pod.job:
            alike.setdefault((each.shape, each.namespace), []).append(each)
    for (_, namespace), waiting in alike.items():
        first = min(waiting, key=lambda each: each.key)
        required = _spread_rules(first, required=True)
        rows = np.array([state.nodes[each.node or ""].row for each in waiting])
        for rule, _, skew in _skews(state, first):
            if _is_peer(namespace, rule.selector or None, pod):
                # The skew counts the waiting pod once more, although it is booked already.
                full = rows[skew[rows] - matches(rule.selector, first.labels) == rule.max_skew]
                of_row = state.columns.facts.labels.domains(rule.topology_key).of_row
                counted = _counted_nodes(state, first, rule, required)
                passes &= ~(np.isin(of_row, of_row[full]) & counted)
    return Check("Other", "where it would break the topology spread of a nominated pod", passes)


def _skews(state: ClusterState, pod: PodState) -> Iterator[tuple[Spread, Ints, Ints]]:
    """Each required rule, with every node's peers that count, and the skew with the pod there."""
    required = _spread_rules(pod, required=True)
    for rule in required:
        domains = state.columns.facts.labels.domains(rule.topology_key)
        counted = _counted_nodes(state, pod, rule, required)
        counts = domains.totals(peers := _peers(state, pod, rule) * counted)
        enough_domains = np.count_nonzero(np.bincount(domains.of_row[counted])) >= max(
            rule.min_domains, 1
        )
        emptiest = int(counts[counted].min()) if enough_domains else 0
        skew = counts + matches(rule.selector, pod.labels) - emptiest
        if state.foreign_nominees:
            nominees = _nominated_peers(state, pod, rule) * counted
            skew = skew + nominees
            # In the one emptiest domain they also raise the minimum, up to that of the others.
            if enough_domains:
                first = domains.of_row == domains.of_row[counted][counts[counted].argmin()]
                gap = counts.min(where=counted & ~first, initial=UNLABELLED_SCORE) - emptiest
                skew -= np.minimum(nominees, gap) * first
        yield rule, peers, skew


def domain_limits(
    state: ClusterState, pod: PodState, count: int, places: Ints, others: Sequence[PodState]
) -> Iterator[tuple[Domains, Ints]]:
    """By domain id, at most how many of `count` such pods their own rules let in.

    Each node has `places` for so many, and `others` stand for any other pods that are yet to come.
    """
    labels, rules = state.columns.facts.labels, pod.shape.needs.pod_rules
    for term in rules.anti_affinity if rules else ():
        if selects(state, term, pod):
            domains = labels.domains(term.topology_key)
            yield domains, np.where(np.arange(len(domains.ids)) == UNLABELLED, count, 1)
    required = _spread_rules(pod, required=True)
    for rule in required:
        is_peer = partial(_is_peer, pod.namespace, rule.selector or None)
        domains, counted = (
            labels.domains(rule.topology_key),
            _counted_nodes(state, pod, rule, required),
        )
        if is_peer(pod) and counted.any() and not any(map(is_peer, others)):
            peers, ids = (
                domains.sums(_peers(state, pod, rule) * counted),
                np.unique(domains.of_row[counted]),
            )
            # The emptiest domain ends with no more than it can hold, nor than the mean.
            emptiest = min(
                (peers + domains.sums(places))[ids].min(), (peers[ids].sum() + count) // len(ids)
            )
            yield domains, np.maximum(emptiest + rule.max_skew - peers, 0)


def conflicts_of(state: ClusterState, pod: PodState) -> list[Conflict]:
    """Those that keep it off some node, once the pods that are leaving have left."""
    needs = pod.shape.needs
    if not (needs.pod_rules or needs.host_ports or state.allocations.imposed):
        return []
    return [each for each in _conflicts(state, pod) if (each.excess > 0).any()]


def _conflicts(state: ClusterState, pod: PodState) -> Iterator[Conflict]:
    labels, rules, view = state.columns.facts.labels, pod.shape.needs.pod_rules, View.LATER
    for term in rules.anti_affinity if rules else ():
        domains, counts = labels.domains(term.topology_key), selected_pods(state, (term,), view)
        is_with = partial(selects, state, term)
        yield Conflict(term, domains.of_row, counts, domains.totals(counts), is_with)
    for imposed in imposed_on(state, pod):
        if imposed[1] is None:
            domains = labels.domains(imposed[0].topology_key)
            counts, is_with = _imposing(state, imposed, view), partial(_imposes, imposed)
            yield Conflict(imposed, domains.of_row, counts, domains.totals(counts), is_with)
    for rule, peers, skew in _skews(state, pod):
        domains = labels.domains(rule.topology_key)
        excess = np.where(domains.labelled, skew - rule.max_skew, UNLABELLED_SCORE)
        is_with = partial(_is_peer, pod.namespace, rule.selector or None)
        yield Conflict((pod.shape, rule), domains.of_row, peers, excess, is_with)
    for port in pod.shape.needs.host_ports or ():
        users = port_users(state.columns, port, view)
        yield Conflict(port, np.arange(len(users)), users, users, partial(uses_port, port))


def _imposes(imposed: Imposed, pod: PodState) -> bool:
    return imposed in pod.shape.imposed


def _is_peer(namespace: str, selector: Selector | None, pod: PodState) -> bool:
    return pod.namespace == namespace and matches(selector, pod.labels)


def spread_scores(state: ClusterState, pod: PodState) -> Ints:
    """How many peers each node's domains hold, over the constraints that are only preferred."""
    preferred = _spread_rules(pod, required=False)
    total = np.zeros(len(state.allocations.rows), np.int64)
    for rule in preferred:
        domains = state.columns.facts.labels.domains(rule.topology_key)
        counts = domains.totals(
            _peers(state, pod, rule) * _counted_nodes(state, pod, rule, preferred)
        )
        total += np.where(domains.labelled, counts, UNLABELLED_SCORE)
    return total


def _spread_rules(pod: PodState, required: bool) -> list[Spread]:
    rules = pod.shape.needs.pod_rules
    return [rule for rule in rules.spread if rule.required == required] if rules else []


def _counted_nodes(
    state: ClusterState, pod: PodState, rule: Spread, siblings: Sequence[Spread]
) -> Mask:
    facts, admission = state.columns.facts, state.columns.admission(pod.shape)
    counted = admission.selected if rule.honors_affinity else facts.labels.present
    if rule.honors_taints:
        counted = counted & admission.tolerated
    for sibling in siblings:
        counted = counted & facts.labels.domains(sibling.topology_key).labelled
    return counted


def _peers(state: ClusterState, pod: PodState, rule: Spread) -> Ints:
    # Here alone an empty selector counts nobody, as in kube-scheduler.
    selector, namespace = rule.selector or None, pod.namespace
    return state.columns.sparse(
        ("peers", namespace, selector),
        lambda node: sum(
            not other.leaving and _is_peer(namespace, selector, other)
            for other in node.pods.values()
        ),
        lambda: (rows_selected(state.columns, [namespace], selector), 0),
    )


def _nominated_peers(state: ClusterState, pod: PodState, rule: Spread) -> Ints:
    def count(node: NodeState) -> int:
        return sum(
            other.namespace == pod.namespace and matches(rule.selector, other.labels)
            for other in nominees_on(state, node, pod.priority)
        )

    name = "nominated peers", pod.namespace, rule.selector, pod.priority
    return state.columns.sparse(name, count, lambda: (nominated_rows(state), 0))
