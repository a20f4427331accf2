"""Metrics, probes and logs of a real process, and the alert rules in a real Prometheus."""

import json
import re
import socket
import time
from contextlib import contextmanager
from pathlib import Path
from struct import pack

import cramjam
import psutil
import pytest
import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families

from testbed import programs
from testbed.headrace_run import ROLES, headrace_run
from testbed.manifests import node, pod
from testbed.notices import node_of
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import running
from testbed.waiting import eventually

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/chart/files/alerts.yaml"
WATCHED = ["--metrics-address", "0", "--log-format", "json"]


def url_of(process):
    def announced():
        lines = map(json.loads, process.output().splitlines())
        return next((line["url"] for line in lines if line["event"] == "serving metrics"), None)

    return process.wait_until(announced).removesuffix("/metrics")


def get(url, **fields):
    return urllib3.request("GET", url, fields=fields, timeout=30, retries=False)


def samples(url):
    families = text_string_to_metric_families(get(f"{url}/metrics").data.decode())
    return [sample for family in families for sample in family.samples]


def metric(url, name, **labels):
    return sum(
        each.value
        for each in samples(url)
        if each.name == f"headrace_{name}" and labels.items() <= each.labels.items()
    )


def test_a_run_tells_what_it_has_done_and_the_rules_alert_on_it(
    api, kubeconfig, kafka_url, tmp_path
):
    api.create(node("n1", gpus=2), pod("small"), pod("huge", gpus=8))
    with headrace_run(kafka_url, kubeconfig, tmp_path, options=[*WATCHED, "--verbose"]) as (run,):
        url = url_of(run)
        eventually(lambda: node_of(api, "small"))
        eventually(lambda: get(f"{url}/readyz").status == 200)
        eventually(lambda: metric(url, "outcomes_total", outcome="BindSucceeded") == 1)
        eventually(lambda: all(metric(url, "active", role=role) == 1 for role in ROLES))
        eventually(lambda: metric(url, "lag_records") + metric(url, "open_commands") == 0)

        assert metric(url, "bind_seconds_count") == 1
        assert metric(url, "cycle_seconds_count") >= 1
        assert (
            metric(url, "pending_pods")
            == metric(url, "pending_pods", reason="PodSchedulingErrors")
            == 1
        )
        assert metric(url, "queue_allocated", resource="gpu") == 1
        # A pod that no node could ever hold is no demand. One that waits for room is.
        assert metric(url, "queue_request", resource="gpu") == 1
        api.create(pod("large", gpus=2))
        eventually(lambda: metric(url, "queue_request", resource="gpu") == 3)
        assert metric(url, "queue_allocated", resource="gpu") == 1
        assert metric(url, "stalled") == 0
        eventually(lambda: metric(url, "log_free_bytes") > 0)
        assert "too few replicas" in run.output()
        listeners = [c.laddr.ip for c in psutil.Process(run.pid).net_connections() if not c.raddr]
        assert listeners == [HOST]

        served = set(re.findall(r"# TYPE (headrace_\w+)", get(f"{url}/metrics").data.decode()))
        used = re.findall(r"headrace_\w+", ALERTS.read_text())
        assert {name.removesuffix("_sum") for name in used} <= served
        documented = re.findall(r"`(headrace_\w+)`", (ROOT / "docs/operations.md").read_text())
        assert {name for name in served if not name.endswith("_created")} == set(documented)

        check_the_rules(url, run, tmp_path)

    assert any("faust" in json.loads(line).get("logger", "") for line in run.output().splitlines())


@contextmanager
def prometheus(folder, settings):
    (port,) = free_ports(1)
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    command = [
        programs.prometheus(),
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address={HOST}:{port}",
        "--web.enable-remote-write-receiver",
    ]
    with running(command, folder / "prometheus.out") as server:
        server.wait_until(
            lambda: is_listening(port) and get(f"http://{HOST}:{port}/-/ready").status == 200
        )
        yield server, f"http://{HOST}:{port}/api/v1"


