"""Partitioning a node so that the outcome is final, however often and however late it is tried.

Every write to the node carries a `Mark`, under the node's version. So a binder that was paused
fails its precondition, reads the mark, and learns that its command has ended or been overtaken.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b

import yaml
from pydantic import ValidationError

from headrace.kube.api import Api, ApiError, Json, cluster_scoped, namespaced, pods_on
from headrace.kube.device_plugins import nos, nvidia
from headrace.kube.device_plugins.adapter import (
    MAX_LABEL_CHARS,
    AgentSettings,
    UndeliverableError,
    awaits_kubelet,
    key_of,
)
from headrace.kube.device_plugins.delivery import refusal_is_final, requests_of, slim_node
from headrace.kube.device_plugins.mig_models import MIG_PREFIX
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE
from headrace.kube.revocation import Recheck
from headrace_schemas.base import Model
from headrace_schemas.commands import CommandId, PartitionNode
from headrace_schemas.devices import Geometry
from headrace_schemas.events import PartitionFailed, PartitionSucceeded

MARK_ANNOTATION = "headrace.io/partition"
DIGEST_CHARS = 16
_MAX_STEM_CHARS = MAX_LABEL_CHARS - DIGEST_CHARS - 1

POLL_S = 0.5
# For the kubelet to put a new key in the plugin's volume. nos waits as long.
CONFIG_DELAY_S = 5.0
# Three of the agent's reports. The first after an answer may predate the plugin's restart.
PATIENCE_S = 30.0

Outcome = PartitionSucceeded | PartitionFailed
Cards = list[Counter[str]]


async def partition(
    api: Api, command: PartitionNode, recheck: Recheck, agents: AgentSettings
) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    repartition, cause = _Repartition(api, command, recheck, agents), None
    try:
        with refusal_is_final("the API server refused: "):
            await repartition.send()
            await repartition.confirm()
    except UndeliverableError as stop:
        cause = str(stop)
    if cause := await repartition.end(cause):
        return PartitionFailed(command=command.id, node=command.node, cause=cause)
    return PartitionSucceeded(command=command.id, node=command.node)


class Mark(Model):
    command: CommandId
    expires_ms: int
    replaced: str | None = None
    """The plan id or configuration that the node had before."""
    ended: bool = False
    cause: str | None = None
    """Why it failed."""
    withdrawn: bool = False

    def overtakes(self, command: PartitionNode) -> bool:
        if (self.command.log, self.command.pool) == (command.id.log, command.id.pool):
            return (self.command.seq, self.command.index) > (command.id.seq, command.id.index)
        # Two logs have only the clock in common.
        return self.expires_ms > command.expires_ms


class NodeProgress:
    """A node as the API server has it now, measured against a partition command."""

    def __init__(self, raw: Json, command: PartitionNode) -> None:
        self.raw, self.node = raw, slim_node(raw)
        self.labels: dict[str, str] = raw["metadata"].get("labels", {})
        self.annotations: dict[str, str] = raw["metadata"].get("annotations", {})
        mark = None
        with suppress(ValidationError):
            mark = Mark.model_validate_json(self.annotations.get(MARK_ANNOTATION, ""))
        self.later = mark if mark and mark.overtakes(command) else None
        """A later command's."""
        self.mark = mark if mark and mark.command == command.id else None
        """This command's own."""
        slices = [card.slices or () for card in self.node.cards]
        self.cards = counters({each.resource: each.count for each in card} for card in slices)
        self.used = counters({each.resource: each.used for each in card} for card in slices)
        self.allocatable = _slices(self.node.allocatable)

    def reports(self, cards: Sequence[Geometry]) -> bool:
        return self.cards == counters(cards)

    def advertises(self, cards: Sequence[Geometry]) -> bool:
        """Whether the kubelet would admit pods for just these slices."""
        return self.allocatable == _total(counters(cards))

    def dropped_by(self, cards: Sequence[Geometry]) -> Cards:
        """The used slices that this geometry does not keep."""
        return [used - kept for used, kept in zip(self.used, counters(cards), strict=False)]


