"""Which devices count as taken, and who pays for them, as claims and pods come and go."""

import pytest

from headrace.core.engine.decide import decide
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.core.fork import fork
from headrace.core.ledger.claim_events import UNWRITTEN_WAIT_MS
from headrace.core.snapshot import encode, restore
from headrace.simulation.objects import gpu_queue
from headrace_schemas import (
    Budget,
    DeviceTaintRule,
    Membership,
    ModelAllowance,
    Owner,
    PodClaim,
    QueuePolicy,
    Taint,
    Topology,
    TopologyRule,
    Wishes,
)
from tests.core.dra.objects import (
    add,
    allocation,
    changed,
    claim,
    cluster,
    device,
    devices,
    dra_node,
    gpu,
    partitionable,
    request,
    resource_slice,
    stored,
    templated,
    user,
)
from tests.core.fold.stories import append, fail, places, pod, succeed, tick, told, tracked
from tests.core.snapshot.likeness import likeness
from tests.history.audit import planting
from tests.history.audit.planting import report_of


def in_queue(name, preemptible=True):
    return {"membership": Membership(wishes=Wishes(queue=name, preemptible=preemptible))}


def gpus_of(sim, queue):
    demand = sim.state.job_index.demand.get(queue)
    return demand.allocated.gpu if demand else 0


def withdrawn(sim, bind):
    return Withdrawals(sim.state).cause(sim.state.pods[bind.pod], bind)


@pytest.fixture
def start():
    """Whatever the story, its log audits clean, and its last state restores and forks whole."""
    sims = []
    yield lambda *objects: sims.append(cluster(*objects)) or sims[-1]
    for sim in sims:
        assert report_of(sim).violations.in_order() == []
        assert (
            likeness(restore(encode(sim.state))) == likeness(sim.state) == likeness(fork(sim.state))
        )


def test_a_claim_holds_its_device_though_nobody_reserves_it(start):
    idle = claim("idle", allocation=allocation("n1", "gpu-0"))
    sim = start(dra_node("n1", 2), idle, templated("a"), templated("b"))
    sim.schedule()
    assert [devices(sim, name) for name in "ab"] == [("n1", "gpu-1"), None]

    sim.delete([idle])
    sim.schedule()
    assert devices(sim, "b") == ("n1", "gpu-0")


def test_a_decision_is_refused_if_another_scheduler_took_its_device_meanwhile(start):
    sim = start(dra_node("n1", 2), templated("a"))
    late = decide(sim.state)

    add(sim, claim("theirs", allocation=allocation("n1", "gpu-0")))

    assert append(sim, late).refused_groups == (0,)
    sim.schedule()
    assert devices(sim, "a") == ("n1", "gpu-1")


EVENTS = {
    "in another claim too": lambda sim: add(sim, claim("x", allocation=allocation("n1", "gpu-0"))),
    "no longer has the device n1/gpu-0": lambda sim: add(sim, resource_slice("n1", [gpu(1)])),
    "now allocated otherwise": lambda sim: add(
        sim, changed(stored(sim, "a-devices"), allocation=allocation("n1", "gpu-1"))
    ),
    "has been deleted": lambda sim: add(sim, changed(stored(sim, "a-devices"), uid="another")),
    "can no longer give the device": lambda sim: add(
        sim, DeviceTaintRule(name="r", uid="r", taint=Taint(key="k", effect="NoSchedule"))
    ),
}


@pytest.mark.parametrize("cause", EVENTS)
def test_an_event_refuses_a_decision_on_its_way_and_withdraws_an_open_bind(start, cause):
    early, late = (start(dra_node("n1", 2), templated("a")) for _ in range(2))

    decision = decide(early.state)
    EVENTS[cause](early)
    assert append(early, decision).refused_groups == (0,)

    (bind,) = late.reserve()
    assert withdrawn(late, bind) is None
    EVENTS[cause](late)
    assert cause in withdrawn(late, bind)


def test_our_own_write_neither_withdraws_its_bind_nor_counts_twice(start):
    sim = start(dra_node("n1", 2), templated("a"))
    (bind,) = sim.reserve()

    status = {"allocation": allocation("n1", "gpu-0"), "reserved_for": ("uid-a",)}
    add(sim, changed(stored(sim, "a-devices"), **status), templated("b"))

    assert withdrawn(sim, bind) is None
    assert [each.pod for each in sim.reserve()] == ["ns/b"]


