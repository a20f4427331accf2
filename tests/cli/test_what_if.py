"""`headrace what-if`"""

import asyncio
import csv
import random
from pathlib import Path

import pytest

from headrace.simulation.objects import gpu_queue
from headrace_schemas.groups import Membership, Wishes
from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.cli.inputs import RECLAIMED_AT, manifests, trace, write
from tests.history.small_objects import node as small_node
from tests.history.small_objects import pod as small_pod
from tests.history.stored import store
from tests.history.what_if.asking import History


@pytest.fixture
def what_if(headrace, demo_log):
    return lambda *arguments: headrace("what-if", "--log", demo_log, *arguments)


def test_the_demo_is_reproduced_exactly(what_if):
    result = what_if("--json").json

    assert result["reproduced"]
    assert result["recorded"] == result["baseline"] == result["rerun"]
    assert {
        "pods": 14,
        "never_started": 2,
        "wait_p50_s": 0,
        "wait_p95_s": 1800,
        "evictions": 4,
        "gpu_hours": 6.667,
    }.items() <= result["rerun"]["queues"]["vision"].items()
    assert "reproduces the record exactly" in what_if().out


@pytest.mark.parametrize("flags", [(), ("--fill",)], ids=["timed", "fill"])
def test_a_simulated_trace_is_reproduced_exactly(headrace, flags):
    chance, pods = random.Random(1), []
    for number in range(60):
        size, created = chance.choice(["1,1000", "2,1000", "1,300", "0,0"]), chance.randrange(40)
        pods.append(f"p{number},1000,1024,{size},,{created},{created + chance.randrange(20)}")
    simulate = trace(["n1,32000,65536,4,T4", "n2,32000,65536,2,T4"], pods)
    figures = headrace(*simulate, *flags, "--log=trace.db", "--json").json

    result = headrace("what-if", "--log=trace.db", "--policy=spread", "--json").json

    assert result["reproduced"]
    assert result["baseline"]["total"]["never_started"] == figures["unplaced"] > 0
    assert result["rerun"]["placements_hash"] != result["recorded"]["placements_hash"]


def test_another_node_spares_the_victims(what_if):
    files = manifests(node("a100-4", labels={"nvidia.com/gpu.product": "A100"}))

    result = what_if("--apply", files, "--json").json
    table = what_if("--apply", files).out

    assert result["changes"] == ["add Node a100-4"]
    assert result["rerun"]["total"]["evictions"] < result["recorded"]["total"]["evictions"]
    assert all(word in table for word in ("Recorded", "What if", "vision", "Assumptions"))


def test_csv_has_the_figures_of_the_json(what_if):
    rows = list(csv.DictReader(what_if("--remove", "node/a100-3", "--csv").out.splitlines()))
    result = what_if("--remove", "node/a100-3", "--json").json

    for row in rows:
        run = result[row["run"]]
        figures = (run["queues"] | run["parents"] | {"": run["total"]})[row["queue"]]
        assert {name: float(row[name]) if row[name] else None for name in figures} == figures
    assert {(row["run"], row["queue"]) for row in rows} >= {("rerun", ""), ("recorded", "vision")}


def test_a_queue_that_is_named_like_a_formula_stays_text_in_csv(headrace):
    named = Membership(wishes=Wishes(queue="=1+1"))
    history = History(small_node("n1"), gpu_queue("=1+1", 1000), small_pod("a", membership=named))
    asyncio.run(store(Path("log.db"), history.log))

    assert "\nrerun,'=1+1,0,1," in headrace("what-if", "--log=log.db", "--csv").out


def test_a_search_says_how_many_nodes_and_what_it_tried(what_if):
    search = "--more-like", "a100-3", "--in-queue", "vision"

    answer = what_if(*search, "--json").json["search"]
    rows = list(csv.DictReader(what_if(*search, "--csv").out.splitlines()))

    assert answer["target_s"] == answer["baseline_s"] / 2 > 0
    met = {int(row["nodes"]): row["meets_target"] for row in rows}
    assert (met[answer["nodes"] - 1], met[answer["nodes"]]) == ("0", "1")
    assert f"With {answer['nodes']} more, the p95 wait of jobs in" in what_if(*search).out


def test_a_period_starts_from_the_state_at_its_beginning(what_if):
    result = what_if("--since", RECLAIMED_AT - 2, "--until", RECLAIMED_AT + 1, "--json").json

    assert result["reproduced"]
    assert result["until_ms"] - result["since_ms"] == 600_000
    assert result["rerun"]["total"]["evictions"] == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--remove", "a100-1"), "is not KIND/NAME"),
        (("--remove", "node/h100-*"), "no Node h100-* to remove"),
        (("--apply", "absent.yaml"), "absent.yaml"),
        (("--more-like", "h100-1"), "no Node h100-1 to add more of"),
        (("--more-like", "a100-1", "--in-queue", "vison"), "in the queue vison. These queues"),
        (("--more-like", "a100-1", "--target", "150%"), "neither a wait nor a share"),
        (("--more-like", "a100-1", "--target", "never"), "neither a wait nor a share"),
        (("--more-like", "a100-1", "--target", "-5m"), "--target"),
        (("--target", "5m"), "Add --more-like"),
        (("--json", "--csv"), "both given"),
        (("--since", "9", "--until", "3"), "--since is later than --until"),
        (("--until", "2020-01-01T00:00:00Z"), "the log starts at"),
    ],
)
def test_bad_options_are_refused(what_if, arguments, cause):
    assert cause in what_if(*arguments).refusal


def test_manifests_that_would_mislead_are_refused(what_if):
    assert "cannot change Pod default/a" in what_if("--apply", manifests(pod("a"))).refusal
    assert "quota" in what_if("--apply", manifests(queue("vision", quota="many"))).refusal
    assert "nothing to change" in what_if("--apply", write("empty.yaml", "# later\n")).refusal


def test_a_misspelt_field_and_rules_of_admission_are_refused_by_name(what_if):
    misspelt = queue("vision") | {"spec": {"resources": {"gpu": {"qouta": 8}}}}
    runtime = {"kind": "RuntimeClass", "metadata": {"name": "kata"}, "handler": "kata"}

    slip = what_if("--json", "--apply", manifests(misspelt)).refusal
    rule = what_if("--apply", manifests(queue("vision"), runtime)).refusal

    assert "gpu.qouta is an unknown field. Did you mean quota? Correct" in slip
    assert "cannot add the RuntimeClass kata" in rule
