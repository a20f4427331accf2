"""What fits a node whose pods were allocated in other terms than its plugin uses now."""

from headrace.core.ledger.device_model import allocation_of_cards
from headrace.core.ledger.nodes import NodeState, View, consume
from headrace.core.ledger.resources import Shapes
from headrace_schemas.devices import Card, ContainerGpus, GpuRequest, Partitioning
from headrace_schemas.objects import Needs, Node

NOS = {"dialect": "nos-mig", "partitioning": Partitioning()}


def one_card(**fields):
    node = NodeState(0)
    node.describe(Node(name="n1", uid="n1", allocatable={"pods": 9}, cards=(Card(),), **fields))
    return node


def on_its_card(node, **request):
    shape = Shapes().of(Needs(gpus=GpuRequest(count=1, **request)))
    return shape, allocation_of_cards(node.cards, node.rates, shape, (0,))


def test_a_reservation_pod_fits_only_an_idle_card():
    node = one_card()
    assert node.can_fit(*on_its_card(node, placeholder=True), View.NOW)

    consume(node.staying, *on_its_card(node, milli=100), +1)

    assert not node.can_fit(*on_its_card(node, placeholder=True), View.NOW)


def test_a_share_can_be_reprieved_on_a_node_that_nos_has_taken_over():
    node, containers = one_card(**NOS), (ContainerGpus(count=1, memory_mib=5),)

    assert node.can_fit(*on_its_card(node, dialect="hami", containers=containers), View.LATER)


def test_a_nominated_card_overcommits_a_node_only_if_another_pod_has_it():
    node = one_card(**NOS)
    consume(node.nominated, *on_its_card(node), +1)
    assert not node.is_overcommitted

    consume(node.staying, *on_its_card(node, milli=1), +1)
    node.available_in.clear()

    assert node.is_overcommitted
