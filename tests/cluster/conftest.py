"""One real cluster and one broker for the whole run. Start it with `python -m testbed.cluster`."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from testbed.broker import Broker, kafka_broker
from testbed.cluster import images
from testbed.cluster.confinement import check_confined
from testbed.cluster.nodes import Cluster, real_cluster
from testbed.cluster.release import Release, new_release
from testbed.cluster.workloads import Workloads
from testbed.control_plane import SERVICE_HOST

CLUSTER = pytest.StashKey[Cluster]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item):
    report = yield
    if report.failed and (cluster := item.config.stash.get(CLUSTER, None)):
        report.sections.append(("the cluster", cluster.describe()))
    return report


@pytest.fixture(scope="session")
def cluster(pytestconfig: pytest.Config) -> Iterator[Cluster]:
    check_confined()
    with real_cluster(Path(os.environ[images.VARIABLE]), images.released_archive()) as started:
        pytestconfig.stash[CLUSTER] = started
        yield started
        del pytestconfig.stash[CLUSTER]


@pytest.fixture(scope="session")
def broker(cluster: Cluster) -> Iterator[Broker]:
    with kafka_broker(host=SERVICE_HOST) as started:
        yield started


@pytest.fixture(scope="module", params=["sqlite", "kafka"])
def release(request: pytest.FixtureRequest, cluster: Cluster) -> Iterator[Release]:
    """It has yet to be deployed."""
    broker = request.getfixturevalue("broker") if request.param == "kafka" else None
    with new_release(cluster, broker) as made:
        yield made


@pytest.fixture
def workloads(cluster: Cluster, release: Release) -> Iterator[Workloads]:
    """Whatever the test runs, no kubelet may refuse it, and it must get what the log gave it."""
    before, workloads = cluster.rejections(), Workloads(cluster)
    yield workloads
    workloads.remove()
    assert cluster.rejections() == before
    assert workloads.overbooked() == []
    binds = release.binds()
    for uid, run in workloads.runs().items():
        bind = binds[uid]
        assert len(set(run.cards)) == len(bind.cards), run
        assert set(run.cards) <= set(cluster.nodes[bind.node].plugin.uuids), run
        # Only HAMi's plugin is told which cards to give.
        if chosen := [each.card_id for each in bind.portions or () if each.card_id]:
            assert run.cards == chosen, run
