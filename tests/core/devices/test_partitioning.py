"""From a pod that lacks a slice to its bind, and what happens when the node does not follow."""

import pytest

from headrace.core.ledger.repartitions import FIRST_RETRY_MS, PARTITION_LIFETIME_MS
from headrace.core.table_rows import node_rows
from headrace_schemas import BindPod, EventBatch, PartitionFailed, PartitionNode, PartitionSucceeded
from tests.core.devices.gear import mig_node, mps_node, plain_node, profiles_of, slices
from tests.core.fold import stories
from tests.core.fold.stories import cluster, places, pod, tick, told, tracked

WHOLE = {"7g.40gb": 1}


def wanting(profile, *names, count=1, **fields):
    return [pod(name, needs=slices(profile, count), **fields) for name in names]


def partitions(sim):
    sim.reserve()
    return [each for each in sim.state.open_commands() if isinstance(each, PartitionNode)]


def geometry(command):
    return [profiles_of(card) for card in command.cards]


def report(sim, command, cause=None):
    which = {"command": command.id, "node": command.node}
    outcome = PartitionFailed(**which, cause=cause) if cause else PartitionSucceeded(**which)
    stories.append(sim, EventBatch(time_ms=sim.now_ms, events=(outcome,)))


def test_the_decision_that_holds_the_room_also_cuts_the_card():
    sim = cluster(mig_node("n1", WHOLE), *wanting("3g.20gb", "a", "b"))

    folded = stories.cycle(sim)

    steps = [step.step for group in folded.record.groups for step in group.steps]
    assert steps == ["hold", "hold", "partition"]
    assert geometry(folded.commands[0]) == [{"3g.20gb": 2}]
    assert "until its GPUs have been partitioned" in told(sim, "a").message


def test_pods_bind_only_once_the_informer_shows_the_geometry():
    sim = cluster(mig_node("n1", {"3g.20gb": 2}), *wanting("2g.10gb", "a"))
    (command,) = partitions(sim)
    sim.create(wanting("3g.20gb", "late"))

    report(sim, command)
    assert sim.reserve() == sim.state.open_commands() == []
    sim.create([mig_node("n1", *geometry(command), settled=False)])
    assert sim.reserve() == []
    sim.create([mig_node("n1", *geometry(command))])
    assert sorted((each.pod, each.dialect) for each in sim.reserve()) == [
        ("ns/a", "nos-mig"),
        ("ns/late", "nos-mig"),
    ]


def test_slices_that_the_kubelet_lacks_are_not_bound():
    node = mig_node("n1", {"3g.20gb": 2})
    lacking = node.model_copy(
        update={"allocatable": node.allocatable | {"nvidia.com/mig-3g.20gb": 1}}
    )
    sim = cluster(lacking, *wanting("3g.20gb", "a", "b"))

    assert [each.pod for each in sim.reserve()] == ["ns/a"]
    assert "cannot be partitioned anew for now" in told(sim, "b").message
    assert "kubelet lacks" in node_rows(sim.state)["n1"].gpu_problem


def test_a_free_slice_anywhere_is_taken_before_any_card_is_cut():
    sim = cluster(mig_node("a", WHOLE), mig_node("b", {"3g.20gb": 2}), *wanting("3g.20gb", "p"))

    assert [(type(each), each.node) for each in stories.cycle(sim).commands] == [(BindPod, "b")]


def test_as_few_cards_as_possible_change():
    sim = cluster(mig_node("n1", *[WHOLE] * 8), *wanting("1g.5gb", *"abcdefghi"))

    (command,) = partitions(sim)

    assert sum(card != WHOLE for card in geometry(command)) == 2


def test_a_card_in_use_is_cut_before_a_whole_one():
    sim = cluster(mig_node("n1", WHOLE, {"3g.20gb": (2, 1)}), *wanting("1g.5gb", "a"))

    assert geometry(*partitions(sim)) == [WHOLE, {"3g.20gb": 1, "1g.5gb": 3}]


