"""Nodes, pods and queues keep GPUs by model, and other resources by name."""

from headrace.core.engine.demand import queue_tree
from headrace.core.ledger.resources import NOTHING, FlavorResource
from headrace.core.table_rows import queue_rows
from headrace_schemas import Card, GpuRequest, Needs
from tests.core.fold.stories import cluster, node, pod

NIC = FlavorResource("rdma/hca")


def with_models(name, *models, **fields):
    cards = tuple(Card(model=model) for model in models)
    return node(name, **fields).model_copy(update={"cards": cards})


def by_model(sim):
    return queue_rows(sim.state)["default"].allocated_by_model


def test_a_pod_is_charged_for_the_models_of_its_own_cards():
    sim = cluster(with_models("n1", "A100", "H100", "H100"), with_models("n2", "T4"))
    sim.create([pod("wide", gpus=3)])
    sim.schedule()
    sim.create([pod("half", milli=500)])
    sim.schedule()

    assert by_model(sim) == {"A100": 1, "H100": 2, "T4": 0.5}
    assert sim.state.allocations.shareable.gpus_by_model == {"A100": 1000, "H100": 2000, "T4": 1000}


def test_a_pod_that_was_seen_before_its_node_learns_its_model_from_it():
    sim = cluster(pod("early", node="n1"))
    assert by_model(sim) is None

    sim.create([with_models("n1", "A100")])
    assert by_model(sim) == {"A100": 1}

    sim.create([with_models("n1", "H100")])
    assert by_model(sim) == {"H100": 1}


def test_other_resources_are_summed_by_name_and_leave_no_trace():
    machine = with_models("n1", "A100", "A100", allocatable={"pods": 9, NIC.resource: 4})
    needs = Needs(requests={NIC.resource: 1}, gpus=GpuRequest(count=1))
    pods = [pod("a", needs=needs), pod("b", needs=needs)]
    sim = cluster(machine, *pods)
    sim.schedule()

    assert queue_tree(sim.state).queues["default"].allocated.keyed[NIC] == 2
    assert sim.state.allocations.shareable.keyed[NIC] == 4

    sim.delete([*pods, machine])
    assert queue_tree(sim.state).queues["default"].allocated == NOTHING
    assert sim.state.allocations.shareable == NOTHING
