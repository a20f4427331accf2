"""Topology spread constraints."""

from collections.abc import Iterator, Sequence

import numpy as np

from headrace.core.ledger.pods import PodState
from headrace.core.ledger.selectors import matches
from headrace.core.projections.node_filters import Check, Ints, Mask
from headrace.core.state import ClusterState
from headrace_schemas.rules import Spread

# More than any count of pods, so that a node outside every domain comes last.
UNLABELLED_CROWDING = 1 << 32


def spread_checks(state: ClusterState, pod: PodState, rules: Sequence[Spread]) -> Iterator[Check]:
    required = [rule for rule in rules if rule.required]
    for rule in required:
        domains = state.columns.facts.labels.domains(rule.topology_key)
        counted = _counted_nodes(state, pod, rule, required)
        crowds = domains.totals(_peers(state, pod, rule) * counted)
        enough_domains = np.count_nonzero(np.bincount(domains.of_row[counted])) >= max(
            rule.min_domains, 1
        )
        emptiest = int(crowds[counted].min()) if enough_domains else 0
        skew = crowds + matches(rule.selector, pod.labels) - emptiest
        yield Check("TopologySpread", rule.topology_key, domains.labelled & (skew <= rule.max_skew))


def crowding(state: ClusterState, pod: PodState, rules: Sequence[Spread]) -> Ints:
    """How many peers each node's domains hold, over the constraints that are only wishes."""
    wishes = [rule for rule in rules if not rule.required]
    total = np.zeros(len(state.allocations.rows), np.int64)
    for rule in wishes:
        domains = state.columns.facts.labels.domains(rule.topology_key)
        crowds = domains.totals(_peers(state, pod, rule) * _counted_nodes(state, pod, rule, wishes))
        total += np.where(domains.labelled, crowds, UNLABELLED_CROWDING)
    return total


def _counted_nodes(
    state: ClusterState, pod: PodState, rule: Spread, siblings: Sequence[Spread]
) -> Mask:
    facts = state.columns.facts
    admission = facts.admission(pod.shape)
    counted = admission.selected if rule.honors_affinity else facts.labels.present
    if rule.honors_taints:
        counted = counted & admission.tolerated
    for sibling in siblings:
        counted = counted & facts.labels.domains(sibling.topology_key).labelled
    return counted


def _peers(state: ClusterState, pod: PodState, rule: Spread) -> Ints:
    # Here alone an empty selector counts nobody, as in kube-scheduler.
    selector, namespace = rule.selector or None, pod.namespace
    return state.columns.per_node(
        ("peers", namespace, selector),
        lambda node: sum(
            other.namespace == namespace and not other.leaving and matches(selector, other.labels)
            for other in node.pods.values()
        ),
    )
