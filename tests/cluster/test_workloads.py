"""Pods run to their end under real kubelets, scheduled from inside Headrace's own pods.

There are three nodes of two GPUs, and `n3` is HAMi's. The `workloads` fixture checks each test's
binds and devices.
"""

import pytest
import urllib3

from headrace.kube.device_plugins.fractions import RESERVED_CARD_LABEL
from testbed.cluster.device_plugins import CARD_MIB
from testbed.cluster.nodes import DEADLINE_S, wait_for
from testbed.cluster.release import NAMESPACE, RESERVATIONS, SMALL
from testbed.headrace_run import report
from testbed.jobs import job, job_result
from testbed.sharing import member, pod_group, queue

PASSWORD = "sixteen-characters"


@pytest.fixture(scope="module", autouse=True)
def _installed(cluster, release):
    secret = {"kind": "Secret", "metadata": {"name": "dashboard", "namespace": NAMESPACE}}
    claim = {
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "archive", "namespace": NAMESPACE},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }
    release.volume("archive")
    cluster.api.create(secret | {"stringData": {"token": PASSWORD}}, claim)
    release.deploy(
        dashboard={"enabled": True, "tokenSecret": "dashboard", **SMALL},
        # No 30th of February comes, so it runs only when a test starts it.
        trim={"enabled": True, "archiveClaim": "archive", "schedule": "0 0 30 2 *", **SMALL},
    )
    statuses = [each for pod in release.pods() for each in pod["status"]["containerStatuses"]]
    assert [each["name"] for each in statuses if each["restartCount"]] == []
    yield
    assert report("audit", release.log)["violations"] == []


def completed(cluster, name):
    """How many pods the Job counts as succeeded and as failed."""
    reason, *counts = wait_for(lambda: job_result(cluster.api, name))
    assert reason == "CompletionsReached"
    return tuple(counts)


def is_bound(workloads, name):
    return any("nodeName" in pod["spec"] for pod in workloads.pods(name))


def test_job_of_more_pods_than_gpus_completes(cluster, workloads):
    cluster.api.create(job("train", 10, workloads.pod("train"), backoffLimit=0))

    first = workloads.wait_running("train", 6)
    workloads.wait_unschedulable("train", 4)
    workloads.finish("train")

    assert len({card for run in first for card in run.cards}) == 6
    assert completed(cluster, "train") == (10, 0)


def test_deployment_rolls_on_a_full_cluster(cluster, workloads):
    pod = workloads.pod("serve", gpus=2, restartPolicy="Always")
    labels = pod["metadata"]["labels"]
    spec = {
        "replicas": 3,
        "strategy": {"rollingUpdate": {"maxSurge": 3, "maxUnavailable": 2}},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod["spec"]},
    }
    cluster.api.create({"kind": "Deployment", "metadata": {"name": "serve"}, "spec": spec})
    old = {run.pod for run in workloads.wait_running("serve", 3)}

    cluster.kubectl("rollout", "restart", "deployment/serve")
    cluster.kubectl("rollout", "status", "deployment/serve", f"--timeout={DEADLINE_S}s")

    assert old.isdisjoint(run.pod for run in workloads.wait_running("serve", 3))


def test_gang_starts_only_when_all_of_it_fits(cluster, workloads):
    cluster.api.create(workloads.pod("first"), pod_group("gang", None, min_member=3))
    workloads.wait_running("first")
    gang = job("gang", 3, workloads.pod("gang", gpus=2), backoffLimit=0)
    gang["spec"]["template"] = member(gang["spec"]["template"], "gang")
    cluster.api.create(gang)

    workloads.wait_unschedulable("gang", 3)
    assert not is_bound(workloads, "gang")
    workloads.finish("first")

    assert [len(run.cards) for run in workloads.wait_running("gang", 3)] == [2, 2, 2]
    workloads.finish("gang")
    assert completed(cluster, "gang") == (3, 0)


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_reclaim_waits_out_its_victims_grace_and_costs_the_job_no_retry(cluster, workloads, ending):
    grace = {"terminationGracePeriodSeconds": 3600 if ending == "exits" else 3}
    borrower = workloads.pod("borrow", gpus=2, queue="borrower", lingers=True, **grace)
    cluster.api.create(queue("borrower"), queue("owner", quota=6))
    cluster.api.create(job("borrow", 3, borrower, backoffLimit=0))
    borrowed = {run.pod: run.cards for run in workloads.wait_running("borrow", 3)}

    cluster.api.create(workloads.pod("claim", gpus=2, queue="owner"))
    if ending == "exits":
        [victim] = wait_for(lambda: [run for run in workloads.runs().values() if run.got_sigterm])
        # The replacement's reason shows that Headrace has seen the victim terminate, and decided.
        wait_for(lambda: len(workloads.pods("borrow")) == 4)
        workloads.wait_unschedulable("borrow")
        assert not is_bound(workloads, "claim")
        workloads.finish(victim.pod)
    [claim] = workloads.wait_running("claim")

    [victim] = borrowed.keys() - {run.pod for run in workloads.wait_running("borrow", 2)}
    assert sorted(claim.cards) == sorted(borrowed[victim])
    workloads.finish("claim", "borrow")
    assert completed(cluster, "borrow") == (3, 0)