class _Repartition:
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
            if isinstance(plan, MigPlan) and not plan.is_answered(seen):
                obstacle = "the agent has not answered the plan before"
            if await self._recheck():
                raise UndeliverableError(
                    f"the command expired: {obstacle or 'no binder applied it'}"
                )
            if obstacle:
                await asyncio.sleep(POLL_S)
                continue
            self._check_fit(seen)
            if isinstance(plan, MigPlan) or has_key:
                await self._patch(seen, plan.changes(seen))
            elif seen.mark or await self._patch(seen, {}):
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
                raise UndeliverableError(f"the command expired: {lack}")
            is_wrong = self._plan.is_answered(seen) and not seen.reports(self._command.cards)
            if not is_wrong or seen.cards != answer:
                answer, answered_s = seen.cards if is_wrong else None, time.monotonic()
            elif time.monotonic() - answered_s > PATIENCE_S:
                raise UndeliverableError(f"the node could not be partitioned as planned: {lack}")
            await asyncio.sleep(POLL_S)

    async def end(self, cause: str | None) -> str | None:
        """Put the outcome on the node, unless it has one. Return the cause that stands."""
        while seen := await read_progress(self._api, self._command):
            if seen.mark and seen.mark.ended:
                await self._tidy(seen.mark)
                return seen.mark.cause
            if await self._is_overtaken(seen) or not (cause or seen.mark):
                break
            is_sent = self._plan.named_by(seen) == self._plan.name
            undo = self._plan.withdrawal(seen) if cause and is_sent and seen.mark else {}
            try:
                await self._patch(seen, undo, ended=True, cause=cause, withdrawn=bool(undo))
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
            seen = await read_progress(self._api, self._command)
            if seen is None or (seen.reports(previous) and seen.advertises(previous)):
                break
            await asyncio.sleep(POLL_S)
        # A key that no label names does no harm.
        with suppress(UndeliverableError), refusal_is_final():
            await self._plan.update_keys(self._api, self._config_map)

    async def _is_overtaken(self, seen: NodeProgress) -> bool:
        if seen.later is None:
            return False
        # Another log's mark is later only by its time, which must not stop a command in force.
        ours, theirs = self._command.id, seen.later.command
        return (theirs.log, theirs.pool) == (ours.log, ours.pool) or bool(await self._recheck())

    async def _look(self) -> NodeProgress:
        seen = await read_progress(self._api, self._command)
        if seen is None:
            raise UndeliverableError("the node is gone")
        if await self._is_overtaken(seen) or (seen.mark and seen.mark.ended):
            raise UndeliverableError("a later command has overtaken this one")
        if problem := seen.node.gpu_problem:
            raise UndeliverableError(f"the node's GPUs cannot be read: {problem}")
        if seen.node.dialect != self._command.dialect:
            raise UndeliverableError(f"the node is no longer a {self._command.dialect} node")
        if seen.mark and self._plan.named_by(seen) not in (self._plan.name, seen.mark.replaced):
            raise UndeliverableError("somebody else has given the node another plan")
        return seen

    def _lack(self, seen: NodeProgress) -> str | None:
        """What keeps the node from being as the command wants it."""
        wanted, mig = self._command.cards, self._plan if isinstance(self._plan, MigPlan) else None
        if mig and not mig.is_answered(seen):
            return "the agent has not answered"
        if not seen.reports(wanted):
            return f"the agent reports {describe_cards(seen.cards)}, not {describe_cards(wanted)}"
        if not seen.advertises(wanted):
            return f"the kubelet still offers {describe_slices(seen.allocatable)}"
        if mig and not mig.is_in_force(seen):
            return "the node's spec asks for other slices"
        return None

    def _check_fit(self, seen: NodeProgress) -> None:
        command = self._command
        if not seen.reports(command.previous) and not seen.reports(command.cards):
            raise UndeliverableError(
                f"somebody else has partitioned the node, into {describe_cards(seen.cards)}"
            )
        if any(dropped := seen.dropped_by(command.cards)):
            raise UndeliverableError(f"the plan would drop used slices: {describe_cards(dropped)}")

    async def _patch(self, seen: NodeProgress, metadata: Json, **ending: object) -> bool:
        """Make these changes, and leave the command's mark."""
        command, replaced = self._command, self._plan.named_by(seen)
        mark = seen.mark or Mark(
            command=command.id, expires_ms=command.expires_ms, replaced=replaced
        )
        marked = {MARK_ANNOTATION: mark.model_copy(update=ending).encode().decode()}
        changes = {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | marked}}
        return await self._api.patch(cluster_scoped("nodes", self._command.node), seen.raw, changes)


