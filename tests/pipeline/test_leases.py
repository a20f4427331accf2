"""Choosing the replica that works, on the real API server."""

import asyncio
import socket
import subprocess
import uuid

import pytest
from structlog.testing import capture_logs

from headrace.errors import HeadraceError
from headrace.kube.api import connect
from headrace.kube.leases import Lease, lease_name
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.pipeline import cluster_roles
from headrace.pipeline.cluster_roles import LeaderElector
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.events import Policy
from testbed.relay import relay_to
from testbed.waiting import background, soon


@pytest.fixture
async def admin(plane):
    async with connect(str(plane.kubeconfig), None) as connected:
        yield connected


@pytest.fixture
def lease(admin, monkeypatch):
    """Makes each replica's view of one Lease, which does not expire unless the test says so."""
    monkeypatch.setattr("headrace.pipeline.cluster_roles.RENEW_S", 0.05)
    monkeypatch.setattr("headrace.pipeline.cluster_roles.POLL_S", 0.05)
    monkeypatch.setattr("headrace.kube.leases.DURATION_S", 600)
    name = f"test-{uuid.uuid4().hex}"
    return lambda identity, api=admin: Lease(api, "default", name, identity)


@pytest.fixture
async def any_log(tmp_path):
    async with open_log(tmp_path / "log.db", write=True) as opened:
        yield opened


def replica(lease, working, log):
    async def work():
        working.append(lease.identity)
        try:
            await asyncio.Future()
        finally:
            working.remove(lease.identity)

    return LeaderElector(lease, "binder").run(log, work)


async def test_a_standby_waits_for_the_holder_and_takes_over_when_it_stops(lease, any_log):
    working, second = [], lease("second")
    first = asyncio.create_task(replica(lease("first"), working, any_log))
    await soon(lambda: working)
    assert not await LeaderElector(lease("third"), "binder").try_acquire(any_log)

    async with background(replica(second, working, any_log)):
        await soon(lambda: second.holder_is_alive)
        assert working == ["first"]
        first.cancel()

        await soon(lambda: working == ["second"])


@pytest.mark.parametrize("its_clock", ["1999", "2099"])
async def test_expiry_is_judged_without_the_holders_clock(api, lease, its_clock):
    dead, standby = lease("dead"), lease("standby")
    assert await dead.take()
    api.patch("Lease", dead.name, {"spec": {"renewTime": f"{its_clock}-01-01T00:00:00.000000Z"}})
    assert not await standby.take()

    api.patch("Lease", dead.name, {"spec": {"leaseDurationSeconds": 1}})
    await soon(standby.take)

    assert not await dead.take()
    assert api.get("Lease", dead.name)["spec"]["leaseTransitions"] == 1


async def test_a_holder_that_is_cut_off_works_on_until_it_sees_another(
    api, plane, lease, any_log, tmp_path
):
    working = []
    async with (
        relay_to(plane, "admin", tmp_path) as relay,
        connect(str(relay.kubeconfig), None) as relayed,
        background(replica(first := lease("first", relayed), working, any_log)),
    ):
        await soon(lambda: working)
        relay.cut()
        await soon(lambda: relay.refused > 1)
        assert working == ["first"]

        api.patch("Lease", first.name, {"spec": {"holderIdentity": "second"}})
        relay.mend()
        await soon(lambda: not working)


async def test_a_restart_takes_over_at_once_from_a_run_that_is_dead(lease):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as earlier:  # noqa: ASYNC220
        assert await lease(f"{socket.gethostname()}_{earlier.pid}_abc").take()
        assert not await lease(None).take()

    assert await lease(None).take()


@pytest.mark.parametrize("prefix", ["headrace", "Head_Race", "_", ".a.", "x" * 200])
async def test_any_topic_prefix_gives_a_valid_name(api, admin, prefix):
    name = lease_name(prefix, "test")

    assert await Lease(admin, "default", name).take()
    assert name != lease_name(prefix.swapcase() + "-", "test")
    api.delete("Lease", name)


async def test_a_missing_namespace_is_named(admin):
    with pytest.raises(HeadraceError, match='namespaces "nowhere" not found'):
        await Lease(admin, "nowhere", "headrace-informer").take()


@pytest.mark.parametrize(
    ("log", "namespace", "elected", "warnings"),
    [
        ("kafka://127.0.0.1:1", None, {Role.INFORMER, Role.BINDER}, 0),
        ("kafka://127.0.0.1:1", "kube-public", set(), 2),
        ("log.db", None, set(), 0),
    ],
)
async def test_a_lease_needs_kafka_and_permission(client, log, namespace, elected, warnings):
    settings = RunSettings(parse_address(log), set(Role), Policy(), lease_namespace=namespace)
    with capture_logs() as said:
        assert set(await cluster_roles.check(client, settings)) == elected

    assert sum("without a Lease" in each["event"] for each in said) == warnings
