"""The device scenarios of cases/field-faults.json, and others, from manifests through `plan`."""

import pytest

from testbed.sharing import queue
from tests.cli.inputs import EXAMPLES, manifests, write
from tests.kube.device_plugins.readings import (
    ALLOCATED,
    CORES,
    GPU,
    MEMORY,
    MIG,
    PERCENT,
    REGISTER,
    gfd,
    gpu_node,
    gpu_pod,
    hami_node,
    nos_node,
)

A100 = ("mig", "NVIDIA-A100-SXM4-40GB", 40960)
SMALL = {MIG + "1g.5gb": 1}


@pytest.fixture
def plan(headrace):
    def run(*objects, options=()):
        result = headrace("plan", manifests(*objects), "--json", *options)
        assert result.status == 0
        made = result.json
        return made | {"pods": {key.partition("/")[2]: pod for key, pod in made["pods"].items()}}

    return run


def outcomes(made):
    return [pod["outcome"] for pod in made["pods"].values()]


def mib(amount):
    return {GPU: 1, MEMORY: amount}


def running(*limits, name="old", **fields):
    return gpu_pod(*limits, name=name, nodeName="n1", status={"phase": "Running"}, **fields)


@pytest.mark.parametrize(
    ("node", "limits", "annotations"),
    [
        (hami_node({"devmem": 46068, "count": 30}), mib(2000), {}),
        (gpu_node({GPU: 1}, gfd(memory=46068)), {}, {"gpu-memory": "2000"}),
    ],
)
def test_memory_overcommit(plan, node, limits, annotations):
    made = plan(node, *(gpu_pod(limits, name=f"p{i}", annotations=annotations) for i in range(24)))

    assert outcomes(made) == ["bind"] * 23 + ["pending"]
    assert "at most 68 MiB free" in made["pods"]["p23"]["message"]


@pytest.mark.parametrize("annotations", [{}, {ALLOCATED: "GPU-0,NVIDIA,6000,0:;" * 2}])
@pytest.mark.parametrize(("kind", "outcome"), [("sidecars", "pending"), ("init", "bind")])
def test_sidecar_accounting(plan, annotations, kind, outcome):
    old = running(mib(6000), annotations=annotations, **{kind: [mib(6000)]})

    assert outcomes(plan(hami_node({}), old, gpu_pod(mib(8000)))) == ["running", outcome]


@pytest.mark.parametrize("init", [[], [{}]])
@pytest.mark.parametrize("share", [{GPU: 1, PERCENT: 40}, mib(16000)])
def test_init_shifts_quota(plan, init, share):
    pod = gpu_pod(share, share, init=init, labels={"kai.scheduler/queue": "q"})

    tight, enough = (
        plan(hami_node({"devmem": 40000}), queue("q", limit=x), pod) for x in (0.6, 0.8)
    )

    assert (outcomes(tight), tight["pods"]["p"]["reason"]) == (["pending"], "OverLimit")
    assert outcomes(enough) == ["bind"]


@pytest.mark.parametrize(
    ("written", "read"),
    [("16Gi", "17,179,869,184"), ("1Mi", "1,048,576"), ("64Mi", "67,108,864"), ("8M", "8,000,000")],
)
def test_quantity_suffix(plan, written, read):
    made = plan(hami_node({"devmem": 24576}), running(mib(24576)), gpu_pod(mib(written)))

    assert outcomes(made) == ["running", "pending"]
    assert f"{MEMORY} is {read} MiB" in made["pods"]["p"]["message"]


