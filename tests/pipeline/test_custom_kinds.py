"""Kinds that come from CRDs, whenever those are installed."""

import pytest

from testbed.manifests import node, pod
from testbed.notices import condition, events, node_of, told
from testbed.sharing import install_crds, minimal_crd, queue, remove_crds, shipped_crds
from testbed.waiting import background, soon

PYTORCH, COSCHEDULING = "kubeflow.org/v1", "scheduling.x-k8s.io/v1alpha1"
VOLCANO = "scheduling.volcano.sh/v1beta1"
OTHERS = [
    minimal_crd("PyTorchJob", PYTORCH),
    minimal_crd("PodGroup", COSCHEDULING),
    minimal_crd("PodGroup", VOLCANO),
]


@pytest.fixture
def other_projects(api):
    install_crds(api, *OTHERS)


def custom(kind, api_version, name, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def with_metadata(name, **metadata):
    made = pod(name)
    made["metadata"] |= metadata
    return made


async def test_queues_count_from_when_their_crd_is_installed_until_it_is_removed(
    api, all_roles, monkeypatch
):
    monkeypatch.setattr("headrace.kube.discovery.POLL_S", 0.1)
    api.create(node("n1"), pod("before"))
    async with background(all_roles()):
        await soon(lambda: node_of(api, "before"))

        install_crds(api)
        api.create(queue("team", limit=0))
        await soon(lambda: api.get("Queue", "team").get("status"))
        api.create(pod("capped", labels={"kai.scheduler/queue": "team"}))
        await soon(lambda: told(api, "capped", 'gpu limit of queue "team"'))
        assert condition(api, "capped")["reason"] == "OverLimit"

        remove_crds(api, *shipped_crds())
        assert await soon(lambda: node_of(api, "capped")) == "n1"


async def test_other_projects_gangs_start_whole(api, other_projects, all_roles):
    roles = {"Master": {"replicas": 1}, "Worker": {"replicas": 1}}
    job, *_ = api.create(
        custom("PyTorchJob", PYTORCH, "torch", pytorchReplicaSpecs=roles),
        custom("PodGroup", COSCHEDULING, "plugins", minMember=2),
        custom("PodGroup", VOLCANO, "volcano", minMember=2),
    )
    owner = {"apiVersion": PYTORCH, "kind": "PyTorchJob", "name": "torch", "controller": True}
    owners = [owner | {"uid": job["metadata"]["uid"]}]

    def create_one_of_each(role):
        labels = {"training.kubeflow.org/replica-type": role}
        pods = api.create(
            with_metadata(f"torch-{role}", ownerReferences=owners, labels=labels),
            with_metadata(f"plugins-{role}", labels={"scheduling.x-k8s.io/pod-group": "plugins"}),
            with_metadata(f"vc-{role}", annotations={"scheduling.k8s.io/group-name": "volcano"}),
        )
        return [each["metadata"]["name"] for each in pods]

    api.create(node("n1"))
    first = create_one_of_each("master")
    async with background(all_roles()):
        await soon(lambda: all(events(api, name, "NotReady") for name in first))
        assert [node_of(api, name) for name in first] == [None] * 3

        second = create_one_of_each("worker")

        await soon(lambda: all(node_of(api, name) == "n1" for name in first + second))
