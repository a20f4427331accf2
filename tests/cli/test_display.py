"""What people see, whatever the cluster's names hold."""

import re

import pytest

from headrace.cli import terminal
from headrace.manifests.cluster import read_cluster
from headrace_schemas import Queue
from testbed.manifests import node as raw_node
from testbed.manifests import pod as raw_pod
from tests.cli.inputs import EXAMPLE, EXAMPLES, log_of, manifests
from tests.core.fold.stories import cluster, node, pod
from tests.kube.device_plugins.readings import hami_node, slim_node

SHARING = EXAMPLES / "gpu-sharing.yaml"
AWKWARD = "[red]:smile:[/x]\x1b[2J\r\n\u202e"
SPELLED_OUT = r"[red]:smile:[/x]\x1b[2J\r\n\u202e"


def scheduled(*objects):
    sim = cluster(*objects)
    sim.schedule()
    return log_of(sim.log)


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_table_looks_like_a_short_one(monkeypatch, capsys, tight, is_terminal):
    rows = [("数据", terminal.styled("a\tb", "red"), ""), (AWKWARD, "", "last")]
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    monkeypatch.setenv("COLUMNS", "80")

    printed = []
    for fitted_rows in (len(rows), 0):
        monkeypatch.setattr(terminal, "MAX_FITTED_ROWS", fitted_rows)
        terminal.print_table("Title", ("One", "Two", "Three"), rows, tight=tight)
        plain = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
        printed.append([line.rstrip() for line in plain.splitlines()])

    assert printed[0] == printed[1]
    assert SPELLED_OUT in printed[1][4]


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

    assert re.search(
        r"^research/finetune +pending .*at most 4 free\).* priority of 0$", out, re.MULTILINE
    )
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


def test_plan_shows_dialects_shares_and_partitions(headrace):
    out = headrace("plan", SHARING).out

    for line in (
        r"hami +hami +1 +NVIDIA L4 +unhealthy: 24000 MiB, 100 cores, 10 slots",
        r"replicas +time-slicing +0-3 +Tesla-T4-SHARED +0.25 GPU",
        r"default/hami-share +bind +hami +0 \(6000 MiB, 25%\)",
        r"default/replica +bind +replicas +0",
        r"default/mig-ready +bind +static-mig +1 x 2g.12gb",
        r"nos-mps +0 +unpartitioned +1 x 4gb",
    ):
        assert re.search(f"^{line}$", out, re.MULTILINE), line


def test_state_shows_what_is_used_of_each_shared_card(headrace):
    sim = cluster(*read_cluster([str(SHARING)], 0).objects)
    sim.reserve()

    out = headrace("state", "--log", log_of(sim.log)).out

    for line in (
        r"hami +◧✗ +0.25/2 ",
        r"replicas +■··· +0.25/1 ",
        r"hami +hami +0 +NVIDIA L4 +6000/24000 MiB, 25/100 cores, 1/10 slots$",
        r"plain +fractions +0 +NVIDIA-A10 +0.75/1 GPU, 18000/24000 MiB$",
        r"static-mig +static +2 x 2g.12gb \(1 used\)$",
        r"nos-mig +nos-mig +0 .* 1 x 7g.80gb → .*3g.40gb",
    ):
        assert re.search(f"^{line}", out, re.MULTILINE), line


def test_models_and_gpu_problems_stay_text(headrace):
    garbled = node("n2").model_copy(update={"cards": (), "gpu_problem": f"why{AWKWARD}"})
    log = scheduled(slim_node(hami_node({"type": f"NVIDIA{AWKWARD}"})), garbled)

    out = headrace("state", "--log", log).out

    assert all(f"{start}{SPELLED_OUT}" in out for start in ("NVIDIA", "why"))
