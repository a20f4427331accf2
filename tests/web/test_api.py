import json
import re
import weakref
from pathlib import Path

import pytest

from headrace.core.engine.decide import decide
from headrace.core.snapshot import encode, restore
from headrace.history.explain.explanation import explain
from headrace.log.cursor import break_cycles
from headrace.log.interface import Message
from headrace.log.snapshot_writer import write_snapshots
from headrace.simulation.demo import pods, queue, whole
from headrace.web.api import ROUTES
from headrace_schemas import Claimed
from testbed.waiting import eventually
from tests.history.explain.shortened import afresh, trim_to
from tests.history.stored import no_progress, space_snapshots
from tests.web.dashboard import fetch
from tests.web.story import MARKUP, SCENE_MS, START_MS, crowd, story, submit

MANUAL = Path(__file__).parents[2] / "docs/dashboard.md"


def gpus_by_queue(state, figure="allocated"):
    return {row["name"]: row[figure]["gpu"] for row in state["queues"]}


def names(found):
    return [node["name"] for node in found["nodes"]]


def pages(shown, **query):
    rows, more = [], {}
    while True:
        page = shown.get("decisions", **query, **more)
        rows += page["decisions"]
        if page["cursor"] is None:
            return rows
        more = {"cursor": page["cursor"]}


def test_the_state_is_that_of_the_offset_or_the_time(shown, told):
    borrowed, latest = shown.get("state", at=told.borrowed), shown.get("state")

    assert gpus_by_queue(borrowed) == {"science": 16, "research": 0, "vision": 16}
    assert gpus_by_queue(latest) == {"science": 16, "research": 4, "vision": 12}
    assert (latest["offset"], latest["time_ms"]) == (told.settled, START_MS + 3 * SCENE_MS)
    assert (latest["nodes"], latest["pods"]) == (3, {"bound": 8, "pending": 3})
    assert [latest[total]["gpu"] for total in ("capacity", "allocated", "request")] == [17, 16, 22]
    for time in ("2026-01-05T00:15:00Z", "2026-01-05T01:15:00+01:00", "2026-01-05t01:15:00 01:00"):
        assert shown.get("state", at=time) == borrowed


@pytest.mark.parametrize(
    ("at", "minute"),
    [("2026-01-05", 0), ("2026-01-05 00:15", 10), ("2026-01-05 00:20:00 UTC", 20), ("15m", 10)],
)
def test_a_time_is_taken_as_the_commands_take_it(shown, at, minute):
    assert shown.get("state", at=at)["time_ms"] == START_MS + minute * 60_000


def test_a_time_that_is_yet_to_come_moves_with_the_log(serve):
    sim, shown = story().sim, serve()
    assert shown.get("state", at="2026-01-05T00:31:30Z")["offset"] == -1

    for job in ("vision/at-31", "vision/at-32"):
        shown.record(submit(sim, job))

        assert shown.get("state", at="2026-01-05T00:31:30Z")["time_ms"] == START_MS + 31 * 60_000


def test_any_order_of_moves_gives_the_same_states(shown, told, serve, monkeypatch):
    offsets = range(told.settled + 1)
    forwards = {at: shown.get("nodes", at=at) for at in offsets}
    other = serve(told.sim.log)
    space_snapshots(monkeypatch, 1000)
    other.run(write_snapshots(other.log, no_progress))

    for at in sorted(offsets, key=lambda at: at * 7 % 11):
        assert other.get("nodes", at=at) == forwards[at]


def test_a_queue_keeps_its_colour_when_others_come_and_go(serve):
    sim, borrowed, *_ = story()
    sim.create([queue("audio", 1)])
    sim.delete([queue("research", 9)])
    shown = serve(sim.log).indexed()

    assert shown.get("state")["colours"] == {"vision": 2, "audio": 3}
    assert shown.get("state", at=borrowed)["colours"] == {"research": 1, "vision": 2}
    assert [(q["name"], q["colour"]) for q in shown.get("history")["queues"]] == [
        ("research", 1),
        ("vision", 2),
    ]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"q": "a100 N2"}, ["n2"]),
        ({"q": "kubernetes.io/hostname=odd"}, ["odd"]),
        ({"q": "vision/sweep-0"}, ["n1"]),
        ({"q": '"a10"'}, []),
        ({"q": '"A100" "sweep-0"'}, ["n1"]),
        ({"only": "free"}, ["odd"]),
        ({"only": "shared"}, []),
        ({"only": "faulty"}, []),
    ],
)
def test_nodes_are_filtered(shown, query, found):
    assert names(shown.get("nodes", **query)) == found


def test_a_node_shows_who_leaves_and_who_comes(shown, told):
    (name,) = names(shown.get("nodes", at=told.reclaimed, only="changing"))
    node = shown.get("node", name=name, at=told.reclaimed)

    assert sorted((pod["queue"], pod["stage"]) for pod in node["pods"]) == [
        *[("research", "waiting")] * 2,
        *[("vision", "bound")] * 2,
        *[("vision", "terminating")] * 2,
    ]


