import csv
import random
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.cli.inputs import POD_HEADER, trace, write


def made_up_trace(seed):
    chance = random.Random(seed)
    nodes = [
        f"n{i},{chance.choice([8000, 32000])},{chance.choice([16384, 65536])},{gpus},{model}"
        for i, (gpus, model) in enumerate([(2, "T4"), (4, "A10"), (8, "V100"), (0, "")] * 2)
    ]
    pods = []
    for i in range(150):
        gpus = chance.choice(["0,0", "1,250", "1,470", "1,810", "1,1000", "2,1000", "4,1000"])
        cpu, memory = chance.choice([500, 2000, 6000]), chance.choice([512, 4096, 12000])
        models, created = chance.choice(["", "", "T4", "A10|V100"]), chance.randrange(100)
        pods.append(
            f"p{i},{cpu},{memory},{gpus},{models},{created},{created + chance.randrange(80)}"
        )
    return trace(nodes, pods)


def rows(file, key):
    with Path(file).open(newline="", encoding="utf-8") as lines:
        return {row[key]: row for row in csv.DictReader(lines)}


def assert_fits(placements):
    """Judges pods that are placed at one time, by the CSV files alone."""
    nodes, pods, used = rows("nodes.csv", "sn"), rows("pods.csv", "name"), Counter()
    for placed in placements:
        pod, node = pods[placed["pod"].partition("-copy-")[0]], nodes[placed["node"]]
        cards = {int(index) for index in placed["gpus"].split("|") if index}
        assert len(cards) == int(pod["num_gpu"])
        if cards and pod["gpu_spec"]:
            assert node["model"] in pod["gpu_spec"].split("|")
        for resource in ("cpu_milli", "memory_mib"):
            used[node["sn"], resource] += int(pod[resource])
            assert used[node["sn"], resource] <= int(node[resource])
        for index in cards:
            used[node["sn"], index] += int(pod["gpu_milli"])
            assert index < int(node["gpu"])
            assert used[node["sn"], index] <= 1000
    return sum(amount for (_, part), amount in used.items() if isinstance(part, int)) / 1000


@pytest.mark.parametrize("policy", ["binpack", "spread", "value"])
@pytest.mark.parametrize("order", [(), ("--seed", 1, "--demand", 130), ("--demand", 900)])
def test_fill_overcommits_nothing_and_its_figures_add_up(headrace, policy, order):
    arguments = ("--fill", *order, "--policy", policy, "--placements", "out.csv", "--json")

    figures = headrace(*made_up_trace(seed=1), *arguments).json

    placements = rows("out.csv", "pod").values()
    assert assert_fits(placements) == figures["allocated_gpus"] > figures["gpus"] / 2
    assert len(placements) == figures["placed"] < figures["pods"]


@pytest.mark.parametrize("policy", ["binpack", "spread", "value"])
def test_timed_run_overcommits_nothing_at_any_moment(headrace, policy):
    arguments = ("--policy", policy, "--placements", "out.csv", "--log", "log.db", "--json")

    figures = headrace(*made_up_trace(seed=2), *arguments).json

    placements, pods = rows("out.csv", "pod"), rows("pods.csv", "name")
    held, gpus_held = {}, []
    for event in headrace("events", "--log", "log.db").json_lines:
        if event["type"] == "BindSucceeded":
            name, now_s = event["pod"].removeprefix("trace/"), event["time_ms"] // 1000
            assert int(pods[name]["creation_time"]) <= now_s <= int(pods[name]["deletion_time"])
            held = {
                key: row for key, row in held.items() if int(pods[key]["deletion_time"]) > now_s
            }
            held[name] = placements[name]
            gpus_held.append(assert_fits(held.values()))
    assert len(gpus_held) == figures["placed"]
    assert figures["gpus"] / 2 < max(gpus_held) <= figures["peak_allocated_gpus"]
    assert headrace("replay", "--log", "log.db", "--json").json["diverged"] == 0


@pytest.mark.parametrize("strands", [True, False])
def test_the_default_is_binpack_until_the_pods_show_that_value_can_do_better(headrace, strands):
    chance = random.Random(3)
    nodes = [f"n{i},{chance.choice([32000, 96000])},262144,8,T4" for i in range(40)]
    asks = ["1000,1,1,300", "1000,1,1,700", "12000,1,1,1000", "2000,1,2,1000"]
    asks = asks if strands else ["0,0,1,1000", "0,0,2,1000", "0,0,3,1000"]
    command = trace(nodes, [f"p{i},{chance.choice(asks)},,0," for i in range(330)])

    def run(*policy):
        figures = headrace(*command, "--fill", *policy, "--placements", "out.csv", "--json").json
        return figures["allocated_gpus"], Path("out.csv").read_text().splitlines()

    (ours, rows), (binpacks, binpack_rows) = run(), run("--policy", "binpack")

    assert rows[:64] == binpack_rows[:64]
    assert ours > binpacks if strands else rows == binpack_rows


