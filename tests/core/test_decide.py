import pytest

from headrace.core.engine.decide import decide
from headrace.core.engine.decision_draft import MAX_DECISION_BINDS, MAX_DECISION_BYTES
from headrace.history.state_diff import tables_of
from headrace_schemas import Decision, decode_record
from tests.core.fold.stories import append, cluster, cycle, node, places, pod, tick, told


def decisions(sim):
    records = (decode_record(message.value) for message in sim.log)
    return [record for record in records if isinstance(record, Decision)]


def test_decide_leaves_the_state_as_it_found_it():
    def build():
        return cluster(node("n1", gpus=2), pod("a"), pod("b", milli=300), pod("c", gpus=2))

    sim, untouched = build(), build()

    first = decide(sim.state)

    assert (len(first.groups), len(first.deferrals)) == (2, 1)
    assert tables_of(sim.state) == tables_of(untouched.state)
    assert decide(sim.state).encode() == first.encode()
    assert append(sim, first).commands == cycle(untouched).commands


def test_settled_cluster_needs_no_decision():
    sim = cluster(node("n1"), pod("a"), pod("b"))
    cycle(sim)

    tick(sim, 3_600_000)

    assert decide(sim.state) is None


def test_pods_are_served_by_priority_then_age_then_name():
    sim = cluster(
        node("n1", gpus=8),
        pod("b-young", created_ms=9),
        pod("a-young", created_ms=9, gpus=2),
        pod("lowly", created_ms=0, priority=-1),
        pod("old", created_ms=1),
        pod("urgent", created_ms=99, priority=5, gpus=2),
    )

    served = [bind.pod.removeprefix("ns/") for bind in sim.reserve()]

    assert served == ["urgent", "old", "a-young", "b-young", "lowly"]


def test_pod_that_does_not_fit_holds_up_nobody_and_hears_the_figures():
    sim = cluster(node("n1", gpus=4), pod("big", gpus=8, priority=9), pod("small"))

    sim.reserve()

    assert places(sim) == {"small": "n1"}
    assert "8 needed, at most 3 free" in told(sim, "big").message


@pytest.mark.parametrize(("placement", "second"), [("binpack", "n1"), ("spread", "n2")])
def test_policy_chooses_the_node(placement, second):
    sim = cluster(node("n2", gpus=2), node("n1", gpus=2), pod("a"), pod("b"), placement=placement)

    sim.reserve()

    assert places(sim) == {"a": "n1", "b": second}


@pytest.mark.parametrize(("placement", "second"), [("binpack", (0,)), ("spread", (1,))])
def test_policy_chooses_the_card_for_a_share(placement, second):
    sim = cluster(node("n1", gpus=2), pod("a", milli=500), pod("b", milli=500), placement=placement)

    assert [bind.cards for bind in sim.reserve()] == [(0,), second]


@pytest.mark.parametrize("placement", ["binpack", "spread"])
def test_work_without_gpus_keeps_off_gpu_nodes(placement):
    sim = cluster(node("a-gpu"), node("b-cpu", gpus=0), pod("etl", gpus=0), placement=placement)

    sim.reserve()

    assert places(sim) == {"etl": "b-cpu"}


def test_backlog_of_binds_goes_on_in_the_next_decision():
    backlog = [pod(f"p{i}", gpus=0, cpu=1) for i in range(MAX_DECISION_BINDS + 1)]
    sim = cluster(node("n1"), *backlog)

    sim.reserve()

    assert [len(each.groups) for each in decisions(sim)] == [MAX_DECISION_BINDS, 1]


def test_a_decision_may_have_as_many_binds_as_it_waits_behind(monkeypatch):
    monkeypatch.setattr("headrace.core.engine.decision_draft.MAX_DECISION_BINDS", 2)
    sim = cluster(node("n1"), *(pod(f"p{i}", gpus=0, cpu=1) for i in range(17)))

    sim.reserve()

    assert [len(each.groups) for each in decisions(sim)] == [2, 2, 4, 8, 1]


@pytest.mark.parametrize("gpus", [0, 8], ids=["binds", "reasons"])
def test_decision_stays_under_its_size_cap(gpus):
    name_bytes = MAX_DECISION_BYTES // 100
    backlog = [pod(str(i).zfill(name_bytes), gpus=gpus, cpu=1, uid=str(i)) for i in range(150)]
    sim = cluster(node("n1"), *backlog)

    sim.reserve()

    sizes = [len(each.encode()) for each in decisions(sim)]
    assert len(sizes) > 1
    assert MAX_DECISION_BYTES * 0.9 < max(sizes) <= MAX_DECISION_BYTES
    assert all(each.node or each.report for each in sim.state.pods.values())
