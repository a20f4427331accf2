import pytest

from headrace.log.opening import open_log
from headrace.pipeline.runner import run_roles
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.events import Policy
from testbed.skew import set_clock_ahead


@pytest.fixture
async def log(tmp_path):
    async with open_log(tmp_path / "log.db", write=True) as opened:
        yield opened


@pytest.fixture
def all_roles(api, kubeconfig, tmp_path):
    """Gives the loop of `headrace run` on an SQLite file, for a test to run in the background."""

    def loop(kubeconfig=kubeconfig):
        return run_roles(RunSettings(tmp_path / "log.db", set(Role), Policy(), str(kubeconfig)))

    return loop


@pytest.fixture
def clock_a_day_ahead(monkeypatch):
    """Of the servers' clocks, which stay as they are."""
    set_clock_ahead(86_400, monkeypatch.setattr)


@pytest.fixture
def log_url(request, tmp_path):
    """Parametrize it indirectly, with "sqlite" or "kafka"."""
    if request.param == "sqlite":
        return str(tmp_path / "log.db")
    return request.getfixturevalue("kafka_url")
