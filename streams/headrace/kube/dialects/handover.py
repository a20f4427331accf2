"""Binding for an agent that is not told which pod it serves, and so takes one at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from headrace.kube import binding
from headrace.kube.api import Api, ApiError, Json, cluster_scoped
from headrace.kube.dialects.asks import Asker, Asks, askers
from headrace.kube.objects.pods import RawPod
from headrace.kube.objects.validation import Findings, salvage
from headrace.kube.revocation import EXPIRED, Recheck, read_pod
from headrace_schemas.commands import BindPod

SHORTEST_POLL_S = 0.03
LONGEST_POLL_S = 1.0


class NotYetError(Exception):
    """Says what is waited for."""


class UndeliverableError(Exception):
    """Says why the agent would not serve the pod."""


class Ready(NamedTuple):
    version: str
    """Of the pod. If it has moved by the time of the Binding, all is prepared again."""
    annotations: Mapping[str, str]


async def hand_over(
    api: Api,
    command: BindPod,
    recheck: Recheck,
    prepare: Callable[[Api, BindPod, Json], Awaitable[Ready]],
) -> binding.Outcome:
    """Bind as soon as `prepare`, which is given the pod, raises neither of the errors above."""
    started, expiry = time.monotonic(), EXPIRED
    while not (outcome := binding.settled(command, pod := await read_pod(api, command))):
        assert pod is not None
        if cause := await recheck():
            return await binding.give_up(api, command, expiry if cause == EXPIRED else cause)
        try:
            ready = await prepare(api, command, pod)
        except NotYetError as awaited:
            expiry = f"the command expired while it waited for {awaited}"
            await pause(started)
            continue
        except (UndeliverableError, ApiError) as error:
            if isinstance(error, ApiError) and not error.is_refusal:
                raise
            return await binding.give_up(api, command, str(error))
        result = await binding.bind_version(api, command, recheck, *ready)
        if not isinstance(result, str):
            return result
    return outcome


async def pause(started: float) -> None:
    """Most waits are over in a moment, and those that are not must not load the API server."""
    waited_s = time.monotonic() - started
    await asyncio.sleep(min(max(waited_s / 4, SHORTEST_POLL_S), LONGEST_POLL_S))


async def node_of(api: Api, command: BindPod) -> Json:
    if node := await api.find(cluster_scoped("nodes", command.node)):
        return node
    raise UndeliverableError(f"the node {command.node} is gone")


def asks_of(pod: Json, read_asks: Callable[[list[Asker], Findings], Asks]) -> Asks:
    findings = Findings()
    return read_asks(askers(salvage(RawPod, pod, findings).spec, findings), findings)


def check_portions(command: BindPod, asks: Asks) -> None:
    wanted = [position for position, (_, gpus) in enumerate(asks) for _ in range(gpus.count)]
    if not wanted or [each.container for each in command.portions or ()] != wanted:
        raise UndeliverableError("the command's cards are not those that the containers ask for")