def check_the_rules(target, run, folder):
    job = {"job_name": "ours", "static_configs": [{"targets": [target.removeprefix("http://")]}]}
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [job],
    }

    def ask(path, **fields):
        return get(f"{api}/{path}", **fields).json()["data"]

    def raised():
        return {alert["labels"]["alertname"] for alert in ask("alerts")["alerts"]}

    with prometheus(folder, settings) as (server, api):
        server.wait_until(lambda: ask("query", query="headrace_active")["result"] and not raised())

        run.kill()

        server.wait_until(lambda: raised() == {"HeadraceIsGone", "HeadraceRoleIsVacant"})
        (group,) = ask("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def series(labels, points):
    """A `TimeSeries` of Prometheus's remote write, in protobuf."""

    def field(number, *parts):
        return bytes([number << 3 | 2]) + varint(sum(map(len, parts))) + b"".join(parts)

    named = (field(1, field(1, k.encode()), field(2, v.encode())) for k, v in labels.items())
    timed = (field(2, b"\x09", pack("<d", y), b"\x10", varint(s * 1000)) for s, y in points)
    return field(1, *named, *timed)


def test_the_disk_alerts_come_long_before_the_end(tmp_path):
    # The GB that are used and free now, and that each day takes.
    disks = {
        "young": (1, 20, 0.05),
        "four-fifths": (17, 4, 0.05),
        "three-weeks": (2, 19, 0.9),
        "two-days": (2, 19, 9),
        "full": (1, 0.1, 0),
    }
    now_s, request = int(time.time()), b""
    for name, (used, free, daily) in disks.items():
        for gauge, amount, rate in ("used", used, daily), ("free", free, -daily):
            labels = {"__name__": f"headrace_log_{gauge}_bytes", "namespace": name}
            ages_s = range(86_400, -1, -240)
            points = [(now_s - age, (amount - rate * age / 86_400) * 1e9) for age in ages_s]
            request += series(labels, points)
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    rules = {rule["alert"]: rule["expr"] for rule in group["rules"]}

    def alerted(alert):
        found = get(f"{api}/query", query=rules[alert], time=now_s).json()["data"]["result"]
        return {each["metric"]["namespace"] for each in found}

    with prometheus(tmp_path, {}) as (_, api):
        body = bytes(cramjam.snappy.compress_raw(request))
        assert urllib3.request("POST", f"{api}/write", body=body).status == 204

        assert alerted("HeadraceLogDiskIsFilling") == disks.keys() - {"young"}
        assert alerted("HeadraceLogDiskIsAlmostFull") == {"two-days", "full"}


def test_a_process_that_cannot_start_yet_is_alive_and_not_ready(kubeconfig, tmp_path):
    with socket.create_server((HOST, 0)) as silent:
        log = f"kafka://{HOST}:{silent.getsockname()[1]}"
        with headrace_run(log, kubeconfig, tmp_path, "allocator", options=WATCHED) as (run,):
            url = url_of(run)
            ready = get(f"{url}/readyz")

            assert (ready.status, ready.data) == (503, b"starting\n")
            assert get(f"{url}/healthz").status == 200


@pytest.mark.parametrize("address", [":9090", "host", "65536", "http://host:1"])
def test_an_address_that_is_unclear_is_refused(address, tmp_path):
    options = ["--metrics-address", address]
    with headrace_run(str(tmp_path / "log.db"), tmp_path, tmp_path, options=options) as (run,):
        assert run.wait(60) == 2
        assert "is not [HOST:]PORT" in run.output()


def test_every_alert_has_its_row_in_the_runbook():
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    runbook = (ROOT / "docs/operations.md").read_text()

    assert set(re.findall(r"`(Headrace\w+)`", runbook)) == {
        rule["alert"] for rule in group["rules"]
    }
