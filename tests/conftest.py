"""Real servers, started once and only if a test asks for them."""

import gc
import os
import signal
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from headrace.kube import api as headrace_api
from testbed import dra
from testbed.api import Api
from testbed.broker import Broker, kafka_broker
from testbed.chart import USER, authorize
from testbed.control_plane import ControlPlane, control_plane
from testbed.rollback import rolled_back

# It needs root, and `python -m testbed.cluster` runs it.
collect_ignore = ["cluster"]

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
    # The servers that are written in Go trade memory for CPU.
    os.environ.setdefault("GOGC", "400")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Idle servers cost CPU, so their files come last. So do small files, to end all at once."""
    sizes = Counter(item.path for item in items)
    served = {
        item.path
        for item in items
        if {"broker", "_shared_plane"} & {*item.fixturenames} or "kafka" in item.name
    }
    items.sort(key=lambda item: (item.path in served, -sizes[item.path], item.path))


def pytest_collection_finish() -> None:
    # Otherwise each full collection would walk all modules and thousands of tests again.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def broker() -> Iterator[Broker]:
    with kafka_broker() as started:
        yield started


@pytest.fixture
def kafka_url(broker: Broker) -> str:
    """A log of this test's own on the shared broker."""
    return f"kafka://{broker.address}/test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def _shared_plane() -> Iterator[ControlPlane]:
    with control_plane(
        ["system:kube-scheduler", "headrace", "nobody"], dra.SERVER_FLAGS
    ) as started:
        authorize(started)
        yield started


@pytest.fixture(scope="module")
def plane(_shared_plane: ControlPlane) -> Iterator[ControlPlane]:
    """The shared API server. Each module finds it as new, but for the chart's accounts."""
    with rolled_back(_shared_plane):
        yield _shared_plane


@pytest.fixture(autouse=True)
def _rolled_back_plane(request: pytest.FixtureRequest) -> Iterator[None]:
    """Each test finds it as the module's fixtures left it, whichever way it reaches the server."""
    is_used = "_shared_plane" in request.fixturenames
    with rolled_back(request.getfixturevalue("_shared_plane")) if is_used else nullcontext():
        yield


@pytest.fixture
def api(plane: ControlPlane) -> Api:
    """An administrator's client."""
    return Api(plane)


@pytest.fixture(scope="module")
def kubeconfig(plane: ControlPlane) -> Path:
    """The chart's account for all roles in one process. Those of the single roles lie beside it."""
    return plane.kubeconfig_for(USER)


@pytest.fixture
async def client(kubeconfig: Path) -> AsyncIterator[headrace_api.Api]:
    """Headrace's own client, as that user."""
    async with headrace_api.connect(str(kubeconfig), None) as connected:
        yield connected
