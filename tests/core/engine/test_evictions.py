"""What protects a victim, and what becomes of an eviction."""

import pytest

from headrace.clock import timestamp
from headrace.core.engine.decide import decide
from headrace_schemas import EventBatch
from headrace_schemas.commands import EvictPod
from headrace_schemas.events import EvictionFailed
from testbed.manifests import node, pod
from testbed.sharing import disruption_budget, priority_class, queue
from tests.core.engine.world import START_MS, World, pending, running
from tests.core.fold.stories import append

WEB = {"app": "web"}


def contested(**policy):
    world = World(node("n1", 2), queue("over"), queue("under", quota=2), **policy)
    world.job("old", "over", running("n1"))
    world.job("young", "over", running("n1"))
    world.job("claim", "under", pending())
    return world


def evictions(commands):
    return [command for command in commands if isinstance(command, EvictPod)]


def test_victim_is_told_for_whom_and_why():
    (command,) = evictions(contested().cycle())

    assert (command.pod, command.action) == ("default/young-0", "reclaim")
    assert 'job default/claim, since queue "under" is below its share' in command.message


def test_one_setting_turns_all_eviction_off():
    world = contested(evictions=False)
    world.add(node("n2", 1))
    world.job("broken", "over", running("n2"), minimum=2)
    world.job("urgent", "over", pending(), priority=90)

    world.tick(600)
    world.sim.schedule()

    assert (world.evicted(), world.names("pending")) == ([], ["claim-0", "urgent-0"])


def test_class_that_never_preempts_evicts_nobody():
    world = World(node("n1", 1), queue("q", quota=1))
    world.job("low", "q", running("n1"))
    world.job("polite", "q", pending(), priority=90)
    world.add(priority_class("p90", 90) | {"preemptionPolicy": "Never"})

    world.cycle()

    assert world.evicted() == []


def test_refused_eviction_spares_the_pod_and_another_goes():
    world = contested()
    (command,) = evictions(world.cycle())

    refusal = EvictionFailed(command=command.id, pod=command.pod, cause="a webhook says no")
    append(world.sim, EventBatch(time_ms=world.sim.now_ms, events=(refusal,)))
    world.settle()

    assert world.names("bound") == ["claim-0", "young-0"]


def test_victim_that_vanishes_before_the_decision_lands_voids_its_group():
    world = contested()
    decision = decide(world.state)
    world.remove("young-0")

    assert append(world.sim, decision).refused_groups == (0,)
    world.settle()
    assert (world.names("bound"), +world.evictions) == (["claim-0", "old-0"], {})


def test_budget_steers_the_search_to_unprotected_pods():
    world = World(node("n1", 4), queue("over"), queue("under", quota=2))
    world.add(disruption_budget("web", WEB, maxUnavailable=1))
    world.job("batch", "over", running("n1"))
    for index in range(3):
        world.job(f"web{index}", "over", running("n1", labels=WEB))
    world.job("claim", "under", pending(gpus=2))

    world.cycle()

    assert world.evicted() == ["batch-0", "web2-0"]


def test_budget_is_not_spent_twice_before_its_status_shows_the_first_eviction():
    world = World(node("n1", 2), queue("over"), queue("under", quota=2))
    status = {"disruptionsAllowed": 1, "observedGeneration": 1, "currentHealthy": 2}
    world.add(disruption_budget("web", WEB, minAvailable=1) | {"status": status})
    world.job("web", "over", running("n1", 2, labels=WEB))
    for name in ("first", "second"):
        world.job(name, "under", pending())
        world.sim.schedule()

    assert (world.evicted(), world.names("pending")) == (["web-1"], ["second-0"])


def started(group, seconds_ago):
    mark = {"kai.scheduler/last-start-timestamp": timestamp(START_MS - seconds_ago * 1000)}
    return group | {"metadata": group["metadata"] | {"annotations": mark}}


@pytest.mark.parametrize(("setting", "claimant"), [("reclaim", "under"), ("preempt", "over")])
def test_minimum_runtime_protects_the_minimum_until_it_is_over(setting, claimant):
    parent = queue("dept", quota=-1, **{f"{setting}MinRuntime": "10m"})
    world = World(node("n1", 3), parent, queue("over", "dept"), queue("under", "dept", quota=3))
    world.add(started(world.job("elastic", "over", running("n1", 3), minimum=2), seconds_ago=60))
    world.job("first", claimant, pending(), priority=75)
    world.job("second", claimant, pending(), priority=75)

    world.settle(recreate=False)
    assert +world.evictions == {"elastic-2": 1}
    assert "minimum runtime" in world.told("second-0").message
    assert world.state.wake_ms == START_MS + 540_000

    world.tick(540)
    world.settle(recreate=False)
    assert world.names("bound") == ["first-0", "second-0"]


@pytest.mark.parametrize(("start", "evicted"), [("lca", ["victim-0"]), ("queue", [])])
def test_reclaim_takes_its_minimum_runtime_from_the_split_or_the_leaf(start, evicted):
    branch = queue("dept", reclaimMinRuntime="0s"), queue("over", "dept", reclaimMinRuntime="1h")
    world = World(node("n1", 1), *branch, queue("under", quota=1), reclaim_min_runtime_from=start)
    world.add(started(world.job("victim", "over", running("n1")), seconds_ago=60))
    world.job("claim", "under", pending())

    world.cycle()

    assert world.evicted() == evicted


