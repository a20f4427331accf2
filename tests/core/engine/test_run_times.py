"""What is learned of run times, and the order that follows from it."""

import pytest

from headrace.core.engine.backfill import MAX_GUESSING_MS
from headrace.core.engine.cycle_state import Cycle
from headrace.core.fork import fork
from headrace.core.projections import run_times
from headrace.core.projections.job_index import HOUR_MS, MAX_PASSED_MS
from headrace.core.snapshot import encode, restore
from headrace.simulation.objects import gpu_queue
from headrace_schemas import Membership, Owner, QueuePolicy, Wishes
from tests.core.fold.stories import cluster, node, pod, tick


class Cluster:
    def __init__(self, *objects, gpus=8):
        self.sim, self._pods = cluster(node("n1", gpus=gpus), *objects), {}

    def submit(self, name, gpus=1, limit_h=None, namespace="ns", owner=None, priority=0, **wishes):
        settings = Wishes(time_limit_ms=limit_h and round(limit_h * HOUR_MS), **wishes)
        membership = Membership(wishes=settings, owner=owner)
        made = pod(name, gpus, created_ms=self.sim.now_ms, membership=membership, priority=priority)
        self._pods[name] = made.model_copy(update={"namespace": namespace})
        self.sim.create([self._pods[name]])
        return self.sim.state.pods[self._pods[name].key].job

    def start(self):
        return [bind.pod.partition("/")[2] for bind in self.sim.schedule()]

    def end(self, name, after_h=0):
        tick(self.sim, round(after_h * HOUR_MS))
        self.sim.delete([self._pods.pop(name)])

    def has_run(self, name, *hours, **details):
        for index, each in enumerate(hours):
            self.submit(f"{name}-{index}", **details)
            assert self.start()
            self.end(f"{name}-{index}", each)

    def hours_left(self, job):
        left = self.sim.state.run_times.remaining(job, self.sim.now_ms)
        return left and round(left.quantile_ms(50) / HOUR_MS, 3)


def test_the_narrowest_kind_that_has_enough_samples_counts():
    sweep, c = Owner(collection="Job.batch", name="train-7", uid="u"), Cluster()
    assert c.hours_left(c.submit("first")) is None
    c.end("first")
    c.has_run("any", 9, 9, 9, 9, 9, 9, namespace="elsewhere", gpus=4)
    c.has_run("train", 2, 2, 2, 2)
    c.has_run("part", 1, 1, 1, owner=sweep)
    c.has_run("eval", 3, 3, 3, 3, 3, 3, 3, 3)
    c.has_run("wide", 5, 5, 5, gpus=2)
    c.has_run("rare", 7, 7)

    assert c.hours_left(c.submit("x", owner=sweep)) == 1
    assert c.hours_left(c.submit("train-28391040-x7k2p")) == 2
    assert c.hours_left(c.submit("rare-9")) == 3
    assert c.hours_left(c.submit("new", gpus=2)) == 5
    assert c.hours_left(c.submit("stranger", gpus=4, namespace="third")) == 9
    web = Owner(collection="ReplicaSet.apps", name="web", uid="web")
    assert c.hours_left(c.submit("web-1", owner=web)) is None


def test_the_longer_it_has_run_the_longer_it_has_left():
    c = Cluster()
    c.has_run("j", 1, 1, 1, 1, 10, 10, 10)
    job = c.submit("j-9")
    c.start()

    left = [(c.hours_left(job), tick(c.sim, hours * HOUR_MS))[0] for hours in (2, 18, 0)]

    assert left == [1, 8, 20]


def test_the_used_part_of_a_limit_is_learned_and_a_wrong_one_harms_only_its_namespace():
    c = Cluster()
    assert c.hours_left(c.submit("first", limit_h=8)) == 8
    c.end("first")
    c.has_run("loose", 1, 2, 3, limit_h=8)
    assert c.hours_left(c.submit("loose-9", limit_h=4)) == 1
    c.end("loose-9")

    c.has_run("tight", 5, 5, 5, 5, limit_h=1, namespace="tight")

    assert c.hours_left(c.submit("tight-8", limit_h=2, namespace="tight")) == 10
    assert c.hours_left(c.submit("tight-9", namespace="tight", deadline_ms=2 * HOUR_MS)) == 2
    assert c.hours_left(c.submit("other", limit_h=2, namespace="third")) == 2


def test_a_run_that_an_eviction_cut_short_teaches_nothing():
    c = Cluster(gpus=1)
    c.submit("low")
    c.start()
    c.submit("high", priority=9)
    c.start()

    c.end("low", after_h=1)

    assert c.start() == ["high"]
    assert not c.sim.state.run_times.by_kind


