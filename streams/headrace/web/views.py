"""What the API says of one state. The past does not change, so the answers are cached."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from functools import reduce
from threading import Lock
from typing import NamedTuple

import orjson
from pydantic import BaseModel

from headrace.core.engine.demand import queue_tree
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import NOTHING, Resources, plus, resources_of
from headrace.core.next_job_status import next_job_statuses
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.jobs import Job
from headrace.core.reservation_status import reservation_statuses
from headrace.core.state import ClusterState
from headrace.core.table_rows import queue_rows, share
from headrace.web.nodes import closure_of, fault_of, node_detail, node_map
from headrace.web.queries import MomentQuery, NodeQuery, NodesQuery, PendingQuery
from headrace_schemas.decisions import Reason

MAX_RECENT = 512
MAX_RECENT_BYTES = 64 * 2**20
MAX_PODS_NAMED = 8

_Key = tuple[object, ...]


class Colours:
    """Numbers go to queues in the order of their creation, and are never taken back."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._lock = Lock()

    def of(self, tree: QueueTree) -> dict[str, int]:
        """A parent runs no jobs, so it would waste one of the few colours that differ clearly."""
        parents = {queue.parent for queue in tree.declared.values()}
        leaves = sorted((q.created_ms, q.name) for q in tree.made_from if q.name not in parents)
        with self._lock:
            for _, name in leaves:
                self._numbers.setdefault(name, len(self._numbers) + 1)
        return {name: self.number(name) for name in tree.declared if name not in parents}

    def number(self, name: str) -> int:
        """0 is for the queue that stands in while a cluster has none."""
        return self._numbers.get(name, 0)


def encode(document: object) -> bytes:
    def plain(model: BaseModel) -> object:
        return orjson.Fragment(model.model_dump_json(exclude_none=True))

    return orjson.dumps(document, default=plain)


def view_of(state: ClusterState, query: MomentQuery, colours: Colours) -> bytes:
    match query:
        case NodesQuery():
            view = node_map(state, query)
        case NodeQuery():
            view = node_detail(state, query)
        case PendingQuery():
            view = pending_jobs(state, query)
        case _:
            view = overview(state, colours)
    return encode({"offset": state.chain.offset, "time_ms": state.now_ms} | view)


class Answers:
    """The recent ones, and previews: the unfiltered views of moments spread over the log."""

    def __init__(self, colours: Colours) -> None:
        self._colours = colours
        self._recent: OrderedDict[_Key, bytes] = OrderedDict()
        self.previews: dict[int, dict[_Key, bytes]] = {}
        """By offset. It is replaced whole, since another thread adds to it."""

    def find(self, offset: int, query: MomentQuery) -> bytes | None:
        key = _key(offset, query)
        if key in self._recent:
            self._recent.move_to_end(key)
        return self._recent.get(key) or self.previews.get(offset, {}).get(key)

    def keep(self, offset: int, query: MomentQuery, answer: bytes) -> None:
        recent = self._recent
        recent[_key(offset, query)] = answer
        while len(recent) > MAX_RECENT or sum(map(len, recent.values())) > MAX_RECENT_BYTES:
            recent.popitem(last=False)

    def add_preview(self, state: ClusterState, stays: Callable[[int], bool]) -> None:
        offset, queries = state.chain.offset, (MomentQuery(), NodesQuery(), PendingQuery())
        views = {_key(offset, query): view_of(state, query, self._colours) for query in queries}
        kept = {at: old for at, old in self.previews.items() if stays(at)}
        self.previews = kept | {offset: views}


def _key(offset: int, query: MomentQuery) -> _Key:
    return offset, type(query), *(value for name, value in query if name not in ("at", "pool"))


