"""One cluster for the whole suite, whose log must pass the audit and replay at the end."""

import pytest

from testbed.api import Api
from testbed.chart import authorize
from testbed.control_plane import control_plane
from testbed.headrace_run import headrace_run, pools_of, report, stop_cleanly
from testbed.jobs import job_controller
from testbed.operators.cluster import Cluster, nodes_and_queues
from testbed.operators.install import START_TIMEOUT_S, operators
from testbed.sharing import install_crds


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    log = str(folder / "log.db")
    with control_plane() as plane, operators(plane) as processes:
        api, kubeconfig = Api(plane), authorize(plane)
        install_crds(api)
        api.create(*nodes_and_queues())
        with (
            job_controller(plane, "statefulset", "garbagecollector") as controllers,
            headrace_run(log, kubeconfig, folder) as (headrace,),
        ):
            headrace.wait_until(lambda: pools_of(headrace), START_TIMEOUT_S)
            yield Cluster(api, [*processes, controllers, headrace])
            stop_cleanly(headrace)
    assert report("audit", log)["violations"] == []
    assert report("replay", log)["diverged"] == 0


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.clear()
