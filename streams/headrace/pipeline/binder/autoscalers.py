"""Telling autoscalers what they cannot see for themselves, by what the log shows."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

import structlog

from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.state import ClusterState
from headrace.kube.api import Api, ApiError
from headrace.kube.autoscalers import (
    KARPENTER_LABEL,
    KEPT_LABEL,
    SCALING_LABEL,
    ScalingPods,
    scaling_pod_names,
    set_kept,
)
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.event_recorder import asks_for_node
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.concurrency import until_first_ends

# Karpenter looks at a node again 15 s after it has chosen it, so this must be well below that.
POLL_S = 1.0
# So often the cluster is read again, in case somebody has undone a write.
RESYNC_S = 300.0
# After a refusal, which is an alarm in an audit log.
RETRY_S = 60.0
# For each pool. More fractions get theirs once these have brought nodes.
MAX_SCALING_PODS = 128

Wanted = TypeVar("Wanted")
logger = structlog.get_logger()


class AutoscalerHints:
    def __init__(
        self, api: Api, views: Mapping[str, LogView], agents: AgentSettings, pool: str
    ) -> None:
        self._api, self._views, self._view = api, views, views[pool]
        self._scaling_pods = ScalingPods(api, agents, pool)
        self._has_scaled = False

    async def run(self) -> None:
        await until_first_ends(
            self._follow(
                nodes_to_change,
                partial(set_kept, self._api),
                "cannot keep Karpenter from removing a node that a pod is nominated to",
                "Upgrade the chart, or bind headrace-karpenter of deploy/rbac.yaml.",
            ),
            self._follow(
                wanted_scaling_pods,
                self._scale,
                "cannot ask autoscalers for the GPUs of pending fractions",
                "Apply deploy/fractions.yaml, and bind the role headrace-fractions.",
            ),
        )

    async def _scale(self, wanted: dict[str, tuple[str, Shape]]) -> None:
        """A cluster without fractions gets no call. Any pool's log may show an earlier binder's."""
        pods = (pod for view in self._views.values() for pod in view.state.pods.values())
        if wanted or self._has_scaled or any(SCALING_LABEL in pod.labels for pod in pods):
            self._has_scaled = True
            await self._scaling_pods.reconcile(wanted)

    async def _follow(
        self,
        wanted_in: Callable[[ClusterState], dict[str, Wanted]],
        write: Callable[[dict[str, Wanted]], Awaitable[None]],
        failure: str,
        remedy: str,
    ) -> None:
        written, resync_s = None, 0.0
        while True:
            await asyncio.sleep(POLL_S)
            if not all(view.state.current for view in self._views.values()):
                continue
            wanted = wanted_in(self._view.state)
            if wanted == written and time.monotonic() < resync_s:
                continue
            try:
                written = None
                await write(wanted)
                written, resync_s = wanted, time.monotonic() + RESYNC_S
            except ApiError as error:
                # The informer tells of outages.
                if not error.is_outage:
                    logger.warning(failure, cause=str(error), remedy=remedy)
                    await asyncio.sleep(RETRY_S)


def nodes_to_change(state: ClusterState) -> dict[str, bool]:
    """Karpenter's nodes that must be kept and are not, and those that need be no longer."""
    changes = {}
    for name, node in state.nodes.items():
        labels = node.object.labels if node.object else {}
        if KEPT_LABEL in labels:
            if not _awaits_a_pod(node):
                changes[name] = False
        elif node.nominated and KARPENTER_LABEL in labels:
            changes[name] = True
    return changes


def _awaits_a_pod(node: NodeState) -> bool:
    return any(pod.nominated or pod.command for pod in node.pods.values())


def wanted_scaling_pods(state: ClusterState) -> dict[str, tuple[str, Shape]]:
    """By name, each with the key and the shape of a fraction that it stands for."""
    waiting: dict[Shape, list[PodState]] = {}
    for jobs in state.job_index.job_classes.values():
        # The jobs of a class have pods of the same shapes.
        if any(pod.shape.is_fraction for pod in jobs[0].pods.values()):
            for pod in (pod for job in jobs for pod in job.pods.values()):
                asks = pod.stage == "pending" and pod.report and asks_for_node(pod.report.command)
                if asks and pod.shape.is_fraction:
                    waiting.setdefault(pod.shape, []).append(pod)
    # Every shape gets its first before any gets its second.
    ranked = sorted(
        (rank, pods[0].created_ms, name, pods[0].key, shape)
        for shape, pods in waiting.items()
        for rank, name in enumerate(scaling_pod_names(state.pool, shape, len(pods)))
    )
    return {name: (key, shape) for _, _, name, key, shape in ranked[:MAX_SCALING_PODS]}
