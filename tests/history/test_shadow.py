import pytest

from headrace.core.engine.decide import decide
from headrace.history.shadow import ShadowScheduler, report
from headrace.history.shadow_policy import DEFAULT_PATIENCE_MS, marked
from headrace.log.interface import Entry, Message
from headrace.log.opening import open_log
from headrace.simulation.cluster import Simulation
from headrace_schemas import (
    Claimed,
    EventBatch,
    ObjectUpserted,
    Policy,
    SyncFinished,
    SyncStarted,
    Ticked,
)
from headrace_schemas.groups import Membership, Owner, PodGroup, Reference
from headrace_schemas.queues import Allowance, Queue
from testbed.workload.fleet import make_nodes
from testbed.workload.menu import MENU
from tests.history.explain.shortened import trim_to
from tests.history.small_objects import GROUPS, changed, node, pod
from tests.history.stored import no_progress, space_snapshots


class Watched(Simulation):
    """A cluster as a shadow's informer logs it."""

    def __init__(self, *objects, policy=None):
        super().__init__(policy or marked(Policy()), 1_000_000, keep_log=True)
        self.create(objects)

    def place(self, *pods_and_nodes):
        """In one batch, as when the other scheduler is quicker than we are."""
        created = [each for each, _ in pods_and_nodes]
        self.create([*created, *(changed(each, node=name) for each, name in pods_and_nodes)])

    def wait(self, length_ms=DEFAULT_PATIENCE_MS):
        self.now_ms += length_ms
        self.publish([Ticked()])

    def judged(self):
        judge = ShadowScheduler()
        entries = (Entry(offset, each.type, each.value) for offset, each in enumerate(self.log))
        found = [difference for entry in entries for difference in judge.read(entry)]
        return found, judge.counts.model_dump(exclude_defaults=True)


def test_each_pod_of_a_batch_is_judged_on_the_state_just_before_it():
    cluster = Watched(node("n1", 4), node("n2", 4))
    cluster.place((pod("a"), "n1"), (pod("b"), "n2"), (pod("c", 3), "n1"), (pod("d", 3), "n2"))

    (found,), tally = cluster.judged()

    assert tally == {"placed": 4, "agreed": 3, "other_node": 1}
    assert (found.subject, found.their_node, found.our_node) == ("ns/b", "n2", "n1")
    assert found.message == "n2 had 4 GPUs free, and n1 had 3 GPUs free"
    assert found.offset == len(cluster.log) - 1


async def test_a_trimmed_log_is_judged_from_its_snapshot(tmp_path, monkeypatch):
    space_snapshots(monkeypatch, 1)
    cluster = Watched(node("n1", 4), node("n2", 4), pod("b"))
    cluster.place((pod("a"), "n1"))
    cluster.wait(1)
    async with open_log(tmp_path / "log.db", write=True) as log:
        await log.history.append(cluster.log)
        kept = await trim_to(log, tmp_path, 0)
        cluster.create([changed(pod("b"), node="n2")])
        await log.history.append(cluster.log[-1:])

        found = await report(log, DEFAULT_PATIENCE_MS, 10, no_progress)

    assert (found.first_offset, found.counts["placed"]) == (kept + 1, 1)
    assert found.differences == cluster.judged()[0][-1:]
    assert found.differences[0].message == "n2 had 4 GPUs free, and n1 had 3 GPUs free"


def test_a_pod_over_its_queues_limit_would_have_stayed_pending():
    queue = Queue(name="default-queue", uid="q", gpu=Allowance(quota=1000, limit=1000))
    cluster = Watched(node("n1", 4), queue)
    cluster.place((pod("a"), "n1"), (pod("b"), "n1"))

    (found,), _ = cluster.judged()

    assert (found.kind, found.subject, found.reason) == ("left_pending", "ns/b", "OverLimit")
    assert "limit 1" in found.message


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (["n2", "n1"], {"placed": 2, "agreed": 2}),
        (["n1"], {"placed": 1, "left_pending": 1}),
    ],
    ids=["whole, in any order", "partial"],
)
def test_gangs_are_judged_as_gangs(nodes, expected):
    group = PodGroup(namespace="ns", name="g", uid="g", source=GROUPS, min_member=2)
    member = Membership(group=Reference(collection=GROUPS, name="g"))
    gang = [pod(name, membership=member) for name in ("g-0", "g-1")]
    cluster = Watched(*map(node, nodes), group, *gang)
    cluster.create(changed(each, node=name) for each, name in zip(gang, nodes, strict=False))

    assert cluster.judged()[1] == expected


