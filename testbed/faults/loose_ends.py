"""What must come right by itself, once the faults have stopped."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from headrace.core.state import ClusterState
from testbed.faults.room import free_room, places_for
from testbed.faults.store import ENDED, Store, is_leaving, name_of, node_of, pool_of, uid_of
from testbed.manifests import Json


def loose_ends(store: Store, states: Collection[ClusterState]) -> Iterator[str]:
    """No queue may have a limit, and each gang needs all of its pods, which are alike."""
    live = [pod for pod in store.pods.values() if pod["status"]["phase"] not in ENDED]
    yield from (f"{name_of(pod)} is terminating" for pod in live if is_leaving(pod))
    for state in states:
        if not state.current:
            yield f"the view of the pool {state.pool} is stale"
        yield from (f"{command.type} has no outcome" for command in state.open_commands())
        yield from (f"room is held for the heir of {key}" for key in state.stand_ins)
    yield from _disagreements(live, states)
    yield from _idle_jobs(store, live)


def _disagreements(live: list[Json], states: Collection[ClusterState]) -> Iterator[str]:
    """A leaked reservation or hold is a node that only the scheduler knows of."""
    actual = {(name_of(pod), uid_of(pod), node_of(pod)) for pod in live}
    known = (pod for state in states for pod in state.pods.values() if not pod.finished)
    believed = {(pod.name, pod.uid, pod.node) for pod in known}
    for place in sorted(actual ^ believed, key=str):
        yield f"only {'the API server' if place in actual else 'the scheduler'} has {place}"


def _idle_jobs(store: Store, live: list[Json]) -> Iterator[str]:
    jobs = defaultdict(list)
    for pod in live:
        jobs[pod["metadata"].get("annotations", {}).get("pod-group-name", name_of(pod))].append(pod)
    rooms = [(node, free_room(node, live)) for node in store.nodes.values() if _is_open(node)]
    for job, pods in jobs.items():
        waiting = [pod for pod in pods if not node_of(pod)]
        if len(waiting) == len(pods):
            pool = pool_of(store.objects["podgroups"].get(job, pods[0]))
            places = (places_for(pods[0], *room) for room in rooms if pool_of(room[0]) == pool)
            if sum(places) >= len(pods):
                yield f"{job} fits, and is not bound"
        elif waiting:
            yield f"the gang {job} is partly bound"


def _is_open(node: Json) -> bool:
    (ready,) = node["status"]["conditions"]
    return ready["status"] == "True" and not node["spec"].get("unschedulable")
