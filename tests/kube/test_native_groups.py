"""Finding Kubernetes' own gang API. The test API server is too old for it, so one is played."""

import asyncio
import json

import pytest

from headrace.doctor.cluster_checks import _crds
from headrace.kube.api import Reply
from headrace.kube.discovery import CrdWatcher, discover
from headrace.kube.objects.kinds import SOURCE_OF, SOURCES
from headrace.kube.objects.pod_groups import NATIVE, NATIVE_WORKLOAD
from headrace.kube.permissions import informer_needs
from headrace_schemas.events import Policy
from testbed.waiting import background, soon

GROUP = "scheduling.k8s.io"
BOTH = ["podgroups", "workloads"]


class Discovery:
    def __init__(self, **versions):
        self.versions, self.polls, self.asked = versions, 0, []

    async def get(self, path):
        assert path == "/apis"
        self.polls += 1
        listed = [{"groupVersion": f"{GROUP}/{each}"} for each in ("v1", *self.versions)]
        return Reply(200, json.dumps({"groups": [{"name": GROUP, "versions": listed}]}).encode())

    async def find(self, path):
        self.asked.append(path)
        names = self.versions.get(path.removeprefix(f"/apis/{GROUP}/"))
        return names and {"resources": [{"name": name} for name in names]}


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({}, {}),
        ({"v1alpha1": ["workloads"]}, {"workloads": "v1alpha1"}),
        ({"v1alpha2": BOTH}, {"podgroups": "v1alpha2"}),
        ({"v1alpha3": BOTH, "v1beta1": BOTH}, {"podgroups": "v1beta1"}),
    ],
)
async def test_only_the_best_version_that_is_served_is_needed_and_named(versions, expected):
    served, failures = await discover(Discovery(**versions), SOURCES)

    needed = {each.resource for each in informer_needs(Policy(), served) if each.group == GROUP}
    said = {each.check: each.message for each in _crds(served, failures) if GROUP in each.check}
    assert needed == {"priorityclasses", *expected}
    assert said == {
        f"crd {name}.{GROUP}": f"{GROUP}/{version} is served" for name, version in expected.items()
    }


async def test_it_is_not_asked_for_until_its_feature_gate_is_turned_on(monkeypatch):
    monkeypatch.setattr("headrace.kube.discovery.POLL_S", 0.01)
    api = Discovery()
    watcher = CrdWatcher(api)
    groups, workloads = (
        asyncio.create_task(watcher.until_served(SOURCE_OF[kind]))
        for kind in (NATIVE, NATIVE_WORKLOAD)
    )
    async with background(watcher.run()):
        await soon(lambda: api.polls > 2)
        assert (api.asked, groups.done()) == ([], False)

        api.versions["v1beta1"] = BOTH

        await soon(groups.done)
    assert workloads.cancel()
