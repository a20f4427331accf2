"""`queues --simulate`."""

import io
import json
from pathlib import Path

import pytest
import yaml

from headrace.clock import timestamp
from tests.cli.inputs import EXAMPLES, write

EXAMPLE = EXAMPLES / "fair-share.json"
CASES = json.loads((Path(__file__).parents[1] / "cases/fair-share-cases.json").read_text())["cases"]
FIELDS = {
    "quota": "deserved",
    "limit": "maxAllowed",
    "weight": "overQuotaWeight",
    "request": "request",
}
RESOURCES = ("gpu", "cpu", "memory")
# No share passes what its queue may have, so b gets the rest.
DIFFERENCES = {"fs-071": {"a": {"gpu": 1.6}, "b": {"gpu": 1.4}}}


def can_be_stated(case):
    """The simulator's input has no past use."""
    given = case["input"]
    return case["kind"] == "divide" and not (
        given["k"] and any(q.get(r, {}).get("usage") for q in given["queues"] for r in RESOURCES)
    )


def queue(uid, fields=None, **gpu):
    return {"uid": uid, "resourceShare": {"gpu": gpu}} | (fields or {})


def cluster(*queues, gpus=10):
    return {"totalResource": {"GPU": gpus}, "queues": list(queues)}


def gpus_of(result):
    assert result.status == 0, result
    return {name: row["fair_share"]["gpu"] for name, row in result.json["queues"].items()}


@pytest.fixture
def simulate(headrace):
    return lambda given: headrace(
        "queues", "--simulate", write("in.json", json.dumps(given)), "--json"
    )


@pytest.mark.parametrize("case", list(filter(can_be_stated, CASES)), ids=lambda case: case["id"])
def test_fair_share_cases(simulate, case):
    queues = [
        {
            "uid": each["name"],
            "parentQueue": each.get("parent"),
            "priority": each.get("priority", 100),
            "creationTimestamp": timestamp(each["created"] * 1000),
            "resourceShare": {
                r: {field: each[r].get(name, 0) for name, field in FIELDS.items()}
                for r in RESOURCES
                if r in each
            },
        }
        for each in case["input"]["queues"]
    ]

    rows = simulate({"totalResource": case["input"]["total"], "queues": queues}).json["queues"]

    for name, wanted in DIFFERENCES.get(case["id"], case["expected"]["fair_share"]).items():
        assert {r: rows[name]["fair_share"][r] for r in wanted} == pytest.approx(wanted, abs=1e-9)


def test_example_as_a_file_and_as_yaml_on_standard_input(headrace, monkeypatch):
    as_yaml = yaml.safe_dump(json.loads(EXAMPLE.read_text()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(as_yaml.encode())))
    monkeypatch.setenv("HEADRACE_LOG", "for-other-commands.db")

    result = headrace("queues", "--simulate", EXAMPLE, "--json")

    assert gpus_of(result) == {"research": 35, "vision": 14.5, "serving": 12, "notebooks": 2.5}
    assert result.err == ""
    assert headrace("queues", "--simulate", "-", "--json") == result
    table = " ".join(headrace("queues", "--simulate", EXAMPLE).out.split())
    assert "serving ░|░░]······· 0 12 4 12 20 0" in table


def test_defaults_are_the_simulators(simulate):
    total = {"GPU": 3, "CPU": 16_000, "Memory": 32_000_000}

    result = simulate({"totalResource": total, "queues": [{"uid": "z"}, {"uid": "a"}]})

    # The odd GPU goes to the older, which is the first in the file.
    assert [row["fair_share"] for row in result.json["queues"].values()] == [
        {"gpu": gpus, "cpu": 16_000, "memory": 100_000} for gpus in (2, 1)
    ]


def test_names_match_in_any_case_and_nulls_are_defaults(simulate):
    queues = [{"UID": "a", "ResourceShare": {"GPU": {"MAXALLOWED": 2.125, "request": None}}}]

    result = simulate({"TotalResource": {"gpu": 10}, "Queues": queues})

    assert (gpus_of(result), result.err) == ({"a": 2.125}, "")


