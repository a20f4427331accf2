import json
from pathlib import Path

import pytest

from headrace.core.ledger.resources import RESOURCES, UNLIMITED, resources_of
from headrace.core.projections.fair_share_tree import USAGE_SCALE, QueueTree
from headrace.core.projections.queue_info import RATIO_SCALE, QueueShares
from headrace_schemas.queues import Allowance, Queue

CASES = json.loads((Path(__file__).parents[2] / "cases/fair-share-cases.json").read_text())["cases"]
SCALE = {"gpu": 1000, "cpu": 1, "memory": 1}

# Where we differ on purpose: no share passes what the queue may have, so b gets the rest.
DIFFERENCES = {"fs-071": {"a": {"gpu": 1.6}, "b": {"gpu": 1.4}}}


def of_kind(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def inward(figure, resource):
    return -1 if figure == -1 else round(figure * SCALE[resource])


def amounts(by_resource, field=None):
    figures = (
        by_resource.get(r, {}).get(field, 0) if field else by_resource.get(r, 0) for r in RESOURCES
    )
    return resources_of(map(inward, figures, RESOURCES))


def outward(figures, resources):
    pairs = zip(RESOURCES, figures.basic, strict=True)
    return {r: -1 if n == UNLIMITED else n / SCALE[r] for r, n in pairs if r in resources}


def queue_of(given):
    allowances = {
        resource: Allowance(
            quota=inward(given[resource].get("quota", 0), resource),
            limit=inward(given[resource]["limit"], resource),
            weight_milli=given[resource].get("weight", 0) * 1000,
        )
        for resource in RESOURCES
        if resource in given
    }
    named = {"name": given.get("name", "q"), "parent": given.get("parent")}
    ranked = {"priority": given.get("priority", 100), "created_ms": given.get("created", 0)}
    return Queue(uid="", **named, **ranked, **allowances)


def shares_of(case):
    given = case["input"]["shares"]
    shares = QueueShares.of(queue_of(given))
    shares.request = amounts(given, "request")
    shares.set_fair_share(amounts(given, "fair_share"), amounts(case["input"].get("total", {})))
    return shares


@of_kind("divide")
def test_division(case):
    given = case["input"]
    tree = QueueTree(map(queue_of, given["queues"]), amounts(given["total"]))
    for queue in given["queues"]:
        shares = tree.queues[queue["name"]]
        shares.request = amounts(queue, "request")
        shares.usage = resources_of(
            round(queue.get(r, {}).get("usage", 0) * USAGE_SCALE) for r in RESOURCES
        )

    tree.divide(given["k"] * 1000)

    for name, wanted in DIFFERENCES.get(case["id"], case["expected"]["fair_share"]).items():
        assert outward(tree.queues[name].fair_share, wanted) == pytest.approx(wanted, abs=1e-9)
    for resource, left in case["expected"].get("undivided", {}).items():
        given_out = sum(outward(top.fair_share, [resource])[resource] for top in tree.tops)
        assert max(0, given["total"][resource] - given_out) == pytest.approx(left, abs=1e-9)


@of_kind("dominant_share")
def test_dominant_share(case):
    share = shares_of(case).dominant_share(amounts(case["input"]["shares"], "allocated").basic)

    assert share / RATIO_SCALE == pytest.approx(case["expected"], abs=1e-9)


@of_kind("allocatable")
def test_allocatable(case):
    assert outward(shares_of(case).allocatable, case["expected"]) == case["expected"]


@of_kind("requestable")
def test_requestable(case):
    assert outward(shares_of(case).requestable, case["expected"]) == case["expected"]
