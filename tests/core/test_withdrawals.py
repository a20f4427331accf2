"""Which open commands the binder must not carry out, after what has happened since."""

from collections import Counter

import pytest

from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace_schemas import BindFailed, EventBatch, EvictPod, Taint
from testbed import manifests
from testbed.sharing import queue
from tests.core.devices import gear
from tests.core.engine.racks import racks, rule
from tests.core.engine.world import World, pending, running, terminating
from tests.core.fold import stories
from tests.core.placement import storage
from tests.core.worlds.allocator import play
from tests.core.worlds.features import DEVICES, MIXED
from tests.core.worlds.indexes import indexes_of

WEB = {"app": "web"}
NO_ROOM = "no longer has room for the pod"


def withdrawn(state):
    """The causes, by the pod's name."""
    before, withdrawals = indexes_of(state), Withdrawals(state)
    causes = {
        pod.name: withdrawals.cause(pod, pod.eviction or pod.command)
        for pod in state.outstanding.values()
    }
    assert indexes_of(state) == before
    return {name: cause for name, cause in causes.items() if cause}


def foreign(name, node, gpus=1, **fields):
    return manifests.pod(name, gpus, scheduler="other", nodeName=node, **fields)


def unready(node):
    node["status"]["conditions"][0]["status"] = "False"
    return node


def anew(node):
    node["metadata"]["uid"] = "another"
    return node


def repelling(labels):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def n1(gpus=8, **fields):
    return manifests.node("n1", gpus, **{"labels": {"disk": "ssd"}} | fields)


EVENTS = {
    "filled": (foreign("big", "n1", 5), NO_ROOM),
    "filled with a nodeName": (manifests.pod("big", 5, nodeName="n1"), NO_ROOM),
    "out of CPU": (foreign("big", "n1", 0, cpu="96"), NO_ROOM),
    "shrunk": (n1(gpus=3), NO_ROOM),
    "cordoned": (n1(unschedulable=True), "is cordoned"),
    "not ready": (unready(n1()), "is not ready"),
    "tainted": (n1(taints=[{"key": "bad", "effect": "NoSchedule"}]), "(bad:NoSchedule)"),
    "relabelled": (n1(labels={"disk": "hdd"}), "no longer has the labels"),
    "made anew": (anew(n1()), "was replaced"),
    "repelled": (foreign("shy", "n1", 0, affinity=repelling(WEB)), "anti-affinity"),
    "half filled": (foreign("small", "n1", 4), None),
    "grown": (n1(gpus=16), None),
    "labelled": (n1(labels={"disk": "ssd", "new": "yes"}), None),
    "disliked": (n1(taints=[{"key": "meh", "effect": "PreferNoSchedule"}]), None),
    "listed again": (n1(), None),
}


@pytest.mark.parametrize("event", EVENTS)
def test_a_bind_is_withdrawn_only_if_its_node_can_no_longer_take_the_pod(event):
    world = World(n1(), manifests.pod("train", 4, labels=WEB, nodeSelector={"disk": "ssd"}))
    world.sim.reserve()
    change, fault = EVENTS[event]

    world.add(change)

    cause = withdrawn(world.state).get("train")
    assert fault in cause if fault else cause is None
    assert world.names("reserved") == ["train"]


SHARES = {
    "fraction": (gear.plain_node, gear.fraction(600), gear.whole()),
    "hami": (gear.hami_node, gear.shares(gear.ask(10_000)), gear.shares(gear.ask(10_000))),
    "tke": (gear.tke_node, *[gear.shares(gear.ask(10_240, 60), dialect="tke")] * 2),
    "mig": (lambda name: gear.mig_node(name, {"7g.40gb": 1}), *[gear.slices("7g.40gb")] * 2),
}


