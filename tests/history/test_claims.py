"""What `explain`, `what-if`, shadow mode and forecasts make of pods with ResourceClaims."""

from headrace.core.fork import fork
from headrace.history.explain.explanation import explain
from headrace.history.what_if.node_search import NodeTemplate
from headrace.log.opening import open_log
from headrace.simulation.forecasts import forecast
from headrace.simulation.objects import gpu_queue
from headrace.simulation.plan import make_plan
from headrace_schemas import Membership, PodClaim, Policy, Wishes
from tests.core.dra.objects import (
    CLASSES,
    add,
    allocation,
    changed,
    claim,
    cluster,
    dra_node,
    partitionable,
    request,
    selector_results,
    templated,
    user,
)
from tests.core.fold.stories import pod
from tests.history.audit.planting import gang
from tests.history.stored import no_progress, store
from tests.history.test_shadow import Watched
from tests.history.what_if.asking import History, ask
from tests.history.what_if.test_model import summary


def evaluated(*objects):
    return [*selector_results([*CLASSES, *objects]), *CLASSES, *objects]


def in_queue(name):
    return {"membership": Membership(wishes=Wishes(queue=name))}


def test_plan_gives_the_devices_and_the_part_of_each_card():
    objects = [*dra_node("n1", partitionable(0) + partitionable(1)), *templated("a")]
    objects += templated("b", request("mig", "profile=2g", of="mig"))

    planned = make_plan(evaluated(*objects), Policy(), 0).pods["ns/b"]

    assert (planned.claims, planned.gpus) == ({"b-devices": ("gpu-1-mig-2g-0",)}, 0.5)
    assert [(each.index, each.id, each.cores) for each in planned.devices] == [(1, "GPU-1", 50)]


async def test_explain_shows_the_cards_that_a_claim_could_choose_from(tmp_path):
    sim = cluster(dra_node("n1", 2), dra_node("n2", 4), templated("a"), templated("b"))
    sim.schedule()
    await store(tmp_path / "log.db", sim.log)

    async with open_log(tmp_path / "log.db") as log:
        found = (await explain(log, "ns/b", None, no_progress)).placement

    assert (found.seat.node, found.decided_by) == ("n1", "free_gpus")
    assert found.card_message.endswith("b-devices has gpu-1")
    assert [(each.chosen, each.card.pods) for each in found.cards] == [
        (False, ("ns/a",)),
        (True, ()),
    ]


async def test_a_remedy_adds_a_node_with_its_devices_and_a_pod_with_its_claim(tmp_path):
    group, first, _ = gang(2, gpus=0)
    sim = cluster(dra_node("n1", 2), group, templated("g0", membership=first.membership))
    add(sim, dra_node("n2", 3), templated("a", request(count=3)), templated("b", request(count=3)))
    sim.schedule()
    await store(tmp_path / "log.db", sim.log)

    async with open_log(tmp_path / "log.db") as log:
        found = [await explain(log, f"ns/{name}", None, no_progress) for name in ("b", "g0")]

    offered = [{r.changes[0].kind for r in each.waiting.remedies} for each in found]
    assert ("add_nodes" in offered[0], "add_pods" in offered[1]) == (True, True)


def two_in_turn(first, second, *claims):
    history = History(*evaluated(*dra_node("n1"), first, second, *claims))
    history.at(2, gone=[first])
    history.at(5, gone=[second])
    history.at(10)
    return history


async def test_a_rerun_allocates_anew_whatever_the_record_wrote_to_the_claims(tmp_path):
    serving = changed(CLASSES[0], extended_resource="nvidia.com/gpu")
    (a, its), (b, other) = templated("a"), templated("b")
    histories = {
        "templates": two_in_turn(a, b, its, other),
        "named": two_in_turn(user("a", "x"), user("b", "y"), claim("x"), claim("y")),
        "extended": two_in_turn(pod("a"), pod("b"), serving),
    }
    for name, history in histories.items():
        more = list(NodeTemplate("n1", dra_node("n1")).copies(1))
        result = await ask(tmp_path / f"{name}.db", history.log, applied=more)

        assert result.reproduced, name
        assert (summary(result.recorded), summary(result.rerun)) == (
            (2, 0, 2, 0, 5),
            (2, 0, 0, 0, 5),
        )


async def test_a_pod_that_only_the_rerun_evicts_comes_back_with_a_claim_of_its_own(tmp_path):
    queues = gpu_queue("over", 1000), gpu_queue("under", 0)
    old, its = templated("old", **in_queue("over"))
    unmade = changed(old, resource_claims=(PodClaim(entry="devices", generated=True),))
    history = History(*evaluated(*dra_node("n1"), *queues, unmade))
    history.at(0, its, old)
    history.at(1, *(new := templated("new", **in_queue("under"))))
    history.at(3, gone=[old])
    history.at(4, gone=new[:1])
    history.at(10)

    swapped = [gpu_queue("over", 0), gpu_queue("under", 1000)]
    result = await ask(tmp_path / "log.db", history.log, applied=swapped)

    assert result.reproduced
    pods, never_started, _, evictions, gpu_hours = summary(result.rerun)
    assert (pods, never_started, evictions, round(gpu_hours)) == (3, 0, 1, 4)


def test_a_shadow_judges_a_pod_as_it_was_before_its_claim_was_written():
    waiting, its = templated("a")
    watched = Watched(*evaluated(*dra_node("n1", 1), *dra_node("n2", 4), waiting, its))

    watched.create([changed(its, allocation=allocation("n2", "gpu-0"), reserved_for=("uid-a",))])
    watched.create([changed(waiting, node="n2")])

    (found,), _ = watched.judged()
    assert (found.kind, found.their_node, found.our_node) == ("other_node", "n2", "n1")


def test_a_forecast_follows_a_device_from_one_pod_to_the_next():
    hour_ms = 3_600_000
    limited = {"membership": Membership(wishes=Wishes(time_limit_ms=hour_ms))}
    sim = cluster(dra_node("n1"))
    add(sim, *(templated(name, **limited) for name in "abc"))
    sim.schedule()

    found = forecast(fork(sim.state)).pods

    waits = [found[f"ns/{name}"].expected_ms - sim.now_ms for name in "bc"]
    assert waits == [hour_ms, 2 * hour_ms]
