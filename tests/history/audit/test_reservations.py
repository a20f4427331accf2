"""Decisions that break a Reservation, which the fold accepts and only the audit can find."""

import pytest

from headrace_schemas import Group, NextJob, Requirement, Reservation, ReservedNodes
from tests.core.fold import stories
from tests.history.audit.planting import (
    HOUR_MS,
    bind,
    decision,
    evict,
    gang,
    notices,
    plant,
    queue,
    queued,
    violations,
)

SOON_MS = stories.START_MS + HOUR_MS
LACKS_LABEL = (Requirement(key="gpu", operator="DoesNotExist"),)


def window(start_ms=SOON_MS, **fields):
    fields = fields if "selector" in fields else {"nodes": ("n",), **fields}
    return Reservation(name="r", uid="r", start_ms=start_ms, end_ms=start_ms + HOUR_MS, **fields)


@pytest.fixture
def sim():
    return stories.cluster()


def cluster(sim, *objects, preemptible=True, limit_ms=None):
    pod = queued("a", "team", preemptible)
    wishes = pod.membership.wishes.model_copy(update={"deadline_ms": limit_ms})
    pod = pod.model_copy(
        update={"membership": pod.membership.model_copy(update={"wishes": wishes})}
    )
    queues = queue("org", quota=8000), queue("team", quota=8000, parent="org")
    sim.create([stories.node("n"), *queues, pod, *objects])


@pytest.mark.parametrize(
    ("reservation", "pod", "yields_to", "is_wrong"),
    [
        (window(), {}, None, True),
        (window(selector=LACKS_LABEL), {}, None, True),
        (window(), {"limit_ms": HOUR_MS + 1}, None, True),
        (window(), {"preemptible": False}, ("r",), True),
        (window(stories.START_MS), {"limit_ms": 1}, ("r",), True),
        (window(), {"limit_ms": HOUR_MS}, None, False),
        (window(), {}, ("r",), False),
        (window(queues=("org",)), {}, None, False),
        (window(stories.START_MS - HOUR_MS), {}, None, False),
        (window(selector=(), count=1), {}, None, False),
    ],
)
def test_a_bind_to_a_reserved_node(sim, reservation, pod, yields_to, is_wrong):
    cluster(sim, reservation, **pod)

    offset = plant(sim, bind("a", 0, yields_to=yields_to))

    assert violations(sim) == [(offset, "ReservedNode", "ns/a")] * is_wrong


def test_the_nodes_that_a_decision_chose_count(sim):
    cluster(sim, window(selector=(), count=1))
    chosen = (ReservedNodes(reservation="r", uid="r", nodes=("n",)),)

    offset = plant(sim, bind("a", 0), reserved_nodes=chosen)

    assert violations(sim) == [(offset, "ReservedNode", "ns/a")]


def test_one_that_came_after_the_basis_is_only_a_notice(sim):
    cluster(sim)
    late = decision(sim, bind("a", 0))
    sim.create([window()])

    stories.append(sim, late)

    assert notices(sim) == [(sim.state.chain.offset, "ReservedNode", "ns/a")]


@pytest.mark.parametrize(
    ("yields_to", "elapsed_ms", "is_wrong"),
    [(("r",), HOUR_MS, False), (None, HOUR_MS, True), (("r",), HOUR_MS - 1, True)],
)
def test_an_eviction_needs_the_start_and_a_warning(sim, yields_to, elapsed_ms, is_wrong):
    cluster(sim)
    plant(sim, bind("a", 0, yields_to=yields_to))
    sim.schedule()
    sim.create([window()])
    stories.tick(sim, elapsed_ms)

    offset = plant(sim, evict("a", reservation="r"), action="evict_for_reservation", job="ns/a")

    assert violations(sim) == [(offset, "ForbiddenEviction", "ns/a")] * is_wrong


@pytest.mark.parametrize("named", ["ns/a", "ns/another"])
def test_only_the_job_that_a_next_job_names_is_served_for_it(sim, named):
    cluster(sim, NextJob(name="paper", uid="p", job=named))
    group = Group(job="ns/a", steps=(bind("a", 0),), next_job="paper")

    offset = plant(sim, groups=(group,))

    assert violations(sim) == [(offset, "NotNext", "ns/a")] * (named != "ns/a")


@pytest.mark.parametrize("earlier_node", ["n", "other"])
def test_only_a_gang_that_is_in_the_way_may_add_a_pod_before_the_start(sim, earlier_node):
    group, first, second = gang(2)
    nodes = stories.node("n", gpus=2), stories.node("other")
    sim.create([*nodes, group, first.model_copy(update={"node": earlier_node}), second, window()])

    offset = plant(sim, groups=(Group(job="ns/g", steps=(bind("g1", 1),)),))

    assert violations(sim) == [(offset, "ReservedNode", "ns/g1")] * (earlier_node != "n")
