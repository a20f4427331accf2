"""Servers that go away, and SIGTERM at awkward moments."""

import socket

import pytest

from testbed.api import Api
from testbed.broker import kafka_broker
from testbed.chart import USER, authorize
from testbed.control_plane import control_plane
from testbed.headrace_run import ROLES, headrace_run, stop_cleanly, table
from testbed.manifests import node, pod
from testbed.notices import node_of
from testbed.placement import Placement
from testbed.ports import HOST
from testbed.waiting import eventually

# Far more than any of them needs, and far less than a hang.
PATIENCE_S = 90


def test_roles_ride_out_restarts_of_both_servers_and_stop_while_both_are_down(tmp_path):
    with kafka_broker() as broker, control_plane([USER]) as plane:
        api, log = Api(plane), f"kafka://{broker.address}"
        api.create(node("n1", gpus=1), pod("before"))

        def settles_with(name):
            eventually(lambda: node_of(api, name), PATIENCE_S)
            eventually(lambda: not Placement(api).disagreements(table(log, "nodes")), PATIENCE_S)

        with headrace_run(log, authorize(plane), tmp_path, *ROLES) as processes:
            settles_with("before")

            broker.kill()
            plane.kill_apiserver()
            plane.start_apiserver()
            api = Api(plane)
            api.delete("Pod", "before")
            api.create(pod("after"))
            broker.start()
            settles_with("after")

            informer = processes[ROLES.index("informer")]
            losses = informer.output().count("lost sight")
            broker.kill()
            plane.kill_apiserver()
            # It now has news that it cannot append.
            eventually(lambda: informer.output().count("lost sight") > losses)
            stop_cleanly(*processes)


# The informer waits for the API server, and the allocator for the broker.
@pytest.mark.parametrize("role", ["informer", "allocator"])
def test_sigterm_ends_the_wait_for_a_silent_server(plane, kubeconfig, tmp_path, role):
    with socket.create_server((HOST, 0)) as silent:
        silent.settimeout(PATIENCE_S)
        address = f"{HOST}:{silent.getsockname()[1]}"
        misled = tmp_path / "kubeconfig"
        misled.write_text(kubeconfig.read_text().replace(plane.url, f"https://{address}"))

        with (
            headrace_run(f"kafka://{address}", misled, tmp_path, role) as processes,
            silent.accept()[0],
        ):
            stop_cleanly(*processes)


def test_sigterm_while_faust_starts(api, kubeconfig, kafka_url, tmp_path):
    with headrace_run(kafka_url, kubeconfig, tmp_path) as (process,):
        process.wait_until(lambda: "binder is active" in process.output())
        stop_cleanly(process)
