"""Faults that other GPU schedulers have had in production."""

from headrace.core.table_rows import node_rows, queue_rows
from headrace_schemas import WatchLost
from tests.core.fold.stories import (
    claim,
    cluster,
    fail,
    node,
    places,
    pod,
    relist,
    succeed,
    tick,
    told,
    tracked,
)

WATCH_DOWN = [WatchLost(kind="Pod", cause="connection reset")]


def test_failover_does_not_book_a_card_twice():
    sim = cluster(node("n1", gpus=2), pod("a"))
    sim.reserve()

    claim(sim, "allocator")
    sim.create([pod("a"), pod("b"), pod("c")])
    sim.schedule()

    assert [card.pods for card in node_rows(sim.state)["n1"].cards] == [("ns/a",), ("ns/b",)]
    assert told(sim, "c").reason == "PodSchedulingErrors"


def test_missed_deletion_leaks_no_cards():
    sim = cluster(node("n1", gpus=8), pod("old", gpus=8))
    sim.schedule()
    sim.publish(WATCH_DOWN)

    relist(sim, "Pod")

    assert queue_rows(sim.state)["default"].allocated.gpu == 0
    sim.create([pod("replacement", gpus=8)])
    sim.schedule()
    assert places(sim) == {"replacement": "n1"}


def test_pod_recreated_under_its_name_is_charged_where_it_now_runs():
    sim = cluster(node("n1", gpus=4), node("n2", gpus=4), pod("w-0", gpus=4, uid="1", node="n1"))

    sim.create([pod("w-0", gpus=4, uid="2", node="n2"), pod("next", gpus=4)])
    sim.schedule()

    assert places(sim) == {"w-0": "n2", "next": "n1"}
    assert tracked(sim, "w-0").uid == "2"
    assert [row.used["cpu"] for row in node_rows(sim.state).values()] == [1000, 1000]


def test_bind_that_is_always_refused_starves_nobody():
    sim = cluster(node("n1"), pod("a", created_ms=1), pod("b", created_ms=2))
    messages = []

    for _ in range(10):
        for bind in sim.reserve():
            if bind.pod == "ns/a":
                fail(sim, bind, "admission webhook denied the request")
            else:
                succeed(sim, bind)
        if tracked(sim, "a").report:
            messages.append(told(sim, "a").message)
        tick(sim, 200)

    assert messages[0] == "Binding to n1 failed: admission webhook denied the request"
    assert (tracked(sim, "a").stage, tracked(sim, "b").stage) == ("pending", "bound")