def test_a_failed_bind_frees_its_device_at_once(start):
    sim = start(dra_node("n1"), templated("a"), templated("b"))
    (bind,) = sim.reserve()

    fail(sim, bind)

    assert [each.pod for each in sim.reserve()] == ["ns/b"]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_device_stays_taken_while_the_write_for_a_deleted_pod_may_still_show(start, is_written):
    first, its_claim = templated("a")
    sim = start(dra_node("n1"), first, its_claim, templated("b"))
    succeed(sim, *sim.reserve())

    sim.delete([first])
    assert sim.reserve() == []
    assert tracked(sim, "b").nominated
    assert sim.state.wake_ms == sim.now_ms + UNWRITTEN_WAIT_MS

    if is_written:
        add(sim, changed(its_claim, allocation=allocation("n1", "gpu-0"), reserved_for=("uid-a",)))
    tick(sim, UNWRITTEN_WAIT_MS)
    assert len(sim.reserve()) == (not is_written)
    assert tracked(sim, "b").node == "n1"


def test_a_running_pod_keeps_its_device_when_its_claim_is_forced_away(start):
    sim = start(dra_node("n1"), templated("a"), templated("b"))
    sim.schedule()

    sim.delete([stored(sim, "a-devices")])

    assert sim.schedule() == []


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (1, 2, 0)])
def test_a_pod_that_is_found_running_is_charged_whichever_object_is_listed_first(start, order):
    status = {"allocation": allocation("n1", "gpu-0-mig-2g-0"), "reserved_for": ("uid-a",)}
    objects = [
        dra_node("n1", partitionable(0)),
        user("a", "c", node="n1", **in_queue("team")),
        claim("c", request(of="mig"), **status),
    ]
    sim = start(gpu_queue("team", 1000))
    for index in order:
        add(sim, objects[index])

    assert tracked(sim, "a").charge.gpus_by_model == {"H100": 500}
    assert gpus_of(sim, "team") == 500


def test_a_pod_of_a_plugin_that_has_gone_is_not_charged_for_the_drivers_model(start):
    sim = start(dra_node("n1"), pod("old", node="n1"))
    assert (tracked(sim, "old").charge.gpu, tracked(sim, "old").charge.gpus_by_model) == (1000, {})

    sim.delete([resource_slice("n1", [])])


def test_a_shared_claim_is_charged_once_for_as_long_as_any_of_its_pods_stays(start):
    pods = [user(name, "c", **in_queue("team")) for name in "abc"]
    sim = start(gpu_queue("team", 0, limit_milli=1000), dra_node("n1", 1), dra_node("n2", 2))
    add(sim, claim("c"), pods)
    assert sim.state.job_index.demand["team"].request.gpu == 1000

    sim.schedule()
    assert {devices(sim, name) for name in "abc"} == {("n1", "gpu-0")}

    for leaving in ([changed(pods[0], node="n1", terminating=True)], []):
        add(sim, leaving) if leaving else sim.delete(pods[:2])
        assert gpus_of(sim, "team") == sum(p.charge.gpu for p in sim.state.pods.values()) == 1000


def test_a_gang_may_share_a_claim_that_takes_all_of_its_limit(start):
    group, *pods = planting.gang(3, gpus=0, resource_claims=user("p", "c").resource_claims)
    team = changed(group, wishes=Wishes(queue="team"))
    sim = start(gpu_queue("team", 0, limit_milli=2000), dra_node("n1", 2), team, pods)
    add(sim, claim("c", request(count=2)))

    assert len(sim.schedule()) == 3
    assert gpus_of(sim, "team") == 2000


def test_the_pod_that_comes_to_pay_for_a_shared_claim_is_held_to_its_limit(start):
    first = user("a", "c", **in_queue("missing"))
    sim = start(gpu_queue("team", 0, limit_milli=500), dra_node("n1"), claim("c"), first)
    add(sim, user("b", "c", **in_queue("team")))

    assert sim.schedule() == []
    assert told(sim, "b").reason == "OverLimit"


