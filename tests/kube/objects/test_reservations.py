import pytest

from headrace_schemas import NextJob, Requirement, Reservation
from tests.kube.objects.raw import read

WINDOW = {"start": "2026-06-05T09:00:00Z", "end": "2026-06-05T19:00:00+02:00"}
START_MS = 1_780_650_000_000


def test_named_nodes():
    spec = WINDOW | {"nodes": ["b", "a", "b"], "queues": ["serving"]}

    assert read("Reservation", spec=spec, status={"nodes": ["a"]}).object == Reservation(
        name="x",
        uid="u",
        start_ms=START_MS,
        end_ms=START_MS + 8 * 3_600_000,
        nodes=("a", "b"),
        queues=("serving",),
    )


@pytest.mark.parametrize(
    "selector",
    [
        {"gpu": "h100"},
        {"matchLabels": {"gpu": "h100"}},
        {"matchExpressions": [{"key": "gpu", "operator": "In", "values": ["h100"]}]},
    ],
)
def test_a_selector_is_a_pods_or_a_label_selector(selector):
    spec = WINDOW | {"nodeSelector": selector, "count": 2}

    slim, problem = read("Reservation", spec=spec, status={"nodes": ["n7"]})

    assert slim.selector == (Requirement(key="gpu", operator="In", values=("h100",)),)
    assert (problem, slim.count, slim.last_chosen) == (None, 2, ("n7",))


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"nodes": ["a"], "start": None}, "spec.start is missing"),
        ({"nodes": ["a"], "start": "2026-06-05T09:00:00"}, "should be a time with its zone"),
        ({"nodes": ["a"], "end": 2_000_000_000}, "should be a time with its zone"),
        ({"nodes": ["a"], "end": "2026-13-05T09:00:00Z"}, "spec.end is"),
        ({"nodes": ["a"], "end": WINDOW["start"]}, "spec.end should be later"),
        ({}, "either spec.nodes or spec.nodeSelector"),
        ({"nodes": ["a"], "nodeSelector": {}}, "either spec.nodes or spec.nodeSelector"),
        ({"nodes": ["a"], "count": 1}, "spec.count goes with spec.nodeSelector"),
        ({"nodes": ["a"], "queue": "serving"}, "spec.queue is an unknown field"),
        ({"nodes": ["a"] * 1001}, "at most 1000"),
        ({"nodeSelector": {}, "count": 0}, "spec.count is 0"),
        ({"nodeSelector": {"gpu": True}}, "spec.nodeSelector.gpu is true"),
        ({"nodeSelector": {"matchLabel": {"a": "b"}}}, "spec.nodeSelector.matchLabel is a mapping"),
        ({"nodeSelector": {"matchLabels": {}, "a": "b"}}, "spec.nodeSelector.a is an unknown"),
    ],
)
def test_one_that_is_not_read_in_full_reserves_nothing(spec, problem):
    slim, found = read("Reservation", spec=WINDOW | spec)

    assert problem in found
    assert slim == Reservation(name="x", uid="u", problem=found)


def test_a_next_job_names_a_job_with_its_namespace():
    assert read("NextJob", spec={"job": "a/b"}).object == NextJob(name="x", uid="u", job="a/b")
    slim, problem = read("NextJob", spec={"job": "b"})
    assert (slim.job, problem) == ("", 'spec.job is "b", but should be namespace/name')
