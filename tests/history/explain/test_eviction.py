from headrace_schemas import EventBatch, EvictionFailed
from testbed import manifests, sharing
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import append


async def test_a_reclaim_has_the_figures_of_the_two_queues_that_it_weighed(ask):
    queues = (
        sharing.queue("dept", quota=2),
        sharing.queue("a", "dept", 2),
        sharing.queue("b", quota=2),
    )
    world = World(manifests.node("n1", 4), *queues)
    world.job("hog", "a", running("n1", 4))
    world.job("new", "b", pending(gpus=2))
    world.settle()

    found = await ask(world.sim, "default/hog-3")

    eviction = found.eviction
    assert eviction.message == (
        'Reclaimed for job default/new: queue "dept" had 4 gpu, above its fair share of 2. '
        'With the job, queue "b" would have 2, of a fair share of 2'
    )
    assert (eviction.giver.after.gpu, eviction.taker.before.gpu, eviction.wanted.gpu) == (2, 0, 2)
    assert (eviction.outcome, eviction.victims) == ("evicted", ("default/hog-2", "default/hog-3"))
    assert eviction.uid != found.pods[0].uid


async def test_a_queue_within_its_fair_share_can_still_lose_to_anothers_quota(ask):
    barred = manifests.node("n2", 8, taints=[{"key": "k", "effect": "NoSchedule"}])
    world = World(manifests.node("n1", 2), barred, sharing.queue("a"), sharing.queue("b", quota=1))
    world.job("hog", "a", running("n1", 2))
    world.job("new", "b", pending())
    world.settle()

    eviction = (await ask(world.sim, "default/hog")).eviction

    assert eviction.rule == "over_quota"
    assert "had 2 gpu, above its quota of 0" in eviction.message


async def test_a_preemption_is_open_until_its_outcome_and_may_fail(ask):
    world = World(manifests.node("n1", 1))
    world.job("low", None, running("n1"), priority=10)
    world.job("high", None, pending(), priority=90)
    command = world.cycle()[0]

    found = await ask(world.sim, "default/low-0")
    assert (found.pods[0].stage, found.eviction.outcome) == ("terminating", "open")
    assert found.eviction.message.endswith("whose priority of 90 is above its 10")
    assert (await ask(world.sim, "default/high")).waiting.message.endswith("default/low-0")

    refusal = EvictionFailed(command=command.id, pod=command.pod, cause="a budget")
    append(world.sim, EventBatch(time_ms=0, events=(refusal,)))
    found = await ask(world.sim, "default/low-0")
    assert (found.pods[0].stage, found.eviction.outcome) == ("bound", "failed")


async def test_a_move_says_where_to_and_its_replacement_why_there(ask):
    world = World(manifests.node("n1", 2), manifests.node("n2", 2), sharing.queue("q", quota=4))
    world.job("a", "q", running("n1"))
    world.job("b", "q", running("n2"))
    world.job("big", "q", pending(gpus=2))
    world.settle()

    found = await ask(world.sim, "default/b-0")

    eviction = found.eviction
    assert (eviction.rule, eviction.moved_to, eviction.for_job) == ("move", "n1", "default/big")
    assert (found.placement.seat.node, found.placement.decided_by) == ("n1", "held")


async def test_a_stale_gang_is_told_how_short_it_was(ask):
    world = World(manifests.node("n1", 2))
    world.job("gang", None, running("n1", 2), minimum=3)
    world.job("new", None, pending())
    world.tick(70)
    world.cycle()

    assert (await ask(world.sim, "default/gang-0")).eviction.message == (
        "Job default/gang had been below its minimum for 70 s, with 2 of 3 pods, "
        "and a gang is allowed 60 s. Job default/new was waiting for its resources"
    )


async def test_another_schedulers_pod_is_told_of_its_negative_priority(ask):
    spare = manifests.pod("spare", nodeName="n1", scheduler="default-scheduler", priority=-1)
    world = World(manifests.node("n1", 1), spare, manifests.pod("new"))
    world.cycle()

    found = await ask(world.sim, "default/spare")

    assert (found.eviction.for_job, found.eviction.priority) == ("default/new", -1)
    assert "negative priority -1" in found.eviction.message
    assert (await ask(world.sim, "default/new")).placement.pod == "default/new"


async def test_a_job_that_overran_is_told_its_limit(ask):
    world = World(manifests.node("n1", 2), sharing.queue("q", quota=0))
    (small,) = pending()
    small["metadata"]["annotations"] = {"headrace.io/time-limit": "1h"}
    world.job("small", "q", [small])
    world.settle()
    world.job("big", "q", pending(gpus=2))
    world.tick(3700)
    world.settle()

    found = await ask(world.sim, "default/small-0")

    assert (found.eviction.rule, found.eviction.for_job) == ("time_limit", "default/big")
    assert "overrun its time limit of 3,600 s" in found.eviction.message


async def test_each_victim_of_a_job_that_needed_two_rules_is_told_its_own(ask):
    world = World(manifests.node("n1", 8), sharing.queue("owner", quota=8), sharing.queue("guest"))
    world.job("low", "owner", running("n1", gpus=4))
    world.job("borrower", "guest", running("n1", gpus=4))
    world.job("urgent", "owner", pending(gpus=8), priority=75)
    world.settle()

    low = (await ask(world.sim, "default/low-0")).eviction
    borrower = (await ask(world.sim, "default/borrower-0")).eviction

    assert (low.action, low.rule) == ("preempt", "priority")
    assert borrower.action == "reclaim"
    assert borrower.message.endswith('queue "owner" would have 8, of a fair share of 8')
