"""Partitioning a node so that the outcome is final, however often and however late it is tried."""

import asyncio
import time

from headrace.kube.api import Api, ApiError, Json, cluster_scoped
from headrace.kube.dialects.nos.marks import Mark
from headrace.kube.dialects.nos.mig_plans import MigPlan
from headrace.kube.dialects.nos.mps_plans import MpsPlan
from headrace.kube.dialects.nos.node_progress import (
    NodeProgress,
    spell,
    spell_cards,
    survey,
    unaccounted,
)
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.revocation import Recheck
from headrace_schemas.commands import PartitionNode
from headrace_schemas.events import PartitionFailed, PartitionSucceeded

POLL_S = 0.5
# For the kubelet to put a new key in the plugin's volume. nos waits as long.
CONFIG_DELAY_S = 5.0
# Three of the agent's reports. The first after an answer may predate the plugin's restart.
PATIENCE_S = 30.0

Outcome = PartitionSucceeded | PartitionFailed


class _StopError(Exception):
    """The command can go no further, for this cause."""


async def partition(
    api: Api, command: PartitionNode, recheck: Recheck, agents: AgentSettings
) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    delivery, cause = _Delivery(api, command, recheck, agents), None
    try:
        await delivery.send()
        await delivery.confirm()
    except _StopError as stop:
        cause = str(stop)
    except ApiError as error:
        if not error.is_refusal:
            raise
        cause = f"the API server refused: {error}"
    if cause := await delivery.end(cause):
        return PartitionFailed(command=command.id, node=command.node, cause=cause)
    return PartitionSucceeded(command=command.id, node=command.node)


class _Delivery:
    def __init__(
        self, api: Api, command: PartitionNode, recheck: Recheck, agents: AgentSettings
    ) -> None:
        self._api, self._command, self._config_map = api, command, agents.mps_config_map
        self._recheck = recheck
        self._plan = MigPlan(command) if command.dialect == "nos-mig" else MpsPlan(command)

    async def send(self) -> None:
        plan, has_key = self._plan, False
        while plan.named_by(seen := await self._look()) != plan.name and self._lack(seen):
            obstacle = await unaccounted(self._api, seen)
            if plan.is_pending(seen):
                obstacle = "the agent has not answered the plan before"
            if await self._recheck():
                raise _StopError(f"the command expired: {obstacle or 'no binder applied it'}")
            if obstacle:
                await asyncio.sleep(POLL_S)
                continue
            self._check_fit(seen)
            mark = self._mark(seen)
            if isinstance(plan, MigPlan) or has_key:
                await self._patch(seen, mark.added_to(plan.changes(seen)))
            elif seen.mark or await self._patch(seen, mark.added_to({})):
                await plan.update_keys(self._api, self._config_map)
                await asyncio.sleep(CONFIG_DELAY_S)
                has_key = True

    async def confirm(self) -> None:
        answer, answered_s = None, 0.0
        while True:
            # Before the look, so that a node that confirmed in time never fails.
            is_late = await self._recheck()
            if not (lack := self._lack(seen := await self._look())):
                return
            if is_late:
                raise _StopError(f"the command expired: {lack}")
            is_wrong = self._plan.is_answered(seen) and not seen.reports(self._command.cards)
            if not is_wrong or seen.cards != answer:
                answer, answered_s = seen.cards if is_wrong else None, time.monotonic()
            elif time.monotonic() - answered_s > PATIENCE_S:
                raise _StopError(f"the node could not be cut as planned: {lack}")
            await asyncio.sleep(POLL_S)

    async def end(self, cause: str | None) -> str | None:
        """Put the outcome on the node, unless it has one. Return the cause that stands."""
        while seen := await survey(self._api, self._command):
            if seen.mark and seen.mark.ended:
                await self._tidy(seen.mark)
                return seen.mark.cause
            if await self._is_overtaken(seen) or not (cause or seen.mark):
                break
            is_sent = self._plan.named_by(seen) == self._plan.name
            undo = self._plan.withdrawal(seen) if cause and is_sent and seen.mark else {}
            ending = {"ended": True, "cause": cause, "withdrawn": bool(undo)}
            try:
                await self._patch(seen, self._mark(seen).model_copy(update=ending).added_to(undo))
            except ApiError as error:
                # Whoever may not mark the node cannot give it a plan either.
                if undo or not error.is_refusal:
                    raise
                break
        return cause

    async def _tidy(self, mark: Mark) -> None:
        if isinstance(self._plan, MigPlan):
            return
        # No plan id keeps pods off an MPS node while its plugin goes back.
        previous, deadline_s = self._command.previous, time.monotonic() + PATIENCE_S
        while mark.withdrawn and time.monotonic() < deadline_s:
            seen = await survey(self._api, self._command)
            if seen is None or (seen.reports(previous) and seen.offers(previous)):
                break
            await asyncio.sleep(POLL_S)
        try:
            await self._plan.update_keys(self._api, self._config_map)
        except ApiError as error:
            # A key that no label names does no harm.
            if not error.is_refusal:
                raise

    async def _is_overtaken(self, seen: NodeProgress) -> bool:
        if seen.later is None:
            return False
        # Another log's mark is later only by its time, which must not stop a command in force.
        ours, theirs = self._command.id, seen.later.command
        return (theirs.log, theirs.pool) == (ours.log, ours.pool) or bool(await self._recheck())

    async def _look(self) -> NodeProgress:
        seen = await survey(self._api, self._command)
        if seen is None:
            raise _StopError("the node is gone")
        if await self._is_overtaken(seen) or (seen.mark and seen.mark.ended):
            raise _StopError("a later command has overtaken this one")
        if problem := seen.node.gpu_problem:
            raise _StopError(f"the node's GPUs cannot be read: {problem}")
        if seen.node.dialect != self._command.dialect:
            raise _StopError(f"the node is no longer a {self._command.dialect} node")
        if seen.mark and self._plan.named_by(seen) not in (self._plan.name, seen.mark.replaced):
            raise _StopError("somebody else has given the node another plan")
        return seen

    def _lack(self, seen: NodeProgress) -> str | None:
        """What keeps the node from being as the command wants it."""
        wanted = self._command.cards
        if self._plan.is_pending(seen):
            return "the agent has not answered"
        if not seen.reports(wanted):
            return f"the agent reports {spell_cards(seen.cards)}, not {spell_cards(wanted)}"
        if not seen.offers(wanted):
            return f"the kubelet still offers {spell(seen.allocatable)}"
        return None if self._plan.is_in_force(seen) else "the node's spec asks for other slices"

    def _check_fit(self, seen: NodeProgress) -> None:
        command = self._command
        if not seen.reports(command.previous) and not seen.reports(command.cards):
            raise _StopError(f"somebody else has cut the node, into {spell_cards(seen.cards)}")
        if any(dropped := seen.dropped_by(command.cards)):
            raise _StopError(f"the plan would drop used slices: {spell_cards(dropped)}")

    def _mark(self, seen: NodeProgress) -> Mark:
        return seen.mark or Mark(
            command=self._command.id,
            expires_ms=self._command.expires_ms,
            replaced=self._plan.named_by(seen),
        )

    async def _patch(self, seen: NodeProgress, changes: Json) -> bool:
        return await self._api.patch(cluster_scoped("nodes", self._command.node), seen.raw, changes)
