import asyncio

from headrace.cli import logs
from tests.cli.morning import morning_log
from tests.core.fold.stories import cluster, fail, node, pod, tick


def test_an_evicted_and_recreated_pod_is_told_by_whom_and_what_would_help(headrace, demo_log):
    shown = headrace("explain", "vision/sweep-7", "--log", demo_log)

    assert (shown.status, shown.err) == (0, "")
    for text in (
        "Pod vision/sweep-7: pending",
        "Decided to evict for research/finetune (reclaim)",
        'queue "vision" had 16 gpu, above its fair share of 9',
        'number 2 of 2 waiting in queue "vision", after vision/sweep-6',
        "Add 1 node like a100-1: it gets a100-1-new-1.",
        "Tried too, and not enough",
        "Tolerate the taint pool=serving:NoSchedule.",
    ):
        assert text in shown.out


def test_a_gang_fits_a_narrow_terminal(on_terminal, demo_log):
    shown = on_terminal("explain", "research/finetune", "--log", demo_log)

    assert shown.startswith("Job research/finetune: 2 bound")
    assert "0   fit without evictions" in shown
    assert "…" not in shown


def test_json_of_the_past_comes_from_a_file_or_from_kafka(headrace, demo_log, kafka_url):
    asyncio.run(logs.record(kafka_url, morning_log()))

    found = [
        headrace("explain", "vision/sweep-7", "--log", log, "--at", 12, "--json").json
        for log in (demo_log, kafka_url)
    ]

    for each in found:
        assert each["pods"] == [
            {"name": "vision/sweep-7", "uid": "uid-sweep-7", "stage": "bound", "node": "a100-3"}
        ]
        assert (each["placement"]["decided_by"], "eviction" in each) == ("only_fit", False)


def test_cards_and_runners_up_are_shown_and_the_clusters_text_stays_text(headrace):
    sim = cluster(node("n1", 2), node("n2", 3), pod("a", milli=600))
    fail(sim, *sim.reserve(), cause="[red]\x1b[2J")
    tick(sim, 5000)
    sim.schedule()
    asyncio.run(logs.record("log.db", sim.log))

    shown = headrace("explain", "ns/a", "--log", "log.db").out

    assert r"Bind failed: [red]\x1b[2J" in shown
    assert "Failed bind" in shown
    assert "Cards of n2 then. binpack takes the fullest card" in shown


def test_what_cannot_be_explained_is_refused(headrace, demo_log):
    for arguments, complaint in (
        (["vision/swep-3"], "no pod or job vision/swep-3. Did you mean vision/sweep-3,"),
        (["chat-1"], "Did you mean serving/chat-1?"),
        (["vision/chat-1"], "Did you mean serving/chat-1?"),
        (["zz/qq"], "Give it as NAMESPACE/NAME"),
        (["vision/sweep-3", "--at", "5"], "vision/sweep-3 up to offset 5"),
        (["vision/sweep-3", "--at", "500"], "there is no offset 500"),
        (["vision/sweep-3", "--at", "2001-01-01T00:00:00Z"], "the log starts at"),
        (["vision/swep-3", "--job"], "no job vision/swep-3"),
        (["a/" + "b" * 2000], "cannot be a pod's or a job's name"),
        (["a/\udcff"], "cannot be a pod's or a job's name"),
    ):
        assert complaint in headrace("explain", *arguments, "--log", demo_log).refusal
