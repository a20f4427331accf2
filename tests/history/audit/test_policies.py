import pytest

from headrace_schemas import (
    Budget,
    Card,
    ModelAllowance,
    Namespace,
    Needs,
    QueuePolicy,
    Requirement,
)
from tests.core.fold.stories import append, cluster, node, tick
from tests.history.audit.planting import (
    HOUR_MS,
    bind,
    decision,
    notices,
    plant,
    queue,
    queued,
    the_violation,
)

H100S = node("n").model_copy(update={"cards": (Card(model="NVIDIA-H100"),) * 4})
TEAM = (Requirement(key="team", operator="Exists"),)


def policy(**fields):
    return QueuePolicy(name="top", uid="top", **fields)


def with_two_pods(*objects, preemptible=True, **fields):
    queues = queue("top", 4000), queue("q", 4000, parent="top")
    pods = (queued(name, "q", preemptible, **fields) for name in "ab")
    return cluster(H100S, Namespace(name="ns", uid="ns"), *queues, *pods, *objects)


@pytest.mark.parametrize(
    ("bound", "kind"), [({"limit": 1000}, "PassedLimit"), ({"quota": 1000}, "PassedQuota")]
)
def test_a_bound_by_model_is_passed(bound, kind):
    models = ModelAllowance(pattern="*h100", **bound), ModelAllowance(pattern="A100", limit=0)
    sim = with_two_pods(policy(models=models), preemptible=False)
    plant(sim, bind("a", 0))

    offset = plant(sim, bind("b", 1))

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, kind, "top")
    assert found.figures == {"pod": "ns/b", "resource": "gpu *h100", "used": 2000} | bound


def test_a_limit_on_another_resource_is_passed():
    sim = with_two_pods(policy(limits={"cpu": 1500}), needs=Needs(requests={"cpu": 1000}))
    plant(sim, bind("a"))

    plant(sim, bind("b"))

    assert the_violation(sim).figures["used"] == 2000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"paused": True}, "it is paused"),
        ({"problem": "no"}, "cannot be read"),
        ({"namespaces": ("other",)}, "namespace ns may not use it"),
        ({"namespace_selector": TEAM}, "namespace ns may not use it"),
    ],
)
def test_a_pod_starts_in_a_closed_queue(fields, cause):
    sim = with_two_pods(policy(**fields))

    plant(sim, bind("a", 0))

    assert cause in the_violation(sim).message


def test_a_pause_that_overtakes_a_decision_is_no_fault():
    sim = with_two_pods()
    late = decision(sim, bind("a", 0))
    sim.create([policy(paused=True)])

    append(sim, late)

    assert [kind for _, kind, _ in notices(sim)] == ["ClosedQueue"]


def test_non_preemptible_work_starts_on_a_spent_budget():
    sim = with_two_pods(policy(budget=Budget(gpu_hours_milli=10, per="year")), preemptible=False)
    tick(sim, 0)
    plant(sim, bind("a", 0))
    tick(sim, HOUR_MS // 100)

    plant(sim, bind("b", 1))

    assert "its budget is spent" in the_violation(sim).message
