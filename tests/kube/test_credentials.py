"""Tokens that the real API server stops honouring while Headrace runs."""

import asyncio
import json
import sys
import threading
import uuid

import pytest

from headrace.errors import HeadraceError
from headrace.kube import credentials
from headrace.kube.api import ApiError, connect

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
PLUGIN = """
import json, pathlib, sys
token = pathlib.Path(sys.argv[1])
with token.with_suffix(".runs").open("a") as runs:
    runs.write("run\\n")
if not token.exists():
    sys.exit("please log in")
print(json.dumps({
    "apiVersion": "client.authentication.k8s.io/v1",
    "kind": "ExecCredential",
    "status": {"token": token.read_text()},
}))
"""


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(credentials, "MIN_PAUSE_S", 0)


@pytest.fixture
def token(tmp_path):
    return tmp_path / "token"


@pytest.fixture
def issue(plane, token):
    """Writes a token of a new service account, and gives that account's user name."""

    def issue():
        name, accounts = uuid.uuid4().hex, "/api/v1/namespaces/default/serviceaccounts"
        with plane.connect() as http:
            http.request("POST", accounts, json={"metadata": {"name": name}})
            reply = http.request("POST", f"{accounts}/{name}/token", json={"spec": {}})
        token.write_text(reply.json()["status"]["token"])
        return f"system:serviceaccount:default:{name}"

    return issue


def write_kubeconfig(plane, token, kind, **changes):
    command = {"command": sys.executable, "args": ["-c", PLUGIN, str(token)]}
    users = {
        "file": {"tokenFile": token.name},
        "exec": {"exec": {"apiVersion": "client.authentication.k8s.io/v1", **command}},
    }
    document = json.loads(plane.kubeconfig.read_text())
    document["users"].append({"name": "us", "user": users[kind]})
    context = {"cluster": "testbed", "user": "us", "namespace": "team"}
    document["contexts"].append({"name": "ours", "context": context})
    path = token.with_name("config")
    path.write_text(json.dumps(document | {"current-context": "ours"} | changes))
    return str(path)


async def whoami(client):
    return (await client.post(REVIEWS, {})).json()["status"]["userInfo"]["username"]


@pytest.mark.parametrize("kind", ["file", "exec"])
async def test_a_refused_token_is_replaced_and_no_call_fails(plane, token, issue, kind):
    token.write_text("no-longer-valid")
    async with connect(write_kubeconfig(plane, token, kind), None) as client:
        with pytest.raises(ApiError, match="Unauthorized"):
            await whoami(client)
        user = issue()

        assert set(await asyncio.gather(*(whoami(client) for _ in range(20)))) == {user}
        assert client.namespace == "team"
    if kind == "exec":
        # At the start, after the first refusal, and once for all twenty.
        assert token.with_suffix(".runs").read_text().count("run") == 3


async def test_a_pods_rotated_token_is_taken_up_before_the_old_one_is_refused(
    plane, token, issue, tmp_path, monkeypatch
):
    host, port = plane.url.removeprefix("https://").split(":")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    for name, value in (("HOST", host), ("PORT", port)):
        monkeypatch.setenv(f"KUBERNETES_SERVICE_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    loader = "kubernetes.config.incluster_config"
    monkeypatch.setattr(f"{loader}.SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(f"{loader}.SERVICE_CERT_FILENAME", str(plane.ca_file))
    monkeypatch.setattr(credentials, "_POD_NAMESPACE", tmp_path / "namespace")
    (tmp_path / "namespace").write_text("headrace")
    first = issue()
    async with connect(None, None) as client:
        second = issue()
        assert (await whoami(client), client.namespace) == (first, "headrace")

        monkeypatch.setattr(credentials, "MAX_AGE_S", 0)
        async with asyncio.timeout(60):
            while await whoami(client) != second:
                pass


async def test_a_plugin_that_fails_is_named_and_is_waited_out_later(plane, token, issue):
    path = write_kubeconfig(plane, token, "exec")
    with pytest.raises(HeadraceError, match=r"credential plugin failed.*please log in"):
        async with connect(path, None):
            pass

    token.write_text("no-longer-valid")
    async with connect(path, None) as client:
        token.unlink()
        with pytest.raises(ApiError) as raised:
            await whoami(client)
        assert raised.value.is_outage
        user = issue()
        assert await whoami(client) == user


async def test_a_renewal_that_hangs_does_not_stop_the_next(plane, token, issue, monkeypatch):
    token.write_text("no-longer-valid")
    async with connect(write_kubeconfig(plane, token, "file"), None) as client:
        user, end = issue(), threading.Event()
        try:
            with monkeypatch.context() as hanging:
                hanging.setattr(credentials.Kubeconfig, "load", lambda _: end.wait())
                hanging.setattr(credentials, "PLUGIN_HUNG_S", 0.05)
                with pytest.raises(ApiError, match="Unauthorized"):
                    await whoami(client)

            assert await whoami(client) == user
        finally:
            end.set()


async def test_a_change_of_current_context_does_not_change_who_we_are(plane, token, issue):
    token.write_text("no-longer-valid")
    async with connect(write_kubeconfig(plane, token, "file"), None) as client:
        user = issue()
        write_kubeconfig(plane, token, "file", **{"current-context": "testbed"})

        assert await whoami(client) == user


async def test_credentials_for_another_server_are_not_sent_to_ours(plane, token, issue):
    token.write_text("no-longer-valid")
    async with connect(write_kubeconfig(plane, token, "file"), None) as client:
        issue()
        elsewhere = [{"name": "testbed", "cluster": {"server": f"{plane.url}/other"}}]
        write_kubeconfig(plane, token, "file", clusters=elsewhere)

        with pytest.raises(ApiError, match="Unauthorized"):
            await whoami(client)
