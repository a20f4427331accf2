"""Reservations and NextJobs in a random world, and what must hold of them."""

import headrace_schemas as schemas
from tests.core.worlds.objects import GROUPS, NAMESPACE


def random_reservation(world):
    make, name = world.make, world.make.pick("r1", "r2")
    start_ms = world.sim.now_ms + make.pick(0, 20_000, 60_000, 60_000, 40_000_000)
    nodes = {"nodes": tuple(sorted({make.pick(*make.gpus), make.pick(*make.gpus)}))}
    return schemas.Reservation(
        name=name,
        uid=f"{name}-{make.pick(1, 1, 1, 2)}",
        start_ms=start_ms,
        end_ms=start_ms + make.pick(50_000, 200_000),
        queues=make.pick((), (make.pick(*make.parents or ["default"]),)),
        **make.pick(nodes, nodes, {"selector": (), "count": make.pick(1, 2)}, {"selector": ()}),
    )


def random_next_job(world):
    waiting = {pod.job.spec.title for pod in world.state.pods.values() if pod.stage == "pending"}
    names = sorted(waiting) or [each.key for each in world.all_of(GROUPS)] or [f"{NAMESPACE}/j0"]
    name = world.make.pick("first", "first", "second")
    return schemas.NextJob(name=name, job=world.make.pick(*names), **world.make.identity())


def in_force_against(world, pod, node, until_ms):
    """Those that keep the pod's queue off the node at some time from now until then."""
    queues, name = set(), pod.job.spec.queue
    while name is not None and name not in queues:
        queues.add(name)
        name = getattr(world.objects.get(("Queue", name)), "parent", None)

    def has_node(each):
        if each.count:
            return node in world.state.chosen_nodes.get(each.uid, ())
        return each.selector is not None or node in each.nodes

    return [
        each
        for each in sorted(world.all_of("Reservation"), key=lambda each: (each.start_ms, each.name))
        if each.start_ms < until_ms and world.state.now_ms < each.end_ms
        if has_node(each) and queues.isdisjoint(each.queues)
    ]


def assert_respects_reservations(world, step):
    """After the fold of a bind, a nomination or a move."""
    pod, now_ms = world.state.pods[step.pod], world.state.now_ms
    node = step.move_to.node if step.step == "evict" else step.node
    met = in_force_against(world, pod, node, now_ms + (pod.limit_ms or 2**62))
    if met := [each for each in met if not _replaces_a_pod_in_its_way(world, pod, each)]:
        assert now_ms < met[0].start_ms, f"{pod.key} is put on a reserved node"
        assert step.step != "evict", f"{pod.key} is moved to where it cannot stay"
        assert pod.job.spec.preemptible, f"{pod.key} could not be evicted at the start"
        assert step.step == "hold" or met[0].name in step.yields_to, f"{pod.key} is not told"


def _replaces_a_pod_in_its_way(world, pod, reservation):
    return world.state.now_ms < reservation.start_ms and any(
        reservation in in_force_against(world, other, other.node, 2**62)
        for other in pod.job.placed()
        if other is not pod and other.stage == "bound"
        if reservation.name not in (other.yields_to or ())
    )


def assert_was_told(world, step):
    victim, reservation = world.state.pods[step.pod], world.objects["Reservation", step.reservation]
    assert step.reservation in victim.yields_to, f"{step.pod} was never told"
    assert reservation.start_ms <= world.state.now_ms < reservation.end_ms


def assert_those_that_yield_have_gone(world):
    """Once nothing is left to decide."""
    state = world.state
    if not state.policy.evictions or state.catalog.budgets:
        return
    for pod in state.pods.values():
        if pod.yields_to and pod.job and pod.stage == "bound" and not pod.eviction_backoff:
            met = in_force_against(world, pod, pod.node, state.now_ms + 1)
            is_binding = any(each.command for each in pod.job.pods.values())
            assert is_binding or not any(each.name in pod.yields_to for each in met), (
                f"{pod.key} stays after the start"
            )
