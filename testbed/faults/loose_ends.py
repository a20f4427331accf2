"""What must come right by itself, once the faults have stopped."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from headrace.core.state import ClusterState
from testbed.faults.claims import abandoned_claims
from testbed.faults.room import closure, free_room, gpus_of, places_for
from testbed.faults.store import (
    ENDED,
    Store,
    group_of,
    is_leaving,
    is_ours,
    job_of,
    name_of,
    node_of,
    pool_of,
    priority_of,
    queue_of,
    quota_of,
    uid_of,
)
from testbed.manifests import Json


def loose_ends(store: Store, states: Collection[ClusterState]) -> Iterator[str]:
    """No queue may have a limit, and each gang needs all of its pods, which are alike."""
    live = [pod for pod in store.pods.values() if pod["status"]["phase"] not in ENDED]
    yield from (f"{name_of(pod)} is terminating" for pod in live if is_leaving(pod))
    for state in states:
        if not state.current:
            yield f"the view of the pool {state.pool} is stale"
        yield from (f"{command.type} has no outcome" for command in state.open_commands())
        yield from (f"the replacement of {key} is still nominated" for key in state.replacements)
    yield from _disagreements(live, states)
    yield from abandoned_claims(store)
    kept_out = {
        pod.name
        for state in states
        for pod in state.pods.values()
        if pod.report and pod.report.verdict.reason == "HeldForAnother"
    }
    yield from _idle_jobs(store, live, kept_out)


def _disagreements(live: list[Json], states: Collection[ClusterState]) -> Iterator[str]:
    """A leaked reservation or hold is a node that only the scheduler knows of."""
    actual = {(name_of(pod), uid_of(pod), node_of(pod)) for pod in live}
    known = (pod for state in states for pod in state.pods.values() if not pod.finished)
    believed = {(pod.name, pod.uid, pod.node) for pod in known}
    for place in sorted(actual ^ believed, key=str):
        yield f"only {'the API server' if place in actual else 'the scheduler'} has {place}"


def _idle_jobs(store: Store, live: list[Json], kept_out: Collection[str]) -> Iterator[str]:
    """`kept_out` have been told that the room which they would fit is for a starving job."""
    jobs, placed = defaultdict(list), list(filter(node_of, live))
    for pod in filter(is_ours, live):
        jobs[job_of(pod)].append(pod)
    waiting = {job: [pod for pod in pods if not node_of(pod)] for job, pods in jobs.items()}
    broken = {
        job
        for job, group in store.objects["podgroups"].items()
        if sum(job_of(each) == job for each in placed) < group["spec"]["minMember"]
        # That pod has done its part all the same, and the scheduler may have seen so.
        and job not in store.lost_successes
    }
    waiting = {job: pods for job, pods in waiting.items() if pods and _has_a_queue(store, pods[0])}
    has_shares = any(0 < gpus_of(each) < 1 for each in live)
    large = [pods[0] for pods in waiting.values() if _may_starve(store, pods, has_shares)]
    for job, pods in waiting.items():
        room_may_be_kept = any(
            rival is not pods[0]
            and priority_of(rival) >= priority_of(pods[0])
            and _pool(store, rival) == _pool(store, pods[0])
            for rival in large
        )
        if _fits(store, pods, placed):
            if not (room_may_be_kept and name_of(pods[0]) in kept_out):
                yield f"{job} fits, and is not bound"
        elif len(jobs[job]) == 1 and not room_may_be_kept:
            for victims, staying in _without_victims(store, pods[0], placed, broken):
                if _fits(store, pods, staying):
                    yield f"{job} could evict {victims}, and is not bound"


def _may_starve(store: Store, pods: list[Json], has_shares: bool) -> bool:
    """Whether nodes may be kept for the job that these pods are waiting in."""
    gpus = gpus_of(pods[0])
    return (len(pods) > 1 or gpus > 1 or (gpus == 1 and has_shares)) and _fits(store, pods, [])


def _has_a_queue(store: Store, pod: Json) -> bool:
    return bool(_queue(store, pod)) or not store.objects["queues"]


def _fits(store: Store, pods: list[Json], others: list[Json]) -> bool:
    pool = _pool(store, pods[0])
    nodes = (each for each in store.nodes.values() if pool_of(each) == pool and not closure(each))
    places = (max(0, places_for(pods[0], each, free_room(each, others))) for each in nodes)
    return sum(places) >= len(pods)


def _without_victims(
    store: Store, pod: Json, placed: list[Json], broken: Collection[str]
) -> Iterator[tuple[str, list[Json]]]:
    """For each rule that needs no fair share to judge by, the pods that it would leave."""
    queue, pool = _queue(store, pod), _pool(store, pod)
    ours = [each for each in placed if is_ours(each) and _pool(store, each) == pool]
    fellows = [each for each in ours if _queue(store, each) is queue]
    rules = {
        "lower priorities": [each for each in fellows if priority_of(each) < priority_of(pod)],
        "a broken gang": [each for each in ours if job_of(each) in broken],
        "a placeholder": [each for each in placed if priority_of(each) < 0],
    }
    if queue and sum(map(gpus_of, [*fellows, pod])) <= quota_of(queue):
        rules["the pods of a deleted queue"] = [each for each in ours if not _queue(store, each)]
    for name, victims in rules.items():
        if victims:
            yield name, [each for each in placed if each not in victims]


def _queue(store: Store, pod: Json) -> Json | None:
    group = _group(store, pod)
    return store.objects["queues"].get(group["spec"].get("queue") if group else queue_of(pod))


def _pool(store: Store, pod: Json) -> str:
    return pool_of(_group(store, pod) or pod)


def _group(store: Store, pod: Json) -> Json | None:
    return store.objects["podgroups"].get(group_of(pod))
