"""The state's indexes as plain values, to compare with an earlier self or with rebuilt ones."""

from copy import copy, deepcopy
from dataclasses import fields
from operator import attrgetter

from headrace.core.ledger.allocations import DRA_KINDS, Allocations
from headrace.core.ledger.pods import PodState
from headrace.core.projections.job_index import JobIndex
from headrace.core.projections.jobs import Job

_ALL_FIELDS = attrgetter(*(each.name for each in fields(PodState)))


def _all_pods(state):
    return [*state.pods.values(), *state.replacements.values()]


def indexes_of(state):
    pods = {pod.key: _ALL_FIELDS(pod) for pod in _all_pods(state)}
    return (
        pods,
        _allocations(state.allocations),
        _job_index(state.job_index),
        state.digest.hex(),
        state.revision,
    )


def reverse_indexes(state):
    """Those whose order comes of earlier trials, or of a restore, and so must mean nothing."""
    allocations, job_index = state.allocations, state.job_index
    for index in (
        state.unreported,
        allocations.nodes,
        allocations.imposed,
        job_index.job_classes,
        job_index.class_heads.by_queue,
        job_index.nominated,
        job_index.stale,
        job_index.limited,
        *job_index.preemptible.values(),
        *allocations.claim_users.values(),
        allocations.claims.by_key,
        allocations.inventory.pools,
        *(pods for c in allocations.claims.by_key.values() for pods in (c.users, c.holders)),
        *(node.pods for node in allocations.rows),
        *(pods.placed for job in job_index.jobs.values() for pods in job.all_sets()),
    ):
        for key in list(reversed(index)):
            index[key] = index.pop(key)


def assert_indexes_match_rebuilt_ones(state):
    allocations, job_index = Allocations(), JobIndex(state.run_times)
    job_index.hour_ms = state.job_index.hour_ms
    for kind in sorted(DRA_KINDS):
        for item in state.catalog.collections.get(kind, {}).values():
            allocations.change_dra(None, item)
    for key in state.allocations.claims.lagging:
        allocations.set_lag(key, state.allocations.claims.by_key[key].lag)
    for name, node in state.nodes.items():
        if node.object:
            allocations.describe(name, node.object)
    for pod in _all_pods(state):
        assert (pod.job is not None) == pod.ours, f"{pod.key} has a job, or lacks one"
        if pod.node:
            twin = copy(pod)
            twin.node = None
            allocations.book(
                twin, allocations.node(pod.node), pod.allocation, pod.volumes, pod.nominated
            )
        else:
            assert pod.charge == allocations.charges.estimate(pod.shape), (
                f"{pod.key} has a stale charge"
            )
        if pod.job:
            assert state.job_index.jobs[pod.job.spec.id] is pod.job
            job = job_index.jobs.setdefault(
                pod.job.spec.id, Job(pod.job.spec, 0, deepcopy(pod.job.progress))
            )
            job.add(pod)
    for job in job_index.jobs.values():
        job_index.update(job, 0, 0)

    assert _allocations(state.allocations) == _allocations(allocations)
    assert _job_index(state.job_index) == _job_index(job_index)
    assert state.outstanding == {p.key: p for p in state.pods.values() if p.command or p.eviction}
    assert all(each.nominated for each in state.replacements.values())


def _allocations(allocations):
    nodes = {
        name: (
            set(node.pods),
            node.foreign,
            *map(dict, (node.staying, node.leaving, node.nominated)),
        )
        for name, node in allocations.nodes.items()
    }
    users = {claim: set(pods) for claim, pods in allocations.claim_users.items()}
    deadlines = [entry[:2] for entry in allocations.deadlines]
    totals = dict(allocations.imposed), allocations.leaving, allocations.shareable
    pools = {
        name: (set(pool.nodes), *map(dict, (pool.staying, pool.leaving, pool.nominated)))
        for name, pool in allocations.inventory.pools.items()
    }
    return nodes, users, deadlines, totals, pools, allocations.claims.leaving


def _job_index(job_index):
    return (
        {key: _job(job) for key, job in job_index.jobs.items()},
        {key: [job.spec.id for job in jobs] for key, jobs in job_index.job_classes.items()},
        {
            queue: list(map(_class_head, heads))
            for queue, heads in job_index.class_heads.by_queue.items()
        },
        dict(job_index.class_heads.shapes),
        {queue: copy(demand) for queue, demand in job_index.demand.items()},
        {queue: set(jobs) for queue, jobs in job_index.preemptible.items()},
        [set(index) for index in (job_index.nominated, job_index.stale, job_index.limited)],
        set(job_index.shrinking),
    )


def _class_head(head):
    return head.earliest, head.shape, [job.spec.id for job in head.job_class]


def _job(job):
    sets = [
        (each.minimum, list(each.pending), dict(each.placed), counts)
        for each in job.all_sets()
        for counts in [(each.nominated, each.gated, each.leaving, each.succeeded)]
        if each is not job.strays or each.pending or each.placed or any(counts)
    ]
    return set(job.pods), job.allocated, job.request, sets
