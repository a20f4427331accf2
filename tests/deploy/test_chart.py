"""The chart as Helm renders it. No server is needed."""

from base64 import b64decode
from importlib.metadata import version

import pytest
import typer
import yaml

from deploy import generate
from headrace.cli.app import app
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.log.address import parse_address
from testbed.chart import CHART, KAFKA, HelmError, helm, of_kind, render
from tests.deploy.modes import (
    AUTHORITY,
    DASHBOARD,
    MIG_PROFILES,
    MODES,
    arguments,
    containers,
    pods,
    webhook,
)

EVERYTHING = MODES["kafka with everything"]
ROLES = {"informer", "processor", "allocator", "binder"}
MOUNTED = {
    "etc/headrace/mig/profiles.yaml": MIG_PROFILES,
    "etc/headrace/kafka/kafka.properties": "security.protocol=PLAINTEXT",
    "etc/headrace/dashboard/token": "a-long-enough-token-for-the-dashboard",
}


def options(container, root):
    """As the real command line reads them, without running the command."""
    for path, text in MOUNTED.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    group, words = typer.main.get_command(app), arguments(container, root)
    context = group.make_context("headrace", words[:1])
    name, command, rest = group.resolve_command(context, words)
    return command.make_context(name, rest, context).params


def selected(objects, selector):
    found = pods(objects).items()
    return {name for name, pod in found if selector.items() <= pod["metadata"]["labels"].items()}


@pytest.mark.parametrize("mode", ["sqlite", "kafka with everything"])
def test_helm_lint_has_no_complaint(mode):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=MODES[mode])


def test_the_version_is_the_programs():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())

    assert chart["appVersion"] == version("headrace")


def test_the_plain_manifests_are_not_stale():
    for name, text in generate.manifests().items():
        assert (generate.FOLDER / name).read_text() == text, "Run `python -m deploy.generate`."


def test_each_crd_is_also_a_plain_manifest():
    plain = {path.resolve() for path in (CHART.parent / "crds").iterdir()}

    assert plain == set((CHART / "files/crds").resolve().iterdir())


def test_the_command_line_takes_every_containers_arguments(rendered, tmp_path):
    for container in containers(rendered):
        read = options(container, tmp_path)

        assert container["name"] == "webhook" or parse_address(read["log"])


def test_values_reach_the_options(tmp_path):
    read = {each["name"]: options(each, tmp_path) for each in containers(render(EVERYTHING))}

    assert set(read) == {*ROLES, "webhook", "dashboard", "trim"}
    assert read["dashboard"]["pool"] is None
    for role in ROLES:
        assert list(read[role]["role"]) == [role]
        assert parse_address(read[role]["log"]).servers == ("a.example:9093", "[fd00::1]:9093")
        assert read[role]["scheduler_names"] == read["webhook"]["scheduler_name"]
        assert (read[role]["placement"], read[role]["usage_window_ms"]) == ("value", "7d")
        assert read[role]["mps_config_map"] == DEFAULT_AGENTS.mps_config_map
        assert read[role]["reservation_namespace"] == DEFAULT_AGENTS.reservation_namespace


def test_only_those_that_call_the_api_server_get_a_token(rendered):
    found = pods(rendered)
    with_token = {
        name for name, pod in found.items() if pod["spec"]["automountServiceAccountToken"]
    }
    accounts = [each["metadata"]["name"] for each in of_kind(rendered, "ServiceAccount")]

    assert with_token == found.keys() & {"informer", "binder", "scheduler", "shadow"}
    assert sorted(pod["spec"]["serviceAccountName"] for pod in found.values()) == sorted(accounts)


def test_containers_are_read_only_with_a_tmp_and_ask_for_room(rendered):
    for container in containers(rendered):
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert {"name": "tmp", "mountPath": "/tmp"} in container["volumeMounts"]
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_each_service_leads_to_the_pods_with_its_port(rendered):
    for service in of_kind(rendered, "Service"):
        [port] = service["spec"]["ports"]
        serving = {
            name
            for name, pod in pods(rendered).items()
            for container in pod["spec"]["containers"]
            if port["targetPort"] in [each["name"] for each in container.get("ports", ())]
        }

        assert selected(rendered, service["spec"]["selector"]) == serving != set()


def test_each_role_has_a_standby_elsewhere_and_a_budget():
    objects = render(KAFKA)
    budgets = [each["spec"] for each in of_kind(objects, "PodDisruptionBudget")]

    assert [each["spec"]["replicas"] for each in of_kind(objects, "Deployment")] == [2] * 4
    covered = [selected(objects, each["selector"]["matchLabels"]) for each in budgets]
    assert sorted(map(list, covered)) == [[role] for role in sorted(ROLES)]
    for role, pod in pods(objects).items():
        [[rule]] = pod["spec"]["affinity"]["podAntiAffinity"].values()
        assert selected(objects, rule["podAffinityTerm"]["labelSelector"]["matchLabels"]) == {role}


