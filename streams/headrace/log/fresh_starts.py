"""How a pool goes on after its history was lost.

A claim with `afresh` makes every reader drop its state and begin an empty one, with a new log id
and a new hash. Nothing is decided until an informer has claimed and listed the cluster again.
"""

from contextlib import suppress

from headrace.core.ledger.epochs_and_hashes import GENESIS, Chain, log_id
from headrace.core.state import ClusterState
from headrace.log.interface import Entry, Message, Stream
from headrace.log.records import command_in, record_in
from headrace_schemas.commands import FENCE_POD, CommandId, ReportPending
from headrace_schemas.records import Claimed, NewerFormatError

_FENCE_MARK = f'"pod":"{FENCE_POD}"'.encode()


def is_fresh_start(entry: Entry) -> bool:
    # Asked of every record, so nearly all are told without parsing.
    claim = claim_in(entry) if b'"afresh"' in entry.value else None
    return bool(claim and claim.afresh)


def claim_in(entry: Entry) -> Claimed | None:
    # A later release's record can be hashed and exported without being understood.
    with suppress(NewerFormatError):
        if isinstance(record := record_in(entry.value), Claimed):
            return record
    return None


def state_before(fresh_start: Entry, pool: str) -> ClusterState:
    state = ClusterState(pool)
    state.chain.offset, state.chain.log_id = fresh_start.offset - 1, log_id(fresh_start.value)
    return state


def fence(log: str, pool: str) -> Message:
    """For the commands topic: from here on, only this log's commands count.

    It is a report about no pod, since the topic's consumers refuse a type that they do not know.
    """
    report = ReportPending(
        id=CommandId(log=log, pool=pool, seq=0, index=0),
        pod=FENCE_POD,
        uid="",
        reason="NotReady",
        message="The log was lost, and the state is being rebuilt from the cluster",
        marks_unschedulable=False,
    )
    return Message.of(report, key=FENCE_POD)


def fenced_id(entry: Entry) -> str | None:
    """The log that a fence names. None for any other command."""
    match command_in(entry) if _FENCE_MARK in entry.value else None:
        case ReportPending(pod=pod, id=fenced) if pod == FENCE_POD:
            return fenced.log
    return None


def extend(chain: Chain, entry: Entry) -> None:
    if is_fresh_start(entry):
        chain.log_hash = GENESIS
    chain.extend(entry.offset, entry.value)


async def extend_to(chain: Chain, history: Stream, stop: int) -> Chain:
    """Hash the records that follow the chain's last, up to but not including `stop`."""
    async for entry in history.read(chain.offset + 1, stop):
        extend(chain, entry)
    return chain
