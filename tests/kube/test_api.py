"""Bad kubeconfigs, and servers that are not what the kubeconfig says."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from headrace.errors import HeadraceError
from headrace.kube.api import connect, namespaced
from headrace.kube.permissions import binder_needs, require
from headrace_schemas.events import Policy
from testbed.manifests import pod

SECRET = "s3cret"


def kubeconfig_text(cluster, user=None):
    return json.dumps(
        {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": SECRET}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "just words",
        "- a list",
        f"token: [{SECRET}",
        "current-context: x\ncontexts: [7]",
        "current-context: x\ncontexts: [{}]",
        kubeconfig_text({}),
        kubeconfig_text({"server": "https://127.0.0.1", "certificate-authority": "missing.crt"}),
        kubeconfig_text({"server": "https://127.0.0.1", "certificate-authority-data": "AAAA"}),
    ],
    ids=lambda text: text[:70],
)
async def test_a_bad_kubeconfig_is_explained_without_being_quoted(tmp_path, text):
    (tmp_path / "config").write_text(text)

    with pytest.raises(HeadraceError, match="cannot use the kubeconfig") as raised:
        async with connect(str(tmp_path / "config"), None):
            pass

    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, "<html>"), (200, "[]"), (200, "{}"), (200, '{"status": "ok"}'), (404, ""), (502, "7")],
)
async def test_another_web_server_is_not_taken_for_an_api_server(tmp_path, status, body):
    async def answer(request):
        return web.Response(status=status, text=body)

    async with RawTestServer(answer) as server:
        (tmp_path / "config").write_text(kubeconfig_text({"server": str(server.make_url(""))}))
        async with connect(str(tmp_path / "config"), None) as client:
            with pytest.raises(HeadraceError, match="cannot reach the API server"):
                await require(client, Policy(), [binder_needs])


async def test_a_deletion_spares_a_namesake(api, plane):
    (holder,) = api.create(pod("holder"))
    path = namespaced("pods", "default/holder")

    async with connect(str(plane.kubeconfig), None) as client:
        assert not await client.delete(path, "an-earlier-uid")
        assert api.list("Pod") == [holder]
        assert await client.delete(path, holder["metadata"]["uid"])
        assert not await client.delete(path, holder["metadata"]["uid"])


async def test_the_first_current_context_in_a_list_of_files_wins(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    for name in ("first", "second"):
        text = kubeconfig_text({"server": f"https://127.0.0.1/{name}"})
        (tmp_path / name).write_text(text.replace('"c"', f'"{name}"').replace('"x"', f'"{name}"'))
    files = (str(tmp_path / name) for name in ("missing", "empty", "first", "second"))
    monkeypatch.setenv("KUBECONFIG", ":".join(files))

    async with connect(None, None) as client:
        assert (client.host, client.namespace) == ("https://127.0.0.1/first", "default")