def test_nobody_is_moved_to_make_room(headrace):
    nodes = ("n1,8000,8192,2,T4", "n2,8000,8192,2,T4")
    pods = ("a,1,1,1,1000,,0,9", "b,1,1,1,1000,,1,9", "big,1,1,2,1000,,2,5")

    figures = headrace(*trace(nodes, pods), "--policy", "spread", "--log", "log.db", "--json").json

    types = {event["type"] for event in headrace("events", "--log", "log.db").json_lines}
    assert (figures["unplaced"], "EvictionSucceeded" in types) == (1, False)


def test_qos_counts_only_with_preempt(headrace):
    command = trace()
    write("pods.csv", f"{POD_HEADER},qos\na,1,1,2,1000,,0,9,BE\nb,1,1,1,1000,,2,5,LS")

    plain = headrace(*command, "--json").json
    preempting = headrace(*command, "--preempt", "--log", "log.db", "--json").json

    assert (plain["evictions"], plain["unplaced"]) == (0, 1)
    assert (preempting["evictions"], preempting["unplaced"]) == (1, 0)
    assert headrace("audit", "--log", "log.db", "--json").json["violations"] == []


@pytest.mark.parametrize(("mode", "label"), [((), "Pods waiting"), (("--fill",), "Demand, %")])
def test_plot_is_drawn(headrace, mode, label):
    assert headrace(*trace(), *mode, "--plot", "run.svg").status == 0

    assert ElementTree.parse("run.svg").getroot().tag.endswith("svg")
    assert label in Path("run.svg").read_text()


def test_plot_without_its_library_is_refused(headrace, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    assert "`plot` extra" in headrace(*trace(), "--plot", "run.svg").refusal


def test_seed_decides_the_order_and_repeats(headrace):
    def placements(seed):
        headrace(*made_up_trace(seed=1), "--fill", "--seed", seed, "--placements", "out.csv")
        return Path("out.csv").read_text()

    assert placements(42) == placements(42) != placements(43)


def test_placements_file_and_table(headrace):
    pods = ["two,1,1,2,1000,,0,", "none,1,1,0,0,,1,", "late,1,1,1,1000,,2,"]

    result = headrace(*trace(pods=pods), "--placements", "out.csv")

    assert Path("out.csv").read_text() == "pod,node,gpus\ntwo,n1,0|1\nnone,n1,\n"
    assert "placed 2 unplaced 1" in " ".join(result.out.split())


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)"])
def test_formulas_in_names_stay_text(headrace, name):
    headrace(*trace([f"{name},1,1,0,"], [f"{name},1,1,0,0,,0,"]), "--placements", "out.csv")

    assert Path("out.csv").read_text().splitlines()[1] == f"'{name},'{name},"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--seed 1", "Add --fill"),
        ("--demand 130", "Add --fill"),
        ("--fill --seed -1", "--seed"),
        *((f"--fill --demand {bad}", "demand") for bad in ("0", "-5", "nan", "inf", "1e99", "9%")),
        ("--fill --preempt", "Drop --fill or --preempt"),
        ("--plot run.txt --log log.db", "End its name in .svg"),
        ("--plot missing/run.svg", "cannot write missing/run.svg"),
        ("--plot out.svg --placements out.svg", "is also --placements"),
        ("--nodes missing.csv", "cannot read missing.csv"),
        ("--pods .", "cannot read ."),
        ("--pods nodes.csv", "has no header"),
        ("--placements pods.csv", "is also --pods"),
        ("--placements out --log ./out", "is also --log"),
        ("--placements . --log log.db", "cannot write ."),
        ("--placements missing/out.csv --log log.db", "cannot write missing/out.csv"),
        ("--placements out.csv --log pods.csv", "not a Headrace log"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(headrace, arguments, cause):
    command = trace()
    before = {path: path.read_bytes() for path in Path().iterdir()}

    assert cause in headrace(*command, "--json", *arguments.split()).refusal
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_demand_needs_gpus(headrace):
    result = headrace(*trace(nodes=["n1,8000,8192,0,"]), "--fill", "--demand", 130)

    assert "the nodes have none" in result.refusal


def test_model_that_no_node_has_is_pointed_out(headrace):
    pods = ["either,1,1,1,1000,T4|A10,0,", "misspelled,1,1,1,1000,t4,0,"]

    result = headrace(*trace(pods=pods), "--json")

    assert (result.status, result.json["placed"]) == (0, 1)
    assert "1 of the pods, such as misspelled" in result.err


@pytest.mark.parametrize(
    ("pod", "options", "cause"),
    [("a,1,1,0,0,,,", (), "no creation_time"), ("a,1,1,0,0,,0,9", ("--preempt",), "no qos")],
)
def test_a_trace_that_cannot_be_timed_leaves_no_log(headrace, pod, options, cause):
    assert cause in headrace(*trace(pods=[pod]), "--log", "left.db", *options).refusal
    assert not Path("left.db").exists()
