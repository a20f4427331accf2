"""What people see, whatever the cluster's names hold."""

import re

import pytest

from headrace_schemas import Queue
from testbed.manifests import node as raw_node
from testbed.manifests import pod as raw_pod
from tests.cli.inputs import EXAMPLE, log_of, manifests
from tests.core.fold.stories import cluster, node, pod

AWKWARD = "[red]:smile:[/x]\x1b[2J\r\n\u202e"
SPELLED_OUT = r"[red]:smile:[/x]\x1b[2J\r\n\u202e"


def scheduled(*objects):
    sim = cluster(*objects)
    sim.schedule()
    return log_of(sim.log)


@pytest.mark.parametrize("arguments", [("demo",), ("plan", EXAMPLE)])
def test_tables_fit_80_columns_with_nothing_cut_off(on_terminal, arguments):
    out = on_terminal(*arguments)

    assert max(map(len, out.splitlines())) == 80
    assert "research/finetune" in out
    assert "…" not in out


def test_long_names_leave_cards_and_figures_whole(on_terminal):
    host = node("ip-10-100-123-145.ap-southeast-2.compute.internal", gpus=8, cpu=192_000)
    log = scheduled(host, *(pod(f"{'long-' * 12}{i}", cpu=20_000) for i in range(6)))

    out = on_terminal("state", "--log", log)

    assert max(map(len, out.splitlines())) <= 80
    assert re.search(r"■■■■■■·· +6/8 +120/192", out)


def test_in_a_pipe_a_row_is_one_plain_line(headrace):
    out = headrace("plan", EXAMPLE).out

    assert re.search(r"^research/finetune +pending .*at most 4 free\)$", out, re.MULTILINE)
    assert not re.search(r"\x1b| $", out, re.MULTILINE)


@pytest.mark.parametrize("arguments", [(), ("--since", 0)])
def test_names_in_tables_stay_text(headrace, arguments):
    log = scheduled(node(f"n{AWKWARD}"), pod(f"a{AWKWARD}"), pod(f"b{AWKWARD}"))

    out = headrace("state", "--log", log, *arguments).out

    assert all(f"{start}{SPELLED_OUT}" in out for start in ("n", "ns/a", "ns/b"))
    assert out.replace("\n", "").isprintable()


def test_names_of_queues_stay_text(headrace):
    parents = {"top": None, "child": f"top{AWKWARD}", "orphan": f"gone{AWKWARD}"}
    log = scheduled(*(Queue(name=n + AWKWARD, uid=n, parent=p) for n, p in parents.items()))

    out = headrace("queues", "--log", log).out

    assert all(f"{start}{SPELLED_OUT}" in out for start in ("top", "└ child", "orphan", "gone"))
    assert out.replace("\n", "").isprintable()


def test_names_in_json_are_exact_and_harmless(headrace):
    log = scheduled(node(AWKWARD))

    state, events = headrace("state", "--log", log, "--json"), headrace("events", "--log", log)

    assert list(state.json["nodes"]) == [AWKWARD]
    assert (state.out + events.out).replace("\n", "").isprintable()


def test_reasons_stay_text(headrace):
    file = manifests(raw_node("n1"), raw_pod("a", schedulingGates=[{"name": AWKWARD}]))

    assert SPELLED_OUT in headrace("plan", file).out


def test_errors_stay_text(headrace):
    assert SPELLED_OUT in headrace("state", "--log", AWKWARD).refusal
