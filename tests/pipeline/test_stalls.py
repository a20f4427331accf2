"""If scheduling has stopped, the probes, the metrics and `doctor` all say so."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import NotEnoughReplicasError

from headrace.doctor.cluster_checks import check_leases
from headrace.doctor.log_checks import check_log
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.pipeline.health import HEALTH, StallTimer, symptoms_of
from headrace.pipeline.metrics import serving
from headrace.pipeline.runner import run_roles
from headrace.pipeline.settings import Role, RunSettings
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import gpu_queue
from headrace_schemas import Card, GpuRequest, Needs, Node, Pod, Policy, Ticked, WatchLost
from testbed import manifests
from testbed.notices import node_of
from testbed.ports import HOST, free_ports
from testbed.relay import relay_to
from testbed.waiting import background, soon
from tests.pipeline.faust_threads import faust_has_stopped
from tests.pipeline.test_telemetry import get, samples

TELEMETRY = "headrace.pipeline.health"


class Operator:
    """What somebody sees of the roles that run in this process."""

    def __init__(self, url, address, kubeconfig):
        self._url, self.address, self._kubeconfig = url, address, kubeconfig

    def roles(self, *roles, kubeconfig=None):
        HEALTH.roles = set(roles)
        user = str(kubeconfig or self._kubeconfig)
        return background(run_roles(RunSettings(self.address, set(roles), Policy(), user)))

    async def probe(self, path):
        reply = await asyncio.to_thread(get, f"{self._url}{path}")
        return reply.status, reply.data.decode()

    async def until_stalled_by(self, *causes):
        """Returns what `/readyz` says."""

        async def agree():
            found = await asyncio.to_thread(samples, self._url)
            stalled = {s.labels["cause"] for s in found if s.name == "headrace_stalled" and s.value}
            status, text = await self.probe("/readyz")
            return (stalled, status) == (set(causes), 503 if causes else 200) and text

        text = await soon(agree, 120)
        assert await self.probe("/healthz") == (200, "ok\n")
        return text

    async def doctors_faults(self):
        return " ".join([f.message async for f in check_log(self.address) if f.status == "fault"])


@pytest.fixture
def watched(api, kubeconfig, monkeypatch):
    for name, seconds in {"BRIEF_S": 1, "STALL_S": 1}.items():
        monkeypatch.setattr(f"{TELEMETRY}.{name}", seconds)
    for name in ("STALL_POLL_S", "GROUP_POLL_S"):
        monkeypatch.setattr(f"{TELEMETRY}.{name}", 0.3)
    monkeypatch.setattr(HEALTH, "roles", set())
    monkeypatch.setattr(HEALTH, "_loaded_at", None)
    api.create(manifests.node("n1"))

    @asynccontextmanager
    async def watch(log):
        (port,) = free_ports(1)
        async with serving(HOST, port):
            yield Operator(f"http://{HOST}:{port}", parse_address(str(log)), kubeconfig)

    return watch


async def test_a_lost_view_and_then_a_stopped_process(watched, api, plane, tmp_path, monkeypatch):
    async with watched(tmp_path / "log.db") as sees, relay_to(plane, "headrace", tmp_path) as relay:
        async with sees.roles(*Role, kubeconfig=relay.kubeconfig):
            api.create(manifests.pod("first"))
            await soon(lambda: node_of(api, "first"))
            await sees.until_stalled_by()
            assert await sees.doctors_faults() == ""

            relay.cut()
            assert "no watch of" in await sees.until_stalled_by("ViewNotCurrent")
            assert "view of the cluster has not been current" in await sees.doctors_faults()
            assert (await sees.probe("/readyz?rollout"))[0] == 200
            monkeypatch.setattr(f"{TELEMETRY}.ROLLOUT_GRACE_S", 0)
            assert (await sees.probe("/readyz?rollout"))[0] == 503

            relay.mend()
            await sees.until_stalled_by()
        assert "no allocator is running" in await sees.doctors_faults()


async def test_roles_that_are_missing(watched, api, kafka_url, kubeconfig, monkeypatch):
    async def vacant_roles():
        settings = RunSettings(sees.address, set(Role), Policy(), str(kubeconfig))
        return {each.check: each.status async for each in check_leases(settings)}

    monkeypatch.setattr("headrace.pipeline.cluster_roles.RENEW_S", 0.3)
    monkeypatch.setattr("headrace.doctor.cluster_checks.RENEWAL_TIMEOUT_S", 3)
    api.create(manifests.pod("train"))
    async with watched(kafka_url) as sees:
        async with sees.roles(Role.INFORMER, Role.PROCESSOR):
            assert "default/train" in await sees.until_stalled_by("NoAllocator", "PodsUndecided")
            faults = await sees.doctors_faults()
            assert "no allocator is running" in faults
            assert "neither a place nor a reason" in faults
        await soon(faust_has_stopped)

        async with sees.roles(Role.INFORMER, Role.ALLOCATOR):
            said = await sees.until_stalled_by("CommandsWithoutOutcome")
            assert "BindPod of default/train" in said
            assert "it has stopped: no command has ended" in await sees.doctors_faults()
            assert await vacant_roles() == {"active informer": "ok", "active binder": "fault"}
        await soon(faust_has_stopped)

        async with sees.roles(Role.BINDER):
            await sees.until_stalled_by("ViewNotCurrent")


async def test_an_informer_by_itself(watched, api, plane, kafka_url, tmp_path, monkeypatch):
    async def refuse(*_, **__):
        raise NotEnoughReplicasError

    async with (
        watched(kafka_url) as sees,
        relay_to(plane, "headrace", tmp_path) as relay,
        sees.roles(Role.INFORMER, kubeconfig=relay.kubeconfig),
    ):
        await soon(lambda: HEALTH.informer_sees_all())
        with monkeypatch.context() as outage:
            outage.setattr(AIOKafkaProducer, "send", refuse)
            api.create(manifests.pod("train"))
            await sees.until_stalled_by("LogNotWritable")
        await sees.until_stalled_by()

        relay.cut()
        await sees.until_stalled_by("ViewNotCurrent")


def cluster(now_ms=1):
    sim = Simulation(Policy(), now_ms, keep_log=True)
    sim.create([Node(name="n1", uid="n1", allocatable={"pods": 9}, cards=(Card(),) * 2)])
    return sim


def pod(name):
    needs = Needs(gpus=GpuRequest(count=1))
    return Pod(namespace="ns", name=name, uid=name, scheduler_name="headrace", needs=needs)


def test_progress_of_any_kind_is_no_stall():
    sim, timer = cluster(), StallTimer()
    sim.create([pod("stuck")])
    sim.reserve()

    def look(second, outcomes_at):
        return {*timer.stalls(symptoms_of(sim.state, outcomes_at), second)}

    for second in range(0, 200, 20):
        sim.now_ms += 20_000
        sim.publish([Ticked()])
        assert look(second, outcomes_at=second) == set()
    assert look(215, outcomes_at=180) == {"CommandsWithoutOutcome"}
    sim.schedule()
    assert look(260, outcomes_at=250) == set()
    assert look(275, outcomes_at=250) == {"LogTimeStandsStill"}


@pytest.mark.parametrize(
    ("kind", "causes"), [("Queue", {"QueuesUnavailable"}), ("Topology", set())]
)
def test_a_kind_that_cannot_be_listed_is_a_stall_only_if_all_pods_need_it(kind, causes):
    sim, timer = cluster(), StallTimer()
    sim.create([gpu_queue("team", 1000)])
    sim.publish([WatchLost(kind=kind, cause="its webhook is down", isolated=True)])

    found = [timer.stalls(symptoms_of(sim.state, 0), second) for second in (0, 20)]

    assert set(found[-1]) == causes


@pytest.mark.parametrize(("age_s", "said"), [(5, None), (200, "log time has stood still")])
async def test_doctor_notices_a_silent_informer(tmp_path, monkeypatch, age_s, said):
    monkeypatch.setattr("headrace.simulation.cluster.OWNER", "a-host")
    async with open_log(path := tmp_path / "log.db", write=True) as log:
        await log.history.append(cluster(int((time.time() - age_s) * 1000)).log)

        (found,) = [each async for each in check_log(path) if "scheduling" in each.check]

    assert said in found.message if said else found.status == "ok"
