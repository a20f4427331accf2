import pytest

from headrace.errors import HeadraceError
from headrace.simulation import runs
from headrace.simulation.runs import timed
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
