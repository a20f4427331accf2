"""Every invariant, in random worlds. HEADRACE_TEST_WORLDS=20 tries twenty times as many."""

import os
from collections import Counter
from functools import cache

import pytest

from headrace.core.engine import work_limits
from headrace.core.engine.decide import decide
from headrace.core.engine.demand import queue_tree
from headrace.core.engine.placement.search import NodeSearch
from headrace.core.ledger.dra.inventory import Cache
from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.fold import fold
from headrace.core.projections.node_columns import Columns
from headrace.core.state import ClusterState
from headrace.core.table_rows import job_row, node_rows, queue_rows
from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.history.explain.explanation import explain
from headrace.history.replay import replay
from headrace.log.opening import open_log
from headrace_schemas import Budget, decode_record
from tests.core.engine.world import as_if_large
from tests.core.placement.cluster import feasible_nodes_of
from tests.core.snapshot.test_restore import assert_restores
from tests.core.worlds import features
from tests.core.worlds.allocator import play
from tests.core.worlds.generator import RandomWorld
from tests.core.worlds.indexes import assert_indexes_match_rebuilt_ones, reverse_indexes
from tests.history.audit.planting import auditor_of
from tests.history.stored import no_progress, read_with, store

TIMES = int(os.environ.get("HEADRACE_TEST_WORLDS", "1"))
COUNTS = {
    "PLAIN": 15,
    "STARVING": 8,
    "BROKEN_GANGS": 8,
    "SPARE": 2,
    "WITHOUT_QUEUES": 4,
    "TIMED": 5,
    "RESERVED": 5,
    "RESERVED_RACING": 3,
    "POLICIES": 6,
    "POLICIES_RACING": 2,
    "RACING": 9,
    "MIXED": 9,
    "DEVICES": 10,
    "CLAIMS": 1,
    "CLAIMS_RACING": 1,
}
# Worlds that have found faults before. In the last, the guard against eviction loops steps in.
KNOWN_HARD = {
    "CLAIMS": [16],
    "CLAIMS_RACING": [28],
    "SPARE": [12],
    "PLAIN": [148, 169, 470, 569],
    "STARVING": [594, 657, 843],
}
SEEDS = {name: sorted({*range(n * TIMES), *KNOWN_HARD.get(name, ())}) for name, n in COUNTS.items()}
PAST_EVERY_TIMER_MS = 700_000
# The replay decides less often than the allocator did, so it shows any trace that deciding leaves.
REPLAYED_ONE_IN = 3


def worlds(*names, most=None):
    cases = [(name, seed) for name in names for seed in SEEDS[name][: most and most * TIMES]]
    return pytest.mark.parametrize(("name", "seed"), cases)


def resize(monkeypatch, name, seed):
    """Some pause between reviews, as only a large cluster otherwise would. Some search like one."""
    if seed in KNOWN_HARD.get(name, ()):
        return
    if seed % 3 == 1 and name in ("MIXED", "DEVICES"):
        monkeypatch.setattr(work_limits, "MIN_EFFORT_FOR_PAUSE", 1)
        monkeypatch.setattr(work_limits, "EFFORT_PER_MS", 1)
    if seed % 3 == 2:
        as_if_large(monkeypatch)


