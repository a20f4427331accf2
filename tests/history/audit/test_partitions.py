import pytest

from headrace_schemas import (
    EventBatch,
    MigProfile,
    Partition,
    PartitionFailed,
    Partitioning,
)
from tests.core.devices import gear
from tests.core.fold.stories import append, cluster, pod, tick
from tests.history.audit.planting import (
    HOUR_MS,
    bind,
    decision,
    notices,
    plant,
    the_violation,
    violations,
)

ONE, MEDIA, THREE, FOUR = (
    gear.MIG + each for each in ("1g.5gb", "1g.5gb.me", "3g.20gb", "4g.20gb")
)
MPS = gear.MPS + "4gb"


def mig_node(profile="1g.5gb", count=7, used=0, settled=True):
    return gear.mig_node("n", {profile: (count, used)}, settled=settled)


def sliced(name, profile="1g.5gb", **fields):
    return pod(name, needs=gear.slices(profile), **fields)


def cut(*cards):
    return Partition(node="n", uid="n", cards=cards)


@pytest.mark.parametrize(
    ("cards", "why"),
    [
        ([{ONE: 4, THREE: 1}], None),
        ([{FOUR: 1, THREE: 1}], None),
        ([{ONE: 5, THREE: 1}], "overlap"),
        # Eight positions would hold them, but no 1g instance starts at the last.
        ([{ONE: 4, FOUR: 1}], "overlap"),
        ([{ONE: 8}], "7 nvidia.com/mig-1g.5gb at most"),
        ([{MEDIA: 2}], "1 nvidia.com/mig-1g.5gb.me at most"),
        ([{MPS: 1}], "no profile"),
        ([{ONE: -1}], "negative"),
        ([{ONE: 7}, {ONE: 7}], "It partitions 2 cards"),
    ],
)
def test_a_mig_geometry_must_be_one_that_the_card_can_have(cards, why):
    sim = cluster(mig_node())

    offset = plant(sim, cut(*cards), action="partition")

    assert violations(sim) == ([(offset, "IllegalPartition", "n")] if why else [])
    assert why is None or why in the_violation(sim).message


def test_only_one_instance_has_the_media_engines():
    profiles = [
        MigProfile(resource=name, size=1, starts=(0, 1), max_count=1, media=True) for name in "ab"
    ]
    sim = cluster(mig_node().model_copy(update={"partitioning": Partitioning(profiles=profiles)}))
    plant(sim, cut({"a": 1, "b": 1}), action="partition")

    assert "media engines" in the_violation(sim).message


@pytest.mark.parametrize("legal", [True, False])
def test_mps_slices_must_leave_the_server_its_memory(legal):
    mib = 4 * 4096 + gear.MPS_SERVER_MIB - (not legal)
    sim = cluster(gear.mps_node("n", {}, mib=mib), sliced("a", "4gb"))

    offset = plant(sim, cut({MPS: 4}), action="partition")

    assert violations(sim) == ([] if legal else [(offset, "IllegalPartition", "n")])


@pytest.mark.parametrize("reported", [True, False])
def test_a_partition_drops_a_slice_that_is_reported_in_use_or_has_just_been_bound(reported):
    sim = cluster(mig_node(used=int(reported)), sliced("a", node="n"))

    offset = plant(sim, cut({THREE: 2}), action="partition")

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "UsedSliceDropped", "n")
    assert found.figures == {"card": 0 if reported else None, "resource": ONE, "used": 1, "kept": 0}


def test_a_slice_that_another_scheduler_takes_meanwhile_is_shown_apart():
    sim = cluster(mig_node())
    late = decision(sim, cut({THREE: 2}), action="partition")
    sim.create([sliced("a", node="n", scheduler_name="other")])
    append(sim, late)

    assert notices(sim) == [(sim.state.chain.offset, "UsedSliceDropped", "n")]


@pytest.mark.usefixtures("any_fold")
@pytest.mark.parametrize("ours", [True, False])
def test_a_slice_is_bound_while_its_node_is_being_cut(ours):
    sim = cluster(mig_node(settled=ours), sliced("a"))
    started = plant(sim, cut({ONE: 4, THREE: 1}), action="partition") if ours else None

    offset = plant(sim, bind("a"))

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "SliceDuringPartition", "n")
    assert found.figures == {"pod": "ns/a", "partition_offset": started}


def test_a_slice_may_be_bound_before_a_partition_in_one_decision_but_not_after_it():
    steps = bind("a"), cut({ONE: 4, THREE: 1}), bind("b")
    sim = cluster(mig_node(), sliced("a"), sliced("b"))

    offset = plant(sim, *steps, action="partition")

    found = the_violation(sim)
    assert found.figures == {"pod": "ns/b", "partition_offset": offset}


@pytest.mark.parametrize("ending", [None, "shown", "failed"])
def test_a_partition_needs_an_outcome_unless_the_node_shows_it(ending):
    sim = cluster(mig_node())
    (command,) = append(sim, decision(sim, cut({THREE: 2}), action="partition")).commands
    offset = sim.state.chain.offset
    if ending == "shown":
        sim.create([mig_node("3g.20gb", 2)])
    elif ending == "failed":
        outcome = PartitionFailed(command=command.id, node="n", cause="stuck")
        append(sim, EventBatch(time_ms=sim.now_ms, events=(outcome,)))
    tick(sim, HOUR_MS)

    assert violations(sim) == ([] if ending else [(offset, "NoOutcome", "n")])
