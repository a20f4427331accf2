"""Each step of a decision says what its pod costs, and whom."""

from headrace.core.engine.decide import decide
from headrace_schemas import Card, Charge, GpuRequest, Needs
from testbed import manifests, sharing
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import append, cluster, node, pod


def charges(decision):
    return {s.pod: decision.charge_of(s) for group in decision.groups for s in group.steps}


def test_a_bind_records_the_queue_the_resources_and_the_model():
    machine = node("n1", allocatable={"cpu": 8000, "pods": 9, "rdma/hca": 2})
    needs = Needs(requests={"cpu": 500, "rdma/hca": 1}, gpus=GpuRequest(count=1, milli=250))
    sim = cluster(machine.model_copy(update={"cards": (Card(model="A100"),)}))
    sim.create([pod("a", needs=needs, priority=7), pod("b", needs=needs, priority=7)])

    append(sim, decision := decide(sim.state))

    expected = Charge(
        queue="default",
        priority=7,
        preemptible=True,
        resources={"cpu": 500, "gpu": 250, "rdma/hca": 1},
        gpus_by_model={"A100": 250},
    )
    assert decision.charges == (expected,)
    assert charges(decision) == {"ns/a": expected, "ns/b": expected}
    assert sim.state.pods["ns/a"].queue == "default"


def test_a_reclaim_records_both_jobs_and_the_figures_that_it_weighed():
    world = World(
        manifests.node("n1", 4), sharing.queue("rich", quota=1), sharing.queue("owed", quota=3)
    )
    world.job("hog", "rich", running("n1", 4))
    world.job("new", "owed", pending(gpus=1))

    found = {each.queue: each for each in charges(decide(world.state)).values()}

    assert {queue: each.job.partition("/")[2] for queue, each in found.items()} == {
        "rich": "hog",
        "owed": "new",
    }
    gpus = [
        (queue.name, queue.allocated[0], queue.deserved[0], queue.fair_share[0])
        for each in found.values()
        for queue in each.weighed
    ]
    assert gpus == [("rich", 4000, 1000, 3000), ("owed", 0, 3000, 1000)]


def test_a_decision_of_unlike_pods_counts_their_charges_in_its_size(monkeypatch):
    monkeypatch.setattr("headrace.core.engine.decision_draft.MAX_DECISION_BYTES", 8192)
    sim = cluster(node("n1"), *(pod(f"p{i}", gpus=0, cpu=1 + i) for i in range(100)))

    decision = decide(sim.state)

    assert 1 < len(decision.charges) == len(decision.groups) < 100
    assert len(decision.encode()) <= 8192
