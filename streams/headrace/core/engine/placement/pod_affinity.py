"""Pod affinity and anti-affinity, both the pod's own and those of the pods already placed."""

from collections.abc import Iterator

import numpy as np

from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.selectors import matches
from headrace.core.projections.node_filters import Check, Ints
from headrace.core.state import ClusterState
from headrace_schemas.rules import PodRules, PodTerm

Imposed = tuple[PodTerm, int | None]


def imposed_on(state: ClusterState, pod: PodState) -> list[Imposed]:
    """The placed pods' terms that speak of this pod."""
    return [imposed for imposed in state.allocations.imposed if _selects(state, imposed[0], pod)]


def neighbour_checks(
    state: ClusterState, pod: PodState, rules: PodRules, imposed: list[Imposed], view: View
) -> Iterator[Check]:
    yield from _affinity_checks(state, pod, rules.affinity, view)
    for term in rules.anti_affinity:
        near = _near(state, term, _selected(state, (term,), view))
        yield Check("PodAntiAffinity", term.topology_key, near == 0)
    barring: dict[str, Ints] = {}
    for term, weight in imposed:
        if weight is None:
            near = _near(state, term, _imposing(state, (term, weight), view))
            barring[term.topology_key] = near + barring.get(term.topology_key, 0)
    for topology_key in sorted(barring):
        yield Check("OthersAntiAffinity", topology_key, barring[topology_key] == 0)


def attraction(state: ClusterState, rules: PodRules, imposed: list[Imposed], view: View) -> Ints:
    """The summed weights of the preferences that each node would meet."""
    total = np.zeros(len(state.allocations.rows), np.int64)
    for preference in rules.preferences:
        term = preference.term
        total += preference.weight * _near(state, term, _selected(state, (term,), view))
    for term, weight in imposed:
        if weight is not None:
            total += weight * _near(state, term, _imposing(state, (term, weight), view))
    return total


def _affinity_checks(
    state: ClusterState, pod: PodState, terms: tuple[PodTerm, ...], view: View
) -> Iterator[Check]:
    if not terms:
        return
    # As in kube-scheduler, a neighbour counts only if it matches all of the terms.
    neighbours = _selected(state, terms, view)
    nearby = [_near(state, term, neighbours) for term in terms]
    # The first of a set of pods that want one another has nobody to join.
    is_first = not any(near.any() for near in nearby) and all(
        _selects(state, term, pod) for term in terms
    )
    for term, near in zip(terms, nearby, strict=True):
        labelled = state.columns.facts.labels.domains(term.topology_key).labelled
        yield Check("PodAffinity", term.topology_key, labelled if is_first else near > 0)


def _selects(state: ClusterState, term: PodTerm, pod: PodState) -> bool:
    return (
        pod.namespace in term.namespaces
        or matches(term.namespace_selector, state.catalog.namespace_labels(pod.namespace))
    ) and matches(term.selector, pod.labels)


def _selected(state: ClusterState, terms: tuple[PodTerm, ...], view: View) -> Ints:
    return state.columns.per_node(
        ("selected", terms, view),
        lambda node: sum(
            all(_selects(state, term, pod) for term in terms) for pod in node.pods_in(view)
        ),
    )


def _imposing(state: ClusterState, imposed: Imposed, view: View) -> Ints:
    return state.columns.per_node(
        ("imposing", imposed, view),
        lambda node: sum(imposed in pod.shape.imposed for pod in node.pods_in(view)),
    )


def _near(state: ClusterState, term: PodTerm, per_node: Ints) -> Ints:
    return state.columns.facts.labels.domains(term.topology_key).totals(per_node)
