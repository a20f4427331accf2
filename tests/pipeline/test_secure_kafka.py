"""TLS, SASL and the documented ACLs, on a real broker."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from testbed.certificates import write_self_signed
from testbed.headrace_run import BYTECODE, PROGRAM, headrace_run, table
from testbed.manifests import node, pod
from testbed.notices import node_of
from testbed.ports import HOST
from testbed.secure_broker import PASSWORD, allow, secure_broker
from testbed.waiting import eventually
from tests.cli.hourly import fill, history
from tests.history.stored import space_snapshots

MANUAL = Path(__file__).parents[2] / "docs/security.md"
ACLS = re.findall(r"^\| `(\w+)` \| (Topic|Group) \| `(.+)` \| (.+) \|$", MANUAL.read_text(), re.M)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("secure")


@pytest.fixture(scope="module")
def secure(folder):
    with secure_broker(folder, sorted({user for user, *_ in ACLS} | {"stranger"})) as broker:
        for user, resource, prefix, operations in ACLS:
            for operation in operations.split(", "):
                # The trimmer has a log of its own.
                own = prefix.replace("headrace", "old") if user == "trimmer" else prefix
                asyncio.run(allow(broker, user, resource, own, operation))
        yield broker


def login(folder, user, password=PASSWORD, authority="tls.crt"):
    file = folder / "kafka.properties"
    file.write_text(
        f"security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\nssl.ca.location={authority}\n"
        f"sasl.username={user}\nsasl.password={password}\n"
    )
    return ["--kafka-config", str(file)]


def headrace(*words):
    return subprocess.run(
        [PROGRAM, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | BYTECODE,
    )


def test_the_scheduler_and_a_reader_need_only_their_documented_acls(
    secure, folder, api, kubeconfig
):
    log = f"kafka://{secure.addresses['SASL_SSL']}"
    api.create(node("n1", gpus=1), pod("train"))

    options = [*login(folder, "scheduler"), "--verbose"]
    with headrace_run(log, kubeconfig, folder, options=options) as (run,):
        run.wait_until(lambda: node_of(api, "train"), timeout=120)
        eventually(lambda: table(f"kafka://{secure.address}", "jobs"), 120)
        assert run.stop() == 0
    assert PASSWORD not in run.output()

    replayed = headrace("replay", "--log", log, "--json", *login(folder, "reader"))
    assert (replayed.returncode, replayed.stderr) == (0, "")
    assert json.loads(replayed.stdout)["decisions"] >= 1

    mutual = folder / "mutual.properties"
    mutual.write_text(
        "security.protocol=SSL\nssl.ca.location=tls.crt\n"
        "ssl.certificate.location=tls.crt\nssl.key.location=tls.key\n"
    )
    address = f"kafka://{secure.addresses['SSL']}"
    assert "train" in headrace("state", "--log", address, "--json", "--kafka-config", mutual).stdout


def test_the_trimmer_needs_only_its_documented_acls(secure, folder, monkeypatch):
    space_snapshots(monkeypatch, 3000)
    fill(f"kafka://{secure.address}/old", history())
    log, keep = f"kafka://{secure.addresses['SASL_SSL']}/old", ["--keep", "1h", "--json"]

    result = headrace("trim", "--log", log, "--archive", folder, *keep, *login(folder, "trimmer"))

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["pools"][0]["records"] > 0


@pytest.mark.parametrize(
    ("credentials", "cause"),
    [
        ({"user": "scheduler", "password": "not-the-password"}, "invalid credentials"),
        ({"user": "scheduler", "authority": "other.crt"}, "certificate verify failed"),
        ({"user": "stranger"}, "Authorization failed"),
        (None, "--kafka-config"),
    ],
    ids=["password", "authority", "acl", "none"],
)
def test_a_refusal_names_its_cause_and_no_secret(secure, folder, credentials, cause):
    write_self_signed(HOST, folder / "other.crt", folder / "other.key")
    options = login(folder, **credentials) if credentials else []

    result = headrace(
        "run", "--role", "allocator", "--log", f"kafka://{secure.addresses['SASL_SSL']}", *options
    )

    assert result.returncode == 2
    assert cause in result.stderr
    assert PASSWORD not in result.stderr
    assert "not-the-password" not in result.stderr
