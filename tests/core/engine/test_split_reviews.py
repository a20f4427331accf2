"""A review that takes several decisions finds what one decision would."""

from headrace.core.engine import work_limits
from testbed import manifests, sharing
from tests.core.engine.world import World, pending, running


def test_a_review_does_not_stop_between_the_batches_of_one_job(monkeypatch):
    monkeypatch.setattr(work_limits, "MAX_REVIEW_EFFORT", 0)
    monkeypatch.setattr(work_limits, "MAX_NEWCOMER_EFFORT", 0)
    queues = sharing.queue("owed", quota=2), sharing.queue("over", quota=1)
    world = World(manifests.node("n1", 2), *queues)
    world.job("held", "over", running("n1", 2))
    world.job("either", "owed", pending(gpus=2), pending(gpus=1))

    world.settle(recreate=False)

    assert world.placed() == ["either-1", "held-0"]