def test_a_large_map_sends_each_look_of_a_card_once(serve):
    found = serve(crowd(300)).get("nodes")

    assert (len(found["nodes"]), found["nodes"][-1]["cards"]) == (300, [0] * 8)
    assert found["cards"] == [{"parts": [], "fault": None, "cutting": False}]


def test_pending_jobs_have_reasons_and_pages(shown, told):
    found = shown.get("pending")
    gang = shown.get("pending", at=told.reclaimed, reason="WaitingForRoom")["jobs"]

    assert (found["total"], found["reasons"]) == (3, {"PodSchedulingErrors": 3})
    assert found["jobs"][0]["name"] == "vision/sweep-8"
    assert MARKUP in found["jobs"][0]["message"]
    assert shown.get("pending", skip=1, limit=1)["jobs"] == found["jobs"][1:2]
    assert shown.get("pending", q="sweep-8 insufficient")["jobs"] == found["jobs"][:1]
    assert [(job["name"], job["pod_count"], job["wanted"]["gpu"]) for job in gang] == [
        ("research/tune", 2, 4)
    ]


def test_decisions_come_newest_first_and_can_be_searched(shown, told):
    rows = pages(shown)
    (reclaim,) = pages(shown, q="RECLAIM tune")

    assert [row["offset"] for row in rows] == sorted((row["offset"] for row in rows), reverse=True)
    assert sum(step["step"] == "bind" for row in rows for step in row["steps"]) == 10
    assert (reclaim["kind"], reclaim["job"]) == ("evict", "research/tune")
    assert pages(shown, kind="evict") == [reclaim]
    assert pages(shown, at=told.borrowed) == [r for r in rows if r["offset"] <= told.borrowed]


@pytest.mark.parametrize(
    "limit", ["RECORDS_PER_READ", "MAX_RECORDS_SEARCHED", "MAX_DECISION_BYTES_SEARCHED"]
)
def test_pages_lose_and_repeat_nothing_however_short(shown, monkeypatch, limit):
    rows = pages(shown)
    monkeypatch.setattr(f"headrace.web.decisions.{limit}", 2)

    assert pages(shown, limit=3) == rows


def test_a_fenced_decision_is_shown_to_have_had_no_effect(serve):
    sim = story().sim
    sim.create(pods("vision/late", 1, whole(0), sim.now_ms))
    late = decide(sim.state)
    sim.append(Message.of(Claimed(role="allocator", owner="successor")))
    sim.append(Message.of(late))
    sim.schedule()

    rows = pages(serve(sim.log).indexed(), q="vision/late")

    assert [row["took_effect"] for row in rows] == [True, False]


def test_steps_visit_every_decision(shown, told):
    decisions = [at for at, message in enumerate(told.sim.log) if message.type == "Decision"]

    def steps(at, to):
        while at != (at := shown.get("step", at=at, to=to)["offset"]):
            yield at

    assert list(steps(0, "next")) == sorted({*decisions, told.settled})
    assert list(steps(decisions[-1], "previous")) == [*decisions[-2::-1], 0]


def test_an_explanation_is_that_of_the_command(shown, told):
    expected = shown.run(explain(shown.log, "research/tune", told.reclaimed, no_progress))

    found = shown.get("explain", name="research/tune", at=told.reclaimed)

    assert found == expected.model_dump(mode="json", exclude_none=True)


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("state?at=-1", 400, 'at cannot be "-1": it should be an offset, or a time'),
        ("state?at=2026-01-05T00:15:00", 400, "it should be an offset, or a time"),
        (f"state?at={'9' * 30}", 400, "it should be an offset"),
        ("state?at=9999", 400, "there is no offset 9999"),
        ("state?at=0001-01-01T00:00:00Z", 400, "the log starts at 2026-01-05T00:00:00Z"),
        ("state?at=1&at=2", 400, '"at" is given twice'),
        ("state?when=1", 400, 'no parameter "when". This route takes pool, at.'),
        ("state?pool=a100", 404, 'no pool "a100". It shows default.'),
        (f"nodes?q={'x' * 201}", 400, "at most 200 characters"),
        ("pending?limit=201", 400, "less than or equal to 200"),
        ("decisions?cursor=next", 400, 'cursor cannot be "next"'),
        ("history?resource=tpu", 400, "'gpu', 'cpu' or 'memory'"),
        ("explain", 400, "the parameter name is missing"),
        ("explain?name=a/%00", 400, "name cannot be"),
        ("explain?name=a/b%E2%80%A8c", 400, "name cannot be"),
        ("explain?name=vision/sweap-1", 404, "Did you mean vision/sweep-1"),
        ("node?name=n9", 404, "there is no node n9"),
        ("pods", 404, "there is no such route"),
    ],
)
def test_a_bad_request_is_told_its_cause(shown, path, status, cause):
    found, message = fetch(shown.url, f"/api/{path}").error

    assert (found, cause in message) == (status, True), message


