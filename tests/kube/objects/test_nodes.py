import pytest

from headrace_schemas import Card, Taint
from tests.kube.objects.raw import read


def test_cards_come_from_allocatable_and_are_described_by_labels():
    labels = {"nvidia.com/gpu.product": "T4", "nvidia.com/gpu.memory": "15360"}
    status = {"capacity": {"nvidia.com/gpu": 4}, "allocatable": {"nvidia.com/gpu": 2, "cpu": 1}}

    node, _ = read("Node", {"labels": labels}, status=status)

    assert node.cards == (Card(model="T4", memory_mib=15360),) * 2
    assert node.allocatable == {"cpu": 1000}


def test_allocatable_defaults_to_capacity_and_an_odd_memory_label_is_no_fault():
    labels = {"nvidia.com/gpu.memory": "lots"}

    node, problem = read("Node", {"labels": labels}, status={"capacity": {"nvidia.com/gpu": 1}})

    assert (node.cards, problem) == ((Card(),), None)


@pytest.mark.parametrize(
    ("kind", "status", "ready"),
    [("Ready", "True", True), ("Ready", "Unknown", False), ("DiskPressure", "False", True)],
)
def test_only_a_ready_condition_makes_a_node_unready(kind, status, ready):
    node, _ = read("Node", status={"conditions": [{"type": kind, "status": status}]})

    assert node.ready is ready


def test_taints_and_cordon():
    spec = {"unschedulable": True, "taints": [{"key": "gpu", "effect": "NoSchedule"}]}

    node, _ = read("Node", spec=spec)

    assert (node.cordoned, node.taints) == (True, (Taint(key="gpu", effect="NoSchedule"),))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"status": {"allocatable": {"cpu": "-1"}}}, 'status.allocatable.cpu is "-1"'),
        ({"status": {"capacity": {"nvidia.com/gpu": "1.5"}}}, "gpu is 1.5"),
        ({"spec": {"taints": [{"key": "a", "effect": "Never"}]}}, 'effect is "Never"'),
    ],
)
def test_unreadable_node_says_why(fields, named):
    node, problem = read("Node", **fields)

    assert named in problem
    assert node.problem == problem
