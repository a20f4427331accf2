"""The manifests in deploy/, on a real API server."""

from http import HTTPStatus

import pytest
import yaml

from headrace.kube.objects.kinds import SOURCES
from headrace.kube.objects.pod_groups import KAI
from headrace_schemas.groups import Subgroup, TopologyRule, Wishes
from headrace_schemas.queues import Allowance
from testbed.api import ApiError
from testbed.sharing import (
    CRD_FOLDER,
    disruption_budget,
    install_crds,
    next_job,
    pod_group,
    queue,
    queue_policy,
    reservation,
    topology,
)

READERS = {source.kind: source.read for source in SOURCES}
MOMENT = "2025-01-01T00:00:00Z"
AMOUNTS = {"nvidia.com/gpu": "1500m", "cpu": 2, "memory": "1Gi"}
CONDITION = {
    "type": "T",
    "status": "True",
    "reason": "R",
    "message": "m",
    "lastTransitionTime": MOMENT,
}


@pytest.fixture
def cluster(api):
    install_crds(api)
    return api


def shipped(name):
    return list(yaml.safe_load_all((CRD_FOLDER.parent / name).read_bytes()))


def amounts_for(*fields):
    return dict.fromkeys(fields, AMOUNTS)


def stored_whole(cluster, manifest, status):
    cluster.create(manifest)
    stored = cluster.patch(
        manifest["kind"], manifest["metadata"]["name"], {"status": status}, subresource="status"
    )
    assert (stored["spec"], stored["status"]) == (manifest["spec"], status)
    return stored


def test_queue(cluster):
    manifest = queue(
        "team",
        "org",
        1.5,
        4,
        2,
        7,
        displayName="Team",
        preemptMinRuntime="1m",
        reclaimMinRuntime="1h",
    )
    status = {
        **amounts_for("allocated", "allocatedNonPreemptible", "requested", "fairShare"),
        **amounts_for("deserved", "limit", "requestable", "allocatable"),
        "dominantShare": "0.5",
        "childQueues": ["a"],
        "conditions": [CONDITION | {"lastProbeTime": MOMENT}],
    }

    slim, problem = READERS["Queue"](stored_whole(cluster, manifest, status))

    assert (problem, slim.parent, slim.priority, slim.display_name) == (None, "org", 7, "Team")
    assert slim.gpu == Allowance(quota=1500, limit=4000, weight_milli=2000)
    assert (slim.preempt_min_runtime_ms, slim.reclaim_min_runtime_ms) == (60_000, 3_600_000)
    assert slim.created_ms > 0


def test_server_does_not_fill_in_a_missing_limit(cluster):
    (stored,) = cluster.create(queue("team", resources={"gpu": {"quota": 1}}))

    assert READERS["Queue"](stored).object.gpu == Allowance(quota=1000, limit=-1)


def test_pod_group(cluster):
    constraint = {
        "topology": "t",
        "requiredTopologyLevel": "zone",
        "preferredTopologyLevel": "rack",
    }
    manifest = pod_group(
        "job",
        "team",
        2,
        "build",
        preemptibility="preemptible",
        markUnschedulable=False,
        schedulingBackoff=1,
        parallelism=2,
        completions=2,
        backoffLimit=3,
        minSubGroup=1,
        preemptionDelay="5m",
        stalenessGracePeriod="-1s",
        topologyConstraint=constraint,
        subGroups=[
            {"name": "all", "minSubGroup": 1},
            {"name": "extra", "minMember": 0, "parent": "all"},
            {"name": "workers", "minMember": 2, "parent": "all", "topologyConstraint": constraint},
        ],
    )
    figures = amounts_for(
        "queueRequestedResources",
        "queueDeservedResources",
        "queueAllocatedResources",
        "queueAllocatedNonPreemptibleResources",
        "queueResourceLimits",
        "podGroupRequestedResources",
        "podGroupRequestedNonPreemptibleResources",
    )
    reason = {
        "reason": "OverLimit",
        "message": "m",
        "details": {"queueDetails": figures | {"name": "team"}},
    }
    condition = CONDITION | {"transitionID": "1"}
    status = {
        **dict.fromkeys(("pending", "running", "succeeded", "failed"), 1),
        "phase": "Pending",
        "conditions": [condition],
        "schedulingConditions": [condition | {"nodePool": "default", "reasons": [reason]}],
        "resourcesStatus": amounts_for("requested", "allocated", "allocatedNonPreemptible"),
    }

    slim, problem = READERS[KAI](stored_whole(cluster, manifest, status))

    rule = TopologyRule(topology="t", required="zone", preferred="rack")
    assert (problem, slim.min_member, slim.marks_unschedulable, slim.gives_up) == (
        None,
        2,
        False,
        True,
    )
    assert slim.wishes == Wishes(
        queue="team",
        priority_class="build",
        preemptible=True,
        topology=rule,
        preemption_delay_ms=300_000,
        stale_grace_ms=-1,
    )
    assert slim.subgroups == (
        Subgroup(name="all", min_subgroups=1),
        Subgroup(name="extra", min_member=0, parent="all"),
        Subgroup(name="workers", min_member=2, parent="all", topology=rule),
    )


