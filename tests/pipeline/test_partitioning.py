"""A pod that lacks a slice goes from pending, through a node that is cut anew, to running."""

from contextlib import asynccontextmanager

import pytest

from headrace.clock import now_ms
from headrace.core.ledger.repartitions import PARTITION_LIFETIME_MS
from headrace.history.replay import replay
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.log.records import command_in
from headrace.pipeline.allocator import run_allocator
from headrace.pipeline.binder.executor import Rechecks
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.agents.kubelet import kubelets
from testbed.agents.nos_mig import MigAgent, mig_node
from testbed.agents.nos_mps import MpsAgent
from testbed.agents.nos_node import slice_pod
from testbed.notices import events, node_of
from testbed.waiting import background, soon
from tests.pipeline.roles import run_binder

DELIVERY = "headrace.kube.device_plugins.nos_delivery"
WHOLE = {"7g.40gb": 1}


@pytest.fixture
def scheduling(client, kafka_url, monkeypatch):
    for name, seconds in {"POLL_S": 0.05, "CONFIG_DELAY_S": 0, "PATIENCE_S": 0.5}.items():
        monkeypatch.setattr(f"{DELIVERY}.{name}", seconds)

    @asynccontextmanager
    async def block(*agents):
        async with open_log(parse_address(kafka_url), write=True) as log:
            informer = Informer(client, log, Policy())
            await informer.claim()
            with kubelets(*agents):
                async with background(informer.run(), run_allocator(log), run_binder(client, log)):
                    yield
            replayed = await replay(log, lambda *_: None)
        assert replayed.decisions >= 2
        assert replayed.diverged == 0
        assert [each for agent in agents for each in agent.violations] == []

    return block


def running(api, *names):
    return all(api.get("Pod", name)["status"]["phase"] == "Running" for name in names)


def planned(api, agent):
    return "headrace.io/partition" in api.get("Node", agent.node)["metadata"]["annotations"]


@pytest.mark.usefixtures("clock_a_day_ahead")
async def test_both_kinds_of_node_are_cut_again_around_the_slices_in_use(api, scheduling):
    mig, mps = MigAgent(api, "mig", WHOLE), MpsAgent(api, "mps", {})
    api.create(slice_pod("a", "mig-3g.20gb"), slice_pod("b", "gpu-20gb"))

    async with scheduling(mig, mps):
        await soon(lambda: running(api, "a", "b"))
        first = mig.used | mps.used
        api.create(slice_pod("c", "mig-1g.10gb"), slice_pod("d", "gpu-7gb"))
        await soon(lambda: running(api, "c", "d"))
        await soon(lambda: [len(events(api, n, "Partitioned")) for n in ("mig", "mps")] == [2, 2])

    assert first < mig.used | mps.used <= mig.offered | mps.offered
    assert {each.profile for each in mig.used} == {"3g.20gb", "1g.10gb"}
    assert {each.profile for each in mps.used} == {"20gb", "7gb"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("failing", "could not be partitioned as planned"),
        ("stuck", "expired: the agent has not answered"),
    ],
)
async def test_a_faulty_node_fails_alone_and_its_pod_goes_to_another(
    api, client, kafka_url, scheduling, monkeypatch, fault, cause
):
    faulty = MigAgent(api, "faulty", WHOLE)
    setattr(faulty, fault, True)
    mps = MpsAgent(api, "mps", {})
    api.create(slice_pod("train", "mig-1g.5gb"))

    async with scheduling(faulty, mps):
        await soon(lambda: planned(api, faulty))
        api.create(slice_pod("bystander", "gpu-10gb"))
        await soon(lambda: running(api, "bystander"))
        with monkeypatch.context() as later:
            if fault == "stuck":
                later.setattr(
                    LogView, "now_ms", lambda _: now_ms() + PARTITION_LIFETIME_MS + 10_000
                )
            (warning,) = await soon(lambda: events(api, "faulty", "FailedPartitioning"))
        assert cause in warning

        setattr(faulty, fault, False)
        with mig_node(api, "sound", WHOLE) as sound:
            await soon(lambda: running(api, "train"))

    assert (node_of(api, "train"), sound.violations) == ("sound", [])
    assert "1g.5gb" not in faulty.geometry()[0]
    # Even if the node could not be marked, a binder that reads the plan again must not apply it.
    async with open_log(parse_address(kafka_url)) as log:
        sent = [command_in(each) async for each in log.commands.read(0, await log.commands.end())]
        plan = next(each for each in sent if each.type == "PartitionNode")
        view = LogView(log)
        async with background(view.run()):
            assert "no longer" in await Rechecks(client, view, DEFAULT_AGENTS).why_withdrawn(plan)