def test_rows_are_keyed_by_name_unless_names_repeat(simulate):
    def uids(*names):
        queues = (queue(f"u{i}", {"name": name}) for i, name in enumerate(names))
        return {key: row["uid"] for key, row in simulate(cluster(*queues)).json["queues"].items()}

    assert uids("a", "b") == {"a": "u0", "b": "u1"}
    assert uids("a", "a") == {"u0": "u0", "u1": "u1"}


def test_parent_asks_for_what_its_children_do_and_divides_its_share(simulate):
    parent = queue("p", {"name": "parent", "childQueues": ["b"]})
    children = queue("a", {"parentQueue": "p"}, request=1), queue("b", request=2)

    result = simulate(cluster(parent, *children, queue("other")))

    assert gpus_of(result) == {"parent": 3, "a": 1, "b": 2, "other": 7}
    assert "treat all of the queues as siblings" in result.err


def test_children_of_one_absent_parent_divide_the_total(simulate):
    children = (queue(name, {"parentQueue": "department"}) for name in "ab")

    assert gpus_of(simulate(cluster(*children))) == {"a": 5, "b": 5}


def test_tree_of_any_depth(simulate):
    depth = 1100
    chain = [queue(f"q{i}", {"parentQueue": f"q{i - 1}" if i else ""}) for i in range(depth)]

    assert gpus_of(simulate(cluster(*chain)))[f"q{depth - 1}"] == 10


@pytest.mark.parametrize(
    ("given", "note"),
    [
        (cluster(queue("a", deservd=1)), "Did you mean deserved?"),
        (cluster(queue("a", limit=1)), "maxAllowed"),
        (cluster(queue("a", absoluteUsage=1)), "leaves past use out"),
        (cluster(queue("a", fairShare=1)), "it is the result"),
        (cluster(queue("a")) | {"kValue": 2}, '"kValue" is ignored'),
        (cluster(queue("a"), gpus=10.0004), "10.0004 is taken as 10"),
        (cluster(queue("a", overQuotaWeight=0.0001)), "0.0001 is taken as 0.001"),
    ],
)
def test_what_is_ignored_or_rounded_is_said(simulate, given, note):
    result = simulate(given)

    assert gpus_of(result) == {"a": 10}
    assert note in result.err


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "holds 0 documents"),
        ([], "the document is a list, but should be a mapping"),
        ({"queues": []}, "totalResource is missing"),
        (cluster(), "queues is empty"),
        (cluster({}), "queues[0] has neither a uid nor a name"),
        (cluster(queue("a"), queue("a")), '2 queues are called "a"'),
        (cluster(queue("a", {"UID": "b"})), "queues[0] has uid twice"),
        (cluster(queue("a"), gpus=-1), "totalResource.gpu is -1"),
        (cluster(queue("a"), gpus=float("nan")), "finite"),
        (cluster(queue("a"), gpus=1e300), "less than"),
        (cluster(queue("a", request="8Gi")), 'queues[0].resourceShare.gpu.request is "8Gi"'),
        (cluster(queue("a", request=True)), "should be a number"),
        (cluster(queue("a", deserved=-2)), "-1 for unlimited"),
        (cluster(queue("a", {"priority": 1.5})), "priority is 1.5"),
        (cluster(queue("a", {"creationTimestamp": "2026-01-15"})), "a time with a zone"),
        (cluster(queue("a", {"creationTimestamp": "20260115"})), "a time with a zone"),
        (cluster(queue("a", {"parentQueue": "a"})), "cycle: a -> a"),
        (cluster(queue("a"), queue("b", {"parentQueue": "c"})), 'parent "c"'),
        (cluster(queue("a", {"childQueues": ["c"]})), 'child "c"'),
        (cluster(*(queue(uid, {"childQueues": ["c"]}) for uid in "ab"), queue("c")), "two parents"),
    ],
)
def test_bad_input(simulate, given, cause):
    refusal = simulate(given).refusal

    assert cause in refusal
    assert "in.json" in refusal


def test_file_that_cannot_be_read(headrace):
    assert "cannot read gone.json" in headrace("queues", "--simulate", "gone.json").refusal
    assert "not valid JSON" in headrace("queues", "--simulate", write("x.json", "{")).refusal
