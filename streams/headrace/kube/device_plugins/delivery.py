"""Carrying a bind out through the adapter of its dialect."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from headrace.kube.api import Api, ApiError, Json, cluster_scoped, patch_pod_status, pods_on
from headrace.kube.binding import Outcome, bind_version, give_up, settled
from headrace.kube.device_plugins.adapter import (
    AgentSettings,
    CardRequests,
    NotYetError,
    ReadRequest,
    UndeliverableError,
    read_requests,
)
from headrace.kube.device_plugins.registry import ADAPTERS
from headrace.kube.objects.containers import pod_requests
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import RawPod
from headrace.kube.objects.quantities import amounts
from headrace.kube.objects.validation import Findings, validate
from headrace.kube.revocation import EXPIRED, Recheck, read_pod
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import Portion
from headrace_schemas.objects import Node

SHORTEST_POLL_S = 0.03
LONGEST_POLL_S = 1.0

DELIVERERS = {each.dialect: each.deliver for each in ADAPTERS if each.deliver}
FOLLOW_UPS = {each.dialect: each.follow_up for each in ADAPTERS if each.follow_up}


@dataclass(frozen=True, slots=True)
class Delivery:
    """One bind, with the calls that adapters need. `recheck` says why it no longer holds."""

    api: Api
    command: BindPod
    recheck: Recheck
    agents: AgentSettings

    async def bind_when_ready(
        self, prepare: Callable[["Delivery", Json], Awaitable[dict[str, str]]]
    ) -> Outcome:
        """For a plugin that is not told which pod it serves, and so takes one at a time.

        `prepare` is given the pod, and returns the annotations for its Binding or raises
        `NotYetError` or `UndeliverableError`. If the pod changes meanwhile, it is called again.
        """
        api, command, started, expiry = self.api, self.command, time.monotonic(), EXPIRED
        while not (outcome := settled(command, pod := await read_pod(api, command))):
            assert pod is not None
            if cause := await self.recheck():
                return await give_up(api, command, expiry if cause == EXPIRED else cause)
            try:
                with refusal_is_final():
                    annotations = await prepare(self, pod)
            except NotYetError as awaited:
                expiry = f"the command expired while it waited for {awaited}"
                await pause(started)
                continue
            except UndeliverableError as error:
                return await give_up(api, command, str(error))
            version = pod["metadata"]["resourceVersion"]
            result = await bind_version(api, command, self.recheck, version, annotations)
            if not isinstance(result, str):
                return result
        return outcome

    async def node(self) -> Node:
        return slim_node(await get_node(self.api, self.command.node))

    async def node_pods(self) -> list[Json]:
        return await pods_on(self.api, self.command.node)

    async def patch_metadata(self, pod: Json, metadata: Json) -> bool:
        """False if the pod has changed meanwhile."""
        return await patch_pod_status(self.api, pod, {"metadata": metadata})

    def requested_by(self, pod: Json, read: ReadRequest) -> CardRequests:
        return read_requests(validate(RawPod, pod, Findings()).spec, read, Findings())

    def shares_for(self, requested: CardRequests) -> tuple[Portion, ...]:
        """The command's, if they are those that the containers ask for."""
        shares = self.command.portions or ()
        wanted = [
            position for position, (_, gpus) in enumerate(requested) for _ in range(gpus.count)
        ]
        if not wanted or [each.container for each in shares] != wanted:
            raise UndeliverableError(
                "the command's cards are not those that the containers ask for"
            )
        return shares


@contextmanager
def refusal_is_final(prefix: str = "") -> Iterator[None]:
    """Any other `ApiError` leaves the outcome unknown, so the command is tried again."""
    try:
        yield
    except ApiError as error:
        if not error.is_refusal:
            raise
        raise UndeliverableError(f"{prefix}{error}") from error


async def pause(started: float) -> None:
    """Most waits are over in a moment, and those that are not must not load the API server."""
    waited_s = time.monotonic() - started
    await asyncio.sleep(min(max(waited_s / 4, SHORTEST_POLL_S), LONGEST_POLL_S))


async def get_node(api: Api, name: str) -> Json:
    if node := await api.find(cluster_scoped("nodes", name)):
        return node
    raise UndeliverableError(f"the node {name} is gone")


def slim_node(raw: Json) -> Node:
    node = read_node(raw).object
    assert isinstance(node, Node)
    return node


def requests_of(raw_pod: Json) -> dict[str, int]:
    pod = validate(RawPod, raw_pod, Findings())
    return amounts(pod_requests(pod.spec, pod.status))
