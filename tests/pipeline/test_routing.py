"""Which pool has each pod and node, and how they change hands."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest

from headrace.core.engine.decide import decide
from headrace.pipeline.health import ProcessHealth
from headrace.pipeline.metrics import Gauges
from headrace.pipeline.settings import Role
from headrace_schemas import SyncFinished, WatchLost
from headrace_schemas.groups import Membership, Owner, PodGroup, Reference, Wishes, Workload
from headrace_schemas.queues import Allowance, Queue
from tests.core.fold import stories
from tests.core.fold.stories import node
from tests.pipeline.routed_pools import GROUPS, JOBS, KINDS, POOLS, RoutedPools

IN_GROUP = Reference(collection=GROUPS, name="gang")
OF_JOB = Owner(collection=JOBS, name="job", uid="uid-job")
OF_DRIVER = Owner(collection="Pod", name="driver", uid=stories.pod("driver").uid)


def pod(name, pool=None, group=None, owner=None, queue=None, **fields):
    membership = Membership(wishes=Wishes(pool=pool, queue=queue), group=group, owner=owner)
    return stories.pod(name, membership=membership, **fields)


def group(pool, **fields):
    named = {"namespace": "ns", "name": "gang", "uid": "uid-gang", "source": GROUPS}
    return PodGroup(**named, wishes=Wishes(pool=pool), **fields)


def job(pool):
    return Workload(
        namespace="ns", name="job", uid="uid-job", source=JOBS, wishes=Wishes(pool=pool)
    )


def told(pools, pool, name):
    return pools.states[pool].pods[f"ns/{name}"].report.command.message


@pytest.mark.parametrize(
    ("objects", "place"),
    [
        ([pod("p")], "plain"),
        ([pod("p", "default")], "plain"),
        ([pod("p", "a100")], "fast"),
        ([pod("p", owner=OF_JOB), job("a100")], "fast"),
        ([pod("p", "a100", owner=OF_JOB), job("default")], "plain"),
        ([pod("p", owner=OF_DRIVER), pod("driver", "a100", gpus=0)], "fast"),
        ([pod("p", "default", owner=OF_DRIVER), pod("driver", "a100", gpus=0)], "plain"),
        ([pod("p", "a100", group=IN_GROUP), group(None)], "fast"),
        ([pod("p", group=IN_GROUP, owner=OF_JOB), job("default"), group("a100")], "fast"),
    ],
)
def test_the_group_then_the_owner_then_the_pod_names_the_pool(objects, place):
    pools = RoutedPools(node("plain"), node("fast", pool="a100"), *objects)
    pools.settle()

    assert pools.node_of("p") == place
    assert len(pools.stages("p")) == 1


def test_another_schedulers_nominee_is_shown_to_the_pool_of_its_node():
    theirs = stories.pod("theirs", scheduler_name="other", nominated_node="fast")
    pools = RoutedPools(theirs, pod("p", "a100"))
    pools.put(node("fast", gpus=1, pool="a100"))
    pools.settle()

    assert "another scheduler's nominated pod" in told(pools, "a100", "p")


def test_commands_name_their_pool():
    pools = RoutedPools(node("fast", pool="a100"), pod("p", "a100"))
    pools.schedule("a100")

    assert [command.id.pool for command in pools.in_flight] == ["a100"]


def test_what_names_an_unserved_pool_is_not_used():
    pools = RoutedPools(node("plain"), node("odd", pool="h100"), pod("p", "h100"))
    pools.settle()

    assert (pools.node_of("p"), pools.open_in("odd")) == (None, [])
    assert 'node pool "h100", which is not served' in told(pools, "default", "p")


def test_a_queue_serves_its_own_pool_alone():
    free = dict.fromkeys(("gpu", "cpu", "memory"), Allowance(quota=-1, limit=-1))
    queues = Queue(name="here", uid="1", pool="a100", **free), Queue(name="there", uid="2", **free)
    pods = pod("p", "a100", queue="here"), pod("q", "a100", queue="there")
    pools = RoutedPools(node("fast", gpus=2, pool="a100"), *queues, *pods)
    pools.settle()

    assert (pools.node_of("p"), pools.node_of("q")) == ("fast", None)
    assert 'belongs to node pool "default"' in told(pools, "a100", "q")


def test_only_its_own_pool_reports_a_queues_metrics():
    quota = dict.fromkeys(("gpu", "cpu", "memory"), Allowance(quota=1000, limit=-1))
    pools, health = RoutedPools(Queue(name="q", uid="1", pool="a100", **quota)), ProcessHealth()
    for pool, state in pools.states.items():
        health.followers[Role.ALLOCATOR, pool] = Mock(state=state, **{"cursor.unreadable": 0})

    with health.active_as(Role.ALLOCATOR, *POOLS):
        samples = [each for family in Gauges(health, {}).collect() for each in family.samples]

    assert {each.labels["pool"] for each in samples if each.labels.get("queue") == "q"} == {"a100"}


@pytest.mark.parametrize("scheduler", ["headrace", "another"])
def test_a_bound_pod_is_counted_where_its_node_is(scheduler):
    tenant = pod("tenant", node="fast", scheduler_name=scheduler)
    pools = RoutedPools(tenant, node("fast", pool="a100"), pod("p", "a100"))
    pools.settle()

    assert pools.node_of("p") is None


def test_a_pod_that_comes_before_its_group_never_starts_in_the_wrong_pool():
    pools = RoutedPools(node("plain"), node("fast", pool="a100"), pod("p", group=IN_GROUP))
    pools.put(group("a100"))
    pools.watch()
    while pools.queued["default"]:
        pools.land("default", 1)
        pools.schedule("default")
    pools.settle()

    assert pools.node_of("p") == "fast"


@pytest.mark.parametrize(("refused", "place"), [(False, "plain"), (True, "fast")])
def test_a_relabelled_pod_waits_for_its_bind_in_flight(refused, place):
    pools = RoutedPools(node("plain"), node("fast", pool="a100"), pod("p"))
    pools.schedule("default")
    pools.put(pod("p", "a100"))
    pools.settle(binding=False)
    assert pools.stages("p") == {"default": "reserved"}

    pools.bind(refused=refused)
    pools.settle()

    assert pools.node_of("p") == place


def with_a_bind_in_flight():
    pools = RoutedPools(node("n", gpus=2), pod("old"), pod("new1", "a100"), pod("new2", "a100"))
    pools.schedule("default")
    return pools


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("recreated", [False, True])
def test_a_node_moves_only_when_its_bind_has_landed_and_been_seen(crashes, recreated):
    pools = with_a_bind_in_flight()
    if recreated:
        pools.delete("Node", "n")
        pools.settle(binding=False)
    pools.put(node("n", gpus=2, pool="a100"))
    if crashes:
        pools.restart()
    pools.settle(binding=False)
    assert pools.open_in("n") == []

    pools.bind()
    pools.release("default")
    pools.land_all()
    assert pools.open_in("n") == []

    pools.settle()
    assert (pools.open_in("n"), pools.gpus_used()) == (["a100"], {"n": 2})
    assert pools.stages("old") == {"default": "bound", "a100": "bound"}
    assert not pools.states["a100"].pods["ns/old"].ours


def test_a_decision_from_before_the_move_is_refused():
    pools = RoutedPools(node("n"), pod("old"))
    late = decide(pools.states["default"])
    pools.put(node("n", pool="a100"))
    pools.watch()
    pools.land("default")

    assert pools.append("default", late).refused_groups == (0,)


def test_a_label_that_flips_back_opens_the_node_again():
    pools = with_a_bind_in_flight()
    for pool in ("a100", None):
        pools.put(node("n", gpus=2, pool=pool))
        pools.settle(binding=False)

    assert (pools.open_in("n"), pools.router.ownership.moves) == (["default"], {})


def test_a_state_from_before_the_latest_closing_releases_nothing():
    pools = RoutedPools(node("n"))
    pools.put(node("n", pool="a100"))
    pools.watch()
    closed = dict(pools.router.ownership.moves)
    pools.land("default")
    pools.put(node("n"))
    pools.put(node("n", pool="a100"))
    pools.watch()

    pools.router.ownership.release("default", pools.states["default"], closed)

    assert pools.queued["a100"] == []


def test_room_that_is_held_is_given_up_and_the_node_then_moves():
    pools = RoutedPools(node("n"), pod("going", node="n", terminating=True), pod("next"))
    pools.settle()
    assert pools.stages("next") == {"default": "waiting"}

    pools.put(node("n", pool="a100"))
    pools.watch()
    pools.release("default")
    assert pools.queued["a100"] == []
    pools.settle()

    assert (pools.open_in("n"), pools.stages("next")) == (["a100"], {"default": "pending"})


def test_a_gang_stays_whole_when_one_of_its_nodes_moves():
    members = (pod(f"m{i}", group=IN_GROUP, node=f"n{i}", phase="Running") for i in range(2))
    pools = RoutedPools(node("n0"), node("n1"), group(None, min_member=2), *members)
    pools.put(node("n1", pool="a100"))
    pools.settle()
    pools.restart()
    pools.settle()

    assert pools.open_in("n1") == ["a100"]
    assert not any(each.evicted for state in pools.states.values() for each in state.pods.values())


def test_a_watch_lost_during_the_first_lists_still_stops_decisions():
    pools = RoutedPools()
    pools.take_over()
    for kind in KINDS:
        pools.router.route(SyncFinished(kind=kind))
        if kind == "Pod":
            pools.router.route(WatchLost(kind=kind, cause="gone"))
    pools.land_all()

    assert [state.current for state in pools.states.values()] == [False, False]


NODES, PODS = ("n0", "n1", "n2"), tuple(f"p{i}" for i in range(8))


def disturb(pools, dice, decisions, step):  # noqa: C901 (a case for each mishap)
    pool, label, name = dice.choice(POOLS), dice.choice((None, "a100")), dice.choice(PODS)
    known = pools.cluster.get(("Pod", f"ns/{name}"))
    match dice.choices(range(12), (3, 4, 1, 1, 6, 8, 5, 6, 4, 5, 1, 1))[0]:
        case 0:
            pools.put(node(dice.choice(NODES), gpus=2, pool=label))
        case 1:
            kept = {"uid": known.uid, "node": known.node} if known else {"uid": f"uid-{step}"}
            pools.put(pod(name, label, group=IN_GROUP if name < "p2" else None, **kept))
        case 2 if known:
            pools.delete("Pod", known.key)
        case 3:
            pools.put(group(label))
        case 4:
            pools.watch(dice.randint(1, 4))
        case 5:
            pools.land(pool, dice.choice((1, 2, None)))
        case 6:
            decisions[pool] = decide(pools.states[pool])
        case 7 if decisions.get(pool):
            pools.append(pool, decisions.pop(pool))
        case 8 if pools.in_flight:
            pools.bind(dice.randrange(len(pools.in_flight)), refused=dice.random() < 0.2)
        case 9:
            pools.release(pool)
        case 10:
            pools.restart()
        case 11:
            pools.relist(dice.choice(KINDS))


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_relabelling_delays_and_crashes_books_anything_twice(seed):
    dice, decisions = random.Random(seed), {}
    pools = RoutedPools(group(None), *(node(name, gpus=2) for name in NODES))
    for step in range(400):
        disturb(pools, dice, decisions, step)
        assert max(pools.gpus_used().values(), default=0) <= 2
        assert all(len(pools.open_in(name)) <= 1 for name in NODES)
        placeable = Counter(
            each.uid
            for state in pools.states.values()
            for each in state.pods.values()
            if each.command or (each.stage == "pending" and not each.shape.needs.obstacle)
        )
        assert max(placeable.values(), default=0) <= 1
    pools.settle(rounds=6)

    used, wished = pools.gpus_used(), pools.cluster[GROUPS, "ns/gang"].wishes.pool
    assert max(used.values(), default=0) <= 2
    for name in NODES:
        label = pools.cluster["Node", name].pool
        assert pools.open_in(name) == [label or "default"]
        for (kind, _), each in pools.cluster.items():
            if kind == "Pod" and not each.node:
                its = (each.membership.group and wished) or each.membership.wishes.pool
                assert its != label or used[name] == 2
