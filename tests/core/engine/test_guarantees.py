"""What protects running work, and what does not."""

from copy import deepcopy

import pytest

from headrace.clock import timestamp
from headrace.core.engine.stuck_pods import STUCK_AFTER_MS
from headrace.core.rows import queue_rows
from testbed.manifests import node, pod
from testbed.sharing import priority_class, queue
from tests.core.engine.world import START_MS, World, as_if_large, owner, pending, running

NO_CPU = {"quota": 0, "limit": -1, "overQuotaWeight": 0}


def with_cpu(made, **allowance):
    made["spec"]["resources"]["cpu"] = NO_CPU | allowance
    return made


@pytest.mark.parametrize(
    ("metadata", "moved"),
    [
        ({}, True),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "false"}}, True),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, False),
        ({"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}}, False),
        ({"ownerReferences": []}, False),
        ({"ownerReferences": [owner("Workflow", "w", "argoproj.io/v1alpha1")]}, False),
        ({"ownerReferences": [owner("Pod", "driver", "v1")]}, False),
        ({"ownerReferences": [owner("DaemonSet", "d")]}, False),
    ],
)
@pytest.mark.parametrize("priority", [50, 100], ids=["consolidation", "reclaim"])
def test_only_a_pod_that_will_be_replaced_and_does_not_mind_is_moved(metadata, moved, priority):
    world = World(node("n1", 2), node("n2", 1), queue("q", quota=1), queue("big", quota=2))
    pods = running("n1")
    pods[0]["metadata"] |= metadata
    world.job("small", "q", pods)
    world.job("big", "big", pending(gpus=2), priority=priority)

    world.cycle()

    assert (world.evicted() == ["small-0"], len(world.state.replacements)) == (moved, moved)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("gpus", [0, 1], ids=["for cpu", "for gpus"])
def test_gpus_within_quota_are_safe_however_much_cpu_their_queue_has(monkeypatch, large, gpus):
    if large:
        as_if_large(monkeypatch)
    world = World(node("n1", 2, cpu="8"), with_cpu(queue("a", quota=1)), queue("b", quota=1))
    world.job("safe", "a", running("n1", cpu="8"))
    world.job("new", "b", pending(gpus=gpus, cpu="4"))

    world.cycle()

    assert world.evicted() == []


def test_work_without_gpus_is_still_reclaimed_for_its_cpu_but_shields_nobody():
    world = World(node("n1", 2, cpu="8"), with_cpu(queue("a", quota=1)), queue("b", quota=1))
    world.job("crunch", "a", running("n1", gpus=0, cpu="4"))
    world.job("safe", "a", running("n1", cpu="4"))
    world.job("new", "b", pending(cpu="4"))
    world.job("more", "b", pending(gpus=0, cpu="4"))

    world.cycle()

    assert (world.evicted(), world.names("waiting")) == (["crunch-0"], ["new-0"])


def test_a_gpu_quota_is_reclaimed_without_a_cpu_share_from_a_queue_of_any_priority():
    owners = with_cpu(queue("owner", "dept", quota=2, priority=1))
    world = World(node("n1", 2), with_cpu(queue("dept", quota=2, priority=1)), owners, queue("g"))
    world.job("guest", "g", running("n1", gpus=2))
    world.job("claim", "owner", pending(gpus=2))

    world.cycle()

    assert world.evicted() == ["guest-0"]


def test_a_start_that_a_group_dates_ahead_does_not_lengthen_its_minimum_runtime():
    world = World(node("n1", 1), queue("a", reclaimMinRuntime="1m"), queue("b", quota=1))
    group = world.job("old", "a", running("n1"))
    tomorrow = timestamp(START_MS + 86_400_000)
    group["metadata"]["annotations"] = {"kai.scheduler/last-start-timestamp": tomorrow}
    world.add(group)
    world.job("new", "b", pending())
    world.cycle()
    assert world.evicted() == []

    world.tick(60)
    world.cycle()

    assert world.evicted() == ["old-0"]


def lose_queue(world, how):
    if how == "deleted":
        world.remove(queue("old"))
    elif how == "made a parent":
        world.add(queue("child", "old"))
    else:
        world.add(queue("old", "nowhere"))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("how", ["deleted", "made a parent", "cut off"])
def test_pods_of_a_queue_that_runs_no_jobs_are_shown_and_reclaimed(monkeypatch, how, large):
    if large:
        as_if_large(monkeypatch)
    world = World(node("n1", 3), queue("old"), queue("new", quota=3, priority=1))
    world.job("loose", "old", running("n1", 2))
    world.job("firm", "old", running("n1"), priority=100)
    lose_queue(world, how)
    world.settle()
    assert (queue_rows(world.state)["old"].allocated.gpu, world.evictions.total()) == (3, 0)

    world.job("claim", "new", pending(3))
    world.settle()

    assert world.placed() == ["claim-0", "claim-1", "firm-0"]
    assert queue_rows(world.state)["old"].allocated.gpu == 1
    world.remove("firm-0")
    assert ("old" in queue_rows(world.state)) == (how != "deleted")


@pytest.mark.parametrize("fault", [{"parentQueue": "nowhere"}, {"priority": "high"}])
def test_a_queue_that_is_cut_off_or_unreadable_keeps_its_guarantee(fault):
    world = World(node("n1", 2), queue("old", quota=2), queue("new", quota=2))
    world.job("old", "old", running("n1", 2))
    broken = queue("old", quota=2)
    broken["spec"] |= fault
    world.add(broken)
    world.job("claim", "new", pending())

    world.cycle()

    assert world.evicted() == []


