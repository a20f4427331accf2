"""The referee excuses what nobody could have known, and nothing else."""

import asyncio

import pytest

from headrace.core.engine.preemption.running_jobs import RunningJobs
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.kube.device_plugins.hami_delivery import is_marked
from headrace.kube.reflector import Reflector
from testbed.agents.hami import hami_node, hami_pod
from testbed.faults.api_server import Request
from testbed.faults.loop import Period, Process
from testbed.faults.referee import Violation
from testbed.faults.store import merged
from testbed.faults.timeline import last_look
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from testbed.sharing import UNLIMITED, member, pod_group, queue
from tests.faults.stories import ranked, story

LOW = {"spec": {"priority": -1}}
OVERBOOKED = "n1 is overbooked by {'gpus': 1}, with train"


def intruder():
    return pod("other", scheduler="other", nodeName="n1")


async def begin(world, *manifests):
    world.create(*manifests)
    roles = world.start_all()
    await world.settle()
    return roles


@pytest.mark.parametrize(
    ("delays", "expected"),
    [
        ([], 99),
        ([(90, 100)], 89),
        ([(90, 99.5)], 89.5),
        ([(90, 98)], 99),
        ([(80, 95), (90, 100), (85, 86)], 79),
        ([(80, 89.5), (90, 100), (101, 110)], 79.5),
    ],
)
def test_time_in_which_a_process_was_held_up_is_no_notice(delays, expected):
    process = Process("binder")
    process.delays = [Period(*each) for each in delays]

    assert last_look(process, 100) == expected


@story
async def test_a_binder_that_is_frozen_as_it_sends_is_excused(world):
    binder = (await begin(world, node("n1", gpus=1)))["binder"]

    async def freeze(_request):
        world.freeze(binder, 30)
        world.loop.after(1, world.create, intruder())
        await asyncio.sleep(0)

    world.api_server.intercept = freeze
    world.create(pod("train"))
    await asyncio.sleep(35)

    assert world.referee.counts["binds that lost a race"] == 1
    assert world.store.pods["train"]["status"]["phase"] == "Failed"


@story
async def test_a_binding_whose_lock_a_restore_has_undone_is_excused(world):
    binder, backups = (await begin(world, hami_node("n1", cards=1)))["binder"], []

    def back_up_before_the_lock(change):
        if change.resource == "pods" and not backups and is_marked(change.new, "n1"):
            backups.append(world.store.back_up())

    async def freeze(_request):
        world.api_server.intercept = None
        world.freeze(binder, 5)
        world.loop.after(1, world.restore, *backups)
        await asyncio.sleep(0)

    world.store.observers.append(back_up_before_the_lock)
    world.api_server.intercept = freeze
    world.create(hami_pod("train"))
    await asyncio.sleep(10)

    assert world.referee.counts["calls that outlived a restore"] == 1
    assert world.store.pods["train"]["status"]["phase"] == "Failed"


def test_a_binder_that_was_frozen_before_it_had_the_command_is_not(monkeypatch):
    async def tell(world):
        world.freeze((await begin(world, node("n1", gpus=1)))["binder"], 30)
        world.create(pod("train"))
        await asyncio.sleep(1)
        world.create(intruder())
        await asyncio.sleep(35)

    monkeypatch.setattr(Withdrawals, "cause", lambda *_: None)
    with pytest.raises(Violation, match=OVERBOOKED):
        simulate(tell)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_pod_that_the_log_lacks_is_an_excuse_only_if_the_informer_was_held_up(
    frozen, monkeypatch
):
    async def tell(world):
        roles = await begin(world, node("n1", gpus=1))
        world.freeze(roles["allocator"], 3)
        world.create(pod("train"))
        await asyncio.sleep(0.5)
        if frozen:
            world.freeze(roles["informer"], 10)
        world.create(intruder())
        await asyncio.sleep(4)
        assert world.referee.counts["binds that lost a race"] == 1

    monkeypatch.setattr(Request, "selects", lambda _, item: item["metadata"]["name"] != "other")
    if frozen:
        simulate(tell)
    else:
        with pytest.raises(Violation, match=OVERBOOKED):
            simulate(tell)


def test_a_bare_pod_that_is_moved_is_a_violation(monkeypatch):
    async def tell(world):
        world.create(queue("default-queue", quota=UNLIMITED))
        world.create(node("n1", gpus=2), node("n2", gpus=2))
        await begin(world, pod("a", nodeName="n1"), pod("b", nodeName="n2"), pod("big", gpus=2))

    simulate(tell)
    for module in ("rules", "candidates", "losses"):
        monkeypatch.setattr(f"headrace.core.engine.preemption.{module}.may_move", lambda *_: True)
    with pytest.raises(Violation, match="by move, but nothing would replace it"):
        simulate(tell)


def test_a_broken_gang_that_is_evicted_within_its_grace_is_a_violation(monkeypatch):
    async def tell(world):
        gang = [member(pod(name), "gang") for name in ("a", "b")]
        await begin(world, node("n1", gpus=2), pod_group("gang", None, 2), *gang)
        world.store.remove("pods", "b")
        world.create(pod("big", gpus=2))
        await world.settle()
        assert world.referee.counts["evictions: stale_gang"] == 1

    simulate(tell)
    at_once = property(lambda self: list(self._cycle.state.job_index.stale.values()))
    monkeypatch.setattr(RunningJobs, "stale", at_once)
    with pytest.raises(Violation, match="its gang has been short for less than"):
        simulate(tell)


def test_another_schedulers_pod_is_a_victim_only_below_priority_zero(monkeypatch):
    async def tell(world, priority):
        theirs = merged(intruder(), {"spec": {"priority": priority}})
        await begin(world, node("n1", gpus=1), theirs, ranked("train", 10))
        return world.referee.evictions

    assert simulate(lambda world: tell(world, -1)) == {"other": 1}
    assert simulate(lambda world: tell(world, 0)) == {}
    observe = Reflector._observe

    def misread(reflector, raw, **options):
        is_theirs = raw["metadata"]["name"] == "other"
        return observe(reflector, merged(raw, LOW if is_theirs else {}), **options)

    monkeypatch.setattr(Reflector, "_observe", misread)
    with pytest.raises(Violation, match="its priority is not that low"):
        simulate(lambda world: tell(world, 0))