class MigPlan:
    """Told to nos's mig-agent in the node's annotations."""

    def __init__(self, command: PartitionNode) -> None:
        self._command = command
        self.name = digest(command.id.model_dump_json())

    def named_by(self, seen: NodeProgress) -> str | None:
        return seen.annotations.get(nos.SPEC_PLAN_ANNOTATION)

    def is_answered(self, seen: NodeProgress) -> bool:
        """The agent has tried the node's plan, with whatever result."""
        return seen.annotations.get(nos.STATUS_PLAN_ANNOTATION, "") == (self.named_by(seen) or "")

    def is_in_force(self, seen: NodeProgress) -> bool:
        """Under any other spec, the agent would partition the cards again."""
        return self.is_answered(seen) and _written_spec(seen) == _spec(self._command.cards)

    def changes(self, seen: NodeProgress) -> Json:
        return _changes(seen, self._command.cards, self.name)

    def withdrawal(self, seen: NodeProgress) -> Json:
        """Ask for what the node has: the agent retries a failed spec when pods come or go.

        The new id keeps pods off the node until the agent, which may be halfway, has read this.
        """
        return _changes(seen, seen.cards or self._command.previous, f"{self.name}-withdrawn")


def _changes(seen: NodeProgress, cards: Sequence[Geometry], plan_id: str) -> Json:
    removed = dict.fromkeys(_written_spec(seen))
    return {"annotations": removed | _spec(cards) | {nos.SPEC_PLAN_ANNOTATION: plan_id}}


def _written_spec(seen: NodeProgress) -> dict[str, str]:
    return {
        key: count for key, count in seen.annotations.items() if key.startswith(nos.SPEC_PREFIX)
    }


def _spec(cards: Sequence[Geometry]) -> dict[str, str]:
    return {
        f"{nos.SPEC_PREFIX}{index}-{resource.removeprefix(MIG_PREFIX)}": str(count)
        for index, card in enumerate(counters(cards))
        for resource, count in card.items()
    }


