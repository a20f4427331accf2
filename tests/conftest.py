"""Real servers, started once and only if a test asks for them."""

import signal
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from headrace.kube import api as headrace_api
from testbed.api import Api
from testbed.broker import Broker, kafka_broker
from testbed.chart import authorize
from testbed.control_plane import ControlPlane, control_plane

# The same examples on every run, however slow the machine.
settings.register_profile(
    "seeded",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_sessionstart() -> None:
    # A terminated run unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def broker() -> Iterator[Broker]:
    with kafka_broker() as started:
        yield started


@pytest.fixture
def kafka_url(broker: Broker) -> str:
    """A log of this test's own on the shared broker."""
    return f"kafka://{broker.address}/test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def plane() -> Iterator[ControlPlane]:
    with control_plane(users=["system:kube-scheduler", "headrace", "nobody"]) as started:
        yield started


@pytest.fixture
def api(plane: ControlPlane) -> Api:
    """An administrator's client of the shared API server, which starts out empty."""
    client = Api(plane)
    client.wipe()
    return client


@pytest.fixture(scope="session")
def kubeconfig(plane: ControlPlane) -> Path:
    """The chart's account for all roles in one process. Those of the single roles lie beside it."""
    return authorize(plane)


@pytest.fixture
async def client(kubeconfig: Path) -> AsyncIterator[headrace_api.Api]:
    """Headrace's own client, as that user."""
    async with headrace_api.connect(str(kubeconfig), None) as connected:
        yield connected
