import pytest

from testbed.operators.cluster import NODES, names, racks, template, uids, workload

pytestmark = pytest.mark.timeout(900)

EXCLUSIVE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
JOB = "batch.kubernetes.io/job-name"


def job_set(*jobs, annotations=None, **spec):
    return workload("jobset.x-k8s.io/v1alpha2", "JobSet", annotations, replicatedJobs=jobs, **spec)


def replicated(name, replicas=1, pods=1, annotations=None, retries=0, **more):
    spec = {"parallelism": pods, "completions": pods, "backoffLimit": retries}
    job = {"metadata": {"annotations": annotations}, "spec": spec | {"template": template()}}
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never"
    return {"name": name, "replicas": replicas, "template": job, **more}


def resize(cluster, pods):
    jobs = cluster.api.get("JobSet", "x")["spec"]["replicatedJobs"]
    jobs[-1]["template"]["spec"] |= {"parallelism": pods, "completions": pods}
    cluster.api.patch("JobSet", "x", {"spec": {"replicatedJobs": jobs}})


def test_a_job_set_from_start_to_finish(cluster):
    cluster.open_only("a0", "b0")
    jobs = replicated("driver"), replicated("workers", pods=2)
    cluster.api.create(job_set(*jobs, failurePolicy={"maxRestarts": 1}))
    cluster.reaches(0, pending=3, why="2 of 3")
    cluster.keep("jobset-new")
    cluster.open_only(*NODES)
    first = cluster.reaches(3)

    resize(cluster, 3)
    grown = cluster.reaches(4)
    assert uids(first) < uids(grown)

    # With no retries, the loss of a pod makes every Job anew.
    cluster.end(grown[-1:], exit_code=1)
    restarted = cluster.reaches(4, without=grown)

    cluster.reclaim(2)
    cluster.reaches(0, pending=4, without=restarted)
    cluster.keep("jobset-reclaimed")
    cluster.give_back()

    cluster.end(cluster.reaches(4))
    assert cluster.until_condition("JobSet", "Completed")["restarts"] == 1


def test_exclusive_placement(cluster):
    cluster.open_only("b0")
    cluster.api.create(job_set(replicated("w", 2, 2, retries=6), annotations=EXCLUSIVE))
    cluster.reaches(0, pending=2, why="1 of 2")
    cluster.keep("jobset-exclusive-new")
    cluster.open_only("b0", "b1", "c0", "c1")
    first = cluster.reaches(4)
    assert racks(first, JOB) == ["bb", "cc"]

    # One rack goes down. Its Job keeps the failed pods, and can make only a new leader.
    lost = [each for each in first if each["spec"]["nodeName"][0] == "c"]
    cluster.open_only("b0", "b1")
    cluster.end(lost, exit_code=1)
    cluster.reaches(2, pending=1, without=lost)
    cluster.keep("jobset-exclusive-rack-lost")
    # JobSet 0.12 admits no follower while a failed leader is still there.
    for name in names(lost):
        cluster.api.delete("Pod", name)
    cluster.open_only("b0", "b1", "c0", "c1")
    second = cluster.reaches(4)
    cluster.open_only(*NODES)

    cluster.reclaim(4)
    cluster.reaches(0, pending=2, without=second)
    cluster.give_back()
    third = cluster.reaches(4)
    assert racks(third, JOB) == ["bb", "cc"]

    cluster.end(third)
    cluster.until_condition("JobSet", "Completed")


def test_one_replicated_job_is_exclusive_and_takes_a_rack_that_holds_it(cluster):
    cluster.api.create(job_set(replicated("w", 1, 2, EXCLUSIVE), replicated("z", pods=1)))

    workers = [each for each in cluster.reaches(3) if each["metadata"]["labels"][JOB] == "x-w-0"]

    assert racks(workers, JOB) in (["bb"], ["cc"])


def test_jobs_that_wait_for_the_same_start_together(cluster):
    after = {"dependsOn": [{"name": "init", "status": "Complete"}]}
    jobs = replicated("init"), replicated("master", **after), replicated("worker", **after)
    cluster.open_only("a0")
    cluster.api.create(job_set(*jobs))

    cluster.end(cluster.reaches(1))
    cluster.reaches(0, pending=2, why="1 of 2")
    cluster.keep("jobset-second-stage")
    cluster.open_only(*NODES)

    cluster.end(cluster.reaches(2))
    cluster.until_condition("JobSet", "Completed")


def test_in_order(cluster):
    jobs = replicated("driver"), replicated("workers", pods=2)
    cluster.open_only("a0", "b0")
    cluster.api.create(job_set(*jobs, startupPolicy={"startupPolicyOrder": "InOrder"}))

    (driver,) = names(cluster.reaches(1, pending=2, why="1 of 2"))
    assert driver.startswith("x-driver")
    cluster.keep("jobset-in-order")

    cluster.open_only(*NODES)
    cluster.reaches(3)
