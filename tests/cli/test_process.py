"""What only a real process shows: pipes, signals, permissions and hash seeds."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.log.interface import Message
from headrace_schemas import Claimed
from tests.cli.inputs import LAST_OFFSET, log_of
from tests.core.worlds.allocator import random_log
from tests.core.worlds.features import RACING

HEADRACE = (sys.executable, "-m", "headrace")


def run(*command, stdout=subprocess.PIPE, **variables):
    environment = os.environ | variables
    return subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True
    )


@pytest.mark.parametrize("command", [("events",), ("state",), ("replay", "--json")])
def test_closed_pipe_is_quiet_and_not_mistaken_for_a_fault(demo_log, command):
    reader, writer = os.pipe()
    os.close(reader)

    with os.fdopen(writer) as pipe:
        result = run(*HEADRACE, *command, "--log", demo_log, stdout=pipe)

    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_is_one_line(demo_log):
    with Path("/dev/full").open("w") as full:
        result = run(*HEADRACE, "replay", "--log", demo_log, stdout=full)

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "cannot write the output" in result.stderr


def test_tables_survive_an_output_that_is_not_unicode():
    result = run(*HEADRACE, "demo", PYTHONIOENCODING="ascii")

    assert (result.returncode, "research/finetune-0" in result.stdout) == (0, True)


def test_follow_shows_new_records_until_a_quiet_ctrl_c(demo_log):
    log_of([Message.of(Claimed(role="allocator", owner="earlier"))], demo_log)
    with subprocess.Popen(
        [*HEADRACE, "events", "--log", demo_log, "--from", str(LAST_OFFSET + 1), "--follow"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as follower:
        try:
            old = json.loads(follower.stdout.readline())
            log_of([Message.of(Claimed(role="allocator", owner="later"))], demo_log)
            new = json.loads(follower.stdout.readline())
        finally:
            follower.send_signal(signal.SIGINT)
        rest = follower.communicate()

    assert (old["offset"], new["offset"], new["owner"]) == (
        LAST_OFFSET + 1,
        LAST_OFFSET + 2,
        "later",
    )
    assert (follower.returncode, rest) == (128 + signal.SIGINT, (b"", b""))


def test_ctrl_c_while_loading_is_quiet(tmp_path):
    (tmp_path / "numpy.py").write_text("raise KeyboardInterrupt")

    result = run(*HEADRACE, "demo", PYTHONPATH=str(tmp_path))

    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, "")


def test_demo_in_a_read_only_folder_says_what_to_do(tmp_path):
    # Root writes anywhere, unless it gives that up.
    humbly = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    if humbly and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to meet a read-only folder")
    tmp_path.chmod(0o555)

    result = run(*humbly, *HEADRACE, "demo")

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "give --log a file elsewhere" in result.stderr


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_replay_is_exact_under_any_hash_seed(hash_seed):
    log = log_of(random_log(0, RACING, rounds=200))

    result = run(*HEADRACE, "replay", "--log", log, "--json", PYTHONHASHSEED=hash_seed)

    replayed = json.loads(result.stdout)
    assert (result.returncode, replayed["diverged"]) == (0, 0)
    assert replayed["decisions"] > 100
