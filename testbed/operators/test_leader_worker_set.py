import pytest

from testbed.operators.cluster import NODES, names, racks, template, uids, workload

pytestmark = pytest.mark.timeout(900)

KIND = "LeaderWorkerSet"
EXCLUSIVE = {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}
GROUP = "leaderworkerset.sigs.k8s.io/group-index"


def leader_worker_set(annotations=None, **spec):
    group = {"size": 2, "workerTemplate": template()}
    api_version = "leaderworkerset.x-k8s.io/v1"
    return workload(api_version, KIND, annotations, replicas=1, leaderWorkerTemplate=group, **spec)


def edit(cluster, **spec):
    cluster.api.patch(KIND, "x", {"spec": spec})


@pytest.mark.parametrize(
    ("name", "made", "first_pods"),
    [
        ("lws", leader_worker_set(), 2),
        ("lws-leader-ready", leader_worker_set(startupPolicy="LeaderReady"), 1),
        ("lws-exclusive", leader_worker_set(EXCLUSIVE), 1),
    ],
    ids=["default", "leader-ready", "exclusive"],
)
def test_a_leader_worker_set_from_start_to_finish(cluster, name, made, first_pods):
    cluster.open_only()
    cluster.api.create(made)
    cluster.reaches(0, pending=first_pods, why="nodes")
    cluster.keep(f"{name}-new")
    cluster.open_only(*NODES[1:])
    first = cluster.reaches(2)
    cluster.open_only(*NODES)

    edit(cluster, replicas=2)
    scaled = cluster.reaches(4)
    assert uids(first) < uids(scaled)

    edit(cluster, leaderWorkerTemplate={"workerTemplate": template(image="second")})
    rolled = cluster.reaches(4, without=scaled)

    # The controller makes the whole group anew.
    cluster.api.delete("Pod", "x-0-1", grace=30)
    lost = [each for each in rolled if each["metadata"]["labels"][GROUP] == "0"]
    repaired = cluster.reaches(4, without=lost)
    assert len(uids(rolled) & uids(repaired)) == 2

    cluster.reclaim(3)
    kept = cluster.reaches(2, pending=first_pods)
    assert uids(kept) < uids(repaired)
    assert len(racks(kept, GROUP)) == 1
    cluster.give_back()
    last = cluster.reaches(4)
    if name == "lws-exclusive":
        assert racks(last, GROUP) == ["bb", "cc"]

    edit(cluster, replicas=0)
    cluster.reaches(0)


def test_a_new_size_rolls_group_by_group(cluster):
    cluster.open_only(*NODES[1:])
    cluster.api.create(leader_worker_set())
    edit(cluster, replicas=2)
    small = cluster.reaches(4)

    edit(cluster, leaderWorkerTemplate={"size": 3})
    kept = cluster.reaches(2, pending=3, why="2 of 3")
    assert names(kept) == ["x-0", "x-0-1"]
    assert uids(kept) < uids(small)
    cluster.keep("lws-resized")

    cluster.open_only(*NODES)
    assert names(cluster.reaches(3, pending=3, why="2 of 3")) == ["x-1", "x-1-1", "x-1-2"]
