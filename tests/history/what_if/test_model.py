"""Small histories whose reruns can be worked out by hand."""

from functools import partial

import pytest

from headrace.history.shadow_policy import marked
from headrace.log.interface import Message
from headrace_schemas import (
    BindFailed,
    ClaimUse,
    EventBatch,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
)
from headrace_schemas.groups import Membership, Owner, PodGroup, Reference, Wishes, Workload
from headrace_schemas.queues import Allowance, Queue
from tests.core.placement import storage
from tests.core.placement.cluster import slim
from tests.history.small_objects import GROUPS, changed, node, pod
from tests.history.what_if.asking import HOUR_S, History, ask

URGENT = 90


@pytest.fixture
def asked(tmp_path):
    async def answer(history, **changes):
        return await ask(tmp_path / "log.db", history.log, **changes)

    return answer


def summary(outcome):
    """Pods, those never started, the longest wait in hours, evictions and GPU-hours."""
    total = outcome.total
    longest = (total.wait_p95_s or 0) / HOUR_S
    return total.pods, total.never_started, longest, total.evictions, total.gpu_hours


async def test_a_pod_that_starts_sooner_keeps_its_run_time(asked):
    history = History(node("n1"), pod("a"), pod("b"))
    history.at(2, gone=[pod("a")])
    history.at(5, gone=[pod("b")])
    history.at(10)

    result = await asked(history, applied=[node("n2")])

    assert result.reproduced
    assert summary(result.recorded) == (2, 0, 2, 0, 5)
    assert summary(result.rerun) == (2, 0, 0, 0, 5)
    assert (result.recorded.allocation_percent, result.rerun.allocation_percent) == (50, 25)
    assert result.changes == ["add Node n2"]


async def test_a_pod_that_never_starts_counts_with_its_whole_wait(asked):
    history = History(node("big", 2), node("small"), pod("a", 2))
    history.at(1, gone=[pod("a")])
    history.at(8)

    result = await asked(history, removed=[("Node", "b*")])

    assert summary(result.rerun) == (1, 1, 8, 0, 0)


async def test_an_applied_node_outlasts_every_recorded_change_to_it(asked):
    history = History(node("n1"))
    history.at(1, changed(node("n1"), cordoned=True))
    history.at(2, pod("a", 2), gone=[node("n1")])
    history.at(3)

    result = await asked(history, applied=[node("n1", 2)])

    assert (result.changes, summary(result.rerun)) == (["replace Node n1"], (1, 0, 0, 0, 2))


async def test_a_pod_that_never_ran_runs_for_its_queues_median(asked):
    history = History(node("n1", 3), pod("a"), pod("b"), pod("c"), pod("giant", 4))
    history.at(1, gone=[pod("a"), pod("giant")])
    history.at(2, gone=[pod("b")])
    history.at(7, gone=[pod("c")])

    result = await asked(history, applied=[node("n2", 4)])

    assert summary(result.recorded) == (4, 1, 1, 0, 10)
    assert summary(result.rerun) == (4, 0, 0, 0, 10 + 4 * 2)


async def test_doubling_a_starved_queues_quota_shortens_its_waits(asked):
    def queue(name, quota, weight):
        gpu = Allowance(quota=quota * 1000, limit=-1, weight_milli=weight)
        return Queue(name=name, uid=name, gpu=gpu)

    def pods(name, count):
        member = Membership(wishes=Wishes(queue=name))
        return [pod(f"{name}-{number}", membership=member) for number in range(count)]

    starved = pods("starved", 8)
    history = History(node("n1", 8), queue("greedy", 4, 1000), queue("starved", 2, 0))
    history.at(0, *pods("greedy", 8), *starved)
    for hour in range(1, 5):
        history.at(hour, gone=starved[2 * hour - 2 : 2 * hour])

    result = await asked(history, applied=[queue("starved", 4, 0)])

    before, after = result.recorded.queues["starved"], result.rerun.queues["starved"]
    assert result.reproduced
    assert (before.wait_p50_s, before.wait_p95_s) == (HOUR_S, 3 * HOUR_S)
    assert (after.wait_p50_s, after.wait_p95_s) == (0, HOUR_S)
    assert before.gpu_hours == after.gpu_hours == 8
    assert result.rerun.queues["greedy"].wait_p95_s < result.recorded.queues["greedy"].wait_p95_s


def preempted(victim, replacement, *others):
    """The victim runs for an hour, takes half an hour to leave, and later runs for two more."""
    history = History(node("n1"), *others, victim)
    history.at(1, pod("urgent", priority=URGENT))
    history.at(1.5, replacement, gone=[victim])
    history.at(2.5, gone=[pod("urgent")])
    history.at(4.5, gone=[replacement])
    history.at(9)
    return history


