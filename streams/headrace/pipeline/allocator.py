"""The allocator role: claim the pool, decide, and send the commands that the fold accepts."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import structlog

from headrace.backoff import Backoff
from headrace.core.engine.decide import decide, wake_is_due
from headrace.core.ledger.fold import Folded
from headrace.core.state import ClusterState
from headrace.log.decision_parts import decision_messages
from headrace.log.interface import Log, Message
from headrace.log.records import new_claim
from headrace.pipeline import metrics
from headrace.pipeline.concurrency import until_first_ends
from headrace.pipeline.follower import Follower
from headrace.pipeline.health import HEALTH
from headrace.pipeline.settings import Role
from headrace_schemas.commands import Command, CommandId, EvictPod, PartitionNode
from headrace_schemas.records import Decision

FIRST_RECLAIM_PAUSE_S = 2.0
# Faust may skip the last record, and then no later one shows the gap.
GAP_POLL_S = 1.0
# Our own decision is as a rule delivered sooner than a read of our own could fetch it.
DELIVERY_TIMEOUT_S = 0.05
OVERDUE_S = 30.0
MAX_OVERDUE_S = 480.0
RELIST_POLL_S = 2.0
# In log time, which passes only while an informer is at work and has nothing left to tell.
CONFIRMATION_TIMEOUT_MS = 30_000

SharedFollowers = Mapping[str, asyncio.Future[Follower]]
"""By pool, for a binder in the same process. Each is set once its allocator has caught up."""
NONE_SHARED: SharedFollowers = {}

logger = structlog.get_logger()


class Allocator:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.follower = Follower(log, self._on_folded)
        self._owner: str | None = None
        self._outbox: list[Command] = []
        self._folded = asyncio.Event()

    async def load(self, shared: SharedFollowers) -> None:
        await self.follower.resume()
        await self.follower.catch_up()
        HEALTH.followers[Role.ALLOCATOR, self._log.name] = self.follower
        if self._log.name in shared:
            shared[self._log.name].set_result(self.follower)

    async def own(self, is_assigned: Callable[[], bool] = lambda: True) -> None:
        """Return once another has claimed the pool, unless it is assigned to this worker."""
        backoff = Backoff(FIRST_RECLAIM_PAUSE_S)
        while True:
            await self._claim()
            with HEALTH.active_as(Role.ALLOCATOR, self._log.name):
                await until_first_ends(
                    self._serve(),
                    self._resend_overdue(),
                    self._poll_for_gaps(),
                    self._ask_for_lists(),
                )
            if not is_assigned():
                return
            logger.warning("another allocator claimed the pool; claiming it back")
            await backoff.pause()

    @property
    def _state(self) -> ClusterState:
        return self.follower.state

    @property
    def _is_owner(self) -> bool:
        return self._state.chain.allocator.owner == self._owner

    def _on_folded(self, folded: Folded) -> None:
        if self._is_owner:
            self._outbox += folded.commands
            for command in folded.commands:
                if isinstance(command, EvictPod):
                    metrics.EVICTIONS.labels(self._log.name, command.action).inc()
        self._folded.set()

    async def _claim(self) -> None:
        # The long read comes first, so that the last owner is fenced only when we can take over.
        await self.follower.catch_up()
        claimed = new_claim("allocator", self._log.name)
        self._owner = claimed.owner
        await self.follower.reach(await self._log.history.append([Message.of(claimed)]))
        logger.info(
            "allocator is active", pool=self._log.name, epoch=self._state.chain.allocator.epoch
        )
        self._outbox = self._possibly_unsent()

    def _possibly_unsent(self) -> list[Command]:
        state = self._state
        # An owner sends one decision's commands before it makes the next.
        reports = [report for report in state.reports() if report.id.seq == state.chain.seq]
        return [*state.open_commands(), *reports]

    async def _serve(self) -> None:
        seen_revision, last_cycle_ms, backoff = -1, 0, Backoff()
        while self._is_owner:
            state = self._state
            self._folded.clear()
            if self._outbox:
                commands, self._outbox = self._outbox, []
                await self._send(commands)
            elif state.revision != seen_revision or wake_is_due(state, last_cycle_ms):
                seen_revision, last_cycle_ms = state.revision, state.now_ms
                with metrics.CYCLE_SECONDS.labels(self._log.name).time():
                    decision = decide(state)
                if decision is None or await self._append(decision):
                    backoff.reset()
                elif self._is_owner:
                    logger.warning("a decision was lost or damaged in the log", seq=decision.seq)
                    seen_revision = -1
                    await backoff.pause()
            else:
                await self._folded.wait()

    async def _append(self, decision: Decision) -> bool:
        """Return whether the fold has accepted it. Until then, nothing is reserved or sent."""
        # One by one, so that no retry can put the decision before one of its parts.
        for message in decision_messages(decision):
            offset = await self._log.history.append([message])
        with suppress(TimeoutError):
            async with asyncio.timeout(DELIVERY_TIMEOUT_S):
                while self.follower.applied < offset:
                    self._folded.clear()
                    await self._folded.wait()
        await self.follower.reach(offset)
        return self._state.chain.seq >= decision.seq

    async def _send(self, commands: Sequence[Command]) -> None:
        await self._log.commands.append([Message.of(each, key=_key(each)) for each in commands])

    async def _resend_overdue(self) -> None:
        waited: set[CommandId] = set()
        pause_s = OVERDUE_S
        while True:
            await asyncio.sleep(pause_s)
            commands = self._state.open_commands()
            overdue = [command for command in commands if command.id in waited]
            waited = {command.id for command in commands}
            # While no binder runs, resending only fills the topic.
            pause_s = min(pause_s * 2, MAX_OVERDUE_S) if overdue else OVERDUE_S
            if overdue:
                logger.warning("sending overdue commands again", count=len(overdue))
                await self._send(overdue)

    async def _ask_for_lists(self) -> None:
        """For what only a fold can notice. The informer reads back, but has no state."""
        asked_of = was_lost = None
        # The offset that had been reached, and when.
        mark = -1, 0
        while True:
            await asyncio.sleep(RELIST_POLL_S)
            state, cause = self._state, None
            epoch, steady_ms = state.chain.informer.epoch, state.steady_ms
            if state.chain.batches.lost and was_lost == epoch:
                cause = "a batch is lost, and the informer has not noticed"
            was_lost = epoch if state.chain.batches.lost else None
            if not state.current or steady_ms - mark[1] >= CONFIRMATION_TIMEOUT_MS:
                if state.current and any(at <= mark[0] for at in state.unconfirmed.values()):
                    cause = "a bind or an eviction has succeeded, and no watch has shown it"
                mark = state.chain.offset, steady_ms
            if cause and asked_of != epoch and self._is_owner:
                logger.warning("asking the informer to list the cluster again", cause=cause)
                asked_of, claimed = epoch, new_claim("allocator", self._log.name, self._owner)
                claimed = claimed.model_copy(update={"relist": True})
                await self._log.history.append([Message.of(claimed)])

    async def _poll_for_gaps(self) -> None:
        while True:
            await asyncio.sleep(GAP_POLL_S)
            await self.follower.catch_up()


def _key(command: Command) -> str:
    return command.node if isinstance(command, PartitionNode) else command.pod


async def run_allocator(log: Log, shared: SharedFollowers = NONE_SHARED) -> None:
    """On an SQLite file, a plain loop stands where Faust would."""
    allocator = Allocator(log)
    await allocator.load(shared)
    await until_first_ends(allocator.follower.follow(), allocator.own())