def test_a_claim_takes_no_more_consumers_than_the_api_server_allows(start):
    others = tuple(f"other-{n}" for n in range(255))
    shared = claim("c", allocation=allocation("n1", "gpu-0"), reserved_for=others)
    sim = start(dra_node("n1", 2), shared, user("a", "c"), user("b", "c"))

    sim.schedule()

    assert places(sim) == {"a": "n1"}
    assert "since claim c has 256 consumers" in told(sim, "b").message


@pytest.mark.parametrize(
    ("cpu", "reserved_for", "given"),
    [
        (1000, (), ("n1", "gpu-1")),
        (1, (), ("n2", "gpu-0")),
        (1, ("uid-p",), ("n2", "gpu-0")),
        (1, ("uid-other",), None),
    ],
)
def test_an_allocation_is_replaced_only_if_it_is_of_no_use_to_any_pod(
    start, cpu, reserved_for, given
):
    held = claim("c", allocation=allocation("n1", "gpu-1"), reserved_for=reserved_for)
    sim = start(dra_node("n1", 4, cpu=cpu), dra_node("n2", 1), held, user("p", "c"))

    binds = sim.schedule()

    assert devices(sim, "p") == given
    assert [bool(bind.claims[0].replaces) for bind in binds] == [cpu == 1] * len(binds)


def test_a_limit_counts_the_devices_that_a_claim_gets_and_not_the_dearest(start):
    pods = [templated(name, request(of="mig"), **in_queue("team")) for name in "abcd"]
    sim = start(gpu_queue("team", 0, limit_milli=750), dra_node("n1", partitionable(0)), *pods)

    sim.schedule()

    assert (len(places(sim)), gpus_of(sim, "team")) == (3, 750)
    assert told(sim, "d").reason == "OverLimit"


def test_a_gang_gets_all_its_claims_or_none(start):
    group, *pods = planting.gang(3, gpus=0)
    members = [templated(each.name, membership=each.membership) for each in pods]
    sim = start(dra_node("n1", 2), group, *members)
    assert sim.schedule() == []
    assert "room for 2 of 3" in told(sim, "g0").message

    add(sim, dra_node("n2", 1))
    assert len(sim.schedule()) == 3


def test_a_gang_with_gpus_and_channels_reclaims_and_starts_once_the_claims_are_cleared(start):
    nodes = [
        dra_node(n, [gpu(0), gpu(1), device("channel-0", "channel")]) for n in ("n1", "n2", "n3")
    ]
    borrowers = [templated(f"old-{n}", **in_queue("over")) for n in range(6)]
    sim = start(gpu_queue("over", 0), gpu_queue("under", 4000), *nodes, *borrowers)
    sim.schedule()
    group, *pods = planting.gang(2, gpus=0)
    wanted = request(count=2), request("imex", of="channel")
    add(sim, changed(group, wishes=Wishes(queue="under")))
    add(sim, *(templated(each.name, *wanted, membership=each.membership) for each in pods))

    sim.schedule()
    victims = [each for each, _ in borrowers if tracked(sim, each.name).evicted]
    assert len(victims) == 4

    # Their claims are still allocated, and nobody else is evicted for that.
    sim.delete(victims)
    assert sim.reserve() == []
    assert not any(pod.evicted for pod in sim.state.pods.values())

    binds = sim.schedule()
    assert {devices(sim, bind.pod[3:])[1:] for bind in binds} == {("gpu-0", "gpu-1", "channel-0")}
    assert (len(binds), gpus_of(sim, "under")) == (2, 4000)


def test_nobody_is_evicted_for_a_device_that_another_consumer_would_keep(start):
    status = {"allocation": allocation("n1", "gpu-0"), "reserved_for": ("uid-a", "elsewhere")}
    old = user("a", "c", node="n1", **in_queue("over"))
    sim = start(gpu_queue("over", 0), gpu_queue("under", 1000), dra_node("n1"), old)
    add(sim, claim("c", **status), templated("new", **in_queue("under")))

    sim.schedule()

    assert not tracked(sim, "a").evicted


