from datetime import UTC, datetime

import pytest

from headrace.core.engine.decide import decide
from headrace.errors import HeadraceError
from headrace.history.explain.log_search import NameMatcher
from headrace.log.interface import Message
from headrace_schemas import (
    EventBatch,
    Gang,
    Membership,
    ObjectDeleted,
    ObjectsConfirmed,
    Owner,
    Reference,
    SyncFinished,
    SyncStarted,
    Workload,
)
from testbed import manifests
from tests.core.engine.world import World, pending
from tests.core.fold.stories import (
    START_MS,
    append,
    claim,
    cluster,
    fail,
    node,
    pod,
    relist,
    succeed,
    tick,
)


def events(found):
    return [entry.event for entry in found.timeline]


async def test_a_whole_life_is_told_with_offsets_and_times(ask):
    sim = cluster(pod("a"))
    sim.reserve()
    tick(sim, 5000)
    sim.create([node("n1")])
    fail(sim, *sim.reserve(), cause="webhook said no")
    tick(sim, 5000)
    (bind,) = sim.reserve()
    succeed(sim, bind)
    succeed(sim, bind)
    sim.create([pod("a", node="n1", phase="Running")])
    sim.create([pod("a", node="n1", phase="Succeeded")])
    sim.delete([pod("a")])

    found = await ask(sim, "ns/a")

    assert [(each.offset, each.time_ms - START_MS, each.message) for each in found.timeline] == [
        (3, 0, "First seen"),
        (4, 0, "The cluster has no nodes"),
        (7, 5000, "Decided to bind to n1, card 0"),
        (8, 5000, "Bind failed: webhook said no"),
        (10, 10_000, "Decided to bind to n1, card 0"),
        (11, 10_000, "Bound to n1"),
        (13, 10_000, "Running"),
        (14, 10_000, "Succeeded"),
        (15, 10_000, "Deleted"),
    ]
    assert (found.pods[0].stage, found.placement.offset, found.waiting) == ("deleted", 10, None)


async def test_fenced_refused_and_repeated_decisions_are_not_told_as_done(ask):
    sim = cluster(node("n1"), pod("a"))
    late = decide(sim.state)
    claim(sim, "allocator")
    append(sim, late)
    overtaken = decide(sim.state)
    sim.create([node("n1", cordoned=True)])
    append(sim, overtaken)
    append(sim, overtaken)

    found = await ask(sim, "ns/a")

    assert [entry.message.partition("had no effect: ")[2] for entry in found.timeline[1:]] == [
        "its allocator had been replaced",
        "events had overtaken it",
    ]
    assert (events(found)[1:], found.placement) == (["ignored", "ignored"], None)


async def test_a_group_that_left_no_trace_is_folded_or_else_marked(ask, monkeypatch):
    sim = cluster(node("n1"), node("n2"), pod("a"))
    for changed in ("n1", "n2"):
        decision = decide(sim.state)
        sim.create([node(changed)])
        append(sim, decision)

    assert events(await ask(sim, "ns/a")) == ["created", "ignored", "placed"]
    monkeypatch.setattr("headrace.history.explain.explanation.MAX_GROUPS_FOLDED", 1)
    assert events(await ask(sim, "ns/a")) == ["created", "unconfirmed", "placed"]
    assert events(await ask(sim, "ns/a", 5)) == ["created", "ignored"]


async def test_a_replaced_informers_news_and_damage_are_passed_over(ask):
    sim = cluster(node("n1"), pod("a"))
    sim.schedule()
    claim(sim, "informer")
    gone = ObjectDeleted(kind="Pod", key="ns/a", uid="uid-a")
    append(sim, EventBatch(epoch=0, time_ms=START_MS, events=(gone,)))
    sim.append(Message("EventBatch", b'{"type":"EventBatch","version":1,"time_ms":1,"ns/a"'))

    assert events(await ask(sim, "ns/a")) == ["created", "placed", "bound"]


