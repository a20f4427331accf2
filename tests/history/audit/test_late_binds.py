"""A node fills up, or shrinks, while a bind to it waits for the binder."""

import pytest

from headrace_schemas import WatchLost, WatchResumed
from tests.core.fold.stories import cluster, fail, node, pod, succeed, tick
from tests.history.audit.planting import report_of

OTHER = pod("other", gpus=8, node="n", scheduler_name="other")
BOUND = pod("ours", gpus=8, node="n")


@pytest.fixture
def sim():
    sim = cluster(node("n", gpus=8), pod("ours", gpus=8))
    sim.reserve()
    return sim


def the_bind(sim):
    (command,) = sim.state.open_commands()
    return command


def blamed(sim):
    """The pods that the violations name, and those that the notices name."""
    report = report_of(sim)
    return tuple(
        [each.figures["pod"] for each in found.in_order()]
        for found in (report.violations, report.notices)
    )


@pytest.mark.parametrize("change", [OTHER, node("n", gpus=4), node("n", gpus=4, uid="anew")])
def test_a_bind_that_is_withdrawn_overbooks_nothing(sim, change):
    sim.create([change])
    tick(sim, 20_000)
    fail(sim, the_bind(sim))

    assert blamed(sim) == ([], [])


@pytest.mark.parametrize("has_outcome", [True, False])
@pytest.mark.parametrize(
    ("change", "excess"),
    [
        (OTHER, {"card": None, "resource": "gpu_milli", "used": 16_000, "capacity": 8000}),
        (node("n", 8, cpu=500), {"card": None, "resource": "cpu", "used": 1000, "capacity": 500}),
    ],
)
def test_a_bind_that_lands_late_is_the_one_at_fault(sim, change, excess, has_outcome):
    sim.create([change])
    filled = sim.state.chain.offset
    tick(sim, 20_000)
    if has_outcome:
        succeed(sim, the_bind(sim))
    sim.create([BOUND])
    sim.create([BOUND])

    assert blamed(sim) == (["ns/ours"], [])
    (found,) = report_of(sim).violations.in_order()
    assert (found.offset, found.kind, found.subject) == (filled + 2, "Overcommit", "n")
    assert found.figures == excess | {"pod": "ns/ours", "overtaken_at": filled, "late_ms": 20_000}


def test_in_an_idle_cluster_only_the_pods_own_news_tells_how_late(sim):
    sim.create([OTHER])
    sim.now_ms += 20_000
    succeed(sim, the_bind(sim))
    sim.create([BOUND])

    assert blamed(sim)[0] == ["ns/ours"]


def test_a_bind_that_was_under_way_is_named_and_no_violation(sim):
    sim.create([OTHER])
    succeed(sim, the_bind(sim))
    sim.create([BOUND])
    tick(sim, 20_000)
    sim.create([BOUND])

    assert blamed(sim) == ([], ["ns/ours"])


def test_a_lost_watch_leaves_open_when_it_landed(sim):
    sim.create([OTHER])
    sim.publish([WatchLost(kind="Pod", cause="gone")])
    tick(sim, 20_000)
    sim.publish([WatchResumed(kind="Pod")])
    sim.create([BOUND])

    assert blamed(sim) == ([], ["ns/ours"])


def test_a_bind_that_fits_again_when_it_lands_is_no_fault(sim):
    sim.create([OTHER])
    tick(sim, 20_000)
    sim.delete([OTHER])
    succeed(sim, the_bind(sim))

    assert blamed(sim) == ([], [])


def test_a_pod_that_comes_after_the_bind_or_never_fits_is_named_itself(sim):
    sim.create([pod("huge", gpus=9, node="n", scheduler_name="other")])
    sim.delete([pod("huge")])
    succeed(sim, the_bind(sim))
    sim.create([OTHER])

    assert blamed(sim) == ([], ["ns/huge", "ns/other"])