def test_a_cut_that_depends_on_where_a_used_instance_sits_is_the_last_resort():
    # A 4g instance starts at position 0, where the used 1g may be.
    unsure = {"1g.5gb": (7, 1)}
    either, only = (cluster(mig_node("n1", *cards)) for cards in ([unsure, WHOLE], [unsure]))
    for sim in (either, only):
        sim.create(wanting("4g.20gb", "a"))

    assert geometry(*partitions(either))[0] == {"1g.5gb": 7}
    assert geometry(*partitions(only)) == [{"4g.20gb": 1, "1g.5gb": 3}]


def test_a_bound_pod_that_the_agent_has_not_reported_may_be_on_either_card():
    halves = {"3g.20gb": 2}
    sim = cluster(mig_node("n1", halves, halves), *wanting("3g.20gb", "a", node="n1"))
    sim.create(wanting("7g.40gb", "b"))
    assert partitions(sim) == []
    assert "no MIG geometry adds nvidia.com/mig-7g.40gb" in told(sim, "b").message

    sim.create([mig_node("n1", halves, {"3g.20gb": (2, 1)})])

    assert geometry(*partitions(sim)) == [WHOLE, halves]


def test_a_failed_node_rests_alone_and_its_pod_goes_elsewhere():
    sim = cluster(mig_node("a", WHOLE), mig_node("b", WHOLE), *wanting("1g.5gb", "p"))
    (first,) = partitions(sim)

    report(sim, first, "the agent did not answer")

    assert ([each.node for each in (first, *partitions(sim))], tracked(sim, "p").node) == (
        ["a", "b"],
        "b",
    )
    assert node_rows(sim.state)["a"].gpu_problem == "partitioning failed: the agent did not answer"


def test_a_failed_node_is_tried_again_after_a_pause_that_doubles():
    sim = cluster(mps_node("n1", {}), *wanting("4gb", "p"))
    for rest_ms in (FIRST_RETRY_MS, 2 * FIRST_RETRY_MS):
        report(sim, *partitions(sim), "no")
        tick(sim, rest_ms - 1)
        assert partitions(sim) == []
        tick(sim, 1)

    assert geometry(*partitions(sim)) == [{"4gb": 1}]


def test_a_success_that_the_node_never_shows_lapses_but_an_open_command_does_not():
    sim = cluster(mig_node("n1", WHOLE), *wanting("1g.5gb", "p"))
    (first,) = partitions(sim)
    tick(sim, PARTITION_LIFETIME_MS + 1)
    assert partitions(sim) == [first]

    report(sim, first)
    tick(sim, 1)

    assert [each.id.seq > first.id.seq for each in partitions(sim)] == [True]


def test_a_partition_is_refused_if_its_node_changed_after_the_basis():
    sim = cluster(mig_node("n1", {"3g.20gb": 2}), *wanting("7g.40gb", "p"))
    decision = stories.decide(sim.state)
    sim.create([mig_node("n1", {"3g.20gb": (2, 1)})])

    assert stories.append(sim, decision).refused_groups == (0, 1)


@pytest.mark.parametrize("pod_first", [False, True])
def test_a_slice_in_use_counts_once_whether_or_not_its_pod_is_known(pod_first):
    node, user = mps_node("n1", {"10gb": (2, 1)}), *wanting("10gb", "user", node="n1")
    alone, both = cluster(node), cluster(*((user, node) if pod_first else (node, user)))
    for sim in (alone, both):
        sim.create(wanting("10gb", "a", "b"))

    assert [len(sim.reserve()) for sim in (alone, both)] == [1, 1]


def test_a_higher_priority_evicts_small_slices_and_then_has_the_card_cut():
    sim = cluster(mig_node("n1", {"3g.20gb": 2}), *wanting("3g.20gb", "a", "b", priority=10))
    sim.schedule()
    sim.create(wanting("7g.40gb", "big", priority=50))

    assert (partitions(sim), tracked(sim, "big").stage) == ([], "waiting")
    sim.delete(wanting("3g.20gb", "a", "b"))
    # The agent's report still shows them in use, which must not cost the pod its room.
    assert (partitions(sim), tracked(sim, "big").stage) == ([], "waiting")
    sim.schedule()
    assert places(sim) == {"big": "n1"}