@pytest.mark.parametrize("dialect", SHARES)
@pytest.mark.parametrize("event", ["filled", "cards lost", "tainted", "deleted", "listed again"])
def test_binds_of_every_dialect_are_withdrawn(dialect, event):
    make, needs, others = SHARES[dialect]
    sim = stories.cluster(node := make("n1"), stories.pod("train", needs=needs))
    (bind,) = sim.reserve()
    changes = {
        "filled": stories.pod("other", needs=others, node="n1", scheduler_name="other"),
        "cards lost": gear.plain_node("n1", 0),
        "tainted": node.model_copy(update={"taints": (Taint(key="k", effect="NoSchedule"),)}),
    }

    (sim.delete if event == "deleted" else sim.create)([changes.get(event, node)])

    assert bind.dialect
    assert list(withdrawn(sim.state)) == ([] if event == "listed again" else ["train"])


@pytest.mark.parametrize("card", [gear.hami_card("new"), gear.hami_card("n1-0", fault="unhealthy")])
def test_a_share_of_a_card_that_was_swapped_or_has_failed_is_withdrawn(card):
    sim = stories.cluster(gear.hami_node("n1"), stories.pod("a", needs=gear.shares(gear.ask(100))))
    sim.reserve()

    sim.create([gear.hami_node("n1", cards=[card])])

    assert withdrawn(sim.state) == {"a": "the node n1 has lost a card that the pod was given"}


def gang(minimum=3):
    world = World(*(manifests.node(f"n{index}") for index in range(3)))
    world.job("gang", "", pending(3, gpus=8), minimum=minimum)
    return world, {bind.pod.removeprefix("default/"): bind for bind in world.sim.reserve()}


def test_a_gang_is_withdrawn_whole_even_after_the_first_failure_is_in_the_log():
    world, binds = gang()
    world.add(foreign("other", binds["gang-1"].node))
    others = dict.fromkeys(["gang-0", "gang-2"], "its gang cannot start without default/gang-1")
    assert withdrawn(world.state) == others | {"gang-1": f"the node n1 {NO_ROOM}"}

    failure = BindFailed(command=binds["gang-1"].id, pod="default/gang-1", cause="withdrawn")
    stories.append(world.sim, EventBatch(time_ms=0, events=(failure,)))

    assert withdrawn(world.state) == others


def test_a_gang_that_has_lost_a_pod_is_withdrawn_whole():
    world, _ = gang()

    world.remove("gang-1")

    assert sorted(withdrawn(world.state)) == ["gang-0", "gang-2"]


@pytest.mark.parametrize("why", ["elastic", "partly bound"])
def test_the_rest_of_a_gang_goes_on_if_it_is_enough_or_has_begun(why):
    world, binds = gang(minimum=2 if why == "elastic" else 3)
    if why == "partly bound":
        stories.succeed(world.sim, binds["gang-0"])

    world.add(foreign("other", binds["gang-1"].node))

    assert list(withdrawn(world.state)) == ["gang-1"]


def test_a_gang_is_withdrawn_if_its_nodes_are_no_longer_in_one_rack():
    world = racks(a1x=1, a1y=1)
    world.job("gang", "q", pending(2), minimum=2, topologyConstraint=rule("rack"))
    world.sim.reserve()

    world.add(manifests.node("a1y", 1, labels={"zone": "a", "rack": "1", "new": "yes"}))
    assert withdrawn(world.state) == {}
    world.add(manifests.node("a1y", 1, labels={"zone": "a", "rack": "2"}))
    assert sorted(withdrawn(world.state)) == ["gang-0", "gang-1"]


def test_a_bind_is_withdrawn_if_its_volume_no_longer_reaches_the_node():
    stored = storage.volume("disk", "n1"), storage.bound_claim("data", "disk")
    world = World(n1(), *(each | {"apiVersion": "v1"} for each in stored))
    world.add(manifests.pod("train", volumes=storage.mounts("data")))
    world.sim.reserve()

    world.add(n1(labels={"kubernetes.io/hostname": "renamed"}))

    assert "(data)" in withdrawn(world.state)["train"]


def reclaiming(wanted=2):
    """Two victims of one GPU each, beside two pods that are not ours to evict."""
    world = World(manifests.node("n1", 4), queue("over", weight=0), queue("under", quota=8))
    world.add(foreign("x", "n1"), foreign("y", "n1"))
    world.job("a", "over", running("n1"))
    world.job("b", "over", running("n1"))
    world.job("claim", "under", pending(gpus=wanted))
    world.sim.reserve()
    assert world.evicted() == ["a-0", "b-0"]
    return world


