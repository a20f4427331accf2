"""Where a pod goes next, when its binds keep failing on some nodes."""

import pytest

from headrace.core import snapshot
from headrace.core.engine.withdrawn_commands import Withdrawals
from testbed import sharing
from testbed.manifests import node, pod
from tests.core.engine.world import World, pending
from tests.core.fold.stories import fail, succeed


def attempts(world, broken, most=8):
    """The nodes of each round of binds. Those to broken nodes fail before the others are sent."""
    sim, rounds = world.sim, []
    while len(rounds) < most and (binds := sim.reserve()):
        rounds.append(" ".join(sorted(bind.node for bind in binds)))
        for bind in sorted(binds, key=lambda bind: bind.node not in broken):
            withdrawn = Withdrawals(sim.state).cause(sim.state.pods[bind.pod], bind)
            if bind.node in broken:
                fail(sim, bind)
            elif withdrawn:
                fail(sim, bind, withdrawn)
            else:
                succeed(sim, bind)
        world.tick(64)
    return rounds


def nodes(*names):
    return [node(name, gpus=1, labels={"zone": "z", "rack": name[0]}) for name in names]


def test_a_pod_tries_each_node_once_until_one_takes_it():
    world = World(*nodes(*"abcde"), pod("p"))

    assert attempts(world, broken={"a", "b", "c"}) == ["a", "b", "c", "d"]


def test_where_all_have_failed_the_earliest_failure_is_tried_again():
    world = World(*nodes(*"abc"), pod("p"))

    assert attempts(world, broken={"a", "b", "c"}, most=4) == ["a", "b", "c", "a"]
    assert attempts(world, broken={"a", "b"}) == ["b", "c"]


def test_a_snapshot_keeps_the_failed_nodes():
    world = World(*nodes(*"abc"), pod("p"))
    attempts(world, broken={"a", "b"}, most=2)

    world.sim.resume(snapshot.restore(snapshot.encode(world.state)))

    assert attempts(world, broken={"a", "b"}) == ["c"]


def test_a_gang_avoids_the_node_that_failed_and_not_those_of_its_withdrawn_binds():
    world = World(*nodes(*"abcd"))
    world.job("gang", None, pending(3), minimum=3)

    assert attempts(world, broken={"a"}) == ["a b c", "b c d"]


@pytest.mark.parametrize(
    ("rule", "names", "expected"),
    [
        ("required", "a1 a2 b1 b2 c1 c2", ["a1 a2", "b1 b2", "c1 c2"]),
        ("required", "a1 a2 b1 b2", ["a1 a2", "b1 b2"] * 4),
        ("preferred", "a1 a2 b1 b2", ["a1 a2", "b1 b2", "a2 b2"]),
    ],
)
def test_a_gang_leaves_the_racks_in_which_it_cannot_be_bound(rule, names, expected):
    world = World(*nodes(*names.split()), sharing.topology("dc", "zone", "rack"))
    constraint = {"topology": "dc", f"{rule}TopologyLevel": "rack"}
    world.job("gang", None, pending(2), minimum=2, topologyConstraint=constraint)

    assert attempts(world, broken={"a1", "b1"}) == expected
