"""`headrace webhook` as a process, behind the real API server and the shipped configuration."""

import pytest
import yaml

from testbed.admission import WEBHOOK_FILE, admitted, mutating_webhook
from testbed.api import Api, ApiError
from testbed.certificates import write_self_signed
from testbed.chart import ensure_namespace
from testbed.headrace_run import BYTECODE, PROGRAM, stop_cleanly
from testbed.manifests import GPU, pod
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import running

FROM_ANNOTATIONS = {
    "NVIDIA_VISIBLE_DEVICES": "metadata.annotations['headrace.io/gpu-uuids']",
    "GPU_PORTION": "metadata.annotations['headrace.io/gpu-portion']",
}


@pytest.fixture(scope="module")
def cluster(plane, tmp_path_factory):
    api, folder, (port,) = Api(plane), tmp_path_factory.mktemp("webhook"), free_ports(1)
    certificate, key = folder / "tls.crt", folder / "tls.key"
    write_self_signed(HOST, certificate, key)
    flags = [f"--tls-cert={certificate}", f"--tls-key={key}", f"--port={port}"]
    with running([PROGRAM, "webhook", *flags], folder / "out", BYTECODE) as process:
        process.wait_until(lambda: is_listening(port))
        with mutating_webhook(api, f"https://{HOST}:{port}", certificate):
            yield api
            stop_cleanly(process)
            # It fails open.
            assert variables(admitted(api, fraction())) == [{}]


def fraction(annotations=(), **fields):
    manifest = pod("a", gpus=0, **fields)
    manifest["metadata"]["annotations"] = {"gpu-fraction": "0.5", **dict(annotations)}
    return manifest


def asking(limits):
    return pod("a", containers=[{"name": "main", "image": "none", "resources": {"limits": limits}}])


def variables(stored):
    containers = [*stored["spec"].get("initContainers", ()), *stored["spec"]["containers"]]
    return [
        {
            each["name"]: each.get("value") or each["valueFrom"]["fieldRef"]["fieldPath"]
            for each in container.get("env", ())
        }
        for container in containers
    ]


def test_a_fraction_sees_only_its_cards_whatever_it_asked_to_see(cluster):
    own = [{"name": "MODE", "value": "fast"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    containers = [{"name": "main", "image": "none", "env": own}, {"name": "side", "image": "none"}]

    stored = admitted(cluster, fraction(containers=containers))

    assert variables(stored) == [FROM_ANNOTATIONS | {"MODE": "fast"}, {}]
    assert admitted(cluster, fraction(**stored["spec"]))["spec"] == stored["spec"]


@pytest.mark.parametrize(("name", "position"), [("setup", 0), ("side", 2), ("typo", None)])
def test_a_fraction_may_name_its_container(cluster, name, position):
    manifest = fraction(
        {"gpu-fraction-container-name": name},
        initContainers=[{"name": "setup", "image": "none"}],
        containers=[{"name": each, "image": "none"} for each in ("main", "side")],
    )

    assert variables(admitted(cluster, manifest)) == [
        FROM_ANNOTATIONS if index == position else {} for index in range(3)
    ]


@pytest.mark.parametrize(
    ("limits", "added"),
    [
        ({"nvidia.com/gpumem": "3k"}, {GPU: "1"}),
        ({"nvidia.com/gpucores": "30"}, {GPU: "1"}),
        ({"nvidia.com/gpumem-percentage": "50", GPU: "2"}, {}),
        ({GPU: "1"}, {}),
        ({"cpu": "1"}, {}),
    ],
)
def test_only_a_hami_share_without_a_count_gets_one_card(cluster, limits, added):
    (container,) = admitted(cluster, asking(limits))["spec"]["containers"]

    assert container["resources"] == {"limits": limits | added, "requests": limits | added}


def test_hamis_priority_becomes_a_variable(cluster):
    stored = admitted(cluster, asking({GPU: "1", "nvidia.com/priority": "0"}))

    assert variables(stored) == [{"CUDA_TASK_PRIORITY": "0"}]


def test_pods_of_other_schedulers_are_left_alone(cluster):
    assert variables(admitted(cluster, fraction(scheduler="kai-scheduler"))) == [{}]


@pytest.mark.parametrize(
    ("manifest", "complaint"),
    [
        (fraction(containers=[]), "spec.containers: Required value"),
        (asking({"nvidia.com/priority": "-1"}), "must be greater than or equal to 0"),
    ],
)
def test_an_invalid_pod_gets_the_api_servers_own_complaint(cluster, manifest, complaint):
    with pytest.raises(ApiError, match=complaint):
        admitted(cluster, manifest)


def test_the_shipped_deployment_and_service_are_valid(cluster):
    ensure_namespace(cluster, "headrace")
    shipped = {each["kind"]: each for each in yaml.safe_load_all(WEBHOOK_FILE.read_text())}

    def stored(kind, path):
        return cluster.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", shipped[kind])

    pods = stored("Deployment", "/apis/apps/v1/namespaces/headrace/deployments")["spec"]["template"]
    service = stored("Service", "/api/v1/namespaces/headrace/services")["spec"]
    assert service["selector"] == pods["metadata"]["labels"]