OWNER = Workload(namespace="ns", name="web", uid="web", source="ReplicaSet.apps")
OWNED = Membership(owner=Owner(collection=OWNER.source, name="web", uid="web"))


@pytest.mark.parametrize(
    "story",
    [
        partial(preempted, pod("a"), pod("a", uid="again")),
        partial(preempted, pod("web-1", membership=OWNED), pod("web-2", membership=OWNED), OWNER),
    ],
    ids=["by name", "by owner"],
)
async def test_no_replacement_comes_for_a_pod_that_is_not_evicted(asked, story):
    result = await asked(story(), applied=[node("n2")])

    assert result.reproduced
    assert summary(result.recorded) == (3, 0, 1, 1, 4.5)
    assert summary(result.rerun) == (2, 0, 0, 0, 4)


async def test_a_newly_evicted_pod_is_replaced_and_does_the_rest_of_its_work(asked):
    history = History(node("n1"), node("n2"), pod("a"))
    history.at(1, pod("urgent", priority=URGENT))
    history.at(2, gone=[pod("urgent")])
    history.at(3, gone=[pod("a")])
    history.at(9)

    result = await asked(history, removed=[("Node", "n2")])

    grace_hours = 30 / HOUR_S
    assert summary(result.rerun) == (3, 0, 1, 1, round(4 + grace_hours, 3))
    assert any("grace of 30 s" in line for line in result.assumptions)


async def test_a_log_that_ends_during_an_eviction_is_reproduced(asked):
    history = History(node("n1"), pod("a"))
    history.at(1, pod("urgent", priority=URGENT))
    history.at(2)

    result = await asked(history)

    assert (result.reproduced, summary(result.rerun)) == (True, (2, 1, 1, 1, 2))


async def test_a_late_gang_keeps_its_group_and_a_late_pod_its_name(asked):
    group = PodGroup(namespace="ns", name="g", uid="g", source=GROUPS, min_member=2)
    member = Membership(group=Reference(collection=GROUPS, name="g"))
    gang = [pod(name, membership=member) for name in ("g-0", "g-1")]
    history = History(node("n1", 2), node("n2", 2), pod("first", 2))
    history.at(1, group, *gang)
    history.at(2, gone=[*gang, group])
    history.at(3, pod("g-0", uid="unrelated"))
    history.at(4, gone=[pod("first"), pod("g-0", uid="unrelated")])
    history.at(9)

    result = await asked(history, removed=[("Node", "n2")])

    assert summary(result.recorded) == (4, 0, 0, 0, 11)
    assert summary(result.rerun) == (4, 0, 3, 0, 11)


async def test_another_schedulers_pods_stay_unless_their_scheduler_is_named(asked):
    theirs = pod("theirs", scheduler_name="other")
    history = History(node("n1"), theirs)
    history.at(1, changed(theirs, node="n1"), pod("ours"))
    history.at(3, gone=[theirs])
    history.at(4, gone=[pod("ours")])

    as_it_was = await asked(history)
    taken_over = await asked(history, scheduler_names=("headrace", "other"))

    assert (as_it_was.reproduced, summary(as_it_was.rerun)) == (True, (1, 0, 2, 0, 1))
    assert summary(taken_over.recorded) == (2, 0, 2, 0, 3)
    assert summary(taken_over.rerun) == (2, 0, 1, 0, 3)


async def test_a_shadow_log_is_rerun_as_if_we_had_been_the_scheduler(asked):
    history = History(node("n1"), pod("a"), policy=marked(Policy()))
    history.at(1, pod("a", node="n1"))
    history.at(3, gone=[pod("a")])

    result = await asked(history)

    assert summary(result.recorded) == (1, 0, 1, 0, 2)
    assert summary(result.baseline) == (1, 0, 0, 0, 2)
    assert result.recorded.allocation_percent == result.baseline.allocation_percent == 66.67
    assert result.other_scheduler


async def test_the_baseline_shows_what_the_model_leaves_out(asked):
    history = History(node("n1"))
    history.go_live()
    history.create([pod("a")])
    (bind,) = history.reserve()
    failure = BindFailed(command=bind.id, pod=bind.pod, cause="refused")
    history.append(Message.of(EventBatch(time_ms=history.now_ms, events=(failure,))))
    history.at(1)
    history.at(2, gone=[pod("a")])

    result = await asked(history)

    assert (result.reproduced, result.other_scheduler) == (False, False)
    assert summary(result.recorded) == (1, 0, 1, 0, 1)
    assert summary(result.baseline) == (1, 0, 0, 0, 1)