def test_a_shared_device_is_reclaimed_only_with_all_of_its_pods(start):
    sharers = [user(name, "c", **in_queue("over")) for name in "ab"]
    sim = start(gpu_queue("over", 0), gpu_queue("under", 1000), dra_node("n1"), claim("c"), sharers)
    sim.schedule()

    add(sim, templated("new", **in_queue("under")))
    sim.schedule()

    assert [tracked(sim, name).evicted for name in "ab"] == [True, True]
    sim.delete(sharers)
    assert [bind.pod for bind in sim.schedule()] == ["ns/new"]


def test_a_whole_gpu_is_cleared_of_the_partitions_that_lose_least(start):
    def running(name, device):
        status = {"allocation": allocation("n1", device), "reserved_for": (f"uid-{name}",)}
        return user(name, name, node="n1", **in_queue("over")), claim(name, **status)

    parts = {"a": "0-mig-2g-0", "b": "0-mig-1g-2", "c": "1-mig-1g-0", "d": "1-mig-1g-1"}
    parts |= {"e": "1-mig-1g-2", "f": "1-mig-1g-3"}
    cards = dra_node("n1", partitionable(0) + partitionable(1))
    sim = start(gpu_queue("over", 0), gpu_queue("under", 1000), cards)
    add(sim, *(each for name, part in parts.items() for each in running(name, f"gpu-{part}")))

    add(sim, templated("new", **in_queue("under")))
    sim.schedule()

    assert [name for name in parts if tracked(sim, name).evicted] == ["a", "b"]


def test_what_becomes_of_a_victims_claim_is_no_news_to_the_guard_against_eviction_loops(start):
    sim = start(dra_node("n1"), templated("a"))
    changes = sim.state.eviction_loops.changes

    sim.schedule()
    sim.delete([stored(sim, "a-devices")])

    assert sim.state.eviction_loops.changes == changes


def test_a_moved_pods_replacement_takes_its_nomination_over_once_its_claim_is_made(start):
    owner = Owner(collection="StatefulSet.apps", name="web", uid="web")
    movable = {"membership": Membership(owner=owner, wishes=Wishes(queue="team"))}
    old, its = templated("web-0", **movable)
    sim = start(gpu_queue("team", 3000), dra_node("n1", 2), old, its)
    sim.schedule()
    add(sim, dra_node("n2", 1), templated("big", request(count=2), **in_queue("team")))
    tick(sim, 10_000)
    sim.schedule()
    assert [pod.node for pod in sim.state.replacements.values()] == ["n2"]

    sim.delete([old, stored(sim, "web-0-devices")])
    again = changed(old, uid="again")
    add(sim, changed(again, resource_claims=(PodClaim(entry="devices", generated=True),)))
    add(sim, again, changed(its, uid="new", owner_uid="again"))

    assert (sim.state.replacements, devices(sim, "web-0")) == ({}, ("n2", "gpu-0"))
    assert len(sim.schedule()) == 2


def test_a_gang_with_claims_keeps_to_a_domain_that_has_devices_for_it_all(start):
    racks = {"n1": "a", "n2": "a", "n3": "b", "n4": "b"}
    channel = device("channel-0", "channel")
    nodes = [
        dra_node(name, [gpu(0), gpu(1), *[channel][: name != "n2"]], labels={"clique": rack})
        for name, rack in racks.items()
    ]
    group, *pods = planting.gang(2, gpus=0)
    rule = Wishes(topology=TopologyRule(topology="nvlink", required="clique"))
    wanted = request(), request("imex", of="channel")
    sim = start(Topology(name="nvlink", uid="t", levels=("clique",)), changed(group, wishes=rule))
    add(sim, *nodes, *(templated(p.name, *wanted, membership=p.membership) for p in pods))

    assert {bind.node for bind in sim.schedule()} == {"n3", "n4"}


def test_a_limit_by_model_sends_a_claim_to_another_model(start):
    limit = QueuePolicy(name="team", uid="p", models=(ModelAllowance(pattern="H100", limit=1000),))
    nodes = dra_node("n1", 2), dra_node("n2", [gpu(i, "L4") for i in range(4)])
    pods = [templated(name, **in_queue("team")) for name in "abc"]
    sim = start(gpu_queue("team", 8000), limit, *nodes, *pods)

    sim.schedule()

    assert sim.state.job_index.demand["team"].allocated.gpus_by_model == {"H100": 1000, "L4": 2000}


