"""How much of its volume an SQLite log takes for each pod, and for a year.

    uv run python -m benchmarks.storage

The history is as hard to compress as a live one. Objects come through the informer's readers with
random UIDs, names and Job labels, and every event has a record and a time of its own.
"""

import argparse
import asyncio
import heapq
import itertools
import random
import sqlite3
import tempfile
import uuid
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from headrace.clock import timestamp
from headrace.core.ledger.fold import Folded
from headrace.kube.objects.kinds import SOURCES
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots
from headrace.log.snapshots import labels_on
from headrace.log.sqlite import OLD_SNAPSHOTS_FOR_ONE_KEPT
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import deletion, gpu_queue
from headrace_schemas import BindPod, EventBatch, ObjectUpserted, Policy
from testbed import manifests
from testbed.workload.history import START_MS

PODS_A_DAY = 100_000
DAY_MS = 86_400_000
TEAMS = [f"team-{number}" for number in range(20)]
JOB_SIZES = (1, 1, 1, 1, 1, 1, 2, 2, 4, 8)
_READERS = {each.api_kind: each.read for each in SOURCES if each.group in ("", "batch")}

Json = dict[str, Any]


class Cluster:
    """Jobs arrive at the documented rate, and keep the GPUs near full."""

    def __init__(self, nodes: int) -> None:
        self.records: list[Message] = []
        self.commands: list[Message] = []
        self.pods = self.events = 0
        self._chance, self._order, self._version = random.Random(1), itertools.count(), 10**8
        self._due: list[tuple[int, int, Callable[[], None]]] = []
        self._waiting: dict[str, tuple[Json, Json]] = {}
        self._pods_left: dict[str, int] = {}
        self._mean_run_ms = 6 * nodes * DAY_MS // PODS_A_DAY
        self._simulation = Simulation(Policy(), START_MS, self._tap)
        self._simulation.create(gpu_queue(team, nodes * 8000 // len(TEAMS)) for team in TEAMS)
        for _ in range(nodes):
            node = manifests.node(f"gpu-{self._chance.getrandbits(40):010x}", gpus=8)
            self._upsert(node | {"metadata": node["metadata"] | {"uid": self._uid()}})

    def run(self, pods: int) -> None:
        self._after(0, partial(self._submit, pods))
        while self._due:
            self._simulation.now_ms, _, step = heapq.heappop(self._due)
            step()
            self._simulation.schedule()

    def _tap(self, message: Message, folded: Folded) -> None:
        self.records.append(message)
        self.commands += map(Message.of, folded.commands)
        if isinstance(folded.record, EventBatch):
            self.events += len(folded.record.events)
        for bind in folded.commands:
            if isinstance(bind, BindPod):
                self._after(40, partial(self._bound, *self._waiting.pop(bind.uid), bind.node))

    def _after(self, mean_ms: int, step: Callable[[], None]) -> None:
        due_ms = self._simulation.now_ms + int(mean_ms * self._chance.expovariate(1))
        heapq.heappush(self._due, (due_ms, next(self._order), step))

    def _uid(self) -> str:
        return str(uuid.UUID(int=self._chance.getrandbits(128), version=4))

    def _metadata(self, namespace: str, stem: str, labels: dict[str, str]) -> Json:
        suffix = "".join(self._chance.choices("bcdfghjklmnpqrstvwxz2456789", k=5))
        return {
            "namespace": namespace,
            "name": f"{stem}-{suffix}",
            "uid": self._uid(),
            "labels": labels,
            "creationTimestamp": timestamp(self._simulation.now_ms),
        }

    def _upsert(self, raw: Json) -> None:
        self._version += self._chance.randrange(1, 200)
        raw["metadata"]["resourceVersion"] = str(self._version)
        self._simulation.publish([ObjectUpserted(object=_READERS[raw["kind"]](raw).object)])

    def _submit(self, pods: int) -> None:
        chance = self._chance
        team, size = chance.choice(TEAMS), chance.choice(JOB_SIZES)
        labels = {"kai.scheduler/queue": team, "user": f"user-{chance.randrange(200)}"}
        owner = self._metadata(team, chance.choice(("train", "tune", "eval", "embed")), labels)
        job = {"kind": "Job", "metadata": owner, "spec": {"parallelism": size}}
        self._upsert(job)
        self._pods_left[owner["uid"]] = size
        for prefix in ("", "batch.kubernetes.io/"):
            labels |= {f"{prefix}controller-uid": owner["uid"], f"{prefix}job-name": owner["name"]}
        reference = {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
        reference |= {"name": owner["name"], "uid": owner["uid"]}
        limits = {"cpu": chance.randint(1, 4), "memory": f"{chance.randint(1, 16)}Gi"}
        container = {"name": "main", "resources": {"requests": limits | {"nvidia.com/gpu": 1}}}
        tolerations = [
            {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute"}
            for taint in ("not-ready", "unreachable")
        ]
        spec = {"schedulerName": "headrace", "containers": [container], "tolerations": tolerations}
        for _ in range(size):
            metadata = self._metadata(team, owner["name"], labels)
            pod = {"kind": "Pod", "metadata": metadata | {"ownerReferences": [reference]}}
            self._waiting[metadata["uid"]] = pod | {"spec": spec}, job
            self._after(20, partial(self._upsert, pod | {"spec": spec}))
        self.pods += size
        if self.pods < pods:
            self._after(size * DAY_MS // PODS_A_DAY, partial(self._submit, pods))

    def _bound(self, pod: Json, job: Json, node: str) -> None:
        pod |= {"spec": pod["spec"] | {"nodeName": node}}
        self._upsert(pod)
        self._after(5_000, partial(self._started, pod, job))

    def _started(self, pod: Json, job: Json) -> None:
        pod["status"] = {"phase": "Running", "startTime": timestamp(self._simulation.now_ms)}
        self._upsert(pod)
        self._after(self._mean_run_ms, partial(self._succeeded, pod, job))

    def _succeeded(self, pod: Json, job: Json) -> None:
        self._upsert(pod | {"status": pod["status"] | {"phase": "Succeeded"}})
        self._after(60_000, partial(self._deleted, pod, job))

    def _deleted(self, pod: Json, job: Json) -> None:
        self._simulation.publish([deletion(_READERS["Pod"](pod).object)])
        self._pods_left[uid := job["metadata"]["uid"]] -= 1
        if not self._pods_left[uid]:
            self._simulation.publish([deletion(_READERS["Job"](job).object)])


async def store(path: Path, cluster: Cluster) -> int:
    """As if it were all old. Returns the bytes of its snapshots, before any is dropped."""
    with patch.multiple("headrace.log.sqlite_records", PLAIN_BYTES=1, MEASURE_AFTER_BYTES=0):
        async with open_log(path, write=True) as log:
            for stream, messages in (
                (log.history, cluster.records),
                (log.commands, cluster.commands),
            ):
                for start in range(0, len(messages), 100):
                    await stream.append(messages[start : start + 100])
            await write_snapshots(log, lambda done, total: None)
            return sum(label.stored_bytes for label in await labels_on(log.snapshots))


def page_bytes(db: sqlite3.Connection, table: str) -> int:
    return db.execute("SELECT sum(pgsize) FROM dbstat WHERE name = ?", (table,)).fetchone()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=14_000)
    arguments = parser.parse_args()
    cluster = Cluster(arguments.nodes)
    cluster.run(arguments.pods)
    print(f"{cluster.pods:,} pods, {cluster.events:,} events, {len(cluster.records):,} records")
    year = 365 * PODS_A_DAY / cluster.pods / 10**9
    with tempfile.TemporaryDirectory() as folder:
        snapshot_bytes = asyncio.run(store(path := Path(folder) / "log.db", cluster))
        with closing(sqlite3.connect(path)) as db:
            for table, messages in ("log", cluster.records), ("commands", cluster.commands):
                (first_row,) = db.execute(f"SELECT min(offset) FROM {table}").fetchone()
                plain = sum(len(each.value) for each in messages)
                compressed = sum(len(each.value) for each in messages[:first_row])
                ratio = compressed / page_bytes(db, f"{table}_segments")
                print(
                    f"{table}: {plain / cluster.pods:,.0f} bytes a pod, {ratio:.1f} times less in "
                    f"pages of segments, {plain / ratio * year:.1f} GB a year"
                )
    kept_gb = snapshot_bytes / OLD_SNAPSHOTS_FOR_ONE_KEPT * year
    print(f"snapshots: {snapshot_bytes / cluster.pods:,.0f} bytes a pod, {kept_gb:.1f} GB a year")


if __name__ == "__main__":
    main()
