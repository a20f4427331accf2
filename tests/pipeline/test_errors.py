"""A run that cannot start says why in one line, and leaves nothing behind."""

import socketserver
import threading
from contextlib import contextmanager

import pytest

from testbed.chart import USER
from testbed.headrace_run import headrace_run
from testbed.ports import HOST, free_ports

WEB_PAGE = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\nConnection: close\r\n\r\n<html>"
# A whole frame that answers Kafka's first request, and holds too little.
SHORT_FRAME = b"\0\0\0\5\0\0\0\1x"


@pytest.fixture
def complaint(tmp_path):
    def run(kubeconfig, *roles, log=str(tmp_path / "log.db")):
        with headrace_run(log, kubeconfig, tmp_path, *roles) as (process,):
            assert process.wait(90) == 2
            (line,) = process.output().splitlines()
        assert not (tmp_path / "log.db").exists()
        return line

    return run


@pytest.fixture
def altered(kubeconfig, tmp_path):
    def write(old, new):
        (tmp_path / "kubeconfig").write_text(kubeconfig.read_text().replace(old, new))
        return tmp_path / "kubeconfig"

    return write


@contextmanager
def answering(reply):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(2**16)
            self.request.sendall(reply)

    with socketserver.TCPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"{HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_an_unreachable_broker(complaint, kubeconfig):
    address = f"{HOST}:{free_ports(1)[0]}"

    assert f"Kafka broker at {address}" in complaint(kubeconfig, log=f"kafka://{address}")


@pytest.mark.parametrize(
    "reply", [WEB_PAGE, SHORT_FRAME, b"\xff" * 8], ids=["web", "short", "junk"]
)
def test_something_that_is_not_kafka(complaint, kubeconfig, reply):
    with answering(reply) as address:
        line = complaint(kubeconfig, "allocator", log=f"kafka://{address}")

    assert f"cannot use the Kafka broker at {address}" in line


def test_an_unreachable_api_server(complaint, altered, plane):
    url = f"https://{HOST}:{free_ports(1)[0]}"

    assert f"cannot reach the API server at {url}" in complaint(altered(plane.url, url))


def test_something_that_is_not_an_api_server(complaint, altered, plane):
    with answering(WEB_PAGE) as address:
        line = complaint(altered(plane.url, f"https://{address}"))

    assert f"cannot reach the API server at https://{address}" in line


def test_a_missing_kubeconfig(complaint, tmp_path):
    assert "cannot use the kubeconfig" in complaint(tmp_path / "missing")


def test_a_bad_token(complaint, altered, plane):
    assert "does not accept the credentials" in complaint(altered(plane.tokens[USER], "wrong"))


def test_a_missing_permission(complaint, plane):
    line = complaint(plane.kubeconfig_for("nobody"))

    assert "lacks permission to list, watch, get nodes" in line
    assert "deploy/rbac.yaml" in line


def test_one_role_on_sqlite(complaint, kubeconfig):
    assert "its roles cannot run apart" in complaint(kubeconfig, "binder")
