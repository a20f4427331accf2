"""The simulated API server answers as the real one does."""

import asyncio
from contextlib import aclosing
from http import HTTPStatus

from headrace.kube.api import connect, namespaced
from testbed.faults.api_client import SimulatedApi
from testbed.faults.api_server import ApiServer
from testbed.faults.world import simulate
from testbed.manifests import node, pod

PODS = "/api/v1/namespaces/default/pods"
OTHER_UID = "00000000-0000-0000-0000-000000000000"


async def interview(api):
    """What the server says to each of a row of calls, and what a watch then shows."""
    said = {}

    async def create(name):
        return (await api.post(PODS, pod(name))).json()

    async def read(name):
        return await api.find(namespaced("pods", f"default/{name}"))

    async def bind(what, seen, target="full", **changed):
        metadata = {key: seen["metadata"][key] for key in ("name", "uid", "resourceVersion")}
        metadata |= {"annotations": {"by": what}} | changed
        body = {"metadata": metadata, "target": {"kind": "Node", "name": target}}
        said[what] = (await api.post(f"{PODS}/{metadata['name']}/binding", body)).status

    async def evict(what, seen, **changed):
        name = seen["metadata"]["name"]
        stated = {key: seen["metadata"][key] for key in ("uid", "resourceVersion")} | changed
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        body["deleteOptions"] = {"preconditions": stated}
        said[what] = (await api.post(f"{PODS}/{name}/eviction", body)).status

    async def mark(what, seen):
        changes = {"metadata": {"annotations": {"mark": "1"}}}
        said[what] = await api.patch(f"{PODS}/{seen['metadata']['name']}/status", seen, changes)

    await api.post("/api/v1/nodes", node("full", gpus=0))
    start = (await api.get(PODS)).json()["metadata"]["resourceVersion"]
    first, unbound, astray = await create("a"), await create("unbound"), await create("astray")
    await mark("patch", first)
    await mark("stale patch", first)
    await mark("idle patch", marked := await read("a"))
    await bind("stale bind", first)
    await bind("bind of a namesake", marked, uid=OTHER_UID)
    await bind("bind of a missing pod", marked, name="missing")
    await bind("bind to a full node", marked)
    await bind("second bind", bound := await read("a"))
    await bind("bind to a missing node", astray, "missing")
    await evict("stale eviction", marked)
    await evict("eviction of a namesake", bound, uid=OTHER_UID)
    await evict("eviction", bound)
    await evict("eviction of an unbound pod", unbound)
    await evict("eviction of a missing pod", unbound)
    await mark("patch of a missing pod", unbound)
    await create("unbound")
    await mark("patch of a namesake", unbound)
    await create("last")
    return said, await _watch_until_last(api, start)


async def _watch_until_last(api, start):
    seen = []
    async with (
        api.watch(PODS, 60, resourceVersion=start) as watch,
        aclosing(watch) as changes,
    ):
        async for change in changes:
            metadata, spec = change["object"]["metadata"], change["object"]["spec"]
            facts = spec.get("nodeName"), metadata.get("annotations", {})
            seen.append((change["type"], metadata["name"], *facts, "deletionTimestamp" in metadata))
            if metadata["name"] == "last":
                break
    return seen


def test_both_servers_give_the_same_answers(api, plane):
    async def of_the_real_one():
        async with connect(str(plane.kubeconfig), None) as client:
            return await interview(client)

    async def of_the_simulated_one(world):
        world.store.observers.clear()
        server = ApiServer(world.store, on_eviction=lambda _: None)
        return await interview(SimulatedApi(server, world.network))

    real = asyncio.run(of_the_real_one())

    assert simulate(of_the_simulated_one) == real
    assert real[0]["bind to a full node"] == HTTPStatus.CREATED
