import pytest

from headrace.history.audit.invariants import LOOP_WINDOW_MS
from headrace_schemas import Bind, Evict
from tests.core.fold.stories import cluster, node, pod, tick
from tests.history.audit.planting import plant, violations


def start(sim, name):
    uid = sim.state.pods[f"ns/{name}"].uid
    plant(sim, Bind(pod=f"ns/{name}", uid=uid, node="n", cards=(0,)))


def oust(sim, victim, winner):
    """The victim's controller replaces it."""
    step = Evict(pod=f"ns/{victim}", uid=sim.state.pods[f"ns/{victim}"].uid)
    offset = plant(sim, step, action="reclaim", job=f"ns/{winner}")
    sim.create([pod(victim, uid=f"after-{offset}")])
    return offset


@pytest.mark.parametrize("pause_ms", [1000, LOOP_WINDOW_MS])
def test_two_jobs_evict_each_other_in_turn(pause_ms):
    sim = cluster(node("n"), pod("a"), pod("b"))
    offsets = []
    for victim, winner in ["ab", "ba"] * 5:
        start(sim, victim)
        offsets.append(oust(sim, victim, winner))
        tick(sim, pause_ms)

    loops = [(offsets[-1], "EvictionLoop", "ns/a")]
    assert violations(sim) == (loops if pause_ms < LOOP_WINDOW_MS else [])


@pytest.mark.parametrize("same_pod", [True, False])
def test_a_job_is_evicted_again_and_again_for_a_pod_that_never_takes_the_room(same_pod):
    sim = cluster(node("n"), pod("a"))
    offsets = []
    for attempt in range(7):
        sim.create([pod("b", uid="b" if same_pod else f"b{attempt}")])
        start(sim, "a")
        offsets.append(oust(sim, "a", "b"))

    assert violations(sim) == ([(offsets[4], "EvictionLoop", "ns/a")] if same_pod else [])
