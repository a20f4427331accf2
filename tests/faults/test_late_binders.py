"""A binder that wakes up with a command in its hands does no harm."""

import asyncio

from headrace.kube.objects.metadata import POOL_LABEL
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from tests.faults.stories import events, story


async def freeze_before_a_retry(world, seconds):
    """Its Binding meets a pod that has changed, and it is frozen before it hears so."""
    binder = world.start_all()["binder"]

    def once(_request):
        world.api_server.webhook = lambda _: None
        world.store.update("pods", "train", {"metadata": {"annotations": {"touched": "yes"}}})
        world.freeze(binder, seconds)

    world.api_server.webhook = once
    # The allocator may miss a record, and then finds it within a second.
    await asyncio.sleep(2)
    assert binder.frozen


def test_a_revocation_outlasts_one_from_another_pool():
    async def tell(world):
        other = {POOL_LABEL: "other"}
        world.create(node("n1", gpus=1), node("n2", gpus=1, labels=other), pod("train"))
        await freeze_before_a_retry(world, 20)
        world.api_server.webhook = lambda request: "denied" if request.name == "train" else None
        world.start("binder")
        await asyncio.sleep(0.5)
        world.store.update("pods", "train", {"metadata": {"labels": other}})
        world.create(pod("next"))
        await asyncio.sleep(10)
        world.store.remove("nodes", "n2")
        await asyncio.sleep(1)
        world.api_server.webhook = lambda _: None

        await asyncio.sleep(20)

        assert world.places() == {"train": None, "next": "n1"}

    simulate(tell, pools=("default", "other"))


@story
async def test_a_command_that_expires_between_two_attempts_fails(world):
    world.create(node("n1"), pod("train"))

    await freeze_before_a_retry(world, 400)
    await world.settle()

    assert ["expired" in each.cause for each in events(world, "BindFailed")] == [True]
