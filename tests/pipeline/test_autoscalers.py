"""What autoscalers find on a real API server. None of them runs here."""

import pytest

from headrace.kube.autoscalers import DO_NOT_DISRUPT, KEPT_LABEL, SCALING_LABEL
from testbed.agents.nvidia import fraction_pod, nvidia_node
from testbed.manifests import GPU, node, pod
from testbed.notices import condition, events, node_of
from testbed.waiting import background, soon

KARPENTERS = {"karpenter.sh/nodepool": "gpus"}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("headrace.pipeline.binder.autoscalers.POLL_S", 0.05)


def nomination(api, name):
    return api.get("Pod", name)["status"].get("nominatedNodeName")


def marks(api, name):
    metadata = api.get("Node", name)["metadata"]
    return metadata.get("annotations", {}).get(DO_NOT_DISRUPT), KEPT_LABEL in metadata["labels"]


def scaling_pods(api):
    return api.request("GET", f"/api/v1/pods?labelSelector={SCALING_LABEL}")["items"]


def vacate(api, *nodes):
    for name in nodes:
        api.create(pod(f"leaving-{name}", nodeName=name))
        api.delete("Pod", f"leaving-{name}", grace=600)


async def test_a_nomination_is_shown_until_it_is_lost_or_the_pod_is_bound(api, all_roles):
    api.create(node("n1", gpus=1), pod("train"))
    vacate(api, "n1")
    async with background(all_roles()):
        assert await soon(lambda: nomination(api, "train")) == "n1"
        assert condition(api, "train")["reason"] == "WaitingForRoom"
        before = api.get("Pod", "train")
        api.create(pod("small", gpus=0))
        await soon(lambda: events(api, "small", "Scheduled"))
        assert api.get("Pod", "train") == before

        api.create(pod("theirs", scheduler="other"))
        api.patch("Pod", "theirs", {"status": {"nominatedNodeName": "n1"}}, subresource="status")
        await soon(lambda: not nomination(api, "train"))
        assert condition(api, "train")["reason"] == "Unschedulable"
        assert "another scheduler's nominated pod" in condition(api, "train")["message"]

        api.delete("Pod", "theirs")
        await soon(lambda: nomination(api, "train"))
        api.delete("Pod", "leaving-n1")
        await soon(lambda: node_of(api, "train") and not nomination(api, "train"))


async def test_karpenter_is_kept_off_a_cleared_node_until_its_pod_is_there(api, all_roles):
    guarded = node("guarded", gpus=1, labels=KARPENTERS)
    guarded["metadata"]["annotations"] = {DO_NOT_DISRUPT: "true"}
    api.create(node("fixed", gpus=1), guarded, node("scaled", gpus=1, labels=KARPENTERS))
    names = "fixed", "guarded", "scaled"
    vacate(api, *names)
    api.create(*(pod(name) for name in "abc"))
    async with background(all_roles()):
        await soon(lambda: marks(api, "scaled") == ("true", True))
        await soon(lambda: all(nomination(api, name) for name in "abc"))
        assert [marks(api, name) for name in names[:2]] == [(None, False), ("true", False)]

    for name in names:
        api.delete("Pod", f"leaving-{name}")
    async with background(all_roles()):
        await soon(lambda: marks(api, "scaled") == (None, False))
        assert sorted(node_of(api, name) for name in "abc") == sorted(names)

    assert marks(api, "guarded") == ("true", False)


async def test_a_pending_fraction_asks_for_a_whole_gpu_until_it_has_a_node(api, all_roles):
    half = fraction_pod("half", {"gpu-fraction": "0.5"})
    tolerations = [{"key": "gpus", "operator": "Exists"}]
    half["spec"] |= {"nodeSelector": {"kubernetes.io/hostname": "n1"}, "tolerations": tolerations}
    with nvidia_node(api, cards=1):
        api.create(pod("whole", nodeName="n1"), half)
        async with background(all_roles()):
            (scaling,) = await soon(
                lambda: [each for each in scaling_pods(api) if each["status"].get("conditions")]
            )
        (said,), spec = scaling["status"]["conditions"], scaling["spec"]
        assert (said["type"], said["status"]) == ("PodScheduled", "False")
        assert said["reason"] == "Unschedulable"
        requests = half["spec"]["containers"][0]["resources"]["requests"]
        assert spec["containers"][0]["resources"]["requests"] == requests | {GPU: "1"}
        assert spec["nodeSelector"] == half["spec"]["nodeSelector"]
        assert tolerations[0] in spec["tolerations"]

        api.delete("Pod", "whole")
        async with background(all_roles()):
            await soon(lambda: node_of(api, "half") and not scaling_pods(api))
