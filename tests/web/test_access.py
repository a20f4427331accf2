"""Who is let in, and how the command starts and stops."""

import os
import re
import subprocess
import sys
import sysconfig
from base64 import b64encode
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from headrace.cli.commands.ui import TOKEN_VARIABLE, _token, ui
from headrace.errors import HeadraceError
from headrace.web.server import PAGE_FOLDER
from testbed.headrace_run import BYTECODE, PROGRAM
from testbed.processes import running
from tests.web.dashboard import dashboard, fetch

TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("127.0.0.1", 200),
        ("[::1]:9000", 200),
        ("example.com", 403),
        ("localhost.example.com:9000", 403),
        ("127.0.0.1:9000@example.com", 403),
        ("", 403),
    ],
)
def test_without_a_token_only_loopback_names_are_answered(shown, host, status):
    assert [fetch(shown.url, path, Host=host).status for path in ("/", "/api/log")] == [status] * 2
    assert fetch(shown.url, "/healthz", Host=host).body == b"ok\n"


@pytest.mark.parametrize(
    ("site", "destination", "status"),
    [
        ("same-origin", "empty", 200),
        ("none", "document", 200),
        ("cross-site", "document", 200),
        ("cross-site", "image", 403),
        ("cross-site", "iframe", 403),
        ("same-site", "empty", 403),
    ],
)
def test_another_site_may_only_link_to_it(shown, site, destination, status):
    headers = {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": destination}

    assert fetch(shown.url, "/api/state", **headers).status == status


def test_a_token_guards_all_but_the_health_check(serve):
    url = serve(token=TOKEN).url
    right = (f"Bearer {TOKEN}", f"basic {b64encode(f'anyone:{TOKEN}'.encode()).decode()}")
    wrong = ("", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", "Bearer é", "Basic %%%a")

    for path in ("/", "/main.js", "/api/state"):
        assert {fetch(url, path, Authorization=each).status for each in wrong} == {401}
        assert {fetch(url, path, Authorization=each, Host="ui").status for each in right} == {200}
    assert fetch(url, "/").headers["WWW-Authenticate"].startswith("Basic")
    assert fetch(url, "/healthz").status == 200


def test_it_is_read_only_and_serves_nothing_but_its_page(shown):
    assert fetch(shown.url, "/api/state", "POST").error == (
        405,
        "the dashboard is read-only. Use GET.",
    )
    assert fetch(shown.url, "/../server.py").status == 404
    assert "default-src 'none'" in fetch(shown.url, "/").headers["Content-Security-Policy"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "dashboard.example.com"])
def test_another_address_is_refused_without_a_token(host):
    with pytest.raises(HeadraceError, match="needs a token"):
        ui("no-such.db", host=host)


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "\n {} \n\n"])
def test_a_token_file_is_read_as_people_save_it(tmp_path, monkeypatch, saved):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN.upper())
    (file := tmp_path / "token").write_bytes(saved.format(TOKEN).encode())

    assert (_token(file), _token(None)) == (TOKEN, TOKEN.upper())


@pytest.mark.parametrize(
    "saved", [b"", b"0123456789", f"{TOKEN}\n{TOKEN}".encode(), TOKEN.encode("utf-16"), b"0" * 1025]
)
def test_a_file_that_holds_no_token_is_refused_without_showing_it(tmp_path, saved):
    (file := tmp_path / "token").write_bytes(saved)

    with pytest.raises(HeadraceError, match="does not hold a token") as refusal:
        ui("no-such.db", token_file=file)

    assert "0123456789" not in str(refusal.value).replace(str(file), "")


def test_a_port_in_use_and_a_missing_log_are_named(serve, tmp_path):
    port = urlsplit(serve().url).port

    with pytest.raises(HeadraceError, match=f"port {port} of 127.0.0.1 is in use"):
        ui(str(tmp_path / "log.db"), port=port)
    with pytest.raises(HeadraceError, match="there is no log at"):
        ui(str(tmp_path / "other.db"), port=0)


def test_the_wheel_serves_the_dashboard_outside_the_checkout(serve, told, tmp_path, monkeypatch):
    serve(told.sim.log).stop()
    monkeypatch.chdir(tmp_path)
    uv, checkout = os.environ.get("UV", "uv"), Path(__file__).parents[2]
    subprocess.run([uv, "build", "-q", "--wheel", "--out-dir", ".", checkout], check=True)
    install = ["pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target", "site"]
    subprocess.run([uv, *install, *tmp_path.glob("*.whl")], check=True)
    # Without `site`, Python does not read the file that leads from here to the checkout.
    command = [sys.executable, "-S", "-m", "headrace", "ui", "--log", "log.db", "--port", "0"]
    places = os.pathsep.join(["site", sysconfig.get_path("purelib")])
    settings = BYTECODE | {"PYTHONPATH": places, TOKEN_VARIABLE: TOKEN}

    with running(command, tmp_path / "output", settings) as server:
        url = server.wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+/", server.output()))[0]

        def get(path):
            return fetch(url, path, Authorization=f"Bearer {TOKEN}").body

        for file in filter(Path.is_file, PAGE_FOLDER.rglob("*")):
            assert get(f"/{file.relative_to(PAGE_FOLDER)}") == file.read_bytes()
        assert b'"name":"n1"' in get("/api/nodes")
        assert server.stop() == 0
        assert server.output().splitlines()[1:] == [
            "Sign in with any name, and the token as the password.",
            "Ctrl-C stops it.",
        ]


def test_it_can_wait_for_a_log_that_is_missing_and_then_half_made(told, tmp_path):
    # Closed, so that all of it is in the one file.
    with dashboard(tmp_path / "log.db", told.sim.log):
        pass
    late = tmp_path / "late.db"
    command = [PROGRAM, "ui", "--log", late, "--port", "0", "--wait"]

    with (
        running(command, tmp_path / "output", BYTECODE) as server,
        running(command, tmp_path / "other", BYTECODE) as stopped,
    ):
        stopped.wait_until(lambda: "Waiting for the log: there is no log" in stopped.output())
        assert stopped.stop() == 0
        server.wait_until(lambda: "Waiting" in server.output())
        late.touch()
        server.wait_until(lambda: server.output().count("Waiting") == 2)
        (tmp_path / "log.db").replace(late)

        url = server.wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+/", server.output()))[0]
        assert b'"name":"n1"' in fetch(url, "/api/nodes").body
