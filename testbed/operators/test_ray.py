import pytest

from testbed.api import ApiError
from testbed.operators.cluster import NODES, names, template, uids, workload

pytestmark = pytest.mark.timeout(900)


def workers(replicas, least=2, image="first"):
    group = {"groupName": "gpu", "replicas": replicas, "minReplicas": least, "maxReplicas": 8}
    return [group | {"rayStartParams": {}, "template": template(image=image)}]


def cluster_spec(replicas=2, least=2, **more):
    head = {"rayStartParams": {}, "template": template(gpus=0)}
    return {"headGroupSpec": head, "workerGroupSpecs": workers(replicas, least), **more}


def ray_cluster(**spec):
    return workload("ray.io/v1", "RayCluster", **cluster_spec(**spec))


def edit(cluster, groups):
    cluster.api.patch("RayCluster", "x", {"spec": {"workerGroupSpecs": groups}})


def of_type(pods, node_type):
    return [each for each in pods if each["metadata"]["labels"]["ray.io/node-type"] == node_type]


def test_a_ray_cluster_from_start_to_finish(cluster):
    cluster.open_only("a0")
    fault_tolerance = {"redisAddress": "redis:6379"}
    spec = {"upgradeStrategy": {"type": "Recreate"}, "gcsFaultToleranceOptions": fault_tolerance}
    cluster.api.create(ray_cluster(**spec))
    cluster.reaches(0, pending=3, why="must start its pods together")
    cluster.keep("ray-new")
    cluster.open_only(*NODES)
    first = cluster.reaches(3)

    edit(cluster, workers(6))
    scaled = cluster.reaches(6, pending=1)
    assert uids(first) < uids(scaled)

    edit(cluster, workers(3, image="second"))
    rolled = cluster.reaches(4, without=scaled)

    for node_type in ("head", "worker"):
        lost = of_type(rolled, node_type)[:1]
        cluster.end(lost, exit_code=1)
        before, rolled = rolled, cluster.reaches(4, without=lost)
        assert uids(before) - uids(rolled) == uids(lost)

    # First it loses the worker that it can do without, and then it goes whole.
    cluster.reclaim(3)
    shrunk = cluster.reaches(3, pending=1)
    assert uids(shrunk) < uids(rolled)
    cluster.reclaim(4)
    cluster.reaches(0, pending=4, without=shrunk)
    cluster.give_back()
    last = cluster.reaches(4)

    cluster.open_only()
    cluster.api.delete("RayCluster", "x")
    cluster.reaches(0, pending=1, without=last)
    cluster.keep("ray-cleanup")
    cluster.open_only(*NODES)
    cluster.end(of_type(cluster.reaches(1), "redis-cleanup"))
    cluster.until(lambda: not cluster.api.list("RayCluster"))


def test_an_autoscaled_cluster_starts_with_its_head_and_grows_as_far_as_it_fits(cluster):
    cluster.open_only("a0", "b0")
    cluster.api.create(ray_cluster(replicas=0, least=0, enableInTreeAutoscaling=True))
    head = cluster.reaches(1)

    edit(cluster, workers(3, least=0))

    assert uids(head) < uids(cluster.reaches(3, pending=1))
    cluster.keep("ray-autoscaled")


def test_a_ray_job_starts_its_cluster_and_then_its_submitter(cluster):
    submitter = template(gpus=0)
    submitter["spec"]["restartPolicy"] = "Never"
    spec = {"entrypoint": "sleep 1d", "shutdownAfterJobFinishes": True}
    spec |= {"rayClusterSpec": cluster_spec(), "submitterPodTemplate": submitter}
    cluster.api.create(workload("ray.io/v1", "RayJob", **spec))

    assert sum("-gpu-worker-" in name for name in names(cluster.reaches(4))) == 2
    cluster.keep("ray-job")

    cluster.api.patch("RayJob", "x", {"spec": {"suspend": True}})
    cluster.reaches(0)


def test_the_webhook_refuses_two_groups_of_one_name(cluster):
    made = ray_cluster()
    made["spec"]["workerGroupSpecs"] *= 2

    with pytest.raises(ApiError, match=r"admission webhook .*vraycluster"):
        cluster.api.create(made)