@cache
def checked(name, seed):
    """Play a world to its end, and return its log and what came up in it."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        resize(monkeypatch, name, seed)
        allocator = play(seed, getattr(features, name))
        world = allocator.world
        assert_state_is_consistent(world)
        # Each job may overrun once, and the one that then starts may too.
        assert_settles(allocator, within={"PLAIN": 1, "STARVING": 1, "TIMED": 5}.get(name, 3))
        log = list(world.sim.log)
        assert_nothing_is_left(allocator)
    return log, +allocator.seen, sorted(+world.evictions)


def assert_state_is_consistent(world):
    state = world.state
    assert state.pods.keys() == {pod.key for pod in world.all_of("Pod")}
    assert_indexes_match_rebuilt_ones(state)
    assert all(job_row(job).pods or state.replacements for job in state.job_index.jobs.values())
    assert node_rows(state).keys() <= state.nodes.keys()
    assert queue_rows(state)


def assert_settles(allocator, within):
    """After so many timers in a row, a steady workload evicts nobody."""
    world, state = allocator.world, allocator.state
    counts = []
    for _ in range(within + 2):
        world.tick(PAST_EVERY_TIMER_MS)
        allocator.settle()
        counts.append(world.evictions.total())
    assert counts[-1] == counts[within - 1], "a steady workload goes on evicting"
    assert (world.pods("waiting"), state.replacements) == ([], {}), "a nomination lasts for ever"
    unbounded = decide(state, whole_cycle=True)
    assert not (unbounded and unbounded.groups), "a job was never tried"
    for queue in queue_tree(state).queues.values():
        assert all(a <= b for a, b in zip(queue.fair_share.basic, queue.limit.basic, strict=True))


def assert_nothing_is_left(allocator):
    world, state = allocator.world, allocator.state
    world.drop(*world.objects.values())
    world.tick(PAST_EVERY_TIMER_MS)
    allocator.decide_all()
    assert_indexes_match_rebuilt_ones(state)
    assert state.job_index.jobs == state.nodes == state._dependents == state.sources == {}
    assert [name for name, _ in state.digest.hashes()] == ["Ledger"]


@worlds(*SEEDS)
def test_every_decision_keeps_the_invariants_and_a_steady_workload_settles(name, seed):
    checked(name, seed)


@pytest.mark.parametrize(
    ("name", "situations"),
    [
        ("PLAIN", {"allocate", "consolidate", "reclaim", "preempt", "move", "needed victim"}),
        ("PLAIN", {"joined groups"}),
        ("STARVING", {"HeldForAnother", "eviction loop"}),
        ("BROKEN_GANGS", {"negative_priority", "stale_gang", "reclaim", "preempt"}),
        ("TIMED", {"time_limit", "HeldForAnother"}),
        ("WITHOUT_QUEUES", {"negative_priority", "preempt"}),
        ("RESERVED", {"evict_for_reservation", "chosen nodes", "next in line"}),
        ("POLICIES", {"reclaim", "OverLimit", "BudgetSpent"}),
        ("CLAIMS", {"reclaim"}),
        ("CLAIMS_RACING", {"ClaimNotReady", "BindFailed", "refused"}),
        ("RACING", {"BindPod", "refused", Rejection.FENCED, Rejection.STALE_PARENT}),
        ("MIXED", {"consolidate", "reclaim", "preempt", "release", "refused"}),
        ("DEVICES", {"partition", "reclaim", "preempt", "release", "refused"}),
        ("DEVICES", {"time-slicing", "hami", "tke", "nos-mig", "nos-mps"}),
    ],
)
def test_the_worlds_reach_what_they_are_meant_to(name, situations):
    seen = sum((checked(name, seed)[1] for seed in SEEDS[name]), Counter())

    assert situations <= seen.keys()


@pytest.mark.parametrize("name", ["MIXED", "DEVICES"])
def test_each_optional_feature_is_in_some_worlds_and_not_in_others(name):
    profile = getattr(features, name)

    for feature in profile.optional:
        assert {feature in profile.features(seed) for seed in SEEDS[name]} == {True, False}


def test_the_seeds_that_stand_for_every_plugin_have_them_all():
    made = [RandomWorld(seed, features.DEVICES) for seed in features.EVERY_PLUGIN_SEEDS]

    dialects = {
        w.objects["Node", p.node].dialect for w in made for p in w.state.pods.values() if p.node
    }

    assert dialects == {None, "time-slicing", "hami", "tke", "nos-mig", "nos-mps"}


@worlds("PLAIN", "STARVING", "RACING", "RESERVED", most=5)
async def test_the_history_replays(name, seed, tmp_path, monkeypatch):
    log, _, _ = checked(name, seed)
    resize(monkeypatch, name, seed)

    result = await read_with(replay, tmp_path / "log.db", log)

    assert result.decisions == sum(each.type == "Decision" for each in log) > 0
    assert result.diverged == 0


@worlds("MIXED", "DEVICES", "POLICIES_RACING", "RESERVED_RACING", "CLAIMS_RACING")
def test_no_decision_depends_on_a_cache_or_on_the_order_of_an_index(name, seed, monkeypatch):
    log, _, _ = checked(name, seed)
    resize(monkeypatch, name, seed)
    decisions = [decode_record(each.value) for each in log if each.type == "Decision"]
    made_at = {each.basis_offset: each for each in decisions[::REPLAYED_ONE_IN]}
    state = ClusterState()

    for offset, message in enumerate(log):
        fold(state, offset, message.value)
        if offset in made_at:
            state.columns = Columns(state.allocations, state.policy)
            state.allocations.inventory.cache = Cache()
            reverse_indexes(state)
            assert decide(state) == made_at[offset]


@worlds("BROKEN_GANGS", "POLICIES", "WITHOUT_QUEUES", "RESERVED", most=4)
async def test_every_eviction_survives_a_restore_an_audit_and_explain(
    name, seed, tmp_path, monkeypatch
):
    log, _, victims = checked(name, seed)
    resize(monkeypatch, name, seed)

    assert_restores(log, 25)
    assert auditor_of(log).finish().report.violations.in_order() == []
    await store(tmp_path / "log.db", log)
    async with open_log(tmp_path / "log.db") as opened:
        for key in victims[:3]:
            found = await explain(opened, key, None, no_progress)
            assert found.eviction is None or found.eviction.rule != "unknown"


@worlds("RESERVED_RACING")
def test_the_audit_takes_no_race_for_a_broken_reservation(name, seed):
    log, _, _ = checked(name, seed)

    found = auditor_of(log).finish().report.violations.counts

    assert found.keys().isdisjoint(("ReservedNode", "ForbiddenEviction", "NotNext"))


@worlds("POLICIES", most=3)
async def test_what_queues_have_spent_is_what_the_audit_counts(name, seed, tmp_path):
    log, _, _ = checked(name, seed)
    state, parents = ClusterState(), set()
    for offset, message in enumerate(log):
        fold(state, offset, message.value)
        parents |= {queue.parent for queue in state.catalog.queues.values()}
    await store(tmp_path / "log.db", log)

    async with open_log(tmp_path / "log.db") as opened:
        audited = await gpu_hours(opened, Period(), Selection(), no_progress)

    state.spending.settle(state.now_ms, state.catalog.queues)
    yearly = Budget(gpu_hours_milli=1, per="year")
    for row in (each for each in audited.queues if each.queue not in parents):
        spent = state.spending.spent(row.queue, yearly) / 3_600_000_000
        assert spent == pytest.approx(row.gpu_hours, abs=0.001), row.queue


@worlds("CLAIMS", "CLAIMS_RACING")
def test_a_history_with_claims_audits_clean_and_restores(name, seed):
    log, _, _ = checked(name, seed)

    assert auditor_of(log).finish().report.violations.in_order() == []
    # It decides all over again, and one world shows as much.
    if name == "CLAIMS_RACING" and seed:
        assert_restores(log, 25)


def feasible_nodes(state):
    """For placed pods too, which keeps far more columns in use than the pending ones would."""
    return {key: feasible_nodes_of(NodeSearch(state, each)) for key, each in state.pods.items()}


@pytest.mark.parametrize("seed", range(6 * TIMES))
def test_a_long_lived_state_decides_like_a_fresh_one(seed):
    world, binds = RandomWorld(seed, features.AFFINITY), 0

    for _ in range(features.AFFINITY.rounds):
        world.change()
        world.change()
        fresh = ClusterState()
        for offset, message in enumerate(world.sim.log):
            fold(fresh, offset, message.value)

        assert decide(world.state) == decide(fresh)
        assert feasible_nodes(world.state) == feasible_nodes(fresh)
        binds += len(world.sim.schedule())

    assert binds >= 5