def test_an_mps_size_that_is_in_use_keeps_its_count_if_another_cut_will_do():
    shared = {"8gb": (3, 1)}
    sim = cluster(mps_node("n1", shared, {"10gb": 3}), *wanting("16gb", "a"))

    assert geometry(*partitions(sim)) == [{"8gb": 3}, {"10gb": 1, "16gb": 1}]


def test_cards_that_have_no_instance_yet_get_a_whole_one():
    sim = cluster(mig_node("n1", {}, {}), *wanting("3g.20gb", "a"))

    assert geometry(*partitions(sim)) == [{"3g.20gb": 2}, WHOLE]


def test_a_slice_of_no_known_profile_is_not_taken_from_a_card_that_is_promised():
    sim = cluster(mig_node("n1", {"1c.3g.20gb": 1, "3g.20gb": 1}), *wanting("7g.40gb", "a"))
    sim.create(wanting("1c.3g.20gb", "b"))

    assert (geometry(*partitions(sim)), places(sim)) == ([WHOLE], {})


def test_nodes_of_two_kinds_that_lack_a_slice_are_one_cause():
    sim = cluster(mig_node("n1", WHOLE), plain_node("n2"), *wanting("1g.7gb", "a"))

    sim.reserve()

    assert told(sim, "a").message.startswith(
        "0/2 nodes fit: 2 with insufficient nvidia.com/mig-1g.7gb (1 needed, at most 0 free)"
    )


def preempting_small_slices(profile, cards):
    small = wanting("1g.5gb", *(f"s{index}" for index in range(7 * cards)), priority=10)
    sim = cluster(mig_node("n1", *[{"1g.5gb": 7}] * cards), *small)
    sim.schedule()
    sim.create(wanting(profile, "big", priority=50))
    sim.schedule()
    return sim, [each for each in small if tracked(sim, each.name).evicted]


@pytest.mark.parametrize(("profile", "cards", "victims"), [("2g.10gb", 4, 5), ("7g.40gb", 1, 7)])
def test_enough_slices_are_evicted_however_they_are_spread(profile, cards, victims):
    sim, evicted = preempting_small_slices(profile, cards)
    sim.delete(evicted)
    sim.schedule()

    assert (len(evicted), len(places(sim))) == (victims, 7 * cards - victims + 1)


def test_most_of_a_node_is_not_evicted_to_be_sure_of_one_card():
    sim, evicted = preempting_small_slices("7g.40gb", 4)

    assert evicted == []
    assert "Clearing a card of n1 would take 25 pods" in told(sim, "big").message


@pytest.mark.parametrize("finishes", [False, True], ids=["deleted", "finished"])
def test_a_pod_stops_waiting_for_an_agent_that_never_reports_a_slice_free(finishes):
    old = wanting("3g.20gb", "old", node="a", phase="Running")
    sim = cluster(mig_node("a", {"3g.20gb": (2, 1)}), *old)
    if finishes:
        sim.create(wanting("3g.20gb", "old", node="a", phase="Succeeded"))
    else:
        sim.delete(old)
    sim.create(wanting("7g.40gb", "p"))
    sim.reserve()
    sim.create([mig_node("b", {"1g.5gb": 7})])
    tick(sim, PARTITION_LIFETIME_MS)
    assert (partitions(sim), tracked(sim, "p").node) == ([], "a")

    tick(sim, 1)

    assert [each.node for each in partitions(sim)] == ["b"]
    sim.create([mig_node("a", {"3g.20gb": 2}), *wanting("3g.20gb", "x", "y")])
    assert [each.node for each in sim.reserve()] == ["a", "a"]


def test_an_mps_server_with_all_its_clients_is_not_said_to_lack_memory():
    sim = cluster(mps_node("n1", {"1gb": (48, 48)}, mib=81_920), *wanting("1gb", "a"))

    sim.reserve()

    assert "1 with insufficient free slots on their cards. " in told(sim, "a").message
