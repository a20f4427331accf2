"""Fractions and their reservation pods, from manifests as the API server would store them."""

import json

import pytest

from headrace.core.engine.demand import queue_tree
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.core.snapshot import encode, restore
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.device_plugins.fractions import granted_condition
from headrace.kube.objects.pods import read_pod
from testbed import manifests
from testbed.agents.nvidia import fraction_pod
from testbed.sharing import queue
from tests.core.engine.world import World
from tests.history.audit.planting import auditor_of
from tests.history.what_if.asking import ask
from tests.kube.device_plugins.readings import ALLOCATED, GPU, MEMORY, gpu_pod, hami_node

HALF = {"gpu-fraction": "0.5"}
LOST = "1 where a shared card has lost its reservation pod"


def stored(pod, **status):
    pod["metadata"]["resourceVersion"] = "7"
    return pod | {"status": status}


def reservation(name="kept", card=0, uuid="GPU-a"):
    labels = {"headrace.io/reserved-card": str(card)}
    return _holder(name, "headrace-reservations", labels, uuid)


def kai_reservation():
    return _holder("kept", "kai-resource-reservation", {"runai-gpu-group": "g"}, None)


def _holder(name, namespace, labels, uuid):
    pod = manifests.pod(
        name, namespace=namespace, labels=labels, nodeName="n1", scheduler="default-scheduler"
    )
    report = {"state": {"terminated": {"exitCode": 0, "message": uuid}}} if uuid else {}
    return stored(pod, phase="Running", initContainerStatuses=[report])


def sharer(recorded=True, **fields):
    said = HALF | {"headrace.io/gpu-cards": "0", "headrace.io/gpu-uuids": "GPU-a"}
    pod = fraction_pod("sharer", said, nodeName="n1", **fields)
    return stored(pod, phase="Running", conditions=[granted_condition(said)] if recorded else [])


def kai_sharer(**fields):
    pod = fraction_pod("sharer", HALF, nodeName="n1", labels={"runai-gpu-group": "g"}, **fields)
    return stored(pod, phase="Running")


def node(gpus=2, slots=110):
    made = manifests.node("n1", gpus)
    made["status"]["allocatable"]["pods"] = str(slots)
    return made


def audited(world):
    """What the audit's own accounts charge each pod for GPUs, once it has found nothing wrong."""
    auditor = auditor_of(world.sim.log)
    assert auditor.finish().report.violations.in_order() == []
    placed = (each for each in auditor.accounts.pods.values() if each.placement)
    return {each.key.partition("/")[2]: each.usage.charge[0] for each in placed}


