import csv
import random
from pathlib import Path

import pytest

from tests.cli.inputs import write

HEADER = "job_id,submission_time,duration,num_gpu"


def command(*jobs, nodes=2, more=""):
    rows = "".join(f"n{i},64000,262144,8\n" for i in range(nodes))
    write("nodes.csv", f"sn,cpu_milli,memory_mib,gpu\n{rows}")
    write("jobs.csv", "\n".join((HEADER + more, *jobs)))
    return "simulate", "--nodes", "nodes.csv", "--jobs", "jobs.csv", "--schedule", "out.csv"


def schedule():
    with Path("out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["job", "node", "gpus", "start", "end"]
    return [(job, node, *map(int, numbers)) for job, node, *numbers in rows]


def test_jobs_queue_and_a_large_one_is_a_gang(headrace):
    jobs = "a,0,100,8", "gang,10,50,11", "gang-0,200,0,0"

    figures = headrace(*command(*jobs), "--json").json

    assert [(job, *rest) for job, _, *rest in schedule()] == [
        ("a", 8, 0, 100),
        ("gang", 8, 100, 150),
        ("gang", 3, 100, 150),
        ("gang-0", 0, 200, 201),
    ]
    assert (figures["wait_mean_s"], figures["gang_wait_mean_s"]) == (30, 90)


def test_jobs_of_which_nothing_is_known_start_in_the_order_of_the_file(headrace):
    headrace(*command(*(f"{name},5,10,8" for name in "zbya"), nodes=1))

    assert [job for job, *_ in schedule()] == list("zbya")


@pytest.mark.parametrize("queue", ["", "team"])
def test_an_evicted_job_starts_again_from_nothing(headrace, queue):
    jobs = f"low,0,7200,16,-5,{queue}", f"high,3600,60,8,0,{queue}"

    figures = headrace(*command(*jobs, more=",priority,queue"), "--log", "log.db", "--json").json

    runs = sorted({(start, end, job) for job, _, _, start, end in schedule()})
    assert runs == [(0, 3600, "low"), (3600, 3660, "high"), (3660, 10_860, "low")]
    assert (figures["evictions"], figures["lost_gpu_hours"]) == (1, 16)
    assert headrace("audit", "--log", "log.db", "--json").json["violations"] == []


def test_a_job_that_is_too_large_holds_up_nobody_and_is_pointed_out(headrace):
    result = headrace(*command("huge,0,10,17", "small,500,10,1"), "--json")

    assert (result.json["finished"], result.json["never_started"]) == (1, 1)
    assert "1 of the jobs never started. trace/huge-0" in result.err


@pytest.mark.parametrize("limits", [False, True])
def test_no_decision_depends_on_a_run_time_that_nobody_declared(headrace, limits):
    """Whatever has not ended by some moment might run for any time: the log so far is the same."""
    chance, moment_s = random.Random(1), 40_000
    jobs = [
        [f"j{i}", i * 500, chance.randrange(60, 15_000), chance.choice([1, 1, 2, 4, 8, 16])]
        + [chance.randrange(15_000, 45_000)] * limits
        for i in range(90)
    ]

    def run(log):
        rows = (",".join(map(str, job)) for job in jobs)
        headrace(*command(*rows, nodes=3, more=",time_limit" * limits), "--log", log)
        records = headrace("events", "--log", log).json_lines
        return [each for each in records if each.get("time_ms", 0) <= moment_s * 1000], schedule()

    before, first = run("first.db")
    ended = {job for job, *_, end in first if end <= moment_s}
    for job in jobs:
        job[2] += 0 if job[0] in ended else chance.randrange(1, 9000)
    after, second = run("second.db")

    assert 20 < len(ended) < 70
    assert after == before
    assert [row[:4] for row in second] != [row[:4] for row in first]
    assert headrace("replay", "--log", "second.db", "--json").json["diverged"] == 0


@pytest.mark.parametrize(
    ("job", "arguments", "cause"),
    [
        ("a,0,1,1,", "--pods jobs.csv", "either --pods or --jobs"),
        ("a,0,1,1,", "--fill", "--fill is for --pods"),
        ("a,0,1,1,", "--schedule jobs.csv", "is also --jobs"),
        ("a,0,,1,", "", "line 2, column duration"),
        ("a,0,1h,1,", "", "line 2, column duration"),
        ("a,-1,1,1,", "", "column submission_time"),
        ("a,0,1,99999999,", "", "from 0 to 32,768"),
        ("a,0,1,1,-high", "", "column priority"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(headrace, job, arguments, cause):
    assert cause in headrace(*command(job, more=",priority"), *arguments.split()).refusal
    assert not Path("out.csv").exists()
