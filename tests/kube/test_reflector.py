import asyncio
from contextlib import asynccontextmanager

from structlog.testing import capture_logs

from headrace.backoff import FIRST_PAUSE_S, MAX_PAUSE_S
from headrace.kube.api import connect
from headrace.kube.discovery import CrdWatcher
from headrace.kube.objects.kinds import SOURCES
from headrace.kube.reflector import PAGE_SIZE, Reflector
from testbed.control_plane import ADMIN
from testbed.manifests import pod
from testbed.relay import relay_to
from testbed.sharing import install_crds, minimal_crd, remove_crds
from testbed.waiting import background, soon

PODS = next(source for source in SOURCES if source.kind == "Pod")
MPI_JOBS = next(source for source in SOURCES if source.api_kind == "MPIJob")
EMPTY_LIST = ["SyncStarted", "SyncFinished"]


class Seen(list):
    """Each event as its type, with the keys that it names."""

    async def emit(self, event):
        match event.type:
            case "ObjectUpserted":
                keys = [event.object.key]
            case "ObjectDeleted":
                keys = [event.key]
            case _:
                keys = getattr(event, "keys", ())
        self.append(" ".join([event.type, *keys]).replace("default/", ""))

    async def take_through(self, last):
        await soon(lambda: last in self)
        end = self.index(last) + 1
        taken, self[:end] = self[:end], []
        return taken


@asynccontextmanager
async def reflecting(plane, folder):
    seen = Seen()
    async with (
        relay_to(plane, ADMIN, folder) as relay,
        connect(str(relay.kubeconfig), None) as client,
        background(Reflector(client, PODS, seen.emit, CrdWatcher(client)).run()),
    ):
        yield seen, relay


async def test_a_list_of_several_pages_is_bracketed_once(api, plane, tmp_path):
    names = [f"p{i:03}" for i in range(PAGE_SIZE + 20)]
    api.create(*map(pod, names))

    async with reflecting(plane, tmp_path) as (seen, _):
        listed = await seen.take_through("SyncFinished")

    assert listed == ["SyncStarted", *(f"ObjectUpserted {name}" for name in names), "SyncFinished"]


async def test_only_changes_to_what_we_keep_are_passed_on(api, plane, tmp_path):
    api.create(pod("a"))
    async with reflecting(plane, tmp_path) as (seen, _):
        await seen.take_through("SyncFinished")

        api.patch("Pod", "a", {"metadata": {"annotations": {"note": "of no interest"}}})
        api.create(pod("b"))
        api.patch("Pod", "a", {"metadata": {"labels": {"team": "x"}}})

        taken = await seen.take_through("ObjectUpserted a")
        assert taken == ["ObjectUpserted b", "ObjectUpserted a"]


async def test_an_object_that_swells_in_json_does_not_stop_the_watch(api, plane, tmp_path):
    huge = pod("huge")
    # The server spells each of these in six bytes.
    huge["spec"]["containers"][0]["args"] = ["<" * 1_400_000]
    async with reflecting(plane, tmp_path) as (seen, _):
        await seen.take_through("SyncFinished")

        await asyncio.to_thread(api.create, huge)

        assert await seen.take_through("ObjectUpserted huge") == ["ObjectUpserted huge"]


async def test_a_broken_watch_brings_a_list_that_shows_what_it_missed(api, plane, tmp_path):
    api.create(pod("gone"), pod("kept", nodeName="n1"))
    async with reflecting(plane, tmp_path) as (seen, relay):
        await seen.take_through("SyncFinished")

        relay.cut()
        assert await seen.take_through("WatchLost") == ["WatchLost"]
        api.delete("Pod", "gone")
        api.create(pod("new"))
        await soon(lambda: relay.refused >= 2)
        relay.mend()

        assert await seen.take_through("SyncFinished") == [
            "SyncStarted",
            "ObjectUpserted new",
            "ObjectsConfirmed kept",
            "SyncFinished",
        ]


async def test_a_watch_that_times_out_is_followed_by_the_next(api, plane, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.kube.reflector.WATCH_TIMEOUT_S", 1)
    monkeypatch.setattr("headrace.kube.reflector.MAX_GAP_S", 60)
    async with reflecting(plane, tmp_path) as (seen, _):
        await seen.take_through("SyncFinished")
        await asyncio.sleep(1.2)

        api.create(pod("a"))

        assert await seen.take_through("ObjectUpserted a") == ["ObjectUpserted a"]


async def test_pauses_double_up_to_a_limit_while_the_server_is_away(plane, tmp_path, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def note_and_skip(seconds):
        pauses.append(seconds)
        await sleep(0)

    monkeypatch.setattr("headrace.backoff.asyncio", type("Clock", (), {"sleep": note_and_skip}))
    async with reflecting(plane, tmp_path) as (_, relay):
        relay.cut()
        await soon(lambda: len(pauses) >= 9)

    for attempt, pause in enumerate(pauses[:9]):
        full = min(FIRST_PAUSE_S * 2**attempt, MAX_PAUSE_S)
        assert full / 2 <= pause <= full


@asynccontextmanager
async def awaiting_crd(api, client, source, crd):
    seen, lookout = Seen(), CrdWatcher(client)
    reflector = Reflector(client, source, seen.emit, lookout)
    try:
        async with background(lookout.run(), reflector.run()):
            assert await seen.take_through("SyncFinished") == EMPTY_LIST
            yield seen, reflector
    finally:
        remove_crds(api, crd)


async def test_a_kind_is_empty_and_quiet_except_while_some_version_is_served(
    api, client, monkeypatch
):
    monkeypatch.setattr("headrace.kube.discovery.POLL_S", 0.05)
    older = MPI_JOBS.api_versions[-1]
    crd, asked, get = minimal_crd("MPIJob", older), [], client.get
    async with awaiting_crd(api, client, MPI_JOBS, crd) as (seen, reflector):
        monkeypatch.setattr(client, "get", lambda path, **q: asked.append(path) or get(path, **q))
        with capture_logs() as warnings:
            await soon(lambda: len(asked) >= 3)
        assert (set(asked), seen, warnings) == ({"/apis"}, [], [])

        install_crds(api, crd)
        api.create({"apiVersion": older, "kind": "MPIJob", "metadata": {"name": "a"}})
        await seen.take_through("ObjectUpserted a")

        remove_crds(api, crd)
        await soon(lambda: seen[-2:] == EMPTY_LIST)
        assert reflector.healthy
