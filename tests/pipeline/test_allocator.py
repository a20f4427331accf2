"""The allocator beside an informer, with no binder to end its commands."""

import pytest

from headrace.log.interface import Message
from headrace.log.records import new_claim
from headrace.pipeline.allocator import run_allocator
from headrace.pipeline.follower import Follower
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.manifests import node, pod
from testbed.waiting import background, soon


@pytest.fixture
async def informer(api, client, log):
    api.create(node("n1"), pod("train"))
    informer = Informer(client, log, Policy())
    await informer.claim()
    return informer


async def first_commands(log, count):
    return [entry.value async for entry in log.commands.read(0, count)]


async def test_a_new_owner_sends_outstanding_binds_again_unchanged(informer, log, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.allocator.OVERDUE_S", 600)
    async with background(informer.run()):
        for sent in (1, 2):
            async with background(run_allocator(log)):
                commands = await first_commands(log, sent)

    assert commands[0] == commands[1]


async def test_an_overdue_bind_is_sent_again_unchanged(informer, log, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.allocator.OVERDUE_S", 0.05)
    async with background(informer.run(), run_allocator(log)):
        first, second = await first_commands(log, 2)

    assert first == second


async def test_an_owner_that_is_still_assigned_claims_the_pool_back(api, informer, log):
    follower = Follower(log)

    async def has_reserved():
        await follower.catch_up()
        return "default/later" in follower.state.outstanding

    async with background(informer.run(), run_allocator(log)):
        await soon(log.commands.end)
        usurped = await log.history.append([Message.of(new_claim("allocator"))])
        api.create(pod("later"))

        await soon(has_reserved)

    assert follower.state.chain.allocator.epoch > usurped


async def test_a_stopped_informer_leaves_nothing_to_decide_on(informer, log):
    follower = Follower(log)

    async def is_current():
        await follower.catch_up()
        return follower.state.current

    async with background(informer.run()):
        await soon(is_current)

    assert not await is_current()
