"""`headrace shadow`"""

import pytest

from headrace.history.shadow_policy import marked
from headrace.simulation.cluster import Simulation
from headrace_schemas import Policy, Ticked
from tests.cli.inputs import log_of
from tests.history.small_objects import node, pod


@pytest.fixture
def shadow(headrace):
    """Of a log in which three pods have been pending beside an idle node for ten seconds."""
    cluster = Simulation(marked(Policy()), 1_000_000, keep_log=True)
    cluster.create([node("n1", 3), pod("a"), pod("b"), pod("c")])
    cluster.now_ms += 10_000
    cluster.publish([Ticked()])
    log = log_of(cluster.log)
    return lambda *arguments: headrace("shadow", "--log", log, *arguments)


def test_how_long_the_other_scheduler_has_is_a_setting(shadow):
    assert shadow("--json").json["counts"]["would_place"] == 0
    assert shadow("--pending-for=10s", "--json").json["counts"]["would_place"] == 3
    assert "above zero" in shadow("--pending-for=never").refusal


def test_every_difference_is_counted_and_the_latest_are_listed(shadow):
    found = shadow("--pending-for=5s", "--latest=1", "--json").json

    assert ([each["subject"] for each in found["differences"]], found["left_out"]) == (["ns/c"], 2)
    assert "2 earlier differences" in shadow("--pending-for=5s", "--latest=1").out


def test_a_log_without_a_shadow_is_refused(headrace, demo_log):
    assert "no shadow has written" in headrace("shadow", "--log", demo_log).refusal
