"""LimitRanges, RuntimeClasses and priorities, against what the real API server makes of them."""

import json
import random

import pytest

from headrace.kube.objects.pods import read_pod
from headrace.simulation.plan import make_plan
from headrace_schemas import Policy
from testbed.api import ApiError
from testbed.waiting import eventually
from tests.manifests.inputs import NOW_MS, manifest, of_kind, pod, read, read_file

GPU = "nvidia.com/gpu"
PODS_PER_NAMESPACE = 40
RANGES = {
    "none": [],
    "defaults": [
        {"type": "Container", "default": {"cpu": 2}, "defaultRequest": {"cpu": "500m"}},
    ],
    "bounds": [{"type": "Container", "min": {"cpu": "500m"}, "max": {"memory": "2Gi"}}],
    "ratio": [{"type": "Container", "default": {"cpu": 2}, "maxLimitRequestRatio": {"cpu": 2}}],
    "gpus": [{"type": "Container", "default": {GPU: 1}, "max": {GPU: 2}}],
    "gpu-request": [{"type": "Container", "defaultRequest": {GPU: 1}}],
    "pod": [
        {"type": "Container", "defaultRequest": {"memory": "1Gi"}},
        {"type": "Pod", "min": {"memory": "2Gi"}, "max": {"cpu": 5}},
    ],
    "pod-ratio": [{"type": "Pod", "maxLimitRequestRatio": {"cpu": "1500m"}}],
}
SANDBOX = {"key": "sandbox", "operator": "Exists", "effect": "NoSchedule"}
KATA = manifest(
    "RuntimeClass",
    "kata",
    handler="kata",
    overhead={"podFixed": {"cpu": "250m", "memory": "120Mi"}},
    scheduling={"nodeSelector": {"runtime": "kata"}, "tolerations": [SANDBOX]},
)
CLASSES = [
    KATA,
    manifest("RuntimeClass", "plain", handler="runc"),
    manifest("PriorityClass", "high", value=100),
    manifest("PriorityClass", "patient", value=50, preemptionPolicy="Never"),
    manifest("PriorityClass", "usual", value=5, globalDefault=True, preemptionPolicy="Never"),
]
SIZES = {
    "cpu": [(None, None), (None, None), ("250m", None), (3, None), (None, 1), (1, 2), ("500m", 2)],
    "memory": [(None, None), (None, None), ("1Gi", None), ("3Gi", None), (None, "2Gi")],
    GPU: [(None, None), (None, None), (None, 1), (2, 2), (None, 4)],
}


def limit_range(limits, namespace="default", name="limits"):
    return manifest("LimitRange", name, {"namespace": namespace}, spec={"limits": limits})


def random_container(dice, name):
    sizes = {resource: dice.choice(pairs) for resource, pairs in SIZES.items()}
    resources = {
        field: {resource: pair[side] for resource, pair in sizes.items() if pair[side]}
        for side, field in enumerate(("requests", "limits"))
    }
    return {"name": name, "image": "x", "resources": resources}


def random_pod(dice, name, namespace):
    spec = {"containers": [random_container(dice, f"c{n}") for n in range(dice.choice([1, 1, 2]))]}
    choices = {
        "initContainers": [
            [random_container(dice, "init")],
            [random_container(dice, "sidecar") | {"restartPolicy": "Always"}],
        ],
        "runtimeClassName": ["kata", "kata", "plain"],
        "priorityClassName": ["high", "patient"],
        "nodeSelector": [{"zone": "a"}, {"runtime": "kata"}, {"runtime": "other"}],
        "tolerations": [[SANDBOX], [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}]],
        "resources": [
            {"limits": {"cpu": 9}},
            {"requests": {"cpu": 9}},
            {"limits": {"memory": "9Gi"}},
        ],
    }
    spec |= {key: dice.choice(values) for key, values in choices.items() if dice.random() < 0.3}
    if "runtimeClassName" in spec and dice.random() < 0.3:
        spec["overhead"] = dice.choice([{"cpu": 0.25, "memory": "120Mi"}, {"cpu": 1}])
    return pod(name, {"namespace": namespace}, **spec)


def stored_or_refused(api, item):
    path = f"/api/v1/namespaces/{item['metadata']['namespace']}/pods?dryRun=All"
    try:
        return api.request("POST", path, item)
    except ApiError as error:
        if error.status in (403, 422):
            return None
        raise


def essentials(slim):
    """The order of tolerations means nothing."""
    fields = slim.model_dump(exclude={"uid", "created_ms"})
    rules = fields["needs"]["node_rules"]
    rules["tolerations"] = set(slim.needs.node_rules.tolerations)
    return fields


@pytest.fixture
def ruled(api):
    """Gives the rules that the server enforces. Each set of limits has a namespace."""
    ranges = [limit_range(limits, name) for name, limits in RANGES.items() if limits]
    api.create(*(manifest("Namespace", name) for name in RANGES))
    api.create(*ranges, *CLASSES)
    probe = pod("probe", {"namespace": "none"}, containers=[{"name": "c", "image": "x"}])
    eventually(lambda: stored_or_refused(api, probe)["spec"]["priority"] == 5)
    yield ranges + CLASSES
    for each in ranges + CLASSES:
        api.delete(each["kind"], each["metadata"]["name"], each["metadata"].get("namespace"))


