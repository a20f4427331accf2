"""`queues --log`."""

import re

import pytest

from headrace.simulation.cluster import Simulation
from headrace_schemas import Allowance, Membership, Policy, Queue, QueueRow, Wishes
from tests.cli.inputs import RECLAIMED_AT, log_of
from tests.core.fold.stories import START_MS, node, pod, tick

ANY = Allowance(quota=-1, limit=-1)


def queue(name, parent=None, quota=0, limit=None):
    gpu = Allowance(quota=quota * 1000, limit=limit * 1000 if limit else -1, weight_milli=1000)
    return Queue(name=name, uid=name, parent=parent, gpu=gpu, cpu=ANY, memory=ANY)


def work(name, count):
    membership = Membership(wishes=Wishes(queue=name))
    return [pod(f"{name}-{index}", membership=membership) for index in range(count)]


def scheduled(*objects, **policy):
    sim = Simulation(Policy(evictions=False, **policy), START_MS, keep_log=True)
    sim.create(objects)
    sim.schedule()
    return sim


def gpu_lines(out):
    table = out.partition("Queues: GPUs\n")[2].partition("\n\n")[0]
    return [" ".join(line.split()) for line in table.splitlines()[2:]]


def test_json_holds_the_rows_of_that_moment(headrace, demo_log):
    def rows(*arguments):
        document = headrace("queues", "--log", demo_log, "--json", *arguments).json
        assert list(document) == ["queues"]
        return {name: QueueRow.model_validate(row) for name, row in document["queues"].items()}

    now, earlier = rows(), rows("--at", RECLAIMED_AT)

    assert now["science"].children == ("research", "vision")
    assert (earlier["vision"].allocated.gpu, now["vision"].allocated.gpu) == (8, 16)


def test_bars_show_allocation_against_fair_share_quota_and_limit(headrace):
    sim = scheduled(node("n1", gpus=10), queue("a", quota=2), queue("b", quota=4, limit=6))
    for pods in (work("a", 10), work("b", 8)):
        sim.create(pods)
        sim.schedule()

    out = headrace("queues", "--log", log_of(sim.log)).out

    assert gpu_lines(out) == ["a ██|██▓▓▓▓▓▓ 10 4 2 ∞ 10 0", "b ░░░░|░░]···· 0 6 4 6 8 0"]
    assert "Usage" not in out


def test_children_hang_below_their_parents(headrace):
    sim = scheduled(queue("z"), queue("b", "z"), queue("c", "z"), queue("a", "b"), queue("d", "c"))

    out = headrace("queues", "--log", log_of(sim.log)).out

    assert "\n".join(re.findall(r"^(.*?) +\|·", out, re.MULTILINE)[:5]) == (
        "z\n├ b\n│ └ a\n└ c\n  └ d"
    )


def test_usage_is_shown_when_it_counts(headrace):
    sim = scheduled(node("n1", gpus=4), queue("a"), *work("a", 1), usage_window_ms=3_600_000)
    tick(sim, 120_000)

    assert gpu_lines(headrace("queues", "--log", log_of(sim.log)).out)[0].endswith(" 25%")


def test_queues_outside_the_tree_have_their_problem(headrace):
    sim = scheduled(queue("fine"), queue("orphan", "gone"), queue("x", "y"), queue("y", "x"))

    out = headrace("queues", "--log", log_of(sim.log)).out

    assert [line.split()[0] for line in gpu_lines(out)] == ["fine"]
    assert re.search(r'^orphan +the parent "gone"', out, re.MULTILINE)
    assert re.search(r"^x +.*cycle: x -> y -> x", out, re.MULTILINE)


def test_deep_tree_with_long_names_fits_80_columns_with_its_figures_whole(on_terminal):
    names = [f"q{level}" for level in range(11)] + ["long-" * 12]
    chain = map(queue, names, [None, *names])
    host = node("n1", gpus=8)
    sim = scheduled(host, *chain, *work(names[-1], 9), usage_window_ms=3_600_000)

    out = on_terminal("queues", "--log", log_of(sim.log))

    assert max(map(len, out.splitlines())) <= 80
    assert "…" not in out
    assert "[11] q10 " in out
    assert sum(line.endswith("|██████████ 8 8 0 ∞ 9 0 0%") for line in gpu_lines(out)) == len(names)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Give --log LOG or --simulate FILE"),
        ("--log x.db --simulate x.json", "--log means nothing"),
        ("--at 3 --simulate x.json", "--at means nothing"),
        ("--log x.db", "there is no log"),
        ("--log x.db --at soon", "or give an offset"),
    ],
)
def test_bad_usage(headrace, arguments, cause):
    assert cause in headrace("queues", *arguments.split()).refusal
