import pytest

from headrace.kube.objects.pod_groups import COSCHEDULING, KAI, VOLCANO
from headrace_schemas.groups import Subgroup, TopologyRule, Wishes
from tests.kube.objects.raw import read


def test_spec_wins_over_labels():
    labels = {"kai.scheduler/queue": "labelled", "kai.scheduler/preemptibility": "preemptible"}
    spec = {"queue": "stated", "preemptibility": "non-preemptible"}

    assert read(KAI, {"labels": labels}, spec=spec).object.wishes == Wishes(
        queue="stated", preemptible=False
    )
    assert read(COSCHEDULING, {"labels": labels}).object.wishes == Wishes(
        queue="labelled", preemptible=True
    )


@pytest.mark.parametrize("kind", [KAI, COSCHEDULING, VOLCANO])
@pytest.mark.parametrize(("stated", "minimum"), [(None, 1), (0, 1), (4, 4)])
def test_minimum(kind, stated, minimum):
    assert read(kind, spec={"minMember": stated}).object.min_member == minimum


def test_subgroup_that_names_only_a_level_takes_the_groups_topology():
    spec = {
        "topologyConstraint": {"topology": "t"},
        "subGroups": [
            {"name": "a", "topologyConstraint": {"requiredTopologyLevel": "rack"}},
            {"name": "b"},
        ],
    }

    a, b = read(KAI, spec=spec).object.subgroups

    assert (a.topology, b.topology) == (TopologyRule(topology="t", required="rack"), None)


@pytest.mark.parametrize(
    ("kind", "spec", "cause"),
    [
        (KAI, {"subGroups": [{"name": "a"}] * 2}, 'two subgroups named "a"'),
        (KAI, {"subGroups": [{"name": "a", "parent": "b"}]}, 'the parent "b", which is not'),
        (KAI, {"subGroups": [{"name": "a", "parent": "a"}]}, 'cycle: "a"'),
        (KAI, {"subGroups": [{"name": "a", "parent": "b"}, {"name": "b", "parent": "a"}]}, "cycle"),
        (KAI, {"subGroups": [{"name": str(each)} for each in range(257)]}, "limit of 256"),
        (KAI, {"topologyConstraint": {"requiredTopologyLevel": "rack"}}, "names no topology"),
        (KAI, {"preemptibility": "never"}, 'spec.preemptibility is "never"'),
        (COSCHEDULING, {"minMember": "4"}, 'spec.minMember is "4"'),
        (VOLCANO, {"networkTopology": {"highestTierAllowed": 1}}, "spec.networkTopology"),
        (VOLCANO, {"subGroupPolicy": [{"name": "a"}]}, "spec.subGroupPolicy"),
        (VOLCANO, {"minMember": 3, "minTaskMember": {"a": 1, "b": 1}}, "adds up to 2"),
    ],
)
def test_what_cannot_be_honoured_is_the_groups_problem(kind, spec, cause):
    group, problem = read(kind, spec=spec)

    assert cause in problem
    assert (group.problem, group.subgroups) == (problem, ())


def test_unreadable_timestamp_is_dropped_and_holds_nothing_up():
    annotations = {
        "kai.scheduler/last-start-timestamp": "1970-01-01T01:00:02+01:00",
        "kai.scheduler/stale-podgroup-timestamp": "yesterday",
    }

    group, problem = read(KAI, {"annotations": annotations})

    assert (group.started_ms, group.stale_since_ms, problem) == (2000, None, None)


@pytest.mark.parametrize(
    ("backoff", "pool", "failures", "gives_up"),
    [
        (1, "", {"1": "default"}, True),
        (1, "a", {"10": "a", "9": "b"}, True),
        (1, "b", {"10": "a", "9": "b"}, False),
        (1, "", {}, False),
        (-1, "", {"1": "default"}, False),
        (None, "", {"1": "default"}, False),
    ],
)
def test_group_gives_up_if_its_latest_failure_was_in_its_pool(backoff, pool, failures, gives_up):
    conditions = [{"transitionID": number, "nodePool": name} for number, name in failures.items()]

    group, _ = read(
        KAI,
        {"labels": {"kai.scheduler/node-pool": pool}},
        spec={"schedulingBackoff": backoff},
        status={"schedulingConditions": conditions},
    )

    assert group.gives_up is gives_up


def test_volcanos_default_queue_is_no_wish():
    assert read(VOLCANO, spec={"queue": "default"}).object.wishes.queue is None
    assert read(VOLCANO, spec={"queue": "team"}).object.wishes.queue == "team"


def test_volcanos_tasks_are_subgroups_unless_they_exceed_the_minimum():
    tasks = {"worker": 2, "ps": 1}

    exact = read(VOLCANO, spec={"minMember": 3, "minTaskMember": tasks}).object
    elastic = read(VOLCANO, spec={"minMember": 2, "minTaskMember": tasks}).object

    assert exact.subgroups == (Subgroup(name="ps"), Subgroup(name="worker", min_member=2))
    assert (elastic.min_member, elastic.subgroups, elastic.problem) == (2, (), None)