@pytest.mark.parametrize("where", ["label", "group", "spec"])
def test_only_a_pods_spec_grants_a_system_class(where):
    name, value = "system-node-critical", 2_000_001_000
    world = World(node("n1", 1), queue("default-queue", quota=1), priority_class(name, value))
    world.add(pod("old", nodeName="n1"))
    if where == "group":
        world.job("new", None, pending(), priorityClassName=name)
    elif where == "label":
        world.add(pod("new", labels={"priorityClassName": name}))
    else:
        world.add(pod("new", priorityClassName=name, priority=value))

    world.cycle()

    assert world.evicted() == (["old"] if where == "spec" else [])


def start_deleting(world, name, server_ms):
    manifest = deepcopy(world.pods[name])
    deadline = {
        "deletionTimestamp": timestamp(server_ms + 30_000),
        "deletionGracePeriodSeconds": 30,
    }
    manifest["metadata"] |= deadline
    world.add(manifest)


@pytest.mark.parametrize("server_ahead_ms", [0, -86_400_000, 86_400_000])
def test_a_job_gives_up_on_a_victim_that_never_goes(server_ahead_ms):
    world = World(node("n1", 1), node("n2", 1), pod("a", nodeName="n1"), pod("b", nodeName="n2"))
    world.add(pod("urgent", priority=1))
    world.sim.schedule()
    start_deleting(world, "b", START_MS + server_ahead_ms)
    world.sim.schedule()
    assert world.state.wake_ms == START_MS + 30_000 + STUCK_AFTER_MS
    world.tick(29 + STUCK_AFTER_MS / 1000)
    world.sim.schedule()
    assert (world.evicted(), world.pod("urgent").node) == (["b"], "n2")

    world.tick(1)
    world.sim.schedule()

    assert (world.evicted(), world.pod("urgent").node) == (["a", "b"], "n1")


def test_a_pod_is_told_of_the_stuck_one_and_starts_when_that_goes():
    world = World(node("n1", 1), pod("stuck", nodeName="n1"))
    start_deleting(world, "stuck", START_MS)
    world.add(pod("new"))
    world.tick(3600)
    world.sim.schedule()
    assert world.pod("new").stage == "pending"
    assert "default/stuck on n1 is still terminating" in world.told("new").message

    world.settle(recreate=False)

    assert world.placed() == ["new"]


def test_a_gang_whose_pod_never_goes_is_broken():
    world = World(node("n1", 2), queue("q", quota=2))
    world.job("gang", "q", running("n1", 2), minimum=2)
    start_deleting(world, "gang-0", START_MS)
    world.job("new", "q", pending())
    world.tick(30 + STUCK_AFTER_MS / 1000 + 59)
    world.sim.schedule()
    assert (world.evicted(), world.state.wake_ms) == ([], world.sim.now_ms + 1000)

    world.tick(1)
    world.sim.schedule()

    assert (world.evicted(), world.names("waiting")) == (["gang-1"], ["new-0"])


def test_no_room_is_held_for_the_replacement_of_a_pod_that_never_goes():
    world = World(node("n1", 2), node("n2", 1), queue("q", quota=3))
    world.job("small", "q", running("n1"))
    world.job("big", "q", pending(gpus=2))
    world.sim.schedule()
    start_deleting(world, "small-0", START_MS)
    assert world.state.replacements

    world.tick(3600)
    world.sim.schedule()

    assert (world.state.replacements, world.names("waiting")) == ({}, [])


def test_a_job_that_waits_for_a_pod_on_another_node_is_woken_when_that_is_stuck():
    zone, term = (
        {"zone": "a"},
        {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "zone"},
    )
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    world = World(node("n1", 1, labels=zone), node("n2", 0, labels=zone))
    world.add(pod("stuck", 0, nodeName="n2", labels={"app": "x"}))
    start_deleting(world, "stuck", START_MS)

    world.add(pod("new", affinity=apart))
    world.sim.schedule()

    assert world.pod("new").stage == "waiting"
    assert world.state.wake_ms == START_MS + 30_000 + STUCK_AFTER_MS


@pytest.mark.parametrize("cpu_quota", [0, 1000])
def test_non_preemptible_work_with_gpus_is_held_to_the_gpu_quota_alone(cpu_quota):
    world = World(node("n1", 2), with_cpu(queue("a", quota=1), quota=cpu_quota), queue("b"))
    world.job("guest", "b", running("n1", gpus=2))
    world.job("serve", "a", pending(2, cpu="4"), priority=100)
    world.job("plain", "a", pending(gpus=0, cpu="4"), priority=100)

    world.settle()

    assert world.placed() == ["serve-0"]
    assert "gpu quota" in world.told("serve-1").message
    assert "cpu quota" in world.told("plain-0").message


@pytest.mark.parametrize(("gpus", "evicted"), [(2, ["broken-0", "broken-1"]), (3, [])])
def test_a_broken_gang_gives_up_its_part_of_the_non_preemptible_quota(gpus, evicted):
    world = World(node("n1", 16), queue("a", quota=3))
    world.job("broken", "a", running("n1", 2), minimum=3, priority=100)
    world.job("loose", "a", running("n1"), minimum=2)
    world.job("firm", "a", running("n1"), priority=100)
    world.job("new", "a", pending(gpus=gpus), priority=100)
    world.tick(600)

    world.cycle()

    assert (world.evicted(), world.names("waiting")) == (evicted, ["new-0"] * bool(evicted))


def test_a_pod_that_is_first_seen_terminating_has_no_more_than_its_grace_period():
    stuck = pod("stuck", nodeName="n1")
    tomorrow = timestamp(START_MS + 86_400_000)
    stuck["metadata"] |= {"deletionTimestamp": tomorrow, "deletionGracePeriodSeconds": 30}
    world = World(node("n1", 1), stuck, pod("new"))

    world.sim.schedule()

    assert world.state.wake_ms == START_MS + 30_000 + STUCK_AFTER_MS