async def test_a_decision_is_not_explained_from_altered_records(ask):
    sim = cluster(node("n1"), pod("a"))
    sim.schedule()
    sim.log[3] = sim.log[3]._replace(value=sim.log[3].value.replace(b"n1", b"n2"))

    with pytest.raises(HeadraceError, match="offset 4 was not made from the records before it"):
        await ask(sim, "ns/a")


async def test_a_list_deletes_only_the_pod_that_it_lacks(ask):
    sim = cluster(pod("a"))
    sim.publish([SyncStarted(kind="Pod")])
    sim.publish([ObjectsConfirmed(kind="Pod", keys=("ns/a",))])
    sim.publish([SyncFinished(kind="Pod")])
    relist(sim, "Node")
    assert events(await ask(sim, "ns/a")) == ["created"]

    relist(sim, "Pod", pod("b"))
    assert events(await ask(sim, "ns/a")) == ["created", "deleted"]


async def test_new_figures_alone_add_no_entry(ask):
    sim = cluster(node("n1", gpus=4), pod("big", gpus=8))
    for name in "ab":
        sim.schedule()
        tick(sim, 10_000)
        sim.create([pod(name)])
    sim.schedule()

    found = await ask(sim, "ns/big")

    assert events(found) == ["created", "pending"]
    assert "at most 2 free" in found.waiting.message


async def test_a_time_shows_the_pod_as_it_was_then(ask):
    sim = cluster(pod("a"))
    sim.schedule()
    tick(sim, 60_000)
    sim.create([node("n1")])
    sim.schedule()

    found = await ask(sim, "ns/a", datetime.fromtimestamp(START_MS / 1000 + 59, UTC))

    assert (found.offset, found.time_ms, found.pods[0].stage) == (4, START_MS, "pending")


async def test_a_long_timeline_keeps_its_end(ask, monkeypatch):
    monkeypatch.setattr("headrace.history.explain.explanation.MAX_TIMELINE_ENTRIES", 2)
    sim = cluster(node("n1"), pod("a"))
    sim.schedule()

    found = await ask(sim, "ns/a")

    assert (events(found), found.timeline_truncated) == (["placed", "bound"], True)


async def test_a_gang_is_found_even_when_all_of_it_is_gone(ask):
    world = World(manifests.node("n1", 2))
    group = world.job("train", None, pending(2), minimum=2)
    world.settle()
    world.remove("train-0", "train-1", group)

    found = await ask(world.sim, "default/train")

    assert (found.kind, [each.stage for each in found.pods]) == ("job", ["deleted"] * 2)
    assert found.timeline[0].pods == ("default/train-0", "default/train-1")


async def test_an_owners_gang_is_found_by_its_jobs_name(ask):
    job = Workload(namespace="ns", name="j", uid="u", source="Job.batch", gang=Gang(min_member=2))
    membership = Membership(owner=Owner(collection="Job.batch", name="j", uid="u"))
    sim = cluster(job, *(pod(name, membership=membership) for name in ("master", "worker")))

    found = await ask(sim, "ns/pg-j-u")

    assert [each.name for each in found.pods] == ["ns/master", "ns/worker"]
    assert (await ask(sim, "ns/j")).pods == found.pods


async def test_a_pod_goes_before_a_job_of_its_name_unless_the_job_is_asked_for(ask):
    membership = Membership(group=Reference(collection="PodGroup", name="a"))
    sim = cluster(pod("a", membership=membership), pod("b", membership=membership))

    assert len((await ask(sim, "ns/a")).pods) == 1
    assert len((await ask(sim, "ns/a", as_job=True)).pods) == 2


@pytest.mark.parametrize("names", [["a"], ['ä"b'], ["train-0", "train-1", "x"]])
def test_needles_find_a_name_but_not_a_longer_one(names):
    matcher = NameMatcher("ns", names)

    for name in names:
        gone = ObjectDeleted(kind="Pod", key=f"ns/{name}", uid="1")
        assert matcher.found_in(pod(name).encode())
        assert matcher.found_in(gone.encode())
        assert not matcher.found_in(pod(f"{name}0").encode() + pod(f"0{name}").encode())
