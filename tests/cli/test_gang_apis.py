"""What `plan` makes of the gangs and annotations of KAI-Scheduler, Volcano and Kubernetes."""

import json
from pathlib import Path

import pytest

from testbed.manifests import node, pod
from testbed.sharing import member, pod_group, priority_class, queue, topology
from tests.cli.test_fault_cases import CASES, RUNNING, outcomes

BIND, PENDING = "bind n1", "pending"
OUTCOMES = {
    "min-subgroup": {"serve-a-0": RUNNING, "serve-b-1": RUNNING, "opt-main-0": BIND},
    "kai-subgroup-min-zero": {"a-0": RUNNING, "b-0": PENDING},
    "kai-staleness-grace-ignored": {"p-0": RUNNING},
    "kai-batch-min-member": dict.fromkeys(("train-0", "train-1", "train-2"), PENDING),
    "kai-topology-alias": {"p": BIND},
    "kai-move-lws-replacement": {"llm-0": RUNNING, "llm-0-1": BIND},
    "kai-move-rayservice-new-worker": {"head": RUNNING, "w-0": RUNNING, "w-1": BIND},
    "k8s-native-podgroup": {"p-0": PENDING, "p-1": PENDING},
}


@pytest.mark.parametrize("case", OUTCOMES)
def test_the_plan_is_right(headrace, case):
    assert outcomes(headrace, case) == OUTCOMES[case]


@pytest.mark.parametrize(("now", "victim"), [("01:00:10", RUNNING), ("02:00:00", "evict")])
def test_nobody_is_evicted_within_a_preemption_delay(headrace, now, victim):
    options = "--now", f"2026-01-01T{now}Z", "--json"

    pods = headrace("plan", CASES / "kai-preemption-delay.yaml", *options).json["pods"]

    assert pods["default/victim"]["outcome"] == victim
    assert ("preemption delay of 3600 s" in pods["default/new"]["message"]) == (victim == RUNNING)


@pytest.fixture
def plan(headrace):
    def pods_of(*objects):
        Path("in.json").write_text(json.dumps({"kind": "List", "items": objects}))
        pods = headrace("plan", "in.json", "--stale-gang-grace", "0s", "--json").json["pods"]
        return {key.removeprefix("default/"): each for key, each in pods.items()}

    return pods_of


def having(outcome, pods):
    return sorted(name for name, each in pods.items() if each["outcome"] == outcome)


def made(api_version, kind, name, **spec):
    metadata = {"name": name, "uid": f"u-{name}"}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def marked(item, annotations=(), labels=(), owner=None):
    metadata = dict(item["metadata"])
    metadata["annotations"] = metadata.get("annotations", {}) | dict(annotations)
    metadata["labels"] = metadata.get("labels", {}) | dict(labels)
    if owner:
        reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
        named = {key: owner["metadata"][key] for key in ("name", "uid")}
        metadata["ownerReferences"] = [reference | named]
    return item | {"metadata": metadata}


def running(item, on="n1"):
    return item | {"spec": item["spec"] | {"nodeName": on}, "status": {"phase": "Running"}}


def job(name, pods, **spec):
    template = {"spec": pod("")["spec"]}
    return made("batch/v1", "Job", name, parallelism=pods, template=template, **spec)


def gang(count):
    return {"gang": {"minCount": count}}


def native(policy, version="v1beta1", **spec):
    return made(f"scheduling.k8s.io/{version}", "PodGroup", "g", schedulingPolicy=policy, **spec)


def native_pods(count):
    return [pod(f"p{i}", schedulingGroup={"podGroupName": "g"}) for i in range(count)]


@pytest.mark.parametrize("version", ["v1alpha2", "v1alpha3", "v1beta1"])
@pytest.mark.parametrize(("policy", "bound"), [(gang(3), 0), (gang(2), 2), ({"basic": {}}, 2)])
def test_a_native_group_starts_with_its_minimum(plan, version, policy, bound):
    pods = plan(node("n1", 2), native(policy, version), *native_pods(3))

    assert len(having("bind", pods)) == bound


def test_each_replica_of_a_native_workloads_group_is_a_gang(plan):
    listed = [{"name": "w", "policy": gang(2)}, {"name": "solo", "policy": {"basic": {}}}]
    workload = made("scheduling.k8s.io/v1alpha1", "Workload", "w", podGroups=listed)
    references = {"a0": "w a", "a1": "w a", "b0": "w b", "solo": "solo ", "lost": "other "}
    keys = "podGroup", "podGroupReplicaKey"

    pods = plan(
        node("n1", 8),
        workload,
        *(
            pod(name, workloadRef={"name": "w", **dict(zip(keys, each.split(" "), strict=True))})
            for name, each in references.items()
        ),
    )

    assert having("bind", pods) == ["a0", "a1", "solo"]
    assert "1 of 2" in pods["b0"]["message"]
    assert 'has no pod group "other"' in pods["lost"]["message"]


