"""Every pod of a random history, explained and compared with a fold of the whole log."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import closing
from types import SimpleNamespace

import pytest

from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.history.explain.explanation import explain
from headrace.history.explain.log_search import LogScan
from headrace.log.opening import open_log
from headrace_schemas import BindPod, Decision, EvictPod, Hold, ReportPending
from tests.core.worlds.allocator import random_log
from tests.core.worlds.features import DEVICES, EVERY_PLUGIN_SEEDS, MIXED
from tests.history.stored import no_progress, store, store_with_snapshots

SEEDS = range(2)
PODS_PER_LOG = 8


def held_by(folded):
    if not isinstance(folded.record, Decision) or folded.rejection:
        return []
    groups = [g for i, g in enumerate(folded.record.groups) if i not in folded.refused_groups]
    return [step.pod for group in groups for step in group.steps if isinstance(step, Hold)]


def facts_of(messages):
    state = ClusterState()
    done, told, gone = defaultdict(set), defaultdict(set), defaultdict(set)
    for offset, message in enumerate(messages):
        before = {key: pod.uid for key, pod in state.pods.items()}
        folded = fold(state, offset, message.value)
        for key, uid in before.items():
            if key not in state.pods or state.pods[key].uid != uid:
                gone[key].add(offset)
        for command in folded.commands:
            if isinstance(command, BindPod | EvictPod):
                done[command.pod].add(offset)
            elif isinstance(command, ReportPending):
                told[command.pod].add(offset)
        for key in held_by(folded):
            done[key].add(offset)
    return SimpleNamespace(state=state, done=done, told=told, gone=gone)


def offsets(found, *events):
    return {entry.offset for entry in found.timeline if entry.event in events}


def check(found, facts):
    key = found.name
    pod = facts.state.pods.get(key)
    assert found.pods[0].stage == (pod.stage if pod else "deleted"), key
    assert offsets(found, "deleted") == facts.gone[key], key
    assert offsets(found, "pending") <= facts.told[key], key
    decided = offsets(found, "placed", "evicting", "moving", "held")
    assert decided - facts.told[key] <= facts.done[key], key
    assert facts.done[key] <= decided | offsets(found, "unconfirmed"), key
    assert not facts.done[key] & (offsets(found, "ignored") - decided), key
    if found.placement:
        nodes = found.placement.nodes
        assert nodes.fitting + sum(each.nodes for each in nodes.failed) == nodes.total, key
        assert found.placement.decided_by not in ("unknown", "policy"), key
    if found.eviction:
        assert found.eviction.rule != "unknown", key


async def check_the_busiest_pods(path, messages):
    facts, seen = facts_of(messages), Counter()
    keys = sorted({*facts.state.pods, *facts.gone}, key=lambda k: (-len(facts.done[k]), k))
    await store(path, messages)
    async with open_log(path) as log:
        for key in keys[:PODS_PER_LOG]:
            found = await explain(log, key, None, lambda done, total: None)
            check(found, facts)
            seen.update(entry.event for entry in found.timeline)
    return seen


@pytest.fixture(autouse=True)
def _few_remedies(monkeypatch):
    monkeypatch.setattr("headrace.history.explain.pending.MAX_TRIALS", 3)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_random_world_is_told_as_the_fold_saw_it(tmp_path, seed):
    seen = await check_the_busiest_pods(tmp_path / "log.db", random_log(seed, MIXED))

    assert seen["placed"]


@pytest.mark.parametrize("seed", EVERY_PLUGIN_SEEDS)
async def test_choices_in_every_dialect_are_the_allocators(tmp_path, seed):
    seen = await check_the_busiest_pods(tmp_path / "log.db", random_log(seed, DEVICES))

    assert seen["placed"]
    assert seen["held"]


@pytest.mark.parametrize(
    "damage",
    [
        None,
        "DELETE FROM snapshot_labels WHERE rowid % 5 = 0",
        "UPDATE snapshot_chunks SET value = x'00' WHERE rowid % 8 = 0",
    ],
)
async def test_records_without_the_name_are_skipped_and_nothing_is_missed(
    tmp_path, monkeypatch, damage
):
    messages, read, take = random_log(0, MIXED), [], LogScan._take
    facts = facts_of(messages)
    keys = sorted({*facts.state.pods, *facts.gone}, key=lambda k: (-len(facts.done[k]), k))[:4]
    await store(tmp_path / "plain.db", messages)
    await store_with_snapshots(tmp_path / "indexed.db", messages, monkeypatch, 4000)
    if damage:
        with closing(sqlite3.connect(tmp_path / "indexed.db")) as db, db:
            assert db.execute(damage).rowcount
    monkeypatch.setattr(LogScan, "_take", lambda scan, e: read.append(e) or take(scan, e))

    async def explained(name):
        read.clear()
        async with open_log(tmp_path / name) as log:
            return [await explain(log, key, None, no_progress) for key in keys], len(read)

    (plain, all_records), (indexed, fewer) = (
        await explained("plain.db"),
        await explained("indexed.db"),
    )

    assert indexed == plain
    assert fewer < all_records
