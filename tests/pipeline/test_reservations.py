"""A Reservation and a NextJob on a real API server, with no more rights than the chart gives."""

from contextlib import suppress
from types import SimpleNamespace

from headrace.clock import now_ms, timestamp
from headrace.core.fork import fork
from headrace.core.reservation_status import reservation_statuses
from headrace.pipeline.binder.reservation_statuses import REFRESH_S, RESYNC_S, ReservationStatuses
from headrace.pipeline.informer import role
from headrace.pipeline.informer.pool_ownership import shown_to
from headrace.web.nodes import node_detail
from headrace.web.queries import NodeQuery
from headrace_schemas import Reservation
from testbed.controllers import start_pod, terminating
from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.manifests import node, pod
from testbed.notices import events, node_of, told
from testbed.sharing import install_crds, next_job, queue, reservation
from testbed.waiting import eventually
from tests.core.engine.world import START_MS, World

HOUR_MS = 3_600_000


def job(name, team, preemptible=False, **fields):
    word = "preemptible" if preemptible else "non-preemptible"
    labels = {"kai.scheduler/queue": team, "kai.scheduler/preemptibility": word}
    return pod(name, labels=labels, **fields)


def test_a_reservation_from_before_its_start_to_its_end(api, kubeconfig, tmp_path):
    def status(kind="Reservation", name="demo"):
        return api.get(kind, name).get("status", {})

    def move(**times):
        spec = {name: timestamp(now_ms() + ms) for name, ms in times.items()}
        api.patch("Reservation", "demo", {"spec": spec})

    install_crds(api)
    api.create(node("n1", gpus=3, labels={"gpu": "h100"}), queue("team", quota=8))
    api.create(queue("serving", quota=8), job("old", "team", True, nodeName="n1"))
    start, end = (timestamp(now_ms() + hours * HOUR_MS) for hours in (1, 2))
    where = {"nodeSelector": {"gpu": "h100"}, "count": 1}
    api.create(reservation("demo", start, end, queues=["serving"], **where))
    api.create(job("short", "team", activeDeadlineSeconds=600), job("spot", "team", True))
    api.create(job("long", "team"), job("urgent", "team"))
    log = str(tmp_path / "log.db")

    with headrace_run(log, kubeconfig, tmp_path) as processes:
        eventually(lambda: node_of(api, "short") and node_of(api, "spot"))
        start_pod(api, "spot")
        eventually(lambda: told(api, "long", f"in Reservation demo from {start}"))
        assert eventually(lambda: events(api, "spot", "WillBeEvicted")) == [
            f"It was placed as a last resort, and will be evicted at {start}, "
            "when Reservation demo starts"
        ]
        assert api.get("Pod", "spot")["metadata"]["annotations"]["headrace.io/yields-to"] == "demo"
        eventually(lambda: status().get("nodes") == ["n1"])
        assert status()["phase"] == "Scheduled"
        assert status()["inTheWay"] == [{"job": "default/old", "queue": "team", "node": "n1"}]
        assert "expectedFree" not in status()

        # Only time passes between this edit and the start.
        move(start=2000)
        assert eventually(lambda: events(api, "spot", "Evict")) == [
            "Evicted because Reservation demo has started"
        ]
        eventually(lambda: status()["phase"] == "Active")
        api.create(job("chat", "serving"), next_job("paper", "default/urgent"))
        assert list(terminating(api)) == ["spot"]
        api.delete("Pod", "spot")
        eventually(lambda: node_of(api, "chat"))
        api.delete("Pod", "chat")
        eventually(lambda: told(api, "long", "in Reservation demo until"))
        eventually(lambda: status("NextJob", "paper").get("phase") == "Waiting")

        move(end=2000)
        eventually(lambda: node_of(api, "urgent") and status()["phase"] == "Ended")
        assert (node_of(api, "long"), list(terminating(api))) == (None, [])
        stop_cleanly(*processes)

    audit = report("audit", log)
    assert (audit["violations"], audit["notice_counts"]) == ([], {"PutNext": 1})
    assert report("replay", log)["diverged"] == 0


def test_a_status_is_written_when_it_changes_and_seldom_for_a_pod():
    def window(start_s):
        start, end = timestamp(START_MS + start_s * 1000), timestamp(START_MS + HOUR_MS)
        return reservation("work", start, end, nodes=["n1"])

    def written(now_s):
        due = statuses.due([fork(world.state)], now_s)
        return [(each.fields["phase"], each.fields["jobsInTheWay"]) for each in due]

    world, statuses = World(node("n1", gpus=8), window(600)), ReservationStatuses()
    assert written(0) == [("Scheduled", 0)]

    world.add(pod("a", nodeName="n1"))
    assert written(1) == []
    assert written(REFRESH_S) == [("Scheduled", 1)]
    assert written(2 * REFRESH_S) == []

    world.add(window(60))
    assert written(2 * REFRESH_S + 1) == []
    world.tick(60)
    assert written(2 * REFRESH_S + 2) == [("Active", 1)]
    assert written(RESYNC_S) == [("Active", 1)]


async def test_the_log_ticks_each_second_only_in_the_last_minute_before_a_start(monkeypatch):
    now_s, ticks = 0, []

    async def sleep(seconds):
        nonlocal now_s
        if (now_s := now_s + seconds) > 700:
            raise TimeoutError

    async def emit(_):
        ticks.append(now_s)

    monkeypatch.setattr(role, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(role, "time", SimpleNamespace(monotonic=lambda: now_s))
    writer = SimpleNamespace(wake_ms=600_000, publisher=SimpleNamespace(emit=emit))

    with suppress(TimeoutError):
        await role._tick(writer, SimpleNamespace(now_ms=lambda: now_s * 1000), lambda: True)

    assert ticks == [*range(60, 541, 60), *range(541, 602), 661]


def test_pools_share_named_nodes_and_one_of_them_chooses_for_a_count():
    window = {"start_ms": START_MS, "end_ms": START_MS + HOUR_MS}
    named = Reservation(name="named", uid="1", nodes=("a1", "b1", "c1"), **window)
    counted = Reservation(name="counted", uid="2", selector=(), count=1, pool="b", **window)
    worlds = {pool: World(node(f"{pool}1"), node(f"{pool}2")) for pool in "ab"}
    for pool, world in worlds.items():
        world.sim.create([shown_to(pool, named), shown_to(pool, counted)])
        world.settle()

    found = reservation_statuses(*(world.state for world in worlds.values()))

    assert (found["named"].nodes, found["named"].unknown_nodes) == (("a1", "b1"), ("c1",))
    assert found["counted"].nodes == ("b2",)
    detail = node_detail(worlds["b"].state, NodeQuery(name="b2"))
    assert [each["name"] for each in detail["reservations"]] == ["counted"]
