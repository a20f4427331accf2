"""Pods and gangs that come and go, with more always waiting than the nodes can take."""

import itertools
import random
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

from urllib3.exceptions import HTTPError

from headrace.kube.objects.metadata import POOL_LABEL
from testbed.api import Api, ApiError
from testbed.chaos.watch import PodWatch, SeenPod, used_gpus
from testbed.manifests import Json, node, pod
from testbed.sharing import member, pod_group, priority_class, queue

NODES_IN_A_POOL = 4
NODE_GPUS = 4
WAITING_JOBS = 4
STEP_S = 0.2
# A job that has no pods so many jobs later was evicted.
SEEN_AFTER_JOBS = 5
# Pods, and the GPUs of each.
PRIORITIES = {"low": 10, "middle": 50, "high": 90}
SHAPES = ((1, 1), (1, 1), (1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (3, 1))


class Job(NamedTuple):
    number: int
    pool: str
    size: int
    gpus: int

    @property
    def name(self) -> str:
        return f"job{self.number}"

    @property
    def pods(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(self.size)]

    def nodes(self, pods: Mapping[str, SeenPod]) -> list[str | None]:
        return [pods[name].node for name in self.pods if name in pods]

    def waits(self, pods: Mapping[str, SeenPod]) -> bool:
        """One that has lost a pod, to an outage, is only left over."""
        nodes = self.nodes(pods)
        return len(nodes) == self.size and not all(nodes)

    def is_owed_a_bind(self, pods: Mapping[str, SeenPod]) -> bool:
        used = used_gpus(pods)
        room = sum((NODE_GPUS - used[name]) // self.gpus for name in nodes_of(self.pool))
        return self.waits(pods) and (room >= self.size or any(self.nodes(pods)))


def nodes_of(pool: str) -> list[str]:
    return [f"{pool}-{number}" for number in range(NODES_IN_A_POOL)]


class Load:
    def __init__(self, api: Api, watch: PodWatch, pools: Sequence[str], evicts: bool) -> None:
        """If it `evicts`, its jobs have priorities, and each pool has two queues with quotas."""
        self._api, self._watch, self._pools, self._evicts = api, watch, pools, evicts
        self._random = random.Random(0)
        self._jobs: tuple[Job, ...] = ()
        self.submitted = 0
        self.pause = threading.Lock()
        """Nothing comes or goes while another thread holds it."""
        for pool in pools:
            nodes = (node(name, NODE_GPUS) for name in nodes_of(pool))
            quota = NODES_IN_A_POOL * NODE_GPUS // 2 if evicts else 0
            queues = (queue(name, quota=quota) for name in self._queues_of(pool))
            api.create(*(_in_pool(each, pool) for each in (*queues, *nodes)))
        if evicts:
            api.create(*itertools.starmap(priority_class, PRIORITIES.items()))

    def run(self, stop: threading.Event) -> None:
        for pool in itertools.cycle(self._pools):
            if stop.wait(STEP_S):
                return
            with self.pause, suppress(ApiError, HTTPError):
                if self._watch.is_live:
                    self._step(pool)

    def owed(self) -> list[Job]:
        """The jobs that would fit and are not bound, or are bound in part."""
        return [job for job in self._jobs if job.is_owed_a_bind(self._watch.pods)]

    def pools_served_since(self, submitted: int) -> set[str]:
        newer = (job for job in self._jobs if job.number >= submitted)
        return {job.pool for job in newer if any(job.nodes(self._watch.pods))}

    def _queues_of(self, pool: str) -> list[str]:
        return [pool, f"{pool}-other"] if self._evicts else [pool]

    def _step(self, pool: str) -> None:
        pods, jobs = self._watch.pods, [job for job in self._jobs if job.pool == pool]
        waiting = [job for job in jobs if job.waits(pods)]
        others = [job for job in jobs if job not in waiting]
        for job in others if self._evicts else ():
            if job.number < self.submitted - SEEN_AFTER_JOBS and not job.nodes(pods):
                self._remove(job)
        # Room is freed only as fast as it is taken, so the nodes stay near full in an outage.
        is_full = not any(job.is_owed_a_bind(pods) for job in waiting)
        if len(waiting) < WAITING_JOBS:
            self._submit(Job(self.submitted, pool, *self._random.choice(SHAPES)))
        elif others and is_full and self._random.random() < 0.8:
            self._remove(self._random.choice(others))
        else:
            # So none waits long enough to have nodes set aside for it.
            self._remove(waiting[0])

    def _submit(self, job: Job) -> None:
        self._jobs += (job,)
        self.submitted += 1
        team, priority, spec = job.pool, None, {}
        if self._evicts:
            team = self._random.choice(self._queues_of(job.pool))
            priority = self._random.choice(list(PRIORITIES))
            # No kubelet would end a victim.
            spec = {"priorityClassName": priority, "terminationGracePeriodSeconds": 0}
        labels = {"kai.scheduler/queue": team}
        objects = [pod(name, job.gpus, labels=labels, **spec) for name in job.pods]
        if job.size > 1:
            members = (member(each, job.name) for each in objects)
            objects = [pod_group(job.name, team, job.size, priority), *members]
        self._api.create(*(_in_pool(each, job.pool) for each in objects), ordered=True)

    def _remove(self, job: Job) -> None:
        for kind, name in (*(("Pod", name) for name in job.pods), ("PodGroup", job.name)):
            try:
                self._api.delete(kind, name)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        self._jobs = tuple(each for each in self._jobs if each != job)


def _in_pool(item: Json, pool: str) -> Json:
    if pool != "default":
        item["metadata"].setdefault("labels", {})[POOL_LABEL] = pool
    return item
