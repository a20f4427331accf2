"""No device is given out twice and no write is abandoned, whatever becomes of a binder."""

import asyncio
from collections import Counter
from itertools import count

import pytest

from headrace.kube import claims
from headrace.log.interface import Message
from headrace.pipeline.binder.claims import ClaimBinder
from headrace.pipeline.health import SLOW_COMMAND_S, Cause, symptoms_of
from testbed import dra
from testbed.faults.claims import BROKEN, with_driver, with_link, with_template
from testbed.faults.referee import Violation
from testbed.faults.store import CLAIMS, uid_of
from testbed.faults.storm import run_seed
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group
from tests.faults.stories import events, story, told

LINK = dra.claim("link", driver=dra.CHANNELS)
SEEDS = range(4)


async def start(world, gpus=1):
    world.serve_dra()
    world.create(with_driver(node("n1", gpus=gpus)), LINK)
    binder = world.start_all()["binder"]
    await asyncio.sleep(3)
    return binder


def gang():
    """Its pods get GPUs by a template and by a plain request, and share a link."""
    pods = with_template(pod("a")), pod("b")
    return pod_group("g", None, 2), *(member(with_link(each, LINK), "g") for each in pods)


def allocated(world):
    found = world.store.objects[CLAIMS].values()
    return sorted(result["device"] for each in found for result in dra.results(each))


def at_write(world, number, act):
    """Act just after the binder's write of this number to a claim or a pod."""
    writes = count()

    def observe(change):
        is_ours = world.store.serving and change.resource in (CLAIMS, "pods")
        if is_ours and next(writes) == number:
            act()

    world.store.observers.append(observe)
    return writes


def before_allocating(world, act):
    """Act once, while the binder has a claim's status in its hands."""

    async def intercept(request):
        if request.method == "PUT":
            world.api_server.intercept = None
            act()
            await asyncio.sleep(0)

    world.api_server.intercept = intercept


def deny(world, *names):
    world.api_server.webhook = lambda request: "denied" if request.name in names else None


async def outcomes(world, kind):
    """Once there is one, and no command is open."""
    for _ in range(4000):
        if not world.state().outstanding and (found := events(world, kind)):
            return found
        await asyncio.sleep(0.1)
    pytest.fail(f"there is no {kind}")


async def nothing(*_):
    return None


@pytest.mark.parametrize("is_denied", [False, True])
def test_a_binder_may_die_after_any_write(is_denied):
    async def tell(world, number):
        binder = await start(world, gpus=2)
        deny(world, *"ab" * is_denied)
        at_write(
            world, number, lambda: (world.kill(binder), world.loop.after(1, world.start, "binder"))
        )
        world.create(*gang())
        await outcomes(world, "BindFailed" if is_denied else "BindSucceeded")

        assert allocated(world) == ([] if is_denied else ["channel-0", "gpu-0", "gpu-1"])
        return binder.killed

    deaths = next(n for n in count() if not simulate(lambda world, n=n: tell(world, n)))

    assert deaths >= (16 if is_denied else 9)


async def a_paused_binder_wakes_after_its_device_has_gone_to_another_pod(world):
    binder = await start(world)
    before_allocating(world, lambda: world.freeze(binder, 10))
    world.create(with_template(pod("first")))
    await asyncio.sleep(2)
    deny(world, "first-gpu-0")
    world.create(with_template(pod("second")))
    await asyncio.sleep(2)
    world.start("binder")
    await asyncio.sleep(4)
    deny(world)

    await asyncio.sleep(5)

    assert (world.places(), allocated(world)) == ({"first": None, "second": "n1"}, ["gpu-0"])


async def another_scheduler_takes_the_device_just_before_our_write(world):
    await start(world, gpus=2)

    def intrude():
        theirs = world.store.create(with_template(pod("theirs", scheduler="other", nodeName="n1")))
        assert world.claims.allocate(theirs, "n1", 1)

    before_allocating(world, intrude)
    world.create(with_template(pod("ours")))
    await world.settle()

    assert (world.places()["ours"], allocated(world)) == ("n1", ["gpu-0", "gpu-1"])
    assert len(events(world, "BindFailed")) == 1


async def one_claim_of_a_gang_is_refused(world):
    await start(world, gpus=2)

    async def delay(request):
        await asyncio.sleep(2 * ("extended" in request.name))

    world.api_server.intercept = delay
    world.api_server.webhook = lambda request: "denied" if "extended" in request.name else None
    world.create(*gang())
    failures = await outcomes(world, "BindFailed")

    assert (world.places(), allocated(world)) == ({"a": None, "b": None}, [])
    assert "denied" in failures[0].cause


