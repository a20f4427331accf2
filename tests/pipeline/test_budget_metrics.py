"""The figures that the alert on budgets divides."""

from headrace.pipeline.metrics import _of_the_queues
from testbed import manifests, sharing
from tests.core.engine.world import World, running


def test_only_a_queue_with_a_budget_has_its_size_and_its_spending():
    policy = sharing.queue_policy("team", budget={"gpuHours": 10, "per": "year"})
    world = World(manifests.node("n1", 4), sharing.queue("team"), sharing.queue("other"), policy)
    world.job("ours", "team", running("n1", 3))
    world.job("theirs", "other", running("n1"))
    world.tick(1800)

    assert {
        (sample.name, sample.labels["queue"]): sample.value
        for metric in _of_the_queues({"default": world.state})
        for sample in metric.samples
        if sample.name.endswith("gpu_hours")
    } == {
        ("headrace_queue_budget_gpu_hours", "team"): 10,
        ("headrace_queue_spent_gpu_hours", "team"): 1.5,
    }