def test_fractions_share_the_reserved_card_and_give_it_back(cluster, release, workloads):
    sizes = {"half": 0.5, "quarter": 0.25, "most": 0.8}
    cluster.api.create(*(workloads.pod(name, fraction=size) for name, size in sizes.items()))
    runs = {name: workloads.wait_running(name)[0] for name in sizes}

    assert {name: run.portion for name, run in runs.items()} == sizes
    assert runs["half"].cards == runs["quarter"].cards != runs["most"].cards
    reserved = {
        (pod["spec"]["nodeName"], int(pod["metadata"]["labels"][RESERVED_CARD_LABEL])): (
            pod["status"]["initContainerStatuses"][0]["state"]["terminated"]["message"].split()
        )
        for pod in cluster.pods(RESERVATIONS)
    }
    binds = release.binds()
    for uid, run in workloads.runs().items():
        assert run.cards == reserved[binds[uid].node, binds[uid].cards[0]]

    cluster.api.create(job("whole", 6, workloads.pod("whole"), backoffLimit=0))
    workloads.wait_running("whole", 4)
    workloads.wait_unschedulable("whole", 2)
    workloads.finish(*sizes)
    workloads.wait_running("whole", 6)


def test_hami_shares_that_arrive_together_each_get_their_own(cluster, workloads):
    sizes = {f"share-{mib}": mib for mib in (2000, 3000, 4000, 5000, 6000)}

    cluster.api.create(*(workloads.pod(name, hami_mib=mib) for name, mib in sizes.items()))

    assert {name: workloads.wait_running(name)[0].portion * CARD_MIB for name in sizes} == sizes


def test_killed_roles_come_back_and_remember_who_has_what(cluster, release, workloads):
    cluster.api.create(job("before", 3, workloads.pod("before", gpus=2), backoffLimit=0))
    before = workloads.wait_running("before", 3)
    roles = release.runners()

    for pod, container in roles:
        cluster.nodes[pod["spec"]["nodeName"]].kill_container(container)
    cluster.api.create(workloads.pod("after", gpus=2))

    workloads.wait_unschedulable("after")
    assert not is_bound(workloads, "after")
    workloads.finish(before[0].pod)
    assert sorted(workloads.wait_running("after")[0].cards) == sorted(before[0].cards)
    # Each is ready again, and none had been restarted before.
    wanted = [(1, True)] * len(roles)
    wait_for(lambda: [(c["restartCount"], c["ready"]) for _, c in release.runners()] == wanted)


def test_kubelets_run_every_probe_with_success(cluster, release):
    wanted = {
        (pod["metadata"]["uid"], container["name"], kind)
        for pod in release.pods()
        for container in pod["spec"]["containers"]
        for kind in ("Startup", "Liveness", "Readiness")
        if f"{kind.lower()}Probe" in container
    }

    def passed():
        return {
            (labels["pod_uid"], labels["container"], labels["probe_type"])
            for node in cluster.nodes.values()
            for labels, _ in node.samples("prober_probe_total", "/metrics/probes")
            if labels["result"] == "successful"
        }

    assert {kind for *_, kind in wanted} == {"Startup", "Liveness", "Readiness"}
    wait_for(lambda: wanted <= passed())


def test_dashboard_and_trim_can_use_their_mounts(cluster, release):
    [address] = (
        pod["status"]["podIP"]
        for pod in release.pods()
        if any(container["name"] == "dashboard" for container in pod["spec"]["containers"])
    )
    signed_in = urllib3.make_headers(basic_auth=f"me:{PASSWORD}")
    for headers, status in ((signed_in, 200), ({}, 401)):
        page = urllib3.request("GET", f"http://{address}:8080", headers=headers, timeout=DEADLINE_S)
        assert page.status == status

    here = f"--namespace={NAMESPACE}"
    cluster.kubectl("create", "job", "trim", "--from=cronjob/headrace-trim", here)
    cluster.kubectl(
        "wait", "job/trim", "--for=condition=Complete", f"--timeout={DEADLINE_S}s", here
    )