def test_what_we_would_place_is_told_once_and_takes_no_room():
    cluster = Watched(node("n1"), pod("overlooked"))
    for _ in range(3):
        cluster.wait()
    cluster.place((pod("b"), "n1"))

    (found,), tally = cluster.judged()

    assert (found.kind, found.subject, found.our_node) == ("would_place", "ns/overlooked", "n1")
    assert tally == {"placed": 1, "agreed": 1, "would_place": 1}


def test_a_scheduler_that_is_merely_slower_does_not_differ():
    cluster = Watched(node("n1"), pod("a", node="n1"), pod("b"))
    cluster.wait(100 * DEFAULT_PATIENCE_MS)
    cluster.wait(DEFAULT_PATIENCE_MS - 1)
    cluster.delete([pod("a")])
    cluster.wait(DEFAULT_PATIENCE_MS - 1)
    cluster.create([pod("b", node="n1")])

    assert cluster.judged() == ([], {"placed": 1, "agreed": 1})


def test_evictions_that_we_would_make_name_their_cause():
    cluster = Watched(node("n1"), pod("low", node="n1"), pod("high", priority=90))
    cluster.wait()

    (evicted, placed), _ = cluster.judged()

    assert (evicted.kind, evicted.subject, evicted.their_node) == ("would_evict", "ns/low", "n1")
    assert "Preempted by job ns/high" in evicted.message
    assert (placed.kind, placed.subject) == ("would_place", "ns/high")


def test_partitions_that_we_would_make_name_their_slices():
    (mig_node,) = [each for each in make_nodes(5) if each.dialect == "nos-mig"]
    cluster = Watched(mig_node, changed(pod("a"), needs=MENU["nos-mig"][0].needs))
    cluster.wait()

    found = {each.kind: each for each in cluster.judged()[0]}

    assert found.keys() == {"would_place", "would_partition"}
    assert found["would_partition"].subject == mig_node.name
    assert "nvidia.com/mig-1g.5gb" in found["would_partition"].message


def test_a_pod_is_judged_even_if_it_has_overtaken_its_owner():
    owned = Membership(owner=Owner(collection="ReplicaSet.apps", name="web", uid="web"))
    cluster = Watched(node("n1"))
    cluster.publish([SyncStarted(kind="ReplicaSet.apps"), SyncFinished(kind="ReplicaSet.apps")])
    cluster.place((pod("a", membership=owned), "n1"))

    assert cluster.judged()[1] == {"placed": 1, "agreed": 1}


def test_only_placements_that_the_followed_scheduler_was_seen_to_make_are_judged():
    cluster = Watched(node("n1", 8), pod("pinned", node="n1"))
    cluster.place((pod("foreign", scheduler_name="other"), "n1"))
    missed = ObjectUpserted(object=pod("missed", node="n1"))
    cluster.publish([SyncStarted(kind="Pod"), missed, SyncFinished(kind="Pod")])
    superseded = cluster.state.chain.informer.epoch
    cluster.append(Message.of(Claimed(role="informer", owner="next")))
    late = ObjectUpserted(object=pod("fenced", node="n1"))
    cluster.append(Message.of(EventBatch(epoch=superseded, time_ms=0, events=(late,))))

    assert cluster.judged() == ([], {"unjudged": 1})


def test_an_allocator_finds_nothing_to_do_in_a_shadows_log():
    assert decide(Watched(node("n1"), pod("a"), policy=Policy()).state) is not None
    assert decide(Watched(node("n1"), pod("a")).state) is None


def test_a_clock_that_is_set_uses_up_no_patience_and_a_resent_batch_counts_once():
    cluster, day_ms = Watched(node("n1"), pod("a")), 86_400_000
    epoch, set_to_ms = cluster.state.chain.informer.epoch, cluster.now_ms + day_ms

    def tick(seq, time_ms, stepped_ms=None):
        batch = EventBatch(epoch=epoch, seq=seq, time_ms=time_ms, stepped_ms=stepped_ms, events=())
        cluster.append(Message.of(batch))

    tick(0, set_to_ms - day_ms)
    tick(1, set_to_ms, day_ms)
    tick(0, set_to_ms - day_ms)
    tick(2, set_to_ms + 1)
    assert cluster.judged()[0] == []

    tick(3, set_to_ms + 1 + DEFAULT_PATIENCE_MS)

    (found,) = cluster.judged()[0]
    assert (found.kind, found.time_ms) == ("would_place", set_to_ms + 1 + DEFAULT_PATIENCE_MS)
