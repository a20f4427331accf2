"""Forecasts on a live cluster: in the log, in the jobs table and on the pod."""

import re
from datetime import datetime

import pytest

from headrace.history.audit.auditor import audit
from headrace.history.forecast_report import report
from headrace.log.address import parse_address
from headrace.log.cursor import no_progress
from headrace.log.opening import open_log
from headrace.pipeline.binder import forecaster
from headrace.pipeline.runner import run_roles
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas import JobRow, Policy
from testbed.manifests import node, pod
from testbed.notices import condition, node_of, told
from testbed.waiting import background, soon

HOUR_S = 3600
DEADLINE_S = 120


@pytest.fixture(autouse=True)
def _without_rests(monkeypatch):
    for name in ("POLL_S", "MIN_REST_S", "MAX_REST_S"):
        monkeypatch.setattr(forecaster, name, 0.1)
    # A busy machine would never get round to it.
    monkeypatch.setattr(forecaster, "LOWEST_PRIORITY", 0)


def running(log_url, kubeconfig):
    address = parse_address(log_url)
    settings = RunSettings(address, set(Role), Policy(), str(kubeconfig), forecasts=True)
    return background(run_roles(settings))


def message_of(api, name):
    return api.get("Pod", name)["status"].get("message")


@pytest.mark.parametrize("log_url", ["sqlite", "kafka"], indirect=True)
async def test_a_waiting_pod_is_told_when_it_will_start(api, kubeconfig, log_url):
    api.create(node("n1", gpus=1), pod("first", activeDeadlineSeconds=2 * HOUR_S))
    async with running(log_url, kubeconfig):
        await soon(lambda: node_of(api, "first"), DEADLINE_S)
        api.create(pod("second"))
        message = await soon(lambda: message_of(api, "second"), DEADLINE_S)

        made, expected, *_ = map(datetime.fromisoformat, re.findall(r"\d{4}-\S+?Z", message))
        assert 2 * HOUR_S - 2 * DEADLINE_S < (expected - made).total_seconds() <= 2 * HOUR_S
        assert message.endswith('Its job is number 1 in queue "default".')
        await soon(lambda: told(api, "second", "insufficient GPUs"), DEADLINE_S)

        # A new reason leaves the forecast in the condition.
        api.create(node("n2", gpus=1, unschedulable=True))
        await soon(lambda: told(api, "second", "1 cordoned"), DEADLINE_S)
        assert "Expected to start at" in condition(api, "second")["message"]

        async with open_log(parse_address(log_url)) as log:

            async def in_table():
                row = (await log.rows("jobs")).get("default/second")
                return row and JobRow.model_validate_json(row).forecast

            assert (await soon(in_table, DEADLINE_S)).position == 1
            api.delete("Pod", "first")
            await soon(lambda: node_of(api, "second"), DEADLINE_S)
            judged = await report(log, None, None, no_progress)
            assert not (await audit(log, None, no_progress, set())).found_a_fault

    assert "Forecast" not in condition(api, "second").get("message", "")
    assert (judged.recomputed_every, judged.first.early_percent) == (None, 100)