async def a_pod_is_deleted_while_its_allocation_is_on_its_way(world):
    await start(world)
    shared = dra.claim("kept")
    world.create(shared)

    async def delay(request):
        if request.name == "kept":
            world.api_server.intercept = None
            world.store.remove("pods", "first")
            world.create(with_template(pod("second")))
            await asyncio.sleep(70)

    world.api_server.intercept = delay
    world.create(dra.claiming(pod("first", gpus=0), shared))
    await asyncio.sleep(80)

    assert (world.places(), allocated(world)) == ({"second": "n1"}, ["gpu-0"])


async def a_failed_command_comes_again_while_a_later_one_waits(world):
    await start(world)
    deny(world, "train")
    world.create(with_link(with_template(pod("train")), LINK))
    await outcomes(world, "BindFailed")
    deny(world)
    world.claims.attaches = False
    await asyncio.sleep(5)
    old = next(each for each in world.partition.commands if each.type == "BindPod")

    world.partition.append(world.partition.commands, [Message(old.type, old.value)])
    await asyncio.sleep(2)

    assert allocated(world) == ["channel-0", "gpu-0"]


async def no_command_accounts_for_an_allocation(world):
    await start(world)
    train = world.store.create(with_template(pod("train", cpu="1000")))
    assert world.claims.allocate(train, "n1", 1)

    await asyncio.sleep(15)

    assert allocated(world) == []
    world.store.remove("pods", "train")


async def always(*_):
    return True


@pytest.mark.parametrize(
    ("tell", "owner", "safeguard", "instead"),
    [
        (
            a_paused_binder_wakes_after_its_device_has_gone_to_another_pod,
            claims,
            "mark_revoked",
            nothing,
        ),
        (
            another_scheduler_takes_the_device_just_before_our_write,
            ClaimBinder,
            "until_ready",
            nothing,
        ),
        (one_claim_of_a_gang_is_refused, ClaimBinder, "_awaited_by_gang", nothing),
        (one_claim_of_a_gang_is_refused, claims, "release", nothing),
        (
            a_pod_is_deleted_while_its_allocation_is_on_its_way,
            ClaimBinder,
            "_is_open",
            lambda *_: True,
        ),
        (
            a_failed_command_comes_again_while_a_later_one_waits,
            ClaimBinder,
            "_is_abandoned",
            always,
        ),
        (no_command_accounts_for_an_allocation, ClaimBinder, "_sweep", nothing),
    ],
)
def test_a_story_ends_well_only_with_its_safeguard(tell, owner, safeguard, instead, monkeypatch):
    simulate(tell)

    monkeypatch.setattr(owner, safeguard, instead)
    with pytest.raises((Violation, AssertionError)):
        simulate(tell)


@story
async def test_a_bind_waits_for_its_binding_condition_says_so_and_gives_up_in_the_end(world):
    await start(world)
    world.claims.attaches = False
    world.create(with_link(with_template(pod("train")), LINK))

    await asyncio.sleep(20)
    assert 'waits for the condition Attached of ResourceClaim "link"' in told(world, "train")
    assert uid_of(world.store.pods["train"]) in dra.consumers(world.store.objects[CLAIMS]["link"])

    symptoms = symptoms_of(world.state(), outcomes_at=0)
    patience = [each.after_s for each in symptoms if each.cause == Cause.COMMANDS_WITHOUT_OUTCOME]
    assert patience == [SLOW_COMMAND_S]

    await asyncio.sleep(275)
    failures = await outcomes(world, "BindFailed")
    assert "expired while it waited for the condition Attached" in failures[0].cause
    assert allocated(world) == []


@story
async def test_a_device_that_the_driver_cannot_attach_is_given_up(world):
    await start(world)
    world.claims.failure_chance = 1
    world.create(with_link(with_template(pod("train")), LINK))
    failures = await outcomes(world, "BindFailed")
    assert (BROKEN in failures[0].cause, allocated(world)) == (True, [])

    world.claims.failure_chance = 0
    await world.settle()

    assert world.places() == {"train": "n1"}


def test_storms_with_claims_break_no_promise():
    counts = sum((run_seed(seed, claims=True).counts for seed in SEEDS), Counter())

    assert min(counts[each] for each in ("allocations", "evictions", "killed binder")) > 0
