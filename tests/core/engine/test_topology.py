from tests.core.engine.racks import racks, rule
from tests.core.engine.world import pending, running


def place(world, size, **levels):
    world.job("gang", "q", pending(size), minimum=size, topologyConstraint=rule(**levels))
    world.cycle()
    return world.nodes_of("gang")


def test_tightest_domain_that_fits_is_chosen():
    assert place(racks(a1x=8, a2x=2, a2y=1, a3x=2), 3, required="rack") == ["a2x", "a2x", "a2y"]


def test_racks_of_one_name_in_two_zones_are_two_racks():
    world = racks(a1x=1, b1x=1)

    assert place(world, 2, required="rack") == []
    assert "No topology domain of rack" in world.told("gang-0").message


def test_preference_widens_up_to_the_required_level_and_spans_few_domains():
    world = racks(a1x=1, a2x=3, a3x=2, b1x=3)

    assert place(world, 5, required="zone", preferred="rack") == ["a2x"] * 3 + ["a3x"] * 2


def test_preference_alone_widens_to_the_cluster():
    assert place(racks(a1x=1, b1x=1), 2, preferred="rack") == ["a1x", "b1x"]


def test_later_pods_join_the_domain_that_the_job_is_in():
    world = racks(a1x=1, a1y=2, a2x=1)
    world.job("job", "q", running("a1x"), pending(3), topologyConstraint=rule("rack"))

    world.cycle()

    assert world.nodes_of("job") == ["a1x", "a1y", "a1y"]


def test_subgroups_get_domains_inside_their_parents_and_roll_back():
    world = racks(a1x=3, a2x=1, b1x=2, b2x=2, b3x=1)
    parts = [{"name": n, "minMember": 2, "topologyConstraint": rule("rack")} for n in ("l", "r")]
    pods = pending(2, subgroup="l"), pending(2, subgroup="r")
    world.job("job", "q", *pods, subGroups=parts, topologyConstraint=rule("zone"))

    world.cycle()

    assert [world.pod(f"job-{i}").node for i in range(4)] == ["b1x", "b1x", "b2x", "b2x"]


def test_unknown_topology_or_level_is_named():
    unknown, shallow = racks(a1x=1), racks(a1x=1)

    assert (
        place(unknown, 1, required="rack", name="nope") == place(shallow, 1, required="row") == []
    )
    assert 'Topology "nope" does not exist' in unknown.told("gang-0").message
    assert "has no level row" in shallow.told("gang-0").message


def test_victims_come_from_one_domain():
    world = racks(a1x=1, a1y=1, a2x=1, a2y=1)
    for name, host in (("w", "a1x"), ("x", "a2x"), ("y", "a1y"), ("z", "a2y")):
        world.job(name, "q", running(host), priority=10)

    assert place(world, 2, required="rack") == ["a2x", "a2y"]
    assert world.evicted() == ["x-0", "z-0"]


def test_moved_pod_stays_in_its_jobs_domain():
    world = racks(a1x=2, a2x=1)
    world.job("pinned", "q", running("a1x"), topologyConstraint=rule("rack"))
    world.job("wide", "q", pending(gpus=2))

    world.cycle()

    assert world.evicted() == []
