"""Short histories that between them pass through every part of the state."""

import headrace_schemas as schemas
from headrace.clock import timestamp
from headrace.core.engine.decide import ENGINE_VERSION, decide
from headrace.core.ledger.claim_events import UNWRITTEN_WAIT_MS
from headrace.log.records import new_claim
from headrace.simulation.cluster import Simulation
from headrace.simulation.forecasts import forecast_record
from headrace.simulation.objects import gpu_queue
from testbed import manifests, sharing
from testbed.workload.fleet import make_nodes
from tests.core.dra import objects as dra
from tests.core.engine.world import World, pending, running
from tests.core.fold import stories
from tests.core.fold.stories import node, pod
from tests.core.placement import storage as csi


def a_move_that_first_fails():
    policy = schemas.Policy(usage_window_ms=3_600_000, usage_half_life_ms=600_000)
    sim = Simulation(policy, stories.START_MS, keep_log=True)
    owner = schemas.Owner(collection="ReplicaSet.apps", name="web", uid="web")
    small = pod("small", node="n1", started_ms=5, membership=schemas.Membership(owner=owner))
    sim.create([node("n1", gpus=2), node("n2"), small, pod("big", gpus=2)])
    sim.create([gpu_queue("default-queue", 3000)])
    sim.reserve()
    (eviction,) = sim.state.open_commands()
    refusal = schemas.EvictionFailed(command=eviction.id, pod=eviction.pod, cause="no")
    stories.append(sim, schemas.EventBatch(time_ms=sim.now_ms, events=(refusal,)))
    stories.tick(sim, 70_000)
    sim.schedule()
    sim.delete([small])
    stories.fail(sim, *sim.reserve())
    stories.tick(sim, 70_000)
    sim.schedule()
    return sim.log


def a_starving_gang_and_a_stale_one():
    firm = {"priority": 50, "preemptibility": "non-preemptible"}
    world = World(manifests.node("n1", 4), sharing.queue("q", quota=4), sharing.queue("o", quota=3))
    world.add(sharing.disruption_budget("guard", {"app": "web"}, minAvailable=1))
    world.job("old", "o", running("n1", 3, labels={"app": "web"}), minimum=3, **firm)
    world.job("gang", "q", pending(4, subgroup="x"), minimum=4, priority=90)
    world.settle()
    world.tick(60)
    world.job("loose", "o", pending())
    world.settle()
    world.remove("old-0")
    world.tick(61)
    world.settle(recreate=False)
    return world.sim.log


def a_volume_a_stranger_and_a_list_cut_short():
    storage = schemas.StorageClass(name="late", uid="late", waits_for_consumer=True)
    claim = schemas.VolumeClaim(namespace="ns", name="data", uid="data", storage_class="late")
    needs = schemas.Needs(claims=(schemas.ClaimUse(name="data"),))
    marks = {"terminating": True, "deletion_ms": 7, "priority": 3, "resource_version": "9"}
    stranger = pod("stranger", node="absent", scheduler_name="other", unverified=True, **marks)
    sim = stories.cluster(node("n1"), storage, claim, pod("user", needs=needs), stranger)
    sim.reserve()
    seen = schemas.ObjectsConfirmed(kind="Pod", keys=("ns/user", "ns/gone"))
    sim.publish([schemas.SyncStarted(kind="Pod"), seen])
    sim.publish([schemas.SyncFinished(kind="Pod")])
    return sim.log


def a_victims_volume_that_stays_attached():
    world = World(manifests.node("n1"), csi.csi_node("n1", 1), csi.attachment("x", "n1"))
    world.add(*csi.csi_disk("x"), manifests.pod("low", nodeName="n1", volumes=csi.mounts("x")))
    world.add(*csi.csi_disk("y"), manifests.pod("urgent", priority=9, volumes=csi.mounts("y")))
    world.settle(recreate=False)
    world.tick(120)
    world.settle()
    return world.sim.log


def a_share_and_a_partition_that_first_fails():
    _, hami, _, mig, _ = make_nodes(5)
    resource = "nvidia.com/mig-1g.5gb"
    cut = schemas.Needs(requests={resource: 1}, slices=(schemas.Slice(resource=resource, count=1),))
    container = schemas.ContainerGpus(count=1, memory_mib=4096, cores=30)
    share = schemas.Needs(gpus=schemas.GpuRequest(count=1, dialect="hami", containers=(container,)))
    portion = schemas.Portion(card_id=hami.cards[1].id, memory_mib=4096, cores=30)
    settled = pod("settled", needs=share, node=hami.name, portions=(portion,))
    sim = stories.cluster(hami, mig, settled, pod("sliced", needs=cut), pod("sharer", needs=share))
    for outcome, more in (
        (schemas.PartitionFailed, {"cause": "no"}),
        (schemas.PartitionSucceeded, {}),
    ):
        sim.reserve()
        command = sim.state.open_commands()[-1]
        event = outcome(command=command.id, node=command.node, **more)
        stories.append(sim, schemas.EventBatch(time_ms=sim.now_ms, events=(event,)))
        sim.reserve()
        stories.tick(sim, 400_000)
    return sim.log