def test_a_claim_for_one_of_a_nodes_models_is_not_held_to_the_limit_of_another(start):
    limit = QueuePolicy(name="team", uid="p", models=(ModelAllowance(pattern="H100", limit=0),))
    small = templated("a", request("gpu", "model=L4"), **in_queue("team"))
    sim = start(gpu_queue("team", 8000), limit, dra_node("n1", [gpu(0), gpu(1, "L4")]), small)
    add(sim, templated("b", request("gpu", "model=H100"), **in_queue("team")))

    sim.schedule()

    assert [devices(sim, name) for name in "ab"] == [("n1", "gpu-1"), None]


def test_a_non_preemptible_pod_does_not_keep_a_borrowed_device_by_sharing_its_claim(start):
    sim = start(gpu_queue("over", 0), gpu_queue("under", 1000), dra_node("n1"), claim("c"))
    add(sim, user("payer", "c", **in_queue("over")))
    sim.schedule()

    add(sim, user("firm", "c", **in_queue("over", preemptible=False)))
    sim.schedule()
    assert told(sim, "firm").reason == "NonPreemptibleOverQuota"

    add(sim, templated("owed", **in_queue("under")))
    sim.schedule()
    assert tracked(sim, "payer").evicted


def test_claims_that_others_pay_for_use_up_the_quota_of_non_preemptible_work(start):
    firm = in_queue("team", preemptible=False)
    sim = start(gpu_queue("team", 1000), dra_node("n1", 3), claim("c"), claim("d"))
    add(sim, [user(f"pays-{name}", name, **in_queue("team")) for name in "cd"])
    sim.schedule()

    add(sim, user("a", "c", **firm), user("b", "c", **firm), user("other", "d", **firm))
    sim.schedule()
    add(sim, templated("own", **firm))
    sim.schedule()

    assert set(places(sim)) == {"pays-c", "pays-d", "a", "b"}
    assert {told(sim, name).reason for name in ("other", "own")} == {"NonPreemptibleOverQuota"}


def test_a_shared_claim_does_not_bring_a_queue_onto_a_model_that_it_may_not_have(start):
    limit = QueuePolicy(name="y", uid="p", models=(ModelAllowance(pattern="H100", limit=0),))
    sim = start(*(gpu_queue(name, 1000) for name in "xyz"), limit, dra_node("n1"), claim("c"))
    add(sim, user("x", "c", **in_queue("x")))
    sim.schedule()

    add(sim, [user(name, "c", **in_queue(name)) for name in "yz"])
    sim.schedule()

    assert set(places(sim)) == {"x", "z"}
    assert 'the "H100" gpu limit of queue "y"' in told(sim, "y").message


def test_a_quota_by_model_reclaims_a_claims_device_of_that_model(start):
    quota = QueuePolicy(name="team", uid="p", models=(ModelAllowance(pattern="H100", quota=1000),))
    nodes = dra_node("n1"), dra_node("n2", [gpu(0, "L4")])
    sim = start(gpu_queue("team", 0), gpu_queue("over", 0), quota, *nodes)
    add(sim, *(templated(name, **in_queue("over")) for name in "ab"))
    sim.schedule()

    add(sim, *(templated(name, **in_queue("team", preemptible=False)) for name in "cd"))
    sim.schedule()

    assert [pod.node for pod in sim.state.pods.values() if pod.evicted] == ["n1"]
    assert told(sim, "d").reason == "NonPreemptibleOverQuota"


def test_a_shared_claim_spends_a_budget_once(start):
    policy = QueuePolicy(name="team", uid="p", budget=Budget(gpu_hours_milli=1000, per="year"))
    sharers = [user(name, "c", **in_queue("team")) for name in "ab"]
    sim = start(gpu_queue("team", 1000), policy, dra_node("n1"), claim("c"), sharers)
    sim.schedule()

    tick(sim, 59 * 60_000)
    assert sim.state.spending.exhausted == ()
    tick(sim, 60_000)
    assert sim.state.spending.exhausted == ("team",)
