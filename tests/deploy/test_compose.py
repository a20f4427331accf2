"""docker-compose.yml as Compose itself resolves it. No container is started."""

import json
import subprocess
from pathlib import Path

import pytest

from testbed import programs
from testbed.manifests import Json

ROOT = Path(__file__).parents[2]
ROLES = ["informer", "processor", "allocator", "binder"]


def resolve(**environment: str) -> Json:
    # An empty --env-file keeps a developer's own .env out of the result.
    command = [programs.docker_compose(), "--env-file=/dev/null", "config", "--format=json"]
    result = subprocess.run(
        command, cwd=ROOT, env={"HOME": "/home/user", **environment}, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def services() -> Json:
    return resolve()


def test_it_starts_kafka_and_the_four_roles(services: Json) -> None:
    assert set(services) == {"kafka", *ROLES}


def test_the_broker_is_the_version_that_the_tests_run(services: Json) -> None:
    assert services["kafka"]["image"] == f"apache/kafka:{programs.KAFKA_VERSION}"


def test_the_broker_is_published_on_loopback_only_where_it_advertises(services: Json) -> None:
    [port] = services["kafka"]["ports"]
    settings = services["kafka"]["environment"]

    assert (port["host_ip"], port["published"]) == ("127.0.0.1", "9092")
    assert f"PLAINTEXT://:{port['target']}" in settings["KAFKA_LISTENERS"].split(",")
    assert settings["KAFKA_ADVERTISED_LISTENERS"] == "PLAINTEXT://127.0.0.1:9092"


def test_the_log_outlives_the_brokers_container(services: Json) -> None:
    [volume] = services["kafka"]["volumes"]

    assert (volume["type"], volume["source"]) == ("volume", "kafka-data")
    assert volume["target"] == services["kafka"]["environment"]["KAFKA_LOG_DIRS"]


@pytest.mark.parametrize("role", ROLES)
def test_a_role_runs_against_the_broker_once_it_is_healthy(services: Json, role: str) -> None:
    service = services[role]

    assert service["command"] == ["run", "--role", role]
    assert service["network_mode"] == "host"
    assert service["environment"]["HEADRACE_LOG"] == "kafka://127.0.0.1:9092"
    assert service["depends_on"]["kafka"]["condition"] == "service_healthy"
    assert services["kafka"]["healthcheck"]["test"]


@pytest.mark.parametrize("role", ROLES)
def test_a_role_reads_the_default_kubeconfig_without_privileges(services: Json, role: str) -> None:
    service = services[role]
    [mount] = service["volumes"]

    assert mount["source"] == "/home/user/.kube/config"
    assert mount["target"] == service["environment"]["HEADRACE_KUBECONFIG"]
    assert mount["read_only"]
    assert (service["user"], service["cap_drop"]) == ("1000", ["ALL"])


def test_another_kubeconfig_and_its_owner_can_be_chosen() -> None:
    binder = resolve(HEADRACE_KUBECONFIG="/clusters/kind.yaml", HEADRACE_UID="501")["binder"]

    assert binder["volumes"][0]["source"] == "/clusters/kind.yaml"
    assert binder["user"] == "501"


def test_the_image_does_not_run_as_root(services: Json) -> None:
    build = services["binder"]["build"]
    last_stage = Path(build["context"], build["dockerfile"]).read_text().split("\nFROM ")[-1]

    [user] = [line.split()[1] for line in last_stage.splitlines() if line.startswith("USER ")]
    assert int(user.split(":")[0]) > 0
