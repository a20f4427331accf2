"""`kubectl headrace`, through a real API server and with the chart's own objects."""

import asyncio
import json
import os
import ssl
import subprocess
from base64 import b64decode

import pytest
import urllib3

from headrace.report_server.paths import ROOT
from testbed import chart, manifests, programs, sharing
from testbed.api import Api
from testbed.certificates import write_self_signed
from testbed.control_plane import control_plane
from testbed.headrace_run import BYTECODE, PROGRAM
from testbed.ports import HOST, free_ports
from testbed.processes import running
from testbed.waiting import eventually
from tests.core.engine.world import World
from tests.history.stored import store

ACCOUNT = "headrace-reports"


def pod(name, namespace, queue, **spec):
    return manifests.pod(name, namespace=namespace, labels={"kai.scheduler/queue": queue}, **spec)


def history():
    """A pod of `ours` is evicted for one of `secret`, and waits behind another."""
    world = World(manifests.node("n1", 1), sharing.queue("low"), sharing.queue("high", quota=1))
    world.add(pod("private-done", "secret", "low"))
    world.settle()
    world.remove("private-done")
    world.add(pod("train", "ours", "low"))
    world.settle()
    world.add(pod("private-urgent", "secret", "high"))
    world.settle()
    world.add(pod("private-waiting", "secret", "low", priority=60))
    world.settle()
    return world.sim.log


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    asyncio.run(store(folder / "log.db", history()))
    write_self_signed(HOST, proxy := folder / "proxy.crt", proxy_key := folder / "proxy.key")
    flags = [
        f"--requestheader-client-ca-file={proxy}",
        f"--proxy-client-cert-file={proxy}",
        f"--proxy-client-key-file={proxy_key}",
        "--requestheader-username-headers=X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
    ]
    objects = chart.render(chart.KAFKA | {"reports": {"enabled": True}}, namespace="default")
    (port,) = free_ports(1)
    with control_plane(users=["researcher"], apiserver_args=flags) as plane:
        api = Api(plane)
        install(
            api, [each for each in objects if "reports" in each["metadata"]["name"]], folder, port
        )
        token = api.request(
            "POST", f"/api/v1/namespaces/default/serviceaccounts/{ACCOUNT}/token", {}
        )
        plane.remember(ACCOUNT, token["status"]["token"])
        eventually(
            lambda: chart.may(
                Api(plane, ACCOUNT), "create", "subjectaccessreviews", "authorization.k8s.io"
            )
        )
        eventually(
            lambda: any(
                "extension-apiserver" in m["metadata"]["name"] for m in api.list("ConfigMap")
            )
        )
        command = [
            *(PROGRAM, "serve-reports", f"--log={folder / 'log.db'}", f"--port={port}"),
            *(f"--tls-cert={folder / 'tls.crt'}", f"--tls-key={folder / 'tls.key'}"),
            f"--kubeconfig={plane.kubeconfig_for(ACCOUNT)}",
        ]
        with running(command, folder / "reports.out", BYTECODE) as server:
            server.wait_until(lambda: "serving reports" in server.output())
            api.create(*chart.of_kind(objects, "APIService"))
            eventually(
                lambda: (
                    plane.connect("researcher").request("GET", f"{ROOT}/joblists/all").status == 200
                ),
                120,
            )
            yield plane, folder, port


def install(api, objects, folder, port):
    (secret,), (service,), (registration,) = (
        chart.of_kind(objects, kind) for kind in ("Secret", "Service", "APIService")
    )
    for name, text in secret["data"].items():
        (folder / name).write_bytes(b64decode(text))
    # There is no cluster network, so the Service leads to this host.
    service["spec"] = {"type": "ExternalName", "externalName": "localhost"}
    registration["spec"]["service"]["port"] = port
    rights = "ServiceAccount", "ClusterRole", "ClusterRoleBinding", "RoleBinding"
    binding = manifests.grant("researcher", "pod-lister") | {"kind": "RoleBinding"}
    binding["metadata"]["namespace"] = "ours"
    api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "ours"}})
    lister = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "pod-lister"},
        "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}],
    }
    api.create(lister, binding, service, *chart.of_kind(objects, *rights), ordered=True)


@pytest.fixture
def kubectl(cluster):
    plane, folder, _ = cluster

    def run(*words, user="researcher"):
        path = os.pathsep.join(map(str, (programs.kubectl().parent, PROGRAM.parent)))
        settings = {
            "PATH": path,
            "HOME": str(folder),
            "KUBECONFIG": str(plane.kubeconfig_for(user)),
        }
        command = [programs.kubectl(), "headrace", *words]
        return subprocess.run(command, env=settings | BYTECODE, capture_output=True, text=True)

    return run


def test_jobs_of_other_namespaces_have_no_names(kubectl):
    text = kubectl("jobs", "--all", "--json").stdout

    assert [(job["name"], job["status"]) for job in json.loads(text)["jobs"]] == [
        ("(hidden)", "waiting"),
        ("ours/train", "waiting"),
        ("(hidden)", "running"),
    ]
    assert "private" not in text
    assert "secret" not in text


def test_an_explanation_hides_who_gained_and_who_is_ahead(kubectl):
    text = kubectl("explain", "train", "-n", "ours").stdout
    whole = kubectl("explain", "ours/train", "--json", user="admin").stdout

    assert "Reclaimed for job (hidden)" in text
    assert 'number 2 of 2 waiting in queue "low", after (hidden)' in text
    assert "private" not in text + kubectl("explain", "ours/train", "--json").stdout
    assert json.loads(whole)["eviction"]["for_job"] == "secret/private-urgent"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("namespaces/secret/explanations/private-urgent", 403),
        ("namespaces/secret/explanations/missing", 403),
        ("joblists/all?name=secret/private-urgent", 403),
        ("joblists/all?namespace=secret", 403),
        ("namespaces/ours/explanations/private-urgen", 404),
        ("joblists/all?since=yesterday", 400),
    ],
)
def test_a_refusal_gives_nothing_away(cluster, path, status):
    reply = cluster[0].connect("researcher").request("GET", f"{ROOT}/{path}")

    assert reply.status == status
    assert b"private-urgent" not in reply.data


def test_a_refusal_is_one_line(kubectl):
    done = kubectl("explain", "train")

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert 'cannot list pods in the namespace "default"' in done.stderr


def test_a_user_header_counts_only_from_the_api_server(cluster):
    _, folder, port = cluster
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    name = f"{ACCOUNT}.default.svc"
    direct = urllib3.HTTPSConnectionPool(HOST, port, ssl_context=context, server_hostname=name)
    headers = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}

    assert direct.request("GET", f"{ROOT}/joblists/all", headers=headers).status == 401
    assert direct.request("GET", "/healthz").status == 200
