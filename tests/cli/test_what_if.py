"""`headrace what-if`"""

import random

import pytest

from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.cli.inputs import RECLAIMED_AT, manifests, trace, write


@pytest.fixture
def what_if(headrace, demo_log):
    return lambda *arguments: headrace("what-if", "--log", demo_log, *arguments)


def test_the_demo_is_reproduced_exactly(what_if):
    result = what_if("--json").json

    assert result["reproduced"]
    assert result["recorded"] == result["baseline"] == result["rerun"]
    assert result["rerun"]["queues"]["vision"] == {
        "pods": 14,
        "never_started": 2,
        "wait_p50_s": 0,
        "wait_p95_s": 1800,
        "evictions": 4,
        "gpu_hours": 6.667,
    }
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