@pytest.mark.parametrize("allocator", ["up", "down"])
@pytest.mark.parametrize(
    ("event", "spared"),
    [
        (lambda world: world.remove("claim-0"), ["a-0", "b-0"]),
        (lambda world: world.add(manifests.node("n2")), ["a-0", "b-0"]),
        (lambda world: world.add(manifests.node("n1", 4, unschedulable=True)), ["a-0", "b-0"]),
        (lambda world: world.remove("x", "y"), ["a-0", "b-0"]),
        (lambda world: world.remove("x"), ["a-0"]),
        (lambda world: world.remove("a-0"), []),
        (lambda world: world.add(manifests.node("n2", 1)), []),
    ],
    ids=["gone", "elsewhere", "cordoned", "room", "some room", "one left", "too little"],
)
def test_an_eviction_is_withdrawn_once_its_job_no_longer_needs_it(event, spared, allocator):
    world = reclaiming()

    event(world)
    if allocator == "up":
        world.sim.reserve()

    assert sorted(withdrawn(world.state)) == spared


@pytest.mark.parametrize("event", ["gone", "elsewhere"])
def test_a_job_that_came_to_wait_for_the_same_room_inherits_no_eviction(event):
    world = reclaiming()
    world.remove("claim-0") if event == "gone" else world.add(manifests.node("n2", 2))
    world.job("heir", "over", pending(gpus=2))
    world.sim.reserve()

    assert (world.names("waiting"), sorted(withdrawn(world.state))) == (["heir-0"], ["a-0", "b-0"])


def test_an_eviction_for_a_limit_stands_after_its_job_has_started():
    world = World(manifests.node("n1", 4), queue("q", quota=1, limit=1))
    world.job("low", "q", running("n1"))
    world.job("urgent", "q", pending(), priority=75)
    world.sim.reserve()
    assert (world.names("reserved"), world.evicted()) == (["urgent-0"], ["low-0"])
    assert withdrawn(world.state) == {}

    world.remove("urgent-0")

    assert list(withdrawn(world.state)) == ["low-0"]


def test_a_gang_whose_eviction_has_begun_goes_whole():
    world = World(manifests.node("n1", 2), manifests.node("n2", 1), queue("q", quota=3))
    world.job("gang", "q", running("n1", gpus=2), running("n2"), minimum=2)
    world.job("urgent", "q", pending(gpus=2), priority=75)
    assert sum(isinstance(command, EvictPod) for command in world.cycle()) == 2

    (leaving,) = terminating("n1", gpus=2)
    stamp = {"deletionTimestamp": leaving["metadata"]["deletionTimestamp"]}
    world.add(world.pods["gang-0"] | {"metadata": world.pods["gang-0"]["metadata"] | stamp})

    assert withdrawn(world.state) == {}


@pytest.mark.parametrize("profile", [MIXED, DEVICES])
def test_no_command_is_withdrawn_on_the_state_that_it_was_decided_on(profile, monkeypatch):
    """Or it would be decided and withdrawn for ever, wherever events keep coming."""
    append, judged = stories.append, Counter()

    def append_and_judge(sim, record):
        state, basis = sim.state, sim.state.chain.offset
        folded = append(sim, record)
        if getattr(record, "basis_offset", None) == basis:
            new = [each for each in folded.commands if each.type in ("BindPod", "EvictPod")]
            with monkeypatch.context() as as_if_late:
                as_if_late.setattr(state, "changed_at", basis + 2)
                as_if_late.setattr(
                    "headrace.core.engine.withdrawn_commands._decided_at", lambda _: 0
                )
                causes = withdrawn(state) if new else {}
            assert [each for each in new if state.pods[each.pod].name in causes] == []
            judged.update(each.type for each in new)
        return folded

    monkeypatch.setattr(stories, "append", append_and_judge)
    for seed in range(3):
        play(seed, profile)

    assert judged.keys() == {"BindPod", "EvictPod"}
