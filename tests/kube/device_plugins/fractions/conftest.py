import pytest

from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace_schemas.devices import Portion
from testbed.agents.nvidia import fraction_pod, nvidia_node
from testbed.commands import bind_pod, until_expiry
from tests.kube.device_plugins.deliveries import deliver


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("headrace.kube.device_plugins.reservation_pods.POLL_S", 0.03)


@pytest.fixture
def n1(api):
    with nvidia_node(api, cards=3) as agent:
        yield agent


@pytest.fixture
def command_for(api):
    """Creates a pod, and gives the command that puts it on these cards of n1."""

    def command(name, *cards, manifest=None, groups=None, **fields):
        asked = {"gpu-fraction": "0.5", "gpu-fraction-num-devices": str(len(cards))}
        (pod,) = api.create(manifest or fraction_pod(name, asked))
        portions = [Portion(card=card, card_id=(groups or {}).get(card)) for card in cards]
        return bind_pod(pod, dialect="fraction", portions=portions, **fields)

    return command


@pytest.fixture
def share(client, command_for):
    async def outcome(name, *cards, **fields):
        command = command_for(name, *cards, **fields)
        return await deliver(client, command, until_expiry(command), DEFAULT_AGENTS)

    return outcome
