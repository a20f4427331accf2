from dataclasses import replace

import pytest

from headrace.errors import HeadraceError
from headrace.simulation import runs
from headrace.simulation.cluster import Simulation
from headrace.simulation.runs import timed
from headrace_schemas import Policy
from tests.core.fold.stories import node
from tests.simulation.traced import on_four_cards, traced


def test_fill_goes_by_file_order_frees_nothing_and_drops_misfits():
    placed, figures = on_four_cards(
        runs.fill, traced("z", 3, 50, 51), traced("misfit", 2, 0), traced("a", 1, 99)
    )

    assert placed == ["z", "a"]
    assert figures["allocation_at_demand"] == {75: 75.0, 125: 75.0, 150: 100.0}
    assert (figures["unplaced"], figures["demand_percent"]) == (1, 150.0)


def test_timed_pod_waits_for_room_unless_it_leaves_first():
    placed, figures = on_four_cards(
        timed, traced("patient", 3, 20), traced("hasty", 3, 10, 99), traced("first", 2, 0, 100)
    )

    assert placed == ["first", "patient"]
    assert (figures["wait_p50_s"], figures["wait_p95_s"]) == (0, 80)
    assert figures["peak_allocated_gpus"] == 3


def test_room_freed_in_one_second_serves_that_seconds_arrivals():
    placed, figures = on_four_cards(
        timed, traced("a", 4, 0, 10), traced("fleeting", 4, 10, 10), traced("z", 4, 10)
    )

    assert (placed, figures["wait_p95_s"]) == (["a", "fleeting", "z"], 0)


def test_timed_run_needs_times():
    with pytest.raises(HeadraceError, match="pod a has no creation_time"):
        on_four_cards(timed, traced("a", 1))


@pytest.mark.parametrize("mode", [runs.fill, timed])
def test_trace_without_pods(mode):
    placed, figures = on_four_cards(mode)

    assert (placed, figures["pods"], figures["gpus"]) == ([], 0, 4)


def preempting(*pods):
    classed = [replace(pod, qos=qos) for pod, qos in pods]
    return timed(Simulation(Policy()), [node("n1", gpus=4)], classed, lambda done, total: None)


def test_allocation_is_weighted_by_time_and_pods_that_never_start_count_as_pending():
    _, figures = on_four_cards(
        timed, traced("a", 4, 0, 250), traced("hasty", 1, 100, 160), traced("b", 1, 900, 1000)
    )

    over_time = figures["allocation_over_time"]
    assert (over_time[240], over_time[250], over_time[990], len(over_time)) == (100, 0, 25, 100)
    assert figures["mean_allocation_percent"] == 27.5
    assert (figures["wait_max_s"], figures["mean_pending_s"]) == (0, 20)


def test_an_evicted_pod_waits_again_and_is_counted_once():
    run = preempting((traced("humble", 4, 0, 100), "be"), (traced("urgent", 2, 10, 40), "LS"))

    assert [bind.pod for bind in run.binds] == ["trace/humble", "trace/urgent", "trace/humble"]
    assert run.waits_s == [0, 0, 30]
    assert run.timeline == [(0, 100, 0, 0), (10, 50, 1, 1), (40, 100, 0, 1), (100, 0, 0, 1)]
    assert (run.figures["placed"], run.figures["evictions"]) == (2, 1)


@pytest.mark.parametrize(("first", "second"), [("LS", "Guaranteed"), ("BE", "BE"), ("LS", "BE")])
def test_only_a_higher_class_evicts(first, second):
    run = preempting((traced("a", 4, 0, 100), first), (traced("b", 2, 10, 40), second))

    assert (run.figures["evictions"], run.figures["unplaced"]) == (0, 1)


@pytest.mark.parametrize(("qos", "cause"), [("", "no qos"), ("gold", "the unknown qos .gold")])
def test_preemption_needs_every_pods_class(qos, cause):
    with pytest.raises(HeadraceError, match=f"pod a has {cause}"):
        preempting((traced("a", 1, 0), qos))
