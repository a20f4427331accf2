"""The processor writes snapshots, and the allocator starts from them."""

from functools import partial

import pytest

from headrace.core.ledger.fold import fold
from headrace.history.replay import replay
from headrace.log.address import KafkaAddress, parse_address
from headrace.log.opening import open_log
from headrace.pipeline import allocator, faust_apps, processor
from headrace.pipeline.concurrency import BindLimiter
from headrace_schemas import decode_command
from testbed.waiting import background, soon
from tests.core.fold.stories import cluster, node, pod
from tests.history.stored import no_progress, space_snapshots
from tests.pipeline.faust_threads import faust_has_stopped


@pytest.mark.parametrize("log_url", ["sqlite", "kafka"], indirect=True)
async def test_an_allocator_goes_on_from_the_processors_snapshot(log_url, monkeypatch):
    space_snapshots(monkeypatch, 1)
    sim = cluster(node("n1", gpus=2), pod("a"))
    sim.reserve()
    sim.create([pod("b")])
    address, folded = parse_address(log_url), []

    def loop(module, role, *arguments):
        if isinstance(address, KafkaAddress):
            return getattr(faust_apps, role)(address, *arguments)
        return getattr(module, role)(*arguments)

    def noting(state, offset, value):
        folded.append(offset)
        return fold(state, offset, value)

    async with open_log(address, write=True) as log:
        await log.history.append(sim.log)
        async with background(loop(processor, "run_processor", log, BindLimiter())):
            await soon(partial(log.rows, "nodes"))
        monkeypatch.setattr("headrace.log.cursor.fold", noting)
        async with background(loop(allocator, "run_allocator", log, {})):
            commands = [decode_command(entry.value) async for entry in log.commands.read(0, 2)]
        result = await replay(log, no_progress)
    await soon(faust_has_stopped)

    assert folded[0] == len(sim.log)
    assert [(each.pod, each.cards) for each in commands] == [("ns/a", (0,)), ("ns/b", (1,))]
    assert (result.decisions, result.diverged, result.snapshots.good) == (2, 0, len(sim.log))