async def test_a_live_rerun_wakes_when_the_allocator_asks(asked):
    group = PodGroup(namespace="ns", name="g", uid="g", source=GROUPS, min_member=2)
    member = Membership(group=Reference(collection=GROUPS, name="g"))
    never = Policy(stale_gang_grace_ms=-1)
    history = History(node("n1", 2), policy=never)
    history.go_live()
    history.at(0, group, pod("g-0", membership=member), pod("g-1", membership=member))
    history.at(1, pod("next", 2), gone=[pod("g-1")])
    history.at(9, gone=[pod("g-0")])

    result = await asked(history, policy={"stale_gang_grace_ms": HOUR_S * 1000 - 30_000})

    # The gang has three GPU-hours, and the pod that waited for it both GPUs for the other seven.
    assert (result.recorded.total.gpu_hours, round(result.rerun.total.gpu_hours)) == (10, 3 + 14)


@pytest.mark.parametrize(("listed", "pods", "hours"), [(True, 2, 1), (False, 1, 4)])
async def test_a_list_ends_the_run_of_a_pod_whose_bind_was_undone(asked, listed, pods, hours):
    history = History(node("n1"), pod("a"))
    history.at(0, pod("a", node="n1"))
    events = [
        ObjectUpserted(object=changed(node("n1"), cordoned=True)),
        ObjectUpserted(object=pod("a")),
    ]
    # Outside a list, it is a watch that lags.
    events = [SyncStarted(kind="Pod"), *events, SyncFinished(kind="Pod")] if listed else events
    epoch = history.state.chain.informer.epoch
    for seq, (time_ms, batch) in enumerate([(2 * HOUR_S * 1000, events), (5 * HOUR_S * 1000, [])]):
        history.append(Message.of(EventBatch(epoch=epoch, seq=seq, time_ms=time_ms, events=batch)))

    result = await asked(history)

    assert (result.recorded.total.pods, result.recorded.total.gpu_hours) == (pods, hours)
    assert result.baseline.total.gpu_hours == hours


async def test_what_a_list_drops_is_gone_in_the_rerun_too(asked):
    history = History(node("n1"), node("n2"), pod("a"), pod("b"), pod("c"))
    history.now_ms += HOUR_S * 1000
    for kind, kept in (("Pod", [pod("c")]), ("Node", [node("n2")])):
        upserts = [ObjectUpserted(object=each) for each in kept]
        history.publish([SyncStarted(kind=kind), *upserts, SyncFinished(kind=kind)])
    history.schedule()
    history.at(2)

    result = await asked(history)

    assert (result.reproduced, summary(result.rerun)) == (True, (3, 0, 1, 0, 3))


async def test_a_recorded_change_of_policy_keeps_the_fields_that_are_not_given(asked):
    history = History(node("n1"), pod("a"))
    history.publish([PolicyChanged(policy=Policy(evictions=False))])
    history.at(1, pod("urgent", priority=URGENT))
    history.at(2)

    kept = await asked(history, policy={"placement": "spread"})
    overridden = await asked(history, policy={"evictions": True})

    assert (kept.rerun.total.evictions, overridden.rerun.total.evictions) == (0, 1)


async def test_pods_on_a_removed_node_start_a_later_period_pending(asked):
    history = History(node("n1"), node("n2"), pod("a"), pod("b"))
    since = history.state.chain.offset
    history.at(2, gone=[pod("a")])
    history.at(3, gone=[pod("b")])
    history.at(9)

    result = await asked(history, since=since, removed=[("Node", "n2")])

    assert (result.reproduced, summary(result.recorded)) == (True, (0, 0, 0, 0, 5))
    assert summary(result.rerun) == (1, 0, 2, 0, 5)


async def test_a_volume_is_attached_where_the_rerun_puts_its_pod(asked):
    def user(name):
        needs = changed(pod(name).needs, claims=(ClaimUse(name=name),))
        return changed(pod(name), namespace="default", needs=needs)

    objects = *storage.csi_disk("a"), *storage.csi_disk("b"), storage.csi_node("n1", 1)
    history = History(node("n1"), *map(slim, objects))
    history.at(1, user("a"))
    history.at(2, slim(storage.attachment("a", "n1")), user("b"))
    history.at(3)

    result = await asked(history, applied=[node("n0")])

    assert (result.recorded.total.never_started, result.rerun.total.never_started) == (1, 0)
