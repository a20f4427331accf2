"""A restored state is the folded one. HEADRACE_TEST_WORLDS=20 tries more seeds."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

from headrace.core.engine.decide import ENGINE_VERSION, decide
from headrace.core.fork import fork
from headrace.core.ledger.fold import fold
from headrace.core.snapshot import Line, SavedJob, SavedPod, encode, restore
from headrace.core.snapshot_tables import unpack
from headrace.core.state import ClusterState
from headrace.history.state_diff import tables_of
from headrace_schemas import Decision, decode_record
from tests.core.snapshot.likeness import likeness
from tests.core.snapshot.rarities import RARITIES
from tests.core.worlds.allocator import sample_log
from tests.core.worlds.features import SAMPLES

VARIANTS = range(int(os.environ.get("HEADRACE_TEST_WORLDS", "1")))
RESTORES_PER_LOG = 12
FORMAT_1 = Path(__file__).with_name("format-1.jsonl")


def assert_restores(log, one_in):
    """One state is never restored and never decides. The other is restored again and again."""
    values = [message.value for message in log]
    decisions = (each for each in map(decode_record, values) if isinstance(each, Decision))
    made_at = {decision.basis_offset: decision for decision in decisions}
    folded, restored = ClusterState(), ClusterState()
    for offset, value in enumerate(values):
        assert fold(restored, offset, value) == fold(folded, offset, value)
        if offset % one_in == 0:
            lines = list(encode(restored))
            assert lines == list(encode(folded))
            restored = restore(lines)
            assert likeness(restored) == likeness(folded), offset
        if made := made_at.get(offset):
            # This engine need not decide as an earlier one did.
            is_ours = made.engine_version == ENGINE_VERSION
            assert decide(restored) == (made if is_ours else decide(fork(folded)))
    assert tables_of(restored) == tables_of(folded)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_restored_state_folds_and_decides_like_the_folded_one(kind, variant, monkeypatch):
    monkeypatch.setattr("headrace.core.snapshot.ENTRIES_PER_LINE", 7)
    monkeypatch.setattr("headrace.core.snapshot.ROWS_PER_LINE", 7)

    log = sample_log(kind, variant)

    assert_restores(log, len(log) // RESTORES_PER_LOG)


@pytest.mark.parametrize("story", RARITIES)
def test_so_does_one_with_what_random_logs_seldom_have(story):
    assert_restores(story(), 1)


def test_the_rare_stories_vary_every_section_and_field():
    sections, values = set(), defaultdict(set)
    for line in map(json.loads, lines_of_rare_states()):
        sections |= line.keys()
        for name, model in (("pods", SavedPod), ("jobs", SavedJob)):
            for saved, *_ in by_row(line).get(name, ()):
                for field, info in model.model_fields.items():
                    values[name, field].add(str(saved.get(info.serialization_alias or field)))

    stored = {info.serialization_alias or name for name, info in Line.model_fields.items()}
    # Only level 1 stores its digest, and only format 1 has rows.
    assert sections == stored - {"digest", "pods", "jobs"}
    assert [field for field, seen in values.items() if len(seen) < 2] == []


def test_nothing_that_format_1_holds_is_lost():
    """Blank lines part its snapshots. A release has written these, so never edit the file."""
    for snapshot in FORMAT_1.read_bytes().split(b"\n\n"):
        lines = snapshot.splitlines()

        state = restore(lines)

        # A pod's charge is no longer stored, but worked out again.
        assert {each for each in leaves(lines) if "amounts" not in each[0]} <= leaves(encode(state))
        pods = state.pods | state.replacements
        for saved, *_ in (each for line in lines for each in json.loads(line).get("pods", ())):
            assert pods[saved["key"]].charge.basic == tuple(saved["amounts"])


def leaves(lines):
    def walk(value, path):
        if isinstance(value, dict | list):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(part, (*path, key))
        else:
            yield path, value

    return {leaf for line in lines for leaf in walk(by_row(json.loads(line)), ())}


def by_row(line):
    """As format 1 would have it."""

    def rows(table, model=None):
        fields = model.model_fields if model else {}
        stored = {name: info.serialization_alias or name for name, info in fields.items()}
        columns = {
            stored.get(n, n): unpack(c, table["rows"]) for n, c in table.items() if n != "rows"
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    if table := line.get("pod_table"):
        pods = rows(table["pods"], SavedPod)
        more = (unpack(table[name], len(pods)) for name in ("needs", "sources"))
        return {"pods": list(map(list, zip(pods, *more, strict=True)))}
    if table := line.get("job_table"):
        parts = zip(rows(table["jobs"], SavedJob), rows(table["specs"]), table["pods"], strict=True)
        return {"jobs": [[job | {"spec": spec}, keys] for job, spec, keys in parts]}
    return line


def lines_of_rare_states():
    for story in RARITIES:
        state = ClusterState()
        for offset, message in enumerate(story()):
            fold(state, offset, message.value)
            yield from encode(state)
