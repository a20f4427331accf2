"""Logs that were once written must mean the same for ever, and on any machine.

Never change a file in tests/golden. A new format or engine version adds one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import long_logs
from benchmarks.determinism import NEEDED, without_cpu_features
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace_schemas import Decision, Policy
from testbed.headrace_run import BYTECODE
from tests.golden.record_engine import CURRENT
from tests.golden.recordings import GOLDEN


@pytest.fixture
def imported(headrace):
    def entries_of(file):
        assert headrace("import", file, "--log", "golden.db").status == 0
        return long_logs.read(Path("golden.db"))

    return entries_of


@pytest.mark.parametrize("file", sorted(GOLDEN.glob("*.jsonl")), ids=lambda file: file.stem)
def test_an_old_log_folds_to_the_states_that_it_was_decided_on(headrace, imported, file):
    state, digests, recorded = ClusterState(), {}, {}
    for entry in imported(file):
        folded = fold(state, entry.offset, entry.value)
        assert (folded.rejection, folded.refused_groups) == (None, ())
        digests[entry.offset] = state.digest.hex()
        if isinstance(folded.record, Decision):
            recorded[folded.record.basis_offset] = folded.record.state_digest

    assert recorded
    assert {offset: digests[offset] for offset in recorded} == recorded
    assert headrace("audit", "--log", "golden.db", "--json").json["violations"] == []
    assert headrace("replay", "--log", "golden.db").status == 0


def test_other_decisions_need_another_engine_version(headrace, imported):
    contents = long_logs.contents(imported(CURRENT))

    replayed = headrace("replay", "--log", "golden.db", "--json").json

    assert all(contents[name] for name in NEEDED)
    assert (replayed["decisions"], replayed["diverged"]) == (contents["decisions"], 0)
    assert replayed["other_engines"]["decisions"] == 0


def test_a_log_replays_under_another_hash_seed_without_numpys_cpu_features():
    entries = long_logs.ensure(Path("made.db"), 5, 700, Policy(placement="value"))
    environment = os.environ | BYTECODE | without_cpu_features() | {"PYTHONHASHSEED": "12345"}
    command = [sys.executable, "-m", "headrace", "replay", "--log", "made.db", "--json"]

    replayed = json.loads(subprocess.check_output(command, env=environment))

    assert (replayed["decisions"], replayed["diverged"]) == (
        long_logs.contents(entries)["decisions"],
        0,
    )
