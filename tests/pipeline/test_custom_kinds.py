"""Kinds that come from CRDs, whenever those are installed."""

import pytest

from testbed.manifests import node, pod
from testbed.notices import condition, events, node_of, told
from testbed.sharing import install_crds, minimal_crd, queue, remove_crds, shipped_crds
from testbed.waiting import background, soon

PYTORCH, COSCHEDULING = "kubeflow.org/v1", "scheduling.x-k8s.io/v1alpha1"
VOLCANO, VOLCANO_JOB = "scheduling.volcano.sh/v1beta1", "batch.volcano.sh/v1alpha1"
OTHERS = [
    minimal_crd("PyTorchJob", PYTORCH),
    minimal_crd("PodGroup", COSCHEDULING),
    minimal_crd("PodGroup", VOLCANO),
    minimal_crd("Job", VOLCANO_JOB),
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


async def test_volcanos_groups_get_their_phase_if_they_are_ours(api, other_projects, all_roles):
    ours = {"template": {"spec": {"schedulerName": "headrace"}}}
    owners = api.create(
        custom("Job", VOLCANO_JOB, "theirs", schedulerName="volcano", tasks=[{}]),
        custom("Job", VOLCANO_JOB, "mixed", schedulerName="volcano", tasks=[ours, {}]),
        custom("Job", VOLCANO_JOB, "ours", schedulerName="headrace", tasks=[{}]),
        custom("PyTorchJob", PYTORCH, "torch", pytorchReplicaSpecs={"Worker": ours}),
    )
    api.create(node("n1"), custom("PodGroup", VOLCANO, "nobodys", minMember=1))
    for owner in owners:
        name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
        group = custom("PodGroup", VOLCANO, name, minMember=2, minResources={"cpu": "2"})
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
        group["metadata"]["ownerReferences"] = [reference | {"name": name, "uid": uid}]
        api.create(group)

    def status(name):
        path = f"/apis/{VOLCANO}/namespaces/default/podgroups/{name}"
        return api.request("GET", path).get("status")

    async def becomes(expected, **phases):
        for name, phase in phases.items():
            api.patch("Pod", name, {"status": {"phase": phase}}, subresource="status")
        await soon(lambda: status("ours") == expected)

    async with background(all_roles()):
        await soon(lambda: status("ours") == status("torch") == {"phase": "Inqueue"})

        member = {"scheduling.k8s.io/group-name": "ours"}
        api.create(with_metadata("m", annotations={"scheduling.k8s.io/group-name": "mixed"}))
        api.create(*(with_metadata(name, annotations=member) for name in "ab"))
        await soon(lambda: events(api, "a", "IgnoredFields") and node_of(api, "b"))
        await becomes({"phase": "Running", "running": 2}, a="Running", b="Running")
        await becomes(
            {"phase": "Completed", "succeeded": 1, "failed": 1}, a="Succeeded", b="Failed"
        )

    assert [status(name) for name in ("theirs", "mixed", "nobodys")] == [None] * 3
    assert events(api, "a", "IgnoredFields") == [
        'Headrace does not honour spec.minResources of PodGroup "ours"'
    ]