def overview(state: ClusterState, colours: Colours) -> dict[str, object]:
    tree = queue_tree(state)
    nodes = [node.object for node in state.nodes.values() if node.object]
    allocated, request = totals(state)
    return {
        "pool": state.pool,
        "current": state.current,
        "nodes": len(nodes),
        "faulty_nodes": sum(fault_of(described) is not None for described in nodes),
        "pods": Counter(pod.stage for pod in state.pods.values()),
        "capacity": share(capacity(state, closed_nodes(state))),
        "schedulable": share(state.allocations.shareable),
        "allocated": share(allocated),
        "request": share(request),
        "queues": list(queue_rows(state, tree).values()),
        "colours": colours.of(tree),
        "reservations": reservation_statuses(state),
        "next_jobs": next_job_statuses(state),
    }


def closed_nodes(state: ClusterState) -> list[NodeState]:
    """Those of this pool that take no new pods, and so add nothing to what the queues divide."""
    nodes = state.nodes.values()
    return [n for n in nodes if n.object and not n.object.pool and closure_of(n.object)]


def capacity(state: ClusterState, closed: list[NodeState]) -> Resources:
    """What `allocated` is a part of. Pods run on in closed nodes, and outlast a card or a node."""
    left = (plus(node.capacity, node.foreign, -1).basic for node in closed)
    rows = zip(state.allocations.shareable.basic, *left, strict=True)
    installed = (sum(max(0, amount) for amount in row) for row in rows)
    return resources_of(map(max, installed, totals(state)[0].basic))


def totals(state: ClusterState) -> tuple[Resources, Resources]:
    """What all jobs have, and what they ask for."""
    demands = state.job_index.demand.values()
    allocated = reduce(plus, (each.allocated for each in demands), NOTHING)
    return allocated, reduce(plus, (each.request for each in demands), NOTHING)


class _PendingJob(NamedTuple):
    job: Job
    pods: list[PodState]
    since_ms: int
    reason: Reason | None
    message: str | None

    def texts(self) -> Iterator[str | None]:
        yield from (self.job.spec.title, self.job.spec.queue, self.reason, self.message)
        yield from (pod.key for pod in self.pods)


def pending_jobs(state: ClusterState, query: PendingQuery) -> dict[str, object]:
    """Those that have waited longest come first."""
    every = state.job_index.jobs.values()
    jobs = (job for job in every if job.unplaced_count or job.nominated_count)
    found = [each for each in filter(None, map(_pending_job, jobs)) if query.finds(each.texts())]
    reasons = Counter(each.reason for each in found if each.reason)
    found = [each for each in found if query.reason in (None, each.reason)]
    found.sort(key=lambda each: (each.since_ms, each.job.spec.id))
    page = found[query.skip : query.skip + query.limit]
    return {"total": len(found), "reasons": reasons, "jobs": list(map(_job_row, page))}


def _pending_job(job: Job) -> _PendingJob | None:
    real = (pod for pod in job.pods.values() if not pod.replaces)
    pods = sorted((pod for pod in real if pod.stage in ("pending", "waiting")), key=pod_order)
    if not pods:
        return None
    since_ms = min(pod.created_ms or job.seen_ms for pod in pods)
    report = next((pod.report.command for pod in pods if pod.report), None)
    reason, message = (report.reason, report.message) if report else (None, None)
    return _PendingJob(job, pods, since_ms, reason, message)


def _job_row(pending: _PendingJob) -> dict[str, object]:
    spec = pending.job.spec
    wanted = reduce(plus, (pod.charge for pod in pending.pods), NOTHING)
    wanted = wanted._replace(gpu=sum(pod.asked_gpu_milli for pod in pending.pods))
    return {
        "name": spec.title,
        "lone": spec.lone,
        "queue": spec.queue,
        "priority": spec.priority,
        "since_ms": pending.since_ms,
        "wanted": share(wanted),
        "reason": pending.reason,
        "message": pending.message,
        "forecast": pending.job.forecast,
        "pod_count": len(pending.pods),
        "pods": [pod.key for pod in pending.pods[:MAX_PODS_NAMED]],
    }