def test_monitoring_covers_the_roles_and_has_the_shipped_alerts():
    objects = render(EVERYTHING)
    [monitor], [rule] = of_kind(objects, "PodMonitor"), of_kind(objects, "PrometheusRule")

    assert selected(objects, monitor["spec"]["selector"]["matchLabels"]) == ROLES
    assert rule["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert {each["metadata"]["labels"]["release"] for each in (monitor, rule)} == {"watch"}


def test_a_component_may_have_kafka_credentials_of_its_own():
    secrets = {
        name: volume["secret"]["secretName"]
        for name, pod in pods(render(EVERYTHING)).items()
        for volume in pod["spec"]["volumes"]
        if volume["name"] == "kafka"
    }

    assert secrets == dict.fromkeys([*ROLES, "trim"], "kafka") | {"dashboard": "kafka-reader"}


def test_trim_runs_beside_an_sqlite_log():
    objects = render(MODES["sqlite with extras"])
    trim, [writer] = pods(objects)["trim"]["spec"], of_kind(objects, "StatefulSet")
    [[rule]], [claim] = (
        trim["affinity"]["podAffinity"].values(),
        writer["spec"]["volumeClaimTemplates"],
    )

    assert selected(objects, rule["labelSelector"]["matchLabels"]) == {"scheduler"}
    name = f"{claim['metadata']['name']}-{writer['metadata']['name']}-0"
    assert {"name": "log", "persistentVolumeClaim": {"claimName": name}} in trim["volumes"]


def test_the_shared_objects_can_be_left_out():
    kinds = ("CustomResourceDefinition", "PriorityClass")

    assert len(of_kind(render({}), *kinds)) == 10
    assert of_kind(render({"crds": False, "priorityClasses": False}), *kinds) == []


def test_the_platform_may_choose_the_user():
    unset = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"))

    [pod] = pods(render({"podSecurityContext": unset})).values()

    assert pod["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


def test_text_stays_text(tmp_path):
    odd = "a: [b] #c\n---\n{{ .Values.image }} $(HOME) $$ \"d\" 'é'"
    values = {
        "image": "1.10",
        "podAnnotations": {"note": odd},
        "extraArgs": [f"--reservation-image={odd}"],
        "dashboard": {"enabled": True, "tokenSecret": "true"},
        "storage": {"className": "007"},
        "gpuSharing": {"fractions": True, "reservationNamespace": "no", "migProfiles": odd},
    }

    objects = render(values, namespace="123")

    [pod], [workload] = pods(objects).values(), of_kind(objects, "StatefulSet")
    scheduler = pod["spec"]["containers"][0]
    assert (scheduler["image"], pod["metadata"]["annotations"]["note"]) == ("1.10", odd)
    assert "$$(HOME)" in scheduler["args"][-1]
    assert options(scheduler, tmp_path)["reservation_image"] == odd
    assert pod["spec"]["volumes"][-1]["secret"]["secretName"] == "true"
    assert workload["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] == "007"
    assert {each["metadata"].get("namespace") for each in objects} == {None, "123", "no"}
    [profiles] = of_kind(objects, "ConfigMap")
    assert b64decode(profiles["binaryData"]["profiles.yaml"]).decode() == odd


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": ""}, "image is required"),
        ({"shaddow": True}, "shaddow"),
        ({"evictions": "false"}, "evictions"),
        ({"kafka": {"brokers": ["kafka://a:9092"]}}, "brokers"),
        ({"roles": {"binder": {"replicas": 0}}}, "replicas"),
        ({"kafka": {"pools": ["a"]}}, "kafka.pools needs kafka.brokers"),
        (KAFKA | {"trim": {"enabled": True}}, "needs trim.archiveClaim"),
        ({"shadow": True} | webhook(), "the webhook changes pods"),
        ({"shadow": True, "gpuSharing": {"hami": True}}, "without gpuSharing.hami"),
        ({"gpuSharing": {"nosMps": True}}, "needs gpuSharing.nos"),
        (
            {"gpuSharing": {"fractions": True, "reservationNamespace": "headrace"}},
            "must hold nothing else",
        ),
        ({"dashboard": {"enabled": True}}, "needs dashboard.tokenSecret"),
        ({"dashboard": {"pool": "a100"}}, "must be one of kafka.pools"),
        ({"shadow": True, "kafka": KAFKA["kafka"] | {"pools": ["a"]}}, "default pool alone"),
        (DASHBOARD | {"metrics": {"port": 8080}}, "is the dashboard's"),
        (webhook(source="secret", secretName="mine"), "PEM text in caBundle"),
        (webhook(caBundle=AUTHORITY), "need webhook.certificate.source=secret"),
        ({"extraArgs": ["--no-evictions"]}, "Use the value evictions"),
        ({"extraArgs": ["--log=other.db"]}, "Use the value kafka.brokers"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(values)


@pytest.mark.parametrize(
    ("place", "complaint"),
    [({"release": "x" * 34}, "too long"), ({"namespace": "kube-system"}, "another --namespace")],
)
def test_a_bad_place_is_refused(place, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(KAFKA, **place)