def test_pods_are_admitted_as_by_the_api_server(api, ruled, tmp_path):
    dice = random.Random(1)
    pods = [
        random_pod(dice, f"{namespace}-{number}", namespace)
        for namespace in RANGES
        for number in range(PODS_PER_NAMESPACE)
    ]
    pods.append(
        pod(
            "default-limit-over-the-pods",
            {"namespace": "defaults"},
            containers=[{"name": "c", "image": "x"}],
            resources={"limits": {"cpu": 1}},
        )
    )
    results = {each["metadata"]["name"]: stored_or_refused(api, each) for each in pods}
    stored = {name: result for name, result in results.items() if result}

    ours = of_kind(read_file(tmp_path, json.dumps(ruled + pods)), "Pod")

    assert {name for name, slim in ours.items() if not slim.needs.obstacle} == set(stored)
    assert 100 < len(stored) < len(pods) - 50
    for name, result in stored.items():
        assert essentials(ours[name]) == essentials(read_pod(result).object), name

    assert {ours[name].membership.never_preempts for name in stored} == {True, None}

    # Rules that are made after a pod was admitted do not reach it.
    later = [limit_range([{"type": "Container", "max": {"cpu": "1m"}}], name) for name in RANGES]
    dumped = read_file(tmp_path, json.dumps([*later, *CLASSES, *stored.values()]))
    assert (dumped.problems, dumped.notes) == ([], [])
    for name, slim in of_kind(dumped, "Pod").items():
        assert slim == read_pod(stored[name]).object


def test_the_pods_of_workloads_are_admitted_and_only_in_their_own_namespace(tmp_path):
    template = {"spec": pod("", schedulerName="headrace", runtimeClassName="kata")["spec"]}
    node = manifest(
        "Node",
        "n1",
        {"labels": {"runtime": "kata"}},
        spec={"taints": [{"key": "sandbox", "effect": "NoSchedule"}]},
        status={"allocatable": {"cpu": 4, "memory": "1Gi"}},
    )
    jobs = [
        manifest("Job", name, {"namespace": name}, spec={"parallelism": 2, "template": template})
        for name in ("a", "b")
    ]
    limits = limit_range([{"type": "Container", "default": {"cpu": 2}}], "a")

    manifests = read(tmp_path, node, *jobs, limits, KATA)

    cpus = [each.needs.requests["cpu"] for each in of_kind(manifests, "Pod").values()]
    assert cpus == [2250, 2250, 250, 250]
    plan = make_plan(manifests.objects, Policy(), NOW_MS)
    assert [each.outcome for each in plan.pods.values()] == ["bind", "pending", "bind", "bind"]
    assert (manifests.problems, manifests.notes) == ([], [])


def test_a_refused_pod_is_pending_with_the_figures(tmp_path):
    containers = [{"name": "c", "resources": {"limits": {"memory": "3Gi"}}}]
    big = pod("big", schedulerName="headrace", containers=containers)

    manifests = read(tmp_path, limit_range(RANGES["bounds"]), big)

    refusal = (
        "the API server would refuse it: the LimitRange limits has a memory max of 2Gi, "
        'and the container "c" has a limit of 3Gi'
    )
    assert manifests.problems == [f"{tmp_path / 'in.yaml'}: Pod default/big: {refusal}"]
    assert refusal in make_plan(manifests.objects, Policy(), NOW_MS).pods["default/big"].message


def test_claims_are_bounded_too(tmp_path):
    bounds = {"type": "PersistentVolumeClaim", "min": {"storage": "1Gi"}, "max": {"storage": "2Gi"}}
    claims = [
        manifest("PersistentVolumeClaim", size, spec={"resources": {"requests": {"storage": size}}})
        for size in ("1Mi", "2Gi", "3Gi")
    ]

    read_claims = of_kind(read(tmp_path, limit_range([bounds]), *claims), "VolumeClaim")

    assert [name for name, claim in read_claims.items() if claim.problem] == ["1Mi", "3Gi"]


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ([{"type": "container"}], "should be Container, Pod or PersistentVolumeClaim"),
        ([{"type": "Pod", "default": {"cpu": 1}}], "has defaults, but its type is Pod"),
        ([{"type": "Pod"}, {"type": "Pod"}], "has one type twice"),
        (
            [{"type": "Container", "default": {"cpu": 2}, "max": {"cpu": 1}}],
            "the default of cpu is over its max",
        ),
    ],
)
def test_a_limit_range_that_the_api_server_refuses_is_a_fault(api, tmp_path, limits, cause):
    (problem,) = read(tmp_path, limit_range(limits)).problems

    assert problem.endswith(cause)
    with pytest.raises(ApiError, match="422"):
        api.create(limit_range(limits))


def test_what_the_input_leaves_open_gets_a_note(tmp_path):
    rivals = [
        limit_range([{"type": "Container", "default": {"cpu": cpus}}], name=name)
        for name, cpus in (("b", 2), ("a", 1))
    ]

    manifests = read(tmp_path, *rivals, pod("p", runtimeClassName="gone"))

    assert of_kind(manifests, "Pod")["p"].needs.requests == {"cpu": 1000}
    rival, missing = manifests.notes
    assert "LimitRange default/b: another LimitRange has a different default for cpu" in rival
    assert 'the RuntimeClass "gone" is not in the input' in missing
