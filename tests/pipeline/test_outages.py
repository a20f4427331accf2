"""SIGTERM at awkward moments."""

import socket

import pytest

from testbed.headrace_run import headrace_run, stop_cleanly
from testbed.ports import HOST

# Far more than any of them needs, and far less than a hang.
PATIENCE_S = 90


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
