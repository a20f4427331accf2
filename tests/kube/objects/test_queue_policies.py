import pytest

from headrace_schemas import Budget, ModelAllowance, QueuePolicy, Requirement
from tests.kube.objects.raw import expression, read


def test_every_field_is_read():
    spec = {
        "namespaces": ["b", "a", "b"],
        "namespaceSelector": {"matchLabels": {"team": "x"}},
        "paused": True,
        "models": {"*H100*": {"quota": 16, "limit": -1}, "*A100*": {"limit": 0.5}},
        "resources": {"rdma/hca": {"limit": 0}, "cpu": {"limit": "1500m"}},
        "budget": {"gpuHours": 0.25, "per": "month"},
        "order": "fifo",
    }

    assert read("QueuePolicy", spec=spec).object == QueuePolicy(
        name="x",
        uid="u",
        namespaces=("a", "b"),
        namespace_selector=(Requirement(key="team", operator="In", values=("x",)),),
        paused=True,
        models=(
            ModelAllowance(pattern="*A100*", limit=500),
            ModelAllowance(pattern="*H100*", quota=16_000),
        ),
        limits={"cpu": 1500, "rdma/hca": 0},
        budget=Budget(gpu_hours_milli=250, per="month"),
        order="fifo",
    )


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"namespace": ["a"]}, "spec.namespace is an unknown field"),
        ({"namespaces": "a"}, 'spec.namespaces is "a", but should be a list'),
        ({"namespaces": ["team-*"]}, "for several, use namespaceSelector"),
        ({"namespaces": [f"n{i:060}" for i in range(5000)]}, "limit of 256 KiB"),
        ({"namespaceSelector": {"team": "a"}}, "spec.namespaceSelector.team is an unknown field"),
        ({"namespaceSelector": {"matchExpressions": [expression("a", "Gt", "1")]}}, "operator"),
        ({"paused": "true"}, "should be true or false"),
        ({"models": {"*H100*": 16}}, "spec.models.*H100* is 16, but should be a mapping"),
        ({"models": {"*H100*": {}}}, 'neither a quota nor a limit for "*H100*"'),
        ({"models": {"*": {"limit": -2}}}, "should be at least 0"),
        ({"models": {str(i): {"limit": 1} for i in range(33)}}, "at most 32"),
        ({"resources": {"rdma/hca": {"limit": 1, "quota": 1}}}, "quota is an unknown field"),
        ({"resources": {"rdma/hca": {"limit": -1}}}, "should not be negative"),
        ({"resources": {"nvidia.com/gpu": {"limit": 1}}}, "limited by spec.models"),
        ({"resources": {"pods": {"limit": 1}}}, "a resource that containers request"),
        ({"budget": {"gpuHours": 1}}, "spec.budget.per is missing"),
        ({"budget": {"gpuHours": 1, "per": "fortnight"}}, "'day', 'week', 'month'"),
        ({"order": "lifo"}, "should be 'fifo'"),
    ],
)
def test_a_fault_is_named_and_leaves_no_part_in_force(spec, problem):
    slim, found = read("QueuePolicy", spec={"order": "fifo"} | spec)

    assert problem in found
    assert slim == QueuePolicy(name="x", uid="u", problem=found)