def test_topology(cluster):
    manifest = topology("t", "zone", "rack")
    manifest["spec"]["levels"][1]["alias"] = "row"
    (stored,) = cluster.create(manifest)

    slim = READERS["Topology"](stored).object
    assert (slim.levels, slim.aliases) == (("zone", "rack"), {"row": "rack"})


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (queue("q", quota="many"), "quota"),
        (pod_group("g", "q", -1), "minMember"),
        (topology("t"), "levels"),
        (queue_policy("q", paused="yes"), "paused"),
        (queue_policy("q", budget={"gpuHours": 1, "per": "age"}), "per"),
    ],
)
def test_server_refuses_nonsense(cluster, manifest, field):
    with pytest.raises(ApiError, match=field) as refusal:
        cluster.create(manifest)

    assert refusal.value.status == HTTPStatus.UNPROCESSABLE_ENTITY


def test_budget_that_no_controller_has_seen_has_no_count(api):
    (stored,) = api.create(disruption_budget("b", {"app": "web"}, maxUnavailable=1))

    budget = READERS["DisruptionBudget"](stored).object

    assert (budget.max_unavailable, budget.allowed) == ("1", None)


def test_priority_classes(api):
    classes = [
        READERS["PriorityClass"](each).object
        for each in api.create(*shipped("priority-classes.yaml"))
    ]

    values = {each.name: each.value for each in classes}
    assert values == {"train": 50, "build-preemptible": 75, "build": 100, "inference": 125}


def test_role_allows_watching_every_source_evicting_and_writing_status():
    role = shipped("rbac.yaml")[0]
    allowed = {
        (verb, group, resource)
        for rule in role["rules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }

    watched = {(verb, each.group, each.resource) for each in SOURCES for verb in ("list", "watch")}
    assert {each for each in allowed if each[0] in ("list", "watch")} == watched
    assert allowed >= {
        ("create", "", "pods/eviction"),
        ("patch", "scheduling.run.ai", "queues/status"),
        ("patch", "scheduling.run.ai", "podgroups/status"),
    }


LATER = "2025-01-01T08:00:00Z"


def test_reservation(cluster):
    spec = {"nodeSelector": {"gpu": "h100"}, "count": 1, "queues": ["a"]}
    status = {"phase": "Active", "nodes": ["n1"], "inTheWay": [{"job": "a/b", "node": "n1"}]}

    stored = stored_whole(cluster, reservation("demo", MOMENT, LATER, **spec), status)

    slim, problem = READERS["Reservation"](stored)
    assert (problem, slim.count, slim.last_chosen) == (None, 1, ("n1",))


def test_the_server_refuses_a_reservation_that_contradicts_itself(cluster):
    for manifest, why in (
        (reservation("r", LATER, MOMENT, nodes=["n1"]), "end should be later"),
        (reservation("r", MOMENT, LATER), "either nodes or nodeSelector"),
        (reservation("r", MOMENT, LATER, nodes=["n1"], count=1), "count goes with"),
    ):
        with pytest.raises(ApiError, match=why):
            cluster.create(manifest)


def test_a_next_job_keeps_its_job(cluster):
    stored_whole(cluster, next_job("paper", "a/b"), {"phase": "Waiting", "message": "m"})

    with pytest.raises(ApiError, match="make another NextJob"):
        cluster.patch("NextJob", "paper", {"spec": {"job": "a/c"}})