class MpsPlan:
    """Told to Nebuly's device plugin as a key of its ConfigMap, which a node label names."""

    def __init__(self, command: PartitionNode) -> None:
        self._command = command
        self.name = f"{_stem(command.node)}-{digest(command.id.model_dump_json())}"

    def named_by(self, seen: NodeProgress) -> str | None:
        return seen.labels.get(nvidia.PLUGIN_CONFIG_LABEL)

    def is_answered(self, seen: NodeProgress) -> bool:
        """No plan id comes back, but the plugin has loaded it and the agent has looked since."""
        return seen.advertises(self._command.cards) and not seen.reports(self._command.previous)

    def changes(self, seen: NodeProgress) -> Json:
        return {"labels": {nvidia.PLUGIN_CONFIG_LABEL: self.name}}

    def withdrawal(self, seen: NodeProgress) -> Json:
        assert seen.mark is not None
        # Nothing would stop the plugin from dropping a new slice that a pod has taken already.
        if any(seen.dropped_by(self._command.previous)):
            return {}
        return {"labels": {nvidia.PLUGIN_CONFIG_LABEL: seen.mark.replaced}}

    async def update_keys(self, api: Api, config_map: str) -> None:
        """Add the command's key while it is open. Once it has ended, leave only the one in use."""
        path = namespaced("configmaps", config_map)
        while True:
            # In this order: a later command marks the node before it adds a key.
            shared = (await api.get(path)).json()
            seen = await read_progress(api, self._command)
            if seen is None or seen.mark is None:
                return
            data = shared.get("data", {})
            changes: dict[str, str | None]
            if seen.mark.ended:
                changes = dict.fromkeys(set(filter(self._is_ours, data)) - {self.named_by(seen)})
            else:
                changes = {} if self.name in data else {self.name: self._configuration()}
            if not changes or await api.patch(path, shared, {"data": changes}):
                return

    def _is_ours(self, key: str) -> bool:
        """Whether it is this node's: from here, or from nos's partitioner with a Unix time."""
        node = self._command.node
        ours = rf"{re.escape(_stem(node))}-[0-9a-f]{{{DIGEST_CHARS}}}"
        return re.fullmatch(rf"{ours}|{re.escape(node)}-\d{{10}}", key) is not None

    def _configuration(self) -> str:
        resources = [
            {
                "name": GPU_RESOURCE,
                "rename": resource.partition("/")[2],
                "memoryGB": int(resource.removeprefix(nvidia.MPS_PREFIX).removesuffix("gb")),
                "devices": [str(index)],
                "replicas": count,
            }
            for index, card in enumerate(counters(self._command.cards))
            for resource, count in sorted(card.items())
        ]
        configuration: Json = {"version": "v1", "flags": {"migStrategy": "none"}}
        # The plugin refuses an empty list.
        if resources:
            mps = {"failRequestsGreaterThanOne": True, "resources": resources}
            configuration["sharing"] = {"mps": mps}
        return yaml.safe_dump(configuration, sort_keys=False, default_flow_style=None)


def _stem(node: str) -> str:
    if len(node) <= _MAX_STEM_CHARS:
        return node
    # No node's own name has an underscore.
    return f"{node[: _MAX_STEM_CHARS - DIGEST_CHARS - 1]}_{digest(node)}"


async def read_progress(api: Api, command: PartitionNode) -> NodeProgress | None:
    """Of the very node that the command is for, and never a namesake."""
    raw = await api.find(cluster_scoped("nodes", command.node))
    return NodeProgress(raw, command) if raw and raw["metadata"]["uid"] == command.uid else None


async def unaccounted(api: Api, seen: NodeProgress) -> str | None:
    """Why the agent's `used` cannot be trusted to cover the node's pods yet."""
    requested = Counter[str]()
    for pod in await pods_on(api, seen.node.name):
        slices = _slices(requests_of(pod))
        # Counts alone would let the slice of a pod that has just left stand in for this one's.
        if slices and awaits_kubelet(pod):
            return f"the kubelet has not admitted {key_of(pod)}"
        requested += slices
    if missing := requested - _total(seen.used):
        return f"the agent does not report the {describe_slices(missing)} of bound pods as used"
    return None


def counters(cards: Iterable[Geometry]) -> Cards:
    return [+Counter(card) for card in cards]


def describe_slices(slices: Geometry) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(slices.items())) or "nothing"


def describe_cards(cards: Sequence[Geometry]) -> str:
    parts = (f"{describe_slices(card)} on card {index}" for index, card in enumerate(cards) if card)
    return "; ".join(parts) or "nothing"


def _total(cards: Cards) -> Counter[str]:
    return sum(cards, Counter())


def _slices(resources: dict[str, int]) -> Counter[str]:
    return Counter({name: n for name, n in resources.items() if nvidia.is_slice(name)})


def digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=DIGEST_CHARS // 2).hexdigest()
