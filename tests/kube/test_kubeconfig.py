"""Each field of a kubeconfig is honoured, on the real API server, or refused by name."""

import asyncio
import base64
import json
import ssl
import sys
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from headrace.errors import HeadraceError
from headrace.kube.api import ApiError, connect
from testbed.certificates import write_self_signed
from testbed.control_plane import ADMIN
from testbed.ports import HOST
from testbed.relay import Relay
from tests.kube.test_api import SECRET, kubeconfig_text
from tests.kube.test_credentials import REVIEWS

SERVER = {"server": "https://127.0.0.1:1"}
EXEC_VERSION = "client.authentication.k8s.io/v1"
PLUGIN = f"""#!{sys.executable}
import json, os, pathlib, sys
pathlib.Path(sys.argv[1]).write_text(os.environ["KUBERNETES_EXEC_INFO"])
print(json.dumps({{"apiVersion": "{EXEC_VERSION}", "status": {{"token": os.environ["TOKEN"]}}}}))
"""


@pytest.fixture
def connect_with(plane, tmp_path):
    def connect_with(user, **cluster):
        usual = {"server": plane.url, "certificate-authority": str(plane.ca_file)}
        (tmp_path / "config").write_text(kubeconfig_text(usual | cluster, user))
        return connect(str(tmp_path / "config"), None)

    return connect_with


@pytest.fixture
def admin(plane):
    return {"token": plane.tokens[ADMIN]}


async def identity(client):
    return (await client.post(REVIEWS, {})).json()["status"]["userInfo"]


async def test_all_four_impersonation_fields_reach_the_server(connect_with, admin):
    extra = {"example.com/cost centre%": ["a", "b"], "scopes": ["view"]}
    acting = {"as": "zoë", "as-uid": "7", "as-groups": ["ml", "ops"], "as-user-extra": extra}

    async with connect_with(admin | acting) as client:
        assert await identity(client) == {
            "username": "zoë",
            "uid": "7",
            "groups": ["ml", "ops", "system:authenticated"],
            "extra": extra,
        }


async def test_lists_writes_and_watches_have_only_the_impersonated_users_rights(
    connect_with, admin
):
    refused = 'User "guest" cannot'
    async with connect_with(admin | {"as": "guest"}) as client:
        assert refused in (await client.get("/api/v1/nodes")).message
        assert refused in (await client.limited(1).post("/api/v1/nodes", {})).message
        with pytest.raises(ApiError, match=f"{refused} watch"):
            async with client.watch("/api/v1/nodes", 60):
                pass


async def test_impersonation_outlasts_a_renewal(connect_with, admin, tmp_path):
    (tmp_path / "token").write_text("no-longer-valid")
    async with connect_with({"tokenFile": "token", "as": "guest"}) as client:
        (tmp_path / "token").write_text(admin["token"] + "\n")

        assert (await identity(client))["username"] == "guest"


async def test_a_token_file_wins_over_a_token(connect_with, admin, plane, tmp_path):
    (tmp_path / "token").write_text(plane.tokens["nobody"])
    for file, name in (("token", "nobody"), ("missing", ADMIN)):
        async with connect_with(admin | {"tokenFile": file}) as client:
            assert (await identity(client))["username"] == name


async def test_empty_fields_count_as_absent(connect_with, admin):
    user = admin | {"as": "", "as-user-extra": {}, "exec": None, "client-key-data": ""}
    async with connect_with(user, **{"certificate-authority-data": ""}) as client:
        assert (await identity(client))["username"] == ADMIN


@pytest.mark.parametrize(
    "cluster",
    [
        {"tls-server-name": "other.invalid"},
        {"certificate-authority": "", "insecure-skip-tls-verify": "false"},
    ],
)
async def test_the_servers_certificate_is_checked(connect_with, admin, cluster):
    async with connect_with(admin, **cluster) as client:
        with pytest.raises(ApiError, match="certificate verify failed"):
            await identity(client)


async def test_an_identity_providers_certificate_is_checked(connect_with, plane):
    expired = base64.urlsafe_b64encode(b'{"exp":1}').decode()
    settings = {"id-token": f"a.{expired}.b", "idp-issuer-url": plane.url, "refresh-token": SECRET}

    with pytest.raises(HeadraceError, match="certificate verify failed"):
        async with connect_with({"auth-provider": {"name": "oidc", "config": settings}}):
            pass


async def test_calls_go_through_the_proxy(connect_with, admin, plane):
    relay, asked = Relay(int(plane.url.rpartition(":")[2]), plane.kubeconfig), []

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).decode().split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(asyncio.CancelledError):
            await relay.serve(reader, writer)

    async with await asyncio.start_server(tunnel, HOST, 0) as proxy:
        cluster = {"proxy-url": f"http://{HOST}:{proxy.sockets[0].getsockname()[1]}"}
        async with connect_with(admin | {"as": "guest"}, **cluster) as client:
            assert (await identity(client))["username"] == "guest"
        relay.cut()

    assert asked == [["CONNECT", plane.url.removeprefix("https://")]]


