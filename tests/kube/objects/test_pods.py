import pytest

from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.kube.objects.kinds import sources_for
from headrace.kube.objects.validation import MAX_OBJECT_BYTES
from headrace_schemas import ClaimUse, HostPort, Needs, Obstacle, Pod
from tests.kube.objects.raw import container, needs, read_pod, sidecar


def test_plain_pod_has_its_identity_and_no_optional_needs():
    metadata = {
        "resourceVersion": "7",
        "creationTimestamp": "1970-01-01T01:00:02+01:00",
        "deletionTimestamp": "2025-01-01T00:00:00Z",
    }

    pod, _ = read_pod(metadata, {"phase": "Running"}, nodeName="n1", priority=-3, affinity={})

    assert pod == Pod(
        namespace="team",
        name="x",
        uid="u",
        resource_version="7",
        created_ms=2000,
        scheduler_name="default-scheduler",
        priority=-3,
        phase="Running",
        terminating=True,
        deletion_ms=1_735_689_600_000,
        node="n1",
        needs=Needs(),
    )


def test_key_order_does_not_change_the_bytes():
    def encoded(keys):
        return needs(
            containers=[container(dict.fromkeys(keys, "1"))], nodeSelector=dict.fromkeys(keys, "v")
        ).encode()

    assert encoded(["cpu", "memory"]) == encoded(["memory", "cpu"])


def test_host_ports_come_from_lasting_containers():
    ports = [{"hostPort": 80, "hostIP": "0.0.0.0"}, {"containerPort": 81}]
    init = [
        container(ports=[{"hostPort": 1}]),
        sidecar(ports=[{"hostPort": 53, "protocol": "UDP", "hostIP": "10.0.0.1"}]),
    ]

    private = needs(initContainers=init, containers=[container(ports=ports)])
    on_host = needs(hostNetwork=True, containers=[container(ports=ports)])

    assert private.host_ports == (
        HostPort(port=53, protocol="UDP", ip="10.0.0.1"),
        HostPort(port=80),
    )
    assert on_host.host_ports == (HostPort(port=80), HostPort(port=81))


def test_claims_and_gates():
    volumes = [
        {"name": "a", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "b", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}},
        {"name": "c", "emptyDir": {}},
    ]

    asked = needs(volumes=volumes, schedulingGates=[{"name": "quota"}])

    assert asked.claims == (ClaimUse(name="data"), ClaimUse(name="x-scratch", ephemeral=True))
    assert asked.gates == ("quota",)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"resourceClaims": [{"name": "gpu"}]}, "[0] should have either resourceClaimName or"),
        (
            {
                "metadata": {
                    "annotations": {"kai.scheduler/segment-topology-required-placement": "rack"}
                }
            },
            "segments are not supported",
        ),
        ({"tolerations": [{"key": "sla", "operator": "Gt"}]}, 'tolerations[0].operator is "Gt"'),
    ],
)
def test_what_we_cannot_honour_is_named(fields, named):
    obstacle = needs(**fields).obstacle

    assert obstacle.reason == "Unsupported"
    assert named in obstacle.detail


def test_malformed_bound_pod_still_holds_its_room():
    main = container({"cpu": "2", "memory": "4 GB"}, {"nvidia.com/gpu": 1})

    pod, problem = read_pod(
        status={"phase": "Running"},
        containers=["oops", main],
        nodeName="n1",
        schedulerName="headrace",
        tolerations=7,
    )

    assert problem == 'spec.containers[0] is "oops", but should be a mapping'
    assert (pod.node, pod.scheduler_name, pod.phase) == ("n1", "headrace", "Running")
    assert (pod.needs.requests, pod.needs.gpus.count) == ({"cpu": 2000}, 1)
    assert pod.needs.obstacle == Obstacle(reason="Malformed", detail=problem)


@pytest.mark.parametrize(
    "fields",
    [
        {"containers": {"env": [{"value": "hunter2"}]}},
        {"containers": [[{"args": ["hunter2"]}]]},
        {"containers": [container({"cpu": "x"}, env=[{"value": "hunter2"}])]},
        {"metadata": {"annotations": "token=hunter2"}},
    ],
)
def test_problems_quote_no_secrets(fields):
    pod, problem = read_pod(**fields)

    assert problem
    assert b"hunter2" not in pod.encode()


def test_null_label_is_the_empty_string():
    assert needs(nodeSelector={"gpu": None}).node_rules.selector[0].values == ("",)


def test_oversized_pod_sheds_its_rules_and_keeps_its_room_and_labels():
    pod, problem = read_pod(
        {"labels": {"app": "web"}},
        containers=[container({"cpu": 1})],
        nodeSelector={f"key-{number}": "v" * 60 for number in range(4000)},
    )

    assert "256 KiB" in problem
    assert pod.needs.obstacle.detail == problem
    assert (pod.labels, pod.needs.requests) == ({"app": "web"}, {"cpu": 1000})


def test_pod_with_endless_resources_keeps_its_cpu():
    endless = {f"a.io/{number:060}": 1 for number in range(5000)}

    pod, _ = read_pod(containers=[container(endless | {"cpu": 1})])

    assert len(pod.encode()) <= MAX_OBJECT_BYTES
    assert pod.needs.requests["cpu"] == 1000


@pytest.mark.parametrize(
    ("spec", "logged"),
    [({}, "n1"), ({"schedulerName": "ours"}, None), ({"nodeName": "n2"}, None)],
)
def test_only_another_schedulers_pending_pod_has_its_nomination_logged(spec, logged):
    raw = {
        "metadata": {"name": "x", "uid": "u"},
        "spec": {"containers": [container()], **spec},
        "status": {"nominatedNodeName": "n1"},
    }

    pod, _ = sources_for(DEFAULT_AGENTS, ["ours"])["Pod"].read(raw)

    assert pod.nominated_node == logged
