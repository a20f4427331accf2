"""The state's indexes as plain values, to compare with an earlier self or with rebuilt ones."""

from copy import copy, deepcopy
from dataclasses import fields
from operator import attrgetter

from headrace.core.jobs.job import Job
from headrace.core.jobs.roster import Roster
from headrace.core.ledger import Ledger
from headrace.core.pods import PodState

_ALL_FIELDS = attrgetter(*(each.name for each in fields(PodState)))


def bodies(state):
    return [*state.pods.values(), *state.stand_ins.values()]


def snapshot(state):
    pods = {pod.key: _ALL_FIELDS(pod) for pod in bodies(state)}
    return pods, _ledger(state.ledger), _roster(state.roster), state.digest.hex(), state.revision


def reverse_indexes(state):
    """Those whose order comes of earlier trials, or of a restore, and so must mean nothing."""
    ledger, roster = state.ledger, state.roster
    for index in (
        state.untold,
        ledger.nodes,
        ledger.imposed,
        roster.lines,
        roster.fronts.by_queue,
        roster.holding,
        roster.stale,
        roster.backfilling,
        *roster.preemptible.values(),
        *ledger.claim_users.values(),
        *(host.pods for host in ledger.rows),
        *(pods.placed for job in roster.jobs.values() for pods in job.all_sets()),
    ):
        for key in list(reversed(index)):
            index[key] = index.pop(key)


def assert_indexes_match_rebuilt_ones(state):
    ledger, roster = Ledger(), Roster()
    for name, host in state.ledger.nodes.items():
        if host.node:
            ledger.describe(name, host.node)
    for pod in bodies(state):
        assert (pod.job is not None) == pod.ours, f"{pod.key} is in the wrong hands"
        if pod.node:
            twin = copy(pod)
            twin.node = None
            ledger.book(twin, ledger.host(pod.node), pod.grant, pod.volumes, pod.held)
        else:
            assert pod.amounts == ledger.prices.estimate(pod.shape), f"{pod.key} has a stale price"
        if pod.job:
            assert state.roster.jobs[pod.job.spec.id] is pod.job
            job = roster.jobs.setdefault(
                pod.job.spec.id, Job(pod.job.spec, 0, deepcopy(pod.job.progress))
            )
            job.backfill_for = pod.job.backfill_for
            job.add(pod)
    for job in roster.jobs.values():
        roster.update(job, 0, 0)

    assert _ledger(state.ledger) == _ledger(ledger)
    assert _roster(state.roster) == _roster(roster)
    assert state.outstanding == {p.key: p for p in state.pods.values() if p.command or p.eviction}
    assert all(each.held for each in state.stand_ins.values())


def _ledger(ledger):
    hosts = {
        name: (set(host.pods), host.foreign, *map(_usage, (host.staying, host.leaving, host.held)))
        for name, host in ledger.nodes.items()
    }
    users = {claim: set(pods) for claim, pods in ledger.claim_users.items()}
    kept = dict(ledger.kept_volumes)
    return hosts, users, kept, dict(ledger.imposed), ledger.leaving, ledger.shareable


def _usage(usage):
    return (
        dict(usage.resources),
        dict(usage.card_milli),
        usage.gpu_milli,
        dict(usage.loads),
        dict(usage.slices),
    )


def _roster(roster):
    return (
        {key: _job(job) for key, job in roster.jobs.items()},
        {key: [job.spec.id for job in line] for key, line in roster.lines.items()},
        {queue: list(map(_front, fronts)) for queue, fronts in roster.fronts.by_queue.items()},
        dict(roster.fronts.shapes),
        {queue: copy(demand) for queue, demand in roster.demand.items()},
        {queue: set(jobs) for queue, jobs in roster.preemptible.items()},
        [set(index) for index in (roster.holding, roster.stale, roster.backfilling)],
    )


def _front(front):
    return front.earliest, front.shape, [job.spec.id for job in front.line]


def _job(job):
    sets = [
        (each.minimum, list(each.pending), dict(each.placed), counts)
        for each in job.all_sets()
        for counts in [(each.held, each.gated, each.leaving, each.succeeded)]
        if each is not job.strays or each.pending or each.placed or any(counts)
    ]
    return set(job.pods), job.allocated, job.request, sets
