"""A share costs its queue more on a small card than on a large one of the same node."""

from headrace.core.engine.decide import decide
from headrace.simulation.objects import gpu_queue
from headrace_schemas import (
    Allowance,
    Card,
    ContainerGpus,
    GpuRequest,
    Group,
    Hold,
    Membership,
    Needs,
    Portion,
    Wishes,
)
from tests.core.fold.stories import append, cluster, node, pod


def test_a_pod_starts_on_its_nominated_card_if_its_queue_cannot_pay_for_a_better_one():
    """It would otherwise be released, and nominated for that card again, for ever."""
    sizes = {"large": 16_000, "small": 8000}
    cards = tuple(Card(id=name, memory_mib=mib, cores=100, slots=10) for name, mib in sizes.items())
    share = ContainerGpus(count=1, memory_mib=4000, cores=0)
    gpus = GpuRequest(
        count=1, dialect="hami", containers=(share,), rules={"card_order": ["binpack"]}
    )
    sim = cluster(
        node("n1", dialect="hami").model_copy(update={"cards": cards}),
        gpu_queue("q", 250).model_copy(update={"gpu": Allowance(quota=250, limit=250)}),
        pod("a", needs=Needs(gpus=gpus), membership=Membership(wishes=Wishes(queue="q"))),
    )
    on_large = (Portion(card=0, card_id="large", memory_mib=4000),)
    nomination = Hold(pod="ns/a", uid="uid-a", node="n1", cards=(0,), portions=on_large)
    groups = (Group(action="preempt", job="ns/a", steps=(nomination,)),)
    append(sim, decide(sim.state).model_copy(update={"groups": groups, "deferrals": ()}))

    (bind,) = sim.schedule()

    assert (bind.cards, sim.state.pods["ns/a"].charge.gpu) == ((0,), 250)