async def test_a_plugin_beside_the_file_is_told_of_the_cluster(
    connect_with, admin, plane, tmp_path
):
    (tmp_path / "plugin").write_text(PLUGIN)
    (tmp_path / "plugin").chmod(0o700)
    plugin = {
        "apiVersion": EXEC_VERSION,
        "command": "./plugin",
        "args": [str(tmp_path / "told")],
        "env": [{"name": "TOKEN", "value": admin["token"]}],
        "provideClusterInfo": True,
        "interactiveMode": "Never",
    }
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}]

    async with connect_with({"exec": plugin, "as": "guest"}, extensions=extensions) as client:
        assert (await identity(client))["username"] == "guest"

    assert json.loads((tmp_path / "told").read_text())["spec"] == {
        "interactive": False,
        "cluster": {
            "server": plane.url,
            "certificate-authority-data": base64.b64encode(plane.ca_file.read_bytes()).decode(),
            "config": {"audience": "x"},
        },
    }


@pytest.mark.parametrize("source", ["files", "plugin"])
async def test_a_client_certificate_is_shown_along_with_a_token(tmp_path, source):
    """The shared API server takes no client certificates, so a plain TLS server stands in."""
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    write_self_signed(HOST, certificate, key)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    pems = {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}
    answer = json.dumps({"apiVersion": EXEC_VERSION, "status": pems | {"token": SECRET}})
    users = {
        "files": {"client-certificate": "tls.crt", "client-key": "tls.key", "token": SECRET},
        "plugin": {"exec": {"apiVersion": EXEC_VERSION, "command": "echo", "args": [answer]}},
    }

    async def echo(request):
        return web.json_response({"sent": request.headers["Authorization"]})

    server = RawTestServer(echo)
    await server.start_server(ssl=tls)
    async with server:
        cluster = {"server": str(server.make_url("")), "certificate-authority": "tls.crt"}
        (tmp_path / "config").write_text(kubeconfig_text(cluster, users[source]))
        async with connect(str(tmp_path / "config"), None) as client:
            assert (await client.get("/")).json() == {"sent": f"Bearer {SECRET}"}


def with_user(**user):
    return kubeconfig_text(SERVER, {key.replace("_", "-"): value for key, value in user.items()})


def with_cluster(**cluster):
    fields = {key.replace("_", "-"): value for key, value in cluster.items()}
    return kubeconfig_text(SERVER | fields)


def with_plugin(**fields):
    return with_user(exec={"apiVersion": EXEC_VERSION, "command": "true"} | fields)


REFUSED = {
    "but names no user in as": with_user(as_groups=["ml"]),
    'unknown field "as-group" (is it as-groups?)': with_user(as_group=["ml"]),
    "as-groups should be a list": with_user(**{"as": "guest"}, as_groups="ml"),
    "as should be one line": with_user(**{"as": "guest\nX-Other: 1"}),
    "token should be a valid string": with_user(token=[SECRET]),
    "both token and username": with_user(token=SECRET, username="u", password=SECRET),
    "only one of username and password": with_user(password=SECRET),
    "only one of client-certificate and client-key": with_user(client_key_data=SECRET),
    "auth-provider.name should be 'oidc' or 'gcp'": with_user(auth_provider={"name": "azure"}),
    "auth-provider gave no token": with_user(
        auth_provider={"name": "oidc", "config": {"id-token": SECRET}}
    ),
    'context "x" has the unknown field "as", which belongs under user': with_cluster().replace(
        '"user": "u"', '"user": "u", "as": "guest"'
    ),
    'user "u" has the unknown field "as", which belongs under user': with_cluster().replace(
        '"name": "u"', '"name": "u", "as": "guest"'
    ),
    'the user "gone" is not defined': with_cluster().replace('"user": "u"', '"user": "gone"'),
    "proxy-url names a SOCKS proxy": with_cluster(proxy_url=f"socks5://u:{SECRET}@127.0.0.1:1"),
    'unknown field "proxyURL" (is it proxy-url?)': with_cluster(proxyURL="http://127.0.0.1:1"),
    "server should be an address that starts with https://": with_cluster(server="127.0.0.1:1"),
    "credentials could be read": with_cluster(server="http://cluster.invalid"),
    "both certificate-authority and insecure-skip-tls-verify": with_cluster(
        certificate_authority="ca.crt", insecure_skip_tls_verify=True
    ),
    "Install it first": with_plugin(command="./missing", installHint="Install it\nfirst."),
    "interactiveMode is Always": with_plugin(interactiveMode="Always"),
    "no valid ExecCredential": with_plugin(command="echo", args=[SECRET]),
}


@pytest.mark.parametrize("cause", REFUSED)
async def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, cause):
    (tmp_path / "config").write_text(REFUSED[cause])

    with pytest.raises(HeadraceError) as raised:
        async with connect(str(tmp_path / "config"), None):
            pass

    assert cause in str(raised.value)
    assert SECRET not in str(raised.value)


async def test_faults_in_other_contexts_do_no_harm(tmp_path):
    document = json.loads(with_cluster(api_version="v1"))
    document["users"].append({"name": "other", "user": {"auth-provider": {"name": "azure"}}})
    (tmp_path / "config").write_text(json.dumps(document))

    async with connect(str(tmp_path / "config"), None) as client:
        assert client.host == SERVER["server"]