def test_an_empty_log_has_empty_answers(serve):
    shown = serve()

    assert shown.get("log")["last"] == shown.get("step", to="next")["offset"] == -1
    assert shown.get("step", to="previous")["offset"] == -1
    assert shown.get("state")["nodes"] == shown.get("pending")["total"] == 0
    assert shown.get("history")["offset"] == shown.get("decisions")["decisions"] == []


def test_a_record_of_a_newer_format_stops_only_what_follows_it(serve, told):
    newer = Message("Claimed", b'{"type":"Claimed","version":3}')
    shown = serve([*told.sim.log, newer])

    assert shown.ask("state").error[0] == 503
    assert shown.get("state", at=told.settled)["nodes"] == 3
    assert "format 3" in eventually(lambda: shown.get("log")["problem"])


def test_a_log_that_is_trimmed_is_shown_from_its_oldest_state(serve, told, tmp_path, monkeypatch):
    shown = serve(told.sim.log).indexed()
    space_snapshots(monkeypatch, 1)
    kept = shown.get("nodes", at=told.reclaimed)

    assert shown.run(trim_to(shown.log, tmp_path, SCENE_MS)) == told.reclaimed

    for _ in ("while it runs", "and once it is started again"):
        assert shown.indexed().get("log")["first"] == told.reclaimed
        assert shown.get("nodes", at=told.reclaimed) == kept
        assert shown.get("history")["offset"] == list(range(told.reclaimed, told.settled + 1))
        assert min(row["offset"] for row in pages(shown)) >= told.reclaimed
        assert shown.get("step", at=told.reclaimed, to="previous")["offset"] == told.reclaimed
        assert {shown.ask("state", at=at).status for at in (0, "2026-01-05T00:10:00Z")} == {410}
        shown.stop()
        shown.start()


def test_a_fresh_start_empties_the_cluster(serve):
    sim = story().sim
    shown = serve(sim.log).indexed()
    assert shown.get("state")["nodes"] == 3

    afresh(sim)
    shown.record(sim.log)

    assert shown.get("state")["nodes"] == shown.indexed().get("history")["capacity"][-1] == 0


def test_previews_are_answered_without_a_state(serve, told, monkeypatch):
    monkeypatch.setattr("headrace.web.indexer.SAMPLES_PER_PREVIEW", told.borrowed)
    shown = serve(told.sim.log).indexed()
    monkeypatch.delattr("headrace.web.api.States.at_offset")

    assert told.borrowed in shown.get("log")["previews"]
    assert shown.get("state", at=told.borrowed)["pods"] == {"bound": 8, "pending": 1}
    assert names(shown.get("nodes", at=told.borrowed)) == ["n1", "n2", "odd"]
    assert shown.get("pending", at=told.borrowed, limit=50)["total"] == 1
    assert shown.ask("nodes", at=told.borrowed, q="n1").error == (
        500,
        "an internal error, AttributeError. Report it, with the server's output.",
    )


def test_a_state_that_is_let_go_leaves_nothing_for_the_collector():
    state = restore(encode(story().sim.state))
    job = state.pods["vision/sweep-0"].job
    # A job takes no weak reference, so one goes to something that only it holds.
    job.failed_nodes = set()
    held = weakref.ref(job.failed_nodes)

    break_cycles(state)
    del state, job

    assert held() is None


def test_a_growing_pool_on_kafka_is_followed(serve, kafka_url):
    sim = story().sim
    sim.append(Message.of(Claimed(version=2, role="allocator", owner="next", pool="a100")))
    shown = serve(sim.log, kafka_url, pools=["default", "a100"])
    assert shown.get("state")["pool"] == "a100"

    shown.record(submit(sim, "vision/late"))

    assert shown.get("state")["offset"] == len(sim.log) - 1
    assert shown.indexed().get("history")["offset"][-1] == len(sim.log) - 1
    assert [row["job"] for row in pages(shown, q="vision/late")] == ["vision/late-0"]
    assert shown.get("explain", name="vision/late-0")["pods"][0]["stage"] == "bound"


def test_the_manual_gives_every_route_with_its_parameters_and_fields(shown):
    rows = re.findall(r"^\| `(/api/\w+)` \|(.*)\|(.*)\|$", MANUAL.read_text(), re.MULTILINE)
    required = {
        "/api/node": "name=n1",
        "/api/explain": "name=vision/sweep-8",
        "/api/step": "to=next",
    }

    assert [path for path, *_ in rows] == list(ROUTES)
    for path, parameters, fields in rows:
        answer = json.loads(fetch(shown.url, f"{path}?{required.get(path, '')}").body)
        assert re.findall(r"`(\w+)`", parameters) == list(ROUTES[path][0].model_fields)[1:]
        assert path == "/api/explain" or re.findall(r"`(\w+)`", fields) == list(answer)