def a_mix_that_is_learned():
    fraction = schemas.Needs(gpus=schemas.GpuRequest(count=1, milli=300), requests={"cpu": 1})
    sim = stories.cluster(node("n1", gpus=4), pod("pair", gpus=2), placement="value")
    for number in range(3):
        sim.create([pod(f"share-{number}", needs=fraction)])
        sim.schedule()
    return sim.log


def another_schedulers_nominee():
    theirs = pod("theirs", scheduler_name="other", nominated_node="n1")
    sim = stories.cluster(node("n1", gpus=1), theirs, pod("ours"))
    sim.schedule()
    sim.delete([theirs])
    sim.schedule()
    return sim.log


def a_forecast_that_comes_true():
    sim = stories.cluster(node("n1", gpus=1), pod("first"), pod("second"))
    sim.schedule()
    told = schemas.Forecast(made_ms=sim.now_ms, expected_ms=sim.now_ms + 5_000)
    sim.append(forecast_record({sim.state.pods["ns/second"].job.spec.id: told}, sim.now_ms))
    stories.tick(sim, 7_000)
    sim.delete([pod("first")])
    sim.schedule()
    return sim.log


def a_budget_that_runs_out_and_is_renewed():
    budget = {"gpuHours": 3, "per": "day"}
    world = World(manifests.node("n1", 4), sharing.queue("org", quota=4))
    world.add(sharing.queue("q", "org", 4), sharing.queue_policy("org", budget=budget))
    world.job("first", "q", pending(4))
    world.settle()
    world.tick(3600)
    world.remove("first-0")
    world.job("firm", "q", pending(), priority=100)
    world.settle()
    world.add(sharing.queue_policy("q", paused=True))
    world.tick(3600)
    world.settle()
    return world.sim.log


def run_times_that_are_learned_and_a_limit_that_is_overrun():
    def limited(name, **limit):
        return pod(name, membership=schemas.Membership(wishes=schemas.Wishes(**limit)))

    short = [limited(f"short-{index}", deadline_ms=9_000) for index in range(40)]
    sim = stories.cluster(node("n1", gpus=4), limited("a-slow", time_limit_ms=1_000), *short)
    sim.schedule()
    for each in short[:2]:
        stories.tick(sim, 35_000)
        sim.delete([each])
        sim.schedule()
    return sim.log


def a_loan_by_an_earlier_engine():
    sim = stories.cluster(node("n1"), pod("borrower"))
    earlier = {"engine_version": ENGINE_VERSION - 1}
    stories.append(sim, new_claim("allocator", owner="earlier").model_copy(update=earlier))
    decision = decide(sim.state).model_copy(update=earlier)
    (group,) = decision.groups
    steps = (group.steps[0].model_copy(update={"backfill_for": "ns/gang"}),)
    groups = (group.model_copy(update={"steps": steps}),)
    stories.append(sim, decision.model_copy(update={"groups": groups}))
    return sim.log


def a_claim_whose_write_never_shows():
    first, its_claim = dra.templated("a")
    sim = dra.cluster(dra.dra_node("n1"), first, its_claim, dra.templated("b"))
    stories.succeed(sim, *sim.reserve())
    sim.delete([first])
    sim.reserve()
    stories.tick(sim, UNWRITTEN_WAIT_MS)
    sim.reserve()
    return sim.log


def a_claim_that_another_scheduler_made_for_an_extended_resource():
    made = dra.claim("made", allocation=dra.allocation("n1", "gpu-0"))
    theirs = pod("theirs", gpus=0, node="n1", scheduler_name="other", extended_claim="made")
    sim = dra.cluster(dra.dra_node("n1", 2), made, theirs, dra.templated("ours"))
    sim.schedule()
    return sim.log


def a_reservation_whose_node_is_chosen():
    world = World(manifests.node("n1", 1), manifests.node("n2", 1), sharing.queue("q", quota=2))
    start, end = (timestamp(world.sim.now_ms + ms) for ms in (3_600_000, 7_200_000))
    world.add(sharing.reservation("work", start, end, nodeSelector={}, count=1))
    world.job("spot", "q", pending(2))
    world.settle()
    for _ in range(2):
        world.tick(3601)
        world.settle()
    return world.sim.log


RARITIES = (
    a_claim_that_another_scheduler_made_for_an_extended_resource,
    a_claim_whose_write_never_shows,
    a_reservation_whose_node_is_chosen,
    run_times_that_are_learned_and_a_limit_that_is_overrun,
    a_loan_by_an_earlier_engine,
    a_budget_that_runs_out_and_is_renewed,
    a_forecast_that_comes_true,
    another_schedulers_nominee,
    a_mix_that_is_learned,
    a_victims_volume_that_stays_attached,
    a_share_and_a_partition_that_first_fails,
    a_move_that_first_fails,
    a_starving_gang_and_a_stale_one,
    a_volume_a_stranger_and_a_list_cut_short,
)