def fragmented(**queue_spec):
    world = World(node("n1", 2), node("n2", 2), queue("q", quota=4, **queue_spec))
    groups = [world.job(name, "q", running(host)) for name, host in (("a", "n1"), ("b", "n2"))]
    world.add(*(started(group, seconds_ago=60) for group in groups))
    world.job("wide", "q", pending(gpus=2))
    return world


def test_consolidation_honours_minimum_runtime():
    world = fragmented(preemptMinRuntime="1h")

    world.cycle()

    assert world.evicted() == []


def test_moved_pod_gets_its_room_though_another_arrives_first():
    world = fragmented()
    world.sim.schedule()
    world.job("rival", "q", pending())
    world.sim.schedule()

    world.settle()

    assert world.names("bound") == ["a-0", "b-0", "wide-0"]
    assert (world.nodes_of("b"), +world.evictions) == (["n1"], {"b-0": 1})


def test_room_for_a_replacement_that_never_comes_is_given_up():
    world = fragmented()
    world.job("rival", "q", pending(gpus=2), priority=10)
    world.settle(recreate=False)
    world.job("late", "q", pending())
    world.settle()
    assert world.nodes_of("late") == []

    world.tick(60)
    world.settle()
    assert world.nodes_of("late") == ["n1"]


def test_without_queues_a_bare_pod_is_never_moved():
    spread = pod("a", nodeName="n1"), pod("b", nodeName="n2")
    world = World(node("n1", 2), node("n2", 2), *spread, pod("wide", gpus=2))

    world.cycle()

    assert (world.evicted(), world.names("pending")) == ([], ["wide"])


def test_job_goes_whole_rather_than_lose_its_leader():
    master = {"training.kubeflow.org/job-role": "master"}
    world = World(node("n1", 2), node("n2", 1), queue("q", quota=3))
    world.job("train", "q", running("n1", gpus=2, labels=master), running("n2"))
    world.job("urgent", "q", pending(gpus=2), priority=75)

    world.cycle()

    assert world.evicted() == ["train-0", "train-1"]


def test_victim_is_spared_when_a_later_one_frees_enough_for_the_whole_gang():
    world = World(node("n1", 1), node("n2", 2), queue("over"), queue("under", quota=2))
    world.job("large", "over", running("n2", gpus=2))
    world.job("small", "over", running("n1"))
    world.job("gang", "under", pending(2), minimum=2)

    world.cycle()

    assert (world.evicted(), world.nodes_of("gang")) == (["large-0"], ["n2", "n2"])


def test_anti_affinity_is_cured_by_evicting_only_the_pod_that_repels():
    term = {"labelSelector": {"matchLabels": WEB}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    world = World(node("n1", 4), queue("q", quota=4))
    world.job("web", "q", running("n1", labels=WEB))
    world.job("quiet", "q", running("n1"))
    world.job("urgent", "q", pending(affinity=apart), priority=75)

    world.sim.schedule()
    assert (world.evicted(), world.names("waiting")) == (["web-0"], ["urgent-0"])

    world.settle()
    assert world.names("bound") == ["quiet-0", "urgent-0"]


def test_victim_stays_when_another_jobs_victim_frees_enough_for_both():
    world = World(node("n1", 5), queue("over", weight=0), queue("under", quota=5))
    world.job("large", "over", running("n1", gpus=4))
    world.job("small", "over", running("n1"))
    world.job("first", "under", pending())
    world.job("second", "under", pending(gpus=2))

    world.cycle()

    assert (world.evicted(), world.names("waiting")) == (["large-0"], ["first-0", "second-0"])


@pytest.mark.parametrize("overtaken", ["first-0", "second-0", "large-0"])
def test_evictions_that_serve_two_jobs_fall_with_either_hold_and_leave_the_rest(overtaken):
    world = World(node("n1", 5), node("n2", 8), queue("over", weight=0), queue("under", quota=13))
    world.job("large", "over", running("n1", gpus=4), priority=20)
    world.job("small", "over", running("n1"), priority=10)
    world.job("elsewhere", "over", running("n2", gpus=8))
    world.job("first", "under", pending())
    world.job("second", "under", pending(gpus=2))
    world.job("third", "under", pending(gpus=8))
    decision = decide(world.state)
    world.remove(overtaken)

    folded = append(world.sim, decision)

    assert [command.pod for command in evictions(folded.commands)] == ["default/elsewhere-0"]
    assert world.names("waiting") == ["third-0"]


def test_consolidation_does_not_shut_out_a_job_with_a_better_claim():
    world = World(node("n1", 4), node("n2", 4), queue("over", weight=0), queue("under", quota=4))
    world.job("a", "over", running("n1", gpus=2))
    world.job("b", "over", running("n2", gpus=2))
    world.job("greedy", "over", pending(gpus=3))
    world.job("entitled", "under", pending(gpus=4), priority=100)

    world.cycle()

    assert world.names("waiting") == ["entitled-0"]


def test_job_that_keeps_being_evicted_stops_evicting_until_something_changes():
    world = World(node("n1", 1), queue("q", quota=1))
    world.job("pawn", "q", running("n1"), priority=10)
    world.job("knight", "q", pending(), priority=50)
    for _ in range(3):
        world.settle()
        assert world.names("bound") == ["knight-0"]
        world.job("queen", "q", pending(), priority=90)
        world.settle()
        # The pawn slips back in before the knight does.
        world.remove("queen-0", "knight-0")
        world.settle()
        world.job("knight", "q", pending(), priority=50)

    world.settle()
    assert "keeps being evicted" in world.told("knight-0").message

    world.tick(600)
    world.settle()
    assert world.names("bound") == ["knight-0"]
