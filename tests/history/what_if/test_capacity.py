"""Waits by job, and the search for a number of nodes."""

import pytest

from headrace.history.what_if.node_search import Question
from headrace.simulation.objects import gpu_queue
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.rules import Taint
from tests.core.dra import objects as dra
from tests.history.small_objects import GROUPS, changed, node, pod
from tests.history.what_if.asking import HOUR_S, History, ask


def gang(name, size, **fields):
    group = PodGroup(namespace="ns", name=name, uid=name, source=GROUPS, min_member=size)
    member = Membership(group=Reference(collection=GROUPS, name=name))
    return group, *(pod(f"{name}-{n}", membership=member, **fields) for n in range(size))


def by_job(figures):
    hours = (figures.job_wait_mean_s / HOUR_S, figures.job_wait_p50_s / HOUR_S)
    return figures.jobs, figures.jobs_never_started, *hours


def one_after_another(count, *objects, queue=None):
    """So many pods of an hour each arrive at once, for the one GPU of n1."""
    member = Membership(wishes=Wishes(queue=queue))
    pods = [pod(f"p{n}", membership=member, created_ms=n) for n in range(count)]
    history = History(node("n1"), *objects, *pods)
    for hour, each in enumerate(pods, 1):
        history.at(hour, gone=[each])
    return history


async def test_a_gang_counts_once_and_waits_from_its_first_pod(tmp_path):
    group, first, *rest = gang("g", 4)
    history = History(node("n1", 4), pod("a"), pod("b"))
    history.at(1, group, first)
    history.at(2, *rest)
    history.at(4, gone=[pod("a"), pod("b")])
    history.at(5, *gang("giant", 5))
    history.at(6)

    result = await ask(tmp_path / "log.db", history.log)

    assert result.reproduced
    assert (result.recorded.total.pods, result.recorded.total.wait_p50_s) == (11, HOUR_S)
    assert by_job(result.recorded.total) == (4, 1, (3 + 1) / 4, 0)


async def test_a_pod_that_joins_a_running_gang_begins_no_wait(tmp_path):
    group, *pods = gang("g", 2)
    history = History(node("n1", 2), group, *pods)
    history.at(1, changed(pods[0], name="g-2", uid="g-2"))
    history.at(3)

    total = (await ask(tmp_path / "log.db", history.log)).recorded.total

    assert (total.never_started, by_job(total)) == (1, (1, 0, 0, 0))


async def test_a_gang_that_another_scheduler_starts_piecemeal_waits_for_its_last_pod(tmp_path):
    group, *pods = gang("g", 2, scheduler_name="other")
    history = History(node("n1", 2), group, *pods)
    history.at(1, changed(pods[0], node="n1"))
    history.at(3, changed(pods[1], node="n1"))
    history.at(4)

    result = await ask(tmp_path / "log.db", history.log, scheduler_names=("other",))

    assert by_job(result.recorded.total) == (1, 0, 3, 3)
    assert by_job(result.baseline.total) == (1, 0, 0, 0)


@pytest.mark.parametrize(
    ("target", "nodes", "hours"),
    [
        ({}, 1, 5),
        ({"percent": 100}, 0, 11),
        ({"wait_ms": 2 * HOUR_S * 1000}, 3, 2),
        ({"wait_ms": HOUR_S * 1000}, 5, 1),
        ({"wait_ms": 0}, 11, 0),
        ({"wait_ms": HOUR_S * 1000, "statistic": "mean"}, 3, 1),
        ({"wait_ms": 0, "max_nodes": 5}, None, 1),
    ],
)
async def test_the_search_finds_the_fewest_nodes(tmp_path, target, nodes, hours):
    question = Question("n1", **target)

    result = await ask(tmp_path / "log.db", one_after_another(12).log, question=question)

    assert (result.search.nodes, question.wait_s(result.rerun)) == (nodes, hours * HOUR_S)


async def test_copies_of_a_node_are_in_working_order(tmp_path):
    history = one_after_another(4)
    taints = (Taint(key="node.kubernetes.io/not-ready", effect="NoSchedule"),)
    history.at(5, changed(node("n1"), ready=False, cordoned=True, taints=taints))
    history.at(6, node("n1", 0))

    result = await ask(tmp_path / "log.db", history.log, question=Question("n1", wait_ms=0))

    assert (result.search.nodes, result.changes) == (3, ["add 3 more of Node n1"])


async def test_copies_of_a_node_have_its_dra_devices(tmp_path):
    history = History()
    dra.add(history, dra.CLASSES, dra.dra_node("n1"), *map(dra.templated, "abc"))
    history.at(0)
    history.at(1)

    result = await ask(tmp_path / "log.db", history.log, question=Question("n1", wait_ms=0))

    assert result.search.nodes == 2


async def test_no_nodes_help_a_queue_at_its_limit_until_that_is_raised(tmp_path):
    team = gpu_queue("team", 1000, "org", limit_milli=1000)
    log = one_after_another(4, gpu_queue("org", -1), team, queue="team").log
    question = Question("n1", "org")

    capped = await ask(tmp_path / "log.db", log, question=question)
    raised = await ask(
        tmp_path / "log.db", log, question=question, applied=[gpu_queue("team", 1000, "org")]
    )

    assert (capped.search.nodes, [each.nodes for each in capped.search.trials]) == (
        None,
        [0, 1, 2, 4],
    )
    assert raised.search.nodes == 1
