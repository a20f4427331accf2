import asyncio
import csv
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.core.fold.stories import cluster, node, pod, tick
from tests.history.audit.planting import HOUR_MS, bind, plant, queue, queued
from tests.history.stored import store


def stored(sim):
    asyncio.run(store(Path("log.db"), sim.log))
    return "log.db"


def test_the_demo_is_clean_and_its_head_shows_a_later_cut(headrace, demo_log):
    result = headrace("audit", "--log", demo_log, "--json")
    head, records = result.json["head"], result.json["records"]
    assert (result.status, result.json["violations"], result.json["notices"]) == (0, [], [])
    shown = headrace("audit", "--log", demo_log, "--head", f" {head.upper()}\n")
    assert (shown.status, shown.out.split()[:2], shown.out.split()[-1]) == (
        0,
        ["No", "violations"],
        head,
    )
    with closing(sqlite3.connect(demo_log)) as db, db:
        db.execute("DELETE FROM log WHERE offset = ?", (records - 1,))

    cut = headrace("audit", "--log", demo_log, "--head", head, "--json")

    assert (cut.status, cut.json["violation_counts"]) == (1, {"Truncated": 1})


def test_a_simulated_trace_is_clean(headrace):
    Path("nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu\nn,64000,99999,2\n")
    rows = (
        f"p{i},1000,100,1,{300 + 100 * (i % 8)},{i * 900},{i * 900 + 3600}\n" for i in range(20)
    )
    heading = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n"
    Path("pods.csv").write_text(heading + "".join(rows))
    headrace("simulate", "--nodes", "nodes.csv", "--pods", "pods.csv", "--log", "log.db")

    found = headrace("audit", "--log", "log.db", "--json").json

    assert (found["violations"], found["notices"], found["decisions"] >= 20) == ([], [], True)


def test_a_violation_is_shown_with_its_offset_and_figures(headrace):
    sim = cluster(node("n"), pod("a"), pod("b\x1b[2J"))
    plant(sim, bind("a", 0), bind("b\x1b[2J", 0))

    shown = headrace("audit", "--log", stored(sim))
    (found,) = headrace("audit", "--log", "log.db", "--json").json["violations"]

    assert shown.status == 1
    assert shown.out.splitlines()[3].split()[:5] == [
        "4",
        "Overcommit",
        "n",
        "With",
        r"ns/b\x1b[2J,",
    ]
    assert found.keys() == {"offset", "kind", "subject", "message", "figures"}
    assert (found["offset"], found["figures"]["used"], found["figures"]["capacity"]) == (
        4,
        2000,
        1000,
    )


def test_the_three_forms_of_a_list_agree(headrace, demo_log, monkeypatch):
    monkeypatch.setattr("headrace.cli.views.verify.ROWS_PER_TABLE", 3)
    listing = "audit", "--log", demo_log, "--list", "decisions", "--action", "evict"

    rows = headrace(*listing, "--json").json["decisions"]
    cells = list(csv.DictReader(headrace(*listing, "--csv").out.splitlines()))
    table = [line.split()[5] for line in headrace(*listing).out.splitlines() if " evict " in line]

    assert [row["pod"] for row in rows] == [row["pod"] for row in cells] == table
    assert (len(rows), rows[0]["cards"], cells[0]["cards"]) == (4, [6, 7], "6|7")
    assert headrace(*listing, "--queue", "serving", "--json").json == {"decisions": []}


def test_gpu_hours_in_each_form_and_no_name_becomes_a_formula(headrace):
    name = '=SUM(A1,"x")'
    sim = cluster(node("n"), queue(name), queued("a", name, milli=500))
    sim.schedule()
    tick(sim, 3 * HOUR_MS)
    listing = "audit", "--log", stored(sim), "--list", "gpu-hours"

    found = headrace(*listing, "--json").json
    cells = list(csv.reader(headrace(*listing, "--csv").out.splitlines()))

    assert (found["queues"], found["gpu_hours"]) == (
        {name: {"parent": None, "gpu_hours": 1.5}},
        1.5,
    )
    assert found["until_ms"] - found["since_ms"] == 3 * HOUR_MS
    assert cells == [["queue", "parent", "gpu_hours"], [f"'{name}", "", "1.500000"]]
    assert "1.50 in all, from 2023-11-14T22:13:20Z" in headrace(*listing).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--head 12", "is not an offset, a colon and 64 hex digits"),
        ("--queue a", "--queue is for listings"),
        ("--csv", "--csv is for listings"),
        ("--list decisions --head 1", "takes no --head"),
        ("--list decisions --csv --json", "both given"),
        ("--list decisions --action kill", "there is no action"),
        ("--list gpu-hours --action bind", "do not go by action"),
        ("--list decisions --since 9 --until 8", "later than --until"),
        ("--list decisions --since 2026-01-02T00:00Z --until 2026-01-01T00:00Z", "later than"),
        ("--list decisions --until yesterday", "is not a time with a zone"),
        ("--list decisions --json", "absent.db"),
    ],
)
def test_bad_input_is_refused(headrace, arguments, cause):
    assert cause in headrace("audit", "--log", "absent.db", *arguments.split()).refusal