def test_what_is_learned_is_bounded_and_is_in_snapshots_and_forks(monkeypatch):
    monkeypatch.setattr(run_times, "MAX_KINDS", 10)
    c = Cluster()
    for name in "abcdefghijklm":
        c.has_run(name, 1, 2, 3)
    state = c.sim.state
    learned, twin = dict(state.run_times.by_kind), fork(state)

    assert len(learned) == 10
    assert max(len(each.recent) for each in learned.values()) == run_times.MAX_SAMPLES
    assert restore(encode(state)).run_times.by_kind == learned
    c.has_run("later", 4)
    assert twin.run_times.by_kind == learned != state.run_times.by_kind


@pytest.mark.parametrize(
    ("order", "starts"),
    [(None, ["short", "unknown", "long"]), ("fifo", ["long", "unknown", "short"])],
)
def test_short_jobs_go_first_unless_a_parent_queue_is_fifo(order, starts):
    queues = gpu_queue("top", 8000), gpu_queue("default-queue", 8000, parent="top")
    c = Cluster(*queues, QueuePolicy(name="top", uid="p", order=order))
    for name, limit_h in (("long", 10), ("unknown", None), ("short", 0.5)):
        c.submit(name, limit_h=limit_h)
        tick(c.sim, 1000)

    assert c.start() == starts


def test_what_is_learned_reorders_jobs_that_wait_already_and_alike_ones_keep_their_order():
    c = Cluster(gpus=1)
    c.has_run("slow", 20, 20, 20)
    c.has_run("quick", 0.1, 0.1)
    c.submit("quick-2")
    c.start()
    for name in ("slow-9", "quick-9", "quick-3"):
        c.submit(name)
        tick(c.sim, 1000)

    c.end("quick-2", 0.1)
    c.sim.create([node("n1", gpus=3)])

    assert c.start() == ["quick-9", "quick-3", "slow-9"]


@pytest.mark.parametrize(("limit_h", "waits_h"), [(6, 10), (5000, MAX_PASSED_MS / HOUR_MS + 1)])
def test_an_endless_stream_of_short_jobs_passes_a_long_one_only_for_so_long(limit_h, waits_h):
    c = Cluster(gpus=1)
    c.submit("long", limit_h=limit_h)
    for hour in range(200):
        c.submit(f"short-{hour}", limit_h=1)
        if c.start() == ["long"]:
            break
        c.end(f"short-{hour}", after_h=1)

    assert hour == waits_h


def kept_for_a_large_job(priority, *objects):
    """One GPU is taken for 40 more days, and short jobs are known to take a minute."""
    c = Cluster(gpu_queue("default-queue", 8000), *objects, gpus=2)
    c.has_run("short", *[1 / 60] * 3)
    c.submit("old", limit_h=960, priority=90)
    c.start()
    c.submit("large", gpus=2, priority=priority)
    tick(c.sim, HOUR_MS)
    return c


def test_a_guess_lets_in_only_a_peer():
    fifo = QueuePolicy(name="default-queue", uid="p", order="fifo")
    peer, outranked, in_order = (kept_for_a_large_job(*each) for each in ([0], [60], [0, fifo]))
    overdue = kept_for_a_large_job(0)
    tick(overdue.sim, MAX_GUESSING_MS)

    for c in (peer, outranked, in_order, overdue):
        c.submit("short-9")
        assert c.start() == (["short-9"] if c is peer else [])
        c.submit("declared", limit_h=1)
        assert c.start() == ([] if c is peer else ["declared"])


@pytest.mark.parametrize(
    ("old_h", "new_h", "starts"), [(2, 3, []), (None, None, []), (None, 3, ["new"])]
)
def test_a_newer_job_passes_on_kept_nodes_only_if_it_is_shorter_and_spoils_no_plan(
    old_h, new_h, starts
):
    c = Cluster(gpu_queue("default-queue", 8000))
    c.submit("old", limit_h=old_h)
    c.start()
    large = c.submit("large", gpus=8, limit_h=10)
    tick(c.sim, HOUR_MS)

    assert c.submit("new", limit_h=new_h).order() < large.order()
    assert c.start() == starts


@pytest.mark.parametrize("names", [("short", "large", "long"), ("large", "short", "long")])
def test_nodes_are_kept_even_in_the_cycle_that_puts_a_job_in_the_way(names):
    c, asks = Cluster(), {"short": (1, 1), "large": (8, 2), "long": (1, 20)}
    for name in names:
        c.submit(name, *asks[name])
        tick(c.sim, 1000)

    assert c.start() == ["short"]


def test_jobs_that_cannot_be_let_in_are_not_tried_one_by_one(monkeypatch):
    c = kept_for_a_large_job(60)
    for index in range(200):
        c.submit(f"short-{index}")
    c.submit("declared", limit_h=100)
    tried, place_free = [], Cycle.place_free
    monkeypatch.setattr(
        Cycle,
        "place_free",
        lambda self, *args: tried.append(args[0].name) or place_free(self, *args),
    )

    assert c.start() == ["declared"]
    assert set(tried) == {"short-0", "declared"}
