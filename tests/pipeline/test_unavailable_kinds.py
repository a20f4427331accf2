"""A CRD that cannot be followed holds up its own pods and no others, on the real API server."""

import asyncio
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from headrace.doctor.cluster_checks import check_cluster
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.events import Policy
from testbed.api import Api
from testbed.chart import USER, may
from testbed.manifests import node, pod
from testbed.notices import condition, node_of
from testbed.sharing import install_crds, minimal_crd
from testbed.waiting import background, eventually, soon

KIND, RESOURCE = "PodGroup.scheduling.x-k8s.io", "podgroups.scheduling.x-k8s.io"
READ, STORED = "scheduling.x-k8s.io/v1alpha1", "scheduling.x-k8s.io/v1alpha0"
IN_GROUP = {"scheduling.x-k8s.io/pod-group": "g"}
CRD = minimal_crd("PodGroup", STORED)
CRD["spec"]["versions"].append(CRD["spec"]["versions"][0] | {"name": "v1alpha1", "storage": False})


@pytest.fixture(autouse=True)
def group(api, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.informer.monitors.CRD_POLL_S", 0.2)
    monkeypatch.setattr("headrace.backoff.MAX_PAUSE_S", 0.5)
    monkeypatch.setattr("headrace.doctor.cluster_checks.PAGE_TIMEOUT_S", 2)
    install_crds(api, CRD)
    api.create(node("n1"), {"apiVersion": STORED, "kind": "PodGroup", "metadata": {"name": "g"}})


@contextmanager
def webhook_down(api, plane, hangs=False):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if hangs:
            ours.listen()
        address = {"url": f"https://127.0.0.1:{ours.getsockname()[1]}/convert"}
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": address}
        convert(api, {"strategy": "Webhook", "webhook": webhook})
        try:
            eventually(lambda: cannot_list(plane))
            yield
        finally:
            convert(api, {"strategy": "None", "webhook": None})


def webhook_hangs(api, plane):
    return webhook_down(api, plane, hangs=True)


def cannot_list(plane):
    return plane.connect().request("GET", f"/apis/{READ}/podgroups?limit=1&timeout=1s").status > 200


def convert(api, conversion):
    api.patch("CustomResourceDefinition", RESOURCE, {"spec": {"conversion": conversion}})


@contextmanager
def forbidden(api, plane):
    roles = [
        role
        for role in api.list("ClusterRole")
        if any(
            "scheduling.x-k8s.io" in rule.get("apiGroups", ()) for rule in role.get("rules") or ()
        )
    ]
    for role in roles:
        others = [each for each in role["rules"] if "scheduling.x-k8s.io" not in each["apiGroups"]]
        api.patch("ClusterRole", role["metadata"]["name"], {"rules": others})
    try:
        eventually(lambda: not may(Api(plane, USER), "list", "podgroups", "scheduling.x-k8s.io"))
        yield
    finally:
        for role in roles:
            api.patch("ClusterRole", role["metadata"]["name"], {"rules": role["rules"]})


async def doctors_faults(kubeconfig):
    settings = RunSettings(Path("unused"), set(Role), Policy(), str(kubeconfig))
    return {
        each.check: each.message async for each in check_cluster(settings) if each.status == "fault"
    }


async def check_that_only_its_pods_wait(api, kubeconfig):
    api.create(pod("member", labels=IN_GROUP), pod("plain"))
    await soon(lambda: node_of(api, "plain"))
    await soon(
        lambda: f"{KIND}, which cannot be read" in condition(api, "member").get("message", "")
    )
    assert node_of(api, "member") is None
    assert f"{KIND} cannot be listed" in (await doctors_faults(kubeconfig))[f"crd {RESOURCE}"]


@pytest.mark.parametrize("fault", [webhook_down, webhook_hangs, forbidden])
async def test_a_kind_that_cannot_be_listed_from_the_start(
    api, plane, kubeconfig, all_roles, fault
):
    async with asyncio.TaskGroup() as tasks:
        with fault(api, plane):
            run = tasks.create_task(all_roles())
            await check_that_only_its_pods_wait(api, kubeconfig)

        await soon(lambda: node_of(api, "member"))
        assert await doctors_faults(kubeconfig) == {}
        run.cancel()


async def test_a_kind_whose_watch_is_lost(api, plane, kubeconfig, all_roles):
    api.create(pod("first", labels=IN_GROUP))
    async with background(all_roles()):
        await soon(lambda: node_of(api, "first"))

        with webhook_down(api, plane):
            await soon(lambda: is_told_to_wait(api))
            await check_that_only_its_pods_wait(api, kubeconfig)

        await soon(lambda: node_of(api, "member"))


def is_told_to_wait(api):
    """The old watch goes on for some seconds after the CRD has changed."""
    if not any(each["metadata"]["name"] == "probe" for each in api.list("Pod")):
        api.create(pod("probe", labels=dict.fromkeys(IN_GROUP, "none")))
    return KIND in condition(api, "probe").get("message", "")