@pytest.mark.parametrize("policy", [gang(2), {"basic": {}}])
def test_a_native_group_stays_in_one_domain(plan, policy):
    nodes = [node(name, 1, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
    group = native(policy, schedulingConstraints={"topology": [{"key": "rack"}]})

    pods = plan(*nodes, group, *native_pods(3))

    assert len({pods[name]["node"][0] for name in having("bind", pods)}) == 1


@pytest.mark.parametrize(
    ("mode", "evicted"), [({"single": {}}, 1), ({"all": {}}, 3), ("Pod", 1), ("PodGroup", 3)]
)
def test_a_native_group_is_disrupted_as_it_asks(plan, mode, evicted):
    group = native(gang(1), disruptionMode=mode)

    pods = plan(node("n1", 3), group, *map(running, native_pods(3)), pod("new", priority=9))

    assert len(having("evict", pods)) == evicted


@pytest.mark.parametrize(("policy", "evicted"), [("PreemptLowerPriority", ["low"]), ("Never", [])])
def test_a_native_groups_class_and_preemption_policy_count(plan, policy, evicted):
    group = native(gang(1), priorityClassName="high", preemptionPolicy=policy)
    cluster = node("n1", 1), queue("default-queue", quota=1), priority_class("high", 90)

    pods = plan(*cluster, running(pod("low")), group, *native_pods(1))

    assert having("evict", pods) == evicted


@pytest.mark.parametrize(
    "workload",
    [
        job("j", 3, scheduling={"schedulingPolicy": {"gang": {}}}),
        job("j", 4, scheduling={"schedulingPolicy": gang(3)}),
        marked(job("j", 3), {"scheduling.volcano.sh/group-min-member": "3"}),
        marked(
            made("apps/v1", "Deployment", "d", replicas=3, template={"spec": pod("")["spec"]}),
            {"scheduling.volcano.sh/group-min-member": "3"},
        ),
    ],
)
def test_an_owner_can_ask_to_be_a_gang(plan, workload):
    bound = [len(having("bind", plan(node("n1", gpus), workload))) for gpus in (2, 3)]

    assert bound == [0, 3]


def test_a_subgroup_can_name_a_level_by_its_alias(plan):
    levels = topology("dc", "example.com/rack")
    levels["spec"]["levels"][0]["alias"] = "rack"
    nodes = [node(name, 1, labels={"example.com/rack": name[0]}) for name in ("a1", "b1", "b2")]
    rule = {"topology": "dc", "preferredTopologyLevel": "rack"}
    subgroups = [{"name": "s", "minMember": 2, "topologyConstraint": rule}]
    members = [member(pod(name), "g", "s") for name in "pq"]

    pods = plan(*nodes, levels, pod_group("g", None, subGroups=subgroups), *members)

    assert sorted(each["node"] for each in pods.values()) == ["b1", "b2"]


TORCH = made("kubeflow.org/v1", "PyTorchJob", "o", pytorchReplicaSpecs={"Worker": {"replicas": 2}})
WORKER = {"training.kubeflow.org/replica-type": "worker"}
LEADER_WORKERS = made(
    "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "o", leaderWorkerTemplate={"size": 2}
)
REPLICA = {"leaderworkerset.sigs.k8s.io/group-index": "3"}


@pytest.mark.parametrize(
    ("owner", "labels", "name", "subgroups"),
    [
        (TORCH, WORKER, "pg-o-u-o", ["worker"]),
        (LEADER_WORKERS, REPLICA, "pg-o-u-o-group-3", ["leader", "workers"]),
        (made("apps/v1", "StatefulSet", "o"), {}, "pg-o-u-o", []),
        (made("example.com/v1", "Unknown", "o"), {}, "pg-o-u-o", []),
    ],
)
def test_after_a_move_from_kai_a_new_pod_joins_its_siblings_in_their_queue(
    plan, owner, labels, name, subgroups
):
    group = pod_group(name, "team", 2, subGroups=[{"name": each} for each in subgroups])
    old, new = (marked(pod(each), labels=labels, owner=owner) for each in ("old", "new"))
    old = running(member(old, name, next(iter(subgroups), None)))

    # The group comes last, as it may in the informer's lists.
    pods = plan(node("n1", 2), queue("team", quota=2), owner, old, new, group)

    assert (having(RUNNING, pods), having("bind", pods)) == (["old"], ["new"])


def test_a_gang_that_kai_started_with_fewer_pods_is_not_broken(plan):
    old = running(member(marked(pod("old"), labels=WORKER, owner=LEADER_WORKERS), "pg-o-u-o"))

    pods = plan(node("n1", 1), LEADER_WORKERS, pod_group("pg-o-u-o", None, 1), old, pod("rival"))

    assert having(RUNNING, pods) == ["old"]


def in_volcano_group(**spec):
    group = made("scheduling.volcano.sh/v1beta1", "PodGroup", "g", **spec)
    return [group, marked(pod("p"), {"scheduling.k8s.io/group-name": "g"})]


def annotated_ways(key, value):
    """On the pod, on its owner, on an owner that leaves grouping to the next, and on its group."""
    inner, outer = made("batch/v1", "Job", "j"), made("batch/v1", "CronJob", "c")
    owned, said = marked(pod("p"), owner=inner), {key: value}
    yield [marked(pod("p"), said)]
    yield [marked(inner, said), owned]
    yield [marked(outer, said), marked(inner, owner=outer), owned]
    yield [marked(pod_group("g", None), said), member(pod("p"), "g")]


@pytest.mark.parametrize(
    ("key", "value", "outcome"),
    [
        ("kai.scheduler/segment-topology-required-placement", "rack", PENDING),
        ("kai.scheduler/segment-size", "4", "bind"),
        ("volcano.sh/jdb-min-available", "1", PENDING),
        ("volcano.sh/network-topology-mode", "hard", PENDING),
        ("volcano.sh/network-topology-mode", "soft", "bind"),
        ("volcano.sh/numa-topology-policy", "restricted", PENDING),
        ("volcano.sh/sla-waiting-time", "1h", "bind"),
    ],
)
def test_an_annotation_that_is_not_honoured_is_named_on_the_pod(plan, key, value, outcome):
    for objects in annotated_ways(key, value):
        told = plan(node("n1"), *objects)["p"]

        assert (told["outcome"], key in told["message"]) == (outcome, True), objects


def with_volcanos_gpus():
    limits = {"volcano.sh/vgpu-number": "1"}
    return pod("p", containers=[{"name": "c", "resources": {"limits": limits}}])


@pytest.mark.parametrize(
    ("field", "outcome", "objects"),
    [
        ("spec.minResources", "bind", in_volcano_group(minResources={"cpu": "1"})),
        ("spec.networkTopology", "bind", in_volcano_group(networkTopology={"mode": "soft"})),
        ("spec.evictionResponders", "bind", [pod("p", evictionResponders=[{"name": "a.b/c"}])]),
        ("spec.priority", "bind", [native(gang(1), priority=7), *native_pods(1)]),
        ("not to be preempted", "bind", [marked(pod("p"), {"volcano.sh/preemptable": "false"})]),
        ("volcano.sh/vgpu-number", PENDING, [with_volcanos_gpus()]),
        ("cooldown-time", PENDING, [pod("p", labels={"volcano.sh/cooldown-time": "1m"})]),
        ("skip-podgrouper", PENDING, [marked(pod("p"), {"kai.scheduler/skip-podgrouper": "true"})]),
        ("preemption-delay", PENDING, [marked(pod("p"), {"kai.scheduler/preemption-delay": "5"})]),
        (
            "batch-min-member",
            PENDING,
            [marked(job("p", 1), {"kai.scheduler/batch-min-member": "x"})],
        ),
        ("minSubGroup is 1", PENDING, [pod_group("g", None, minSubGroup=1), member(pod("p"), "g")]),
        ('"default/g" does not exist', PENDING, native_pods(1)),
        ("resourceClaims", PENDING, [native(gang(1), resourceClaims=[{}]), *native_pods(1)]),
        ("Composite", PENDING, [native(gang(1), parentCompositePodGroupName="c"), *native_pods(1)]),
    ],
)
def test_a_field_that_is_not_honoured_is_named_on_the_pod(plan, field, outcome, objects):
    (told,) = plan(node("n1"), *objects).values()

    assert (told["outcome"], field in told["message"]) == (outcome, True)


def test_volcanos_annotations_name_a_queue_and_protect_a_pod(plan):
    said = {"scheduling.volcano.sh/queue-name": "team"}
    safe = running(marked(pod("safe"), said | {"volcano.sh/preemptable": "false"}))
    urgent = [marked(pod(name, priority=90), said) for name in "pq"]

    pods = plan(
        node("n1", 2), queue("team", quota=2), safe, running(marked(pod("low"), said)), *urgent
    )

    assert having("evict", pods) == ["low"]


@pytest.mark.parametrize(
    ("of_set", "of_job", "gpus", "bound"),
    [
        (None, None, 3, 0),
        ("1", None, 3, 2),
        ("2", None, 3, 0),
        (None, "1", 1, 0),
        (None, "1", 3, 3),
    ],
)
def test_kais_minimum_counts_a_jobsets_jobs_or_a_jobs_pods(plan, of_set, of_job, gpus, bound):
    def said(value):
        return {"kai.scheduler/batch-min-member": value} if value else {}

    template = {"metadata": {"annotations": said(of_job)}, "spec": {"parallelism": 2}}
    listed = [{"name": name, "template": template} for name in "ab"]
    job_set = made("jobset.x-k8s.io/v1alpha2", "JobSet", "s", replicatedJobs=listed)
    members = [
        marked(pod(name), labels={"jobset.sigs.k8s.io/replicatedjob-name": name[0]}, owner=job_set)
        for name in ("a0", "a1", "b0", "b1")
    ]

    pods = plan(node("n1", gpus), marked(job_set, said(of_set)), *members)

    assert [pods[name].get("message") for name in having("bind", pods)] == [None] * bound
