"""Logs that have lost their start."""

from headrace.history.trimming import trim
from headrace.log.fresh_starts import state_before
from headrace.log.interface import Entry, Message
from headrace.log.snapshot_writer import write_snapshots
from headrace_schemas import SyncFinished, SyncStarted
from headrace_schemas.records import Claimed
from tests.history.stored import no_progress


async def trim_to(log, folder, keep_ms):
    """Return the offset of the oldest state that is left. Space the snapshots closely first."""
    await write_snapshots(log, no_progress)
    trimmed = await trim(log, folder, keep_ms, no_progress)
    assert trimmed.records
    return trimmed.snapshot


def afresh(sim):
    """The simulation goes on in the same log, but with an empty cluster."""
    claim = Claimed(role="informer", owner="successor", cause="lost", afresh=True)
    message = Message.of(claim)
    sim.state = state_before(Entry(len(sim.log), message.type, message.value), "default")
    sim.append(message)
    sim.append(Message.of(Claimed(role="allocator", owner="successor")))
    sim.publish([SyncStarted(kind="Node"), SyncFinished(kind="Node")])