PAIRS = [
    (sharer(), reservation()),
    (sharer(recorded=False), reservation()),
    (sharer(recorded=False, scheduler="other"), reservation()),
    (kai_sharer(), kai_reservation()),
    (kai_sharer(scheduler="other"), kai_reservation()),
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_reservation_backs_its_sharer_whichever_is_seen_first(pair, order):
    world = World(node(1), *pair[::order], *(fraction_pod(name, HALF) for name in "ab"))

    world.settle()

    assert world.names("pending") == ["b"]
    assert audited(world) == {"sharer": 500, "a": 500, "kept": 0}


@pytest.mark.parametrize("pair", PAIRS[1:])
def test_an_unbacked_fraction_costs_nothing_in_the_audit_either(pair):
    world = World(node(1), pair[0], manifests.pod("whole"))

    world.settle()

    assert audited(world) == {"sharer": 0, "whole": 1000}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("newcomer", [manifests.pod("new"), fraction_pod("new", HALF)])
def test_a_node_gives_out_no_card_while_a_reservation_is_lost(pair, newcomer):
    world = World(node(), *pair)
    world.remove("kept")
    world.add(newcomer, manifests.pod("cpu", gpus=0))

    world.settle()
    assert world.names("pending") == ["new"]
    assert LOST in world.told("new").message
    assert restore(encode(world.state)).nodes["n1"].lost_reservation_pod
    assert audited(world)["sharer"] == 500

    revision = world.state.revision
    world.add(pair[1])
    assert world.state.revision > revision
    world.settle()
    assert world.names("pending") == []


def test_a_node_opens_only_once_the_shared_gpu_itself_is_reserved_and_no_other():
    world = World(node(4), sharer(), manifests.pod("whole"))

    for step in (
        reservation("first", uuid=None),
        reservation("first", uuid="GPU-b"),
        reservation(),
    ):
        world.add(step)
        world.settle()
        assert LOST in world.told("whole").message
    world.remove("first")
    world.settle()

    assert world.names("pending") == []


@pytest.mark.parametrize("ending", ["deleted", "Succeeded"])
def test_a_node_opens_when_the_sharer_has_ended(ending):
    world = World(node(), sharer(), manifests.pod("whole", gpus=2))
    world.settle()

    if ending == "deleted":
        world.remove("sharer")
    else:
        world.add(sharer() | {"status": sharer()["status"] | {"phase": ending}})
    world.settle()

    assert world.names("pending") == []


def test_an_open_bind_is_withdrawn_when_a_reservation_is_lost():
    world = World(node(), reservation(), sharer(), manifests.pod("whole"))
    [bind] = world.sim.reserve()
    assert Withdrawals(world.state).cause(world.pod("whole"), bind) is None

    world.remove("kept")

    assert "lost its reservation" in Withdrawals(world.state).cause(world.pod("whole"), bind)


def test_nobody_is_evicted_from_a_node_that_gives_out_no_card():
    world = World(node(), sharer(priority=1), manifests.pod("urgent", priority=90))

    world.settle()

    assert (world.evictions, world.names("pending")) == ({}, ["urgent"])


async def test_a_rerun_which_has_no_reservations_misses_none(tmp_path):
    world = World(node(), reservation(), sharer())
    world.tick(10)
    since = len(world.sim.log)
    world.tick(10)
    world.add(manifests.pod("whole"))
    world.settle()
    world.tick(3600)

    for start in (None, since):
        answer = await ask(tmp_path / "log.db", world.sim.log, start)
        assert answer.reproduced


@pytest.mark.parametrize(
    "edit", [{}, {"gpu-fraction": "0.001"}, HALF | {"gpu-fraction-num-devices": "2"}]
)
def test_editing_a_bound_pod_changes_nothing_that_it_has(edit):
    world = World(node(), reservation(), sharer())
    edited = sharer()
    edited["metadata"]["annotations"] = edit

    world.add(edited)

    assert (world.pod("sharer").cards, world.pod("sharer").charge.gpu) == ((0,), 500)


@pytest.mark.parametrize("other", ["GPU-1", "GPU-unknown"])
def test_a_hami_pod_stays_on_the_card_that_it_first_named(other):
    def on(card):
        said = {ALLOCATED: f"{card},NVIDIA,8000,0:;"}
        return gpu_pod({GPU: 1, MEMORY: 8000}, annotations=said, nodeName="n1")

    world = World(hami_node({}, {"devmem": 8000}), on("GPU-0"))

    world.add(on(other))

    assert (world.pod("p").cards, audited(world)) == ((0,), {"p": 500})


def test_a_running_pod_gets_no_card_by_being_annotated():
    plain = stored(manifests.pod("sharer", gpus=0, nodeName="n1"), phase="Running")
    world = World(node(), plain)

    world.add(sharer(recorded=False), manifests.pod("whole", gpus=2))
    world.settle()

    assert audited(world) == {"sharer": 0, "whole": 2000}


@pytest.mark.parametrize("message", ["", "[]", "{", json.dumps({"gpu-fraction": 5}), 5])
def test_a_garbled_record_is_read_without_harm(message):
    pod = sharer()
    pod["status"]["conditions"][0]["message"] = message

    assert World(node(), pod).names("bound") == ["sharer"]


def test_a_fraction_without_the_webhooks_variables_asks_nothing_of_anybody():
    def in_queue(name):
        return {"labels": {"kai.scheduler/queue": name}}

    unprepared = fraction_pod("unprepared", HALF, **in_queue("owed"))
    del unprepared["spec"]["containers"][0]["env"]
    world = World(node(1), queue("owed", quota=1), queue("over"), starvation_ms=1000)
    world.job("borrower", "over", [manifests.pod("")])
    world.settle()

    world.add(stored(unprepared))
    world.tick(3600)
    world.settle()

    assert (world.evictions, world.names("pending")) == ({}, ["unprepared"])
    assert "Then create the pod again" in world.told("unprepared").message
    assert queue_tree(world.state).queues["owed"].request.basic == (0, 0, 0)


def test_a_shadow_asks_for_no_variables_since_it_binds_nothing():
    pod = stored(fraction_pod("theirs", HALF))
    pod["metadata"]["uid"] = "theirs"
    del pod["spec"]["containers"][0]["env"]

    assert read_pod(pod).object.needs.obstacle.reason == "Unsupported"
    assert read_pod(pod, AgentSettings(delivers_fractions=False)).object.needs.obstacle is None


@pytest.mark.parametrize("placement", ["binpack", "spread", "value"])
@pytest.mark.parametrize(("slots", "placed"), [(1, 0), (2, 1), (3, 2), (4, 2), (5, 3), (6, 4)])
def test_each_shared_card_takes_a_pod_slot(placement, slots, placed):
    world = World(node(2, slots), *(fraction_pod(n, HALF) for n in "abcd"), placement=placement)

    world.settle()

    cards = {card for name in world.placed() for card in world.pod(name).cards}
    assert len(world.placed()) == placed
    assert placed + len(cards) <= slots


@pytest.mark.parametrize("made", [[], [reservation()]])
def test_a_reservations_slot_is_kept_from_other_pods_and_counted_once(made):
    world = World(node(2, slots=3), fraction_pod("a", HALF))
    world.settle()

    world.add(*made, manifests.pod("b", gpus=0), manifests.pod("c", gpus=0))
    world.settle()

    assert world.names("pending") == ["c"]
