"""The search on free resources: what it finds in gangs that fill a cluster, and what it costs."""

import pytest

from headrace.core.engine import gang_placement
from headrace.core.engine.gang_backtracking import Backtracking
from testbed.manifests import node
from testbed.optimum.engine import schedule
from testbed.optimum.tight_gangs import KINDS, draw_tight_gang
from testbed.optimum.world import violations
from tests.core.engine.world import World, pending, running

# As many GPUs as six nodes have, and no way to pack them: a 4 needs another 4, or leaves a gap.
UNPACKABLE = (3, 5), (7, 3), (3, 4)


@pytest.fixture
def searches(monkeypatch):
    made, init = [], Backtracking.__init__

    def noting(self, *arguments):
        init(self, *arguments)
        made.append(self)

    monkeypatch.setattr(Backtracking, "__init__", noting)
    return made


def cluster(count, **policy):
    return World(*(node(f"n{index}") for index in range(count)), **policy)


def add_gang(world, name, sizes, **details):
    pods = [pending(count, gpus, **details) for count, gpus in sizes]
    world.job(name, None, *pods, minimum=sum(map(len, pods)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_gang_that_takes_all_that_is_free_is_placed(kind, searches):
    for seed in range(6):
        world = draw_tight_gang(seed, kind, node_count=10)

        outcome = schedule(world)

        assert outcome.places_all(world.first), seed
        assert violations(world, outcome) == [], seed
    assert searches, "one pass placed them all, so these worlds show nothing"


@pytest.mark.parametrize("placement", ["binpack", "spread", "value"])
def test_a_large_gang_of_unlike_pods_fills_its_nodes_under_any_policy(placement):
    world = cluster(32, placement=placement)
    add_gang(world, "gang", [(16, 2), (16, 3), (16, 5), (16, 6)])

    world.cycle()

    assert len(world.placed()) == 64


def test_a_gang_with_affinity_to_itself_finds_the_one_zone_of_many(searches):
    zones = [*range(100), *range(100), 99]
    world = World(*(node(f"n{i:03}", labels={"zone": f"z{zone}"}) for i, zone in enumerate(zones)))
    term = {"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": "zone"}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    add_gang(world, "gang", [(3, 8)], labels={"app": "a"}, affinity=affinity)

    world.cycle()

    assert world.nodes_of("gang") == ["n099", "n199", "n200"]
    assert sum(search.steps for search in searches) < 10


def test_a_gang_of_identical_pods_is_never_searched_for(searches):
    world = cluster(3)
    add_gang(world, "gang", [(4, 5)])

    world.cycle()

    assert (world.placed(), searches) == ([], [])


def test_a_gang_that_counting_rules_out_costs_one_step(searches):
    world = cluster(2, evictions=False)
    add_gang(world, "gang", [(2, 5), (1, 6)])

    world.cycle()

    assert [search.steps for search in searches] == [1]


def test_a_cycle_bounds_its_searches_and_still_places_what_needs_none(searches, monkeypatch):
    monkeypatch.setattr(gang_placement, "MAX_STEPS_FOR_START", 100)
    world = cluster(6, evictions=False)
    for index in range(30):
        add_gang(world, f"hard{index}", UNPACKABLE, memory=f"{900 - index}Mi")
    add_gang(world, "easy", [(1, 1), (1, 2)])

    world.cycle()

    assert 100 <= sum(search.steps for search in searches) < 200
    assert world.placed() == ["easy-0", "easy-1"]


def test_a_gang_that_comes_to_fit_during_a_pause_is_placed_when_that_ends(searches):
    world = cluster(2, evictions=False)
    world.job("old", None, running("n0"))
    add_gang(world, "gang", [(1, 2), (1, 3), (1, 5), (1, 6)])
    # Enough reasons to work out that a pause follows.
    for index in range(150):
        world.job(f"huge{index}", None, pending(gpus=9 + index))
    world.sim.schedule()
    searches.clear()

    world.remove("old-0")
    world.sim.schedule()
    assert (world.placed(), searches) == ([], [])
    world.tick((world.state.wake_ms - world.sim.now_ms) / 1000)
    world.sim.schedule()

    assert len(world.placed()) == 4
