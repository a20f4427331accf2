import json
from pathlib import Path

import pytest

from headrace.manifests.cluster import read_cluster
from testbed import dra
from testbed.jobs import job
from testbed.manifests import node, pod
from tests.cli.inputs import log_of, manifests
from tests.history.what_if.asking import History

CASES = json.loads((Path(__file__).parents[1] / "cases/dra-cases.json").read_text())["cases"]
UUID = f"device.attributes['{dra.GPUS}'].uuid"
CLUSTER = node("n1", gpus=0), dra.device_class(), dra.resource_slice("n1", 2)


def devices(planned):
    return sorted(name for names in planned.get("claims", {}).values() for name in names)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_plan_agrees_with_kube_scheduler(plan, case):
    pods = plan(*case["objects"])["pods"]

    bound = sum(each["outcome"] == "bind" for each in pods.values())
    assert bound == case.get("bound_count", bound)
    for key, want in case["expect"].items():
        planned = pods[key.partition("/")[2]]
        # A pod that has its devices and waits for a binding condition has been decided on.
        assert planned["outcome"] == ("bind" if "devices" in want else want["outcome"])
        assert planned.get("node") in want.get("nodes", [planned.get("node")])
        assert devices(planned) in want.get("devices", [devices(planned)])


def test_each_pod_of_a_job_gets_a_claim_from_the_template(plan):
    template = dra.template(dra.claim("gpu"))
    train = job("train", 3, dra.claiming(pod("train", gpus=0), template))

    pods = plan(*CLUSTER, template, train)["pods"]

    assert [each.get("claims") for each in pods.values()] == [
        {"train-0-gpu": ["gpu-0"]},
        {"train-1-gpu": ["gpu-1"]},
        None,
    ]


def test_a_hand_written_pod_that_runs_holds_its_claim_and_can_be_preempted(plan):
    results = [
        {"request": "gpu", "driver": dra.GPUS, "pool": "n1", "device": f"gpu-{n}"} for n in (0, 1)
    ]
    held = dra.claim("held", 2) | {"status": {"allocation": {"devices": {"results": results}}}}
    old = dra.claiming(pod("old", gpus=0, nodeName="n1", priority=1), held)
    new = dra.claiming(pod("new", gpus=0, priority=2), wanted := dra.claim("wanted"))

    pods = plan(*CLUSTER, held, wanted, old, new)["pods"]

    assert (pods["old"]["outcome"], pods["new"]["outcome"]) == ("evict", "wait")


NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"cuont": 2}, "exactly.cuont is an unknown field. Did you mean count?"),
        ({"adminAccess": True}, "adminAccess needs resource.kubernetes.io/admin-access"),
        ({"count": "two"}, 'exactly.count is "two"'),
    ],
)
def test_a_fault_in_a_template_is_told_once_and_keeps_its_pods_pending(headrace, fields, complaint):
    template = dra.template(dra.claim("gpu", **fields))
    pods = (dra.claiming(pod(name, gpus=0), template) for name in "ab")

    result = headrace("plan", manifests(NAMESPACE, *CLUSTER, template, *pods), "--json")

    assert result.status == 2
    assert "ResourceClaimTemplate default/gpu" in result.err
    assert result.err.count(complaint) == 1
    assert {each["outcome"] for each in result.json["pods"].values()} == {"pending"}


@pytest.mark.parametrize(
    ("applied", "waiting"),
    [
        ([node("n2", gpus=0), dra.resource_slice("n2", 1)], 0),
        (
            [node("n2", gpus=0), dra.resource_slice("n2", 1, attributes={"type": {"string": "x"}})],
            1,
        ),
        ([dra.device_class(selectors=dra.selectors(f"{UUID}.endsWith('0')"))], 2),
    ],
)
def test_what_if_evaluates_recorded_selectors_on_new_slices_and_the_reverse(
    headrace, applied, waiting
):
    template = dra.template(dra.claim("gpu"))
    pods = (dra.claiming(pod(name, gpus=0), template) for name in "abc")
    history = History(*read_cluster([manifests(*CLUSTER, template, *pods)], 0).objects)
    history.at(1)

    result = headrace(
        "what-if", "--log", log_of(history.log), "--apply", manifests(*applied), "--json"
    )

    never_started = [
        result.json[run]["total"]["jobs_never_started"] for run in ("baseline", "rerun")
    ]
    assert never_started == [1, waiting]
    assert len(result.json["changes"]) == len(applied)