@pytest.mark.parametrize(("policy", "card"), [("spread", 3), ("binpack", 0)])
def test_spread_numa(plan, policy, card):
    node = hami_node(*({"numa": index // 2, "devmem": 10000} for index in range(4)))
    tenants = [
        running(
            {GPU: 1, PERCENT: part, CORES: part},
            name=f"old{index}",
            annotations={ALLOCATED: f"GPU-{index},NVIDIA,{part * 100},{part}:;"},
        )
        for index, part in enumerate((90, 70, 30, 10))
    ]
    annotations = {"hami.io/gpu-scheduler-policy": policy}

    made = plan(node, *tenants, gpu_pod({GPU: 1, PERCENT: 5, CORES: 5}, annotations=annotations))

    assert made["pods"]["p"]["devices"] == [
        {"index": card, "id": f"GPU-{card}", "memory_mib": 500, "cores": 5, "container": 0}
    ]


def test_terminating_not_free(plan):
    old = running({"memory": "30Gi"}, annotations={"gpu-fraction": "0.5"})
    old["metadata"]["deletionTimestamp"] = "2200-01-01T00:00:00Z"
    new = gpu_pod({"memory": "4Gi"}, annotations={"gpu-fraction": "0.25"})

    assert outcomes(plan(gpu_node({GPU: 1}, memory="32Gi"), old, new)) == ["running", "wait"]


def test_two_mig_one_card(plan):
    made = plan(nos_node(*A100), gpu_pod({MIG + "1g.5gb": 2}))

    assert (outcomes(made), made["pods"]["p"]["node"]) == (["wait"], "n1")
    assert made["partitions"]["n1"]["0"]["1g.5gb"] >= 2


def test_mps_overhead(plan):
    pods = (gpu_pod({f"{GPU}-16gb": 1}, name=name) for name in "ab")

    made = plan(nos_node("mps", "Tesla-V100", 32768), *pods)

    assert outcomes(made) == ["wait", "pending"]
    assert made["partitions"] == {"n1": {"0": {"16gb": 1}}}
    message = made["pods"]["b"]["message"].replace(",", "")
    assert "16357 MiB free" in message
    assert "27 MiB" in message


def test_mig_reshape_in_use(plan):
    status = {"0-1g.5gb-used": 1, "0-1g.5gb-free": 1, "0-2g.10gb-free": 1, "0-3g.20gb-free": 1}
    pods = (gpu_pod(SMALL, name=f"p{i}") for i in range(6))

    made = plan(nos_node(*A100, status), running(SMALL), *pods)

    assert made["partitions"] == {"n1": {"0": {"1g.5gb": 7}}}
    assert outcomes(made)[0] == "running"
    assert set(outcomes(made)[1:]) <= {"bind", "wait"}


def test_garbled_node_is_reported_and_still_takes_cpu_pods(headrace):
    node = gpu_node({GPU: 10}, annotations={REGISTER: "GPU-a,10:"})
    file = manifests(node, gpu_pod({"cpu": 1}, name="cpu"), gpu_pod({GPU: 1}))

    result = headrace("plan", file, "--json")

    assert (result.status, outcomes(result.json)) == (0, ["bind", "pending"])
    assert f"Node n1: its GPUs are out of use: the annotation {REGISTER}" in result.err


def test_further_mig_models_are_used(plan):
    profile = "{name: 1g.8gb, memory_slices: 1, starts: [0], max_count: 1}"
    model = f"{{product_labels: [X9], compute_slices: 1, memory_slices: 1, profiles: [{profile}]}}"
    file = write("models.yaml", f"models:\n  X9: {model}")
    objects = nos_node("mig", "X9", 8192), gpu_pod({MIG + "1g.8gb": 1})

    assert plan(*objects)["partitions"] == {}
    assert plan(*objects, options=["--mig-profiles", file])["partitions"] == {
        "n1": {"0": {"1g.8gb": 1}}
    }


def test_bad_mig_models_stop_a_run_before_it_has_a_log(headrace, tmp_path):
    refusal = headrace("run", "--log", "new.db", "--mig-profiles", write("m.yaml", "a: 1")).refusal

    assert "m.yaml: models is missing" in refusal
    assert not (tmp_path / "new.db").exists()


def test_sharing_example_places_each_pod_on_the_node_of_its_dialect(headrace):
    result = headrace("plan", EXAMPLES / "gpu-sharing.yaml", "--json")

    assert (result.status, result.err) == (0, "")
    assert {key: (p["outcome"], p.get("node")) for key, p in result.json["pods"].items()} == {
        "default/hami-share": ("bind", "hami"),
        "default/hami-typo": ("pending", None),
        "default/tke-share": ("bind", "tke"),
        "default/half": ("bind", "plain"),
        "default/by-memory": ("bind", "plain"),
        "default/replica": ("bind", "replicas"),
        "default/mig-ready": ("bind", "static-mig"),
        "default/mig-new": ("wait", "nos-mig"),
        "default/mps-new": ("wait", "nos-mps"),
    }
