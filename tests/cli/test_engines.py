"""No decision escapes `replay` by naming another engine, whatever its allocator claimed."""

import asyncio
from pathlib import Path

import pytest

from headrace.cli import logs
from headrace.core.engine.decide import ENGINE_VERSION, decide
from headrace.core.state import ClusterState
from headrace.history.engines import ENGINES
from headrace.log.interface import Message
from headrace.log.records import new_claim, this_release
from headrace_schemas import FORMAT_VERSION, Bind, Claimed, EventBatch, ObjectUpserted
from tests.cli.hourly import LOG
from tests.core.fold import stories
from tests.core.fold.stories import append, cluster, node, pod
from tests.golden.recordings import GOLDEN, entries_of, unpack
from tests.history.audit import planting
from tests.history.stored import space_snapshots

ELSEWHERE = Bind(pod="ns/a", uid="uid-a", node="n2", cards=(1,))


@pytest.fixture
def sim():
    return cluster(node("n1"), node("n2", gpus=2), pod("a"))


@pytest.fixture
def released():
    """It goes on from a log of release 0.1.0, whose decisions are of engine 3."""
    unpack(GOLDEN / "0.1.0" / "a-move-that-first-fails.tar.xz", Path("released"))
    sim = cluster()
    sim.state, sim.log = ClusterState(), []
    for entry in entries_of(Path("released", "log.db")):
        sim.append(Message(entry.type, entry.value))
    sim.now_ms = sim.state.now_ms
    return sim


@pytest.fixture
def check(headrace):
    def run(sim):
        asyncio.run(logs.record(LOG, sim.log))
        return [headrace(command, "--log", LOG, "--json") for command in ("replay", "audit")]

    return run


def forged(sim, engine_version, **changes):
    """With true hashes, and a place that this engine would not choose."""
    made = planting.decision(sim, ELSEWHERE)
    return made.model_copy(update={"engine_version": engine_version, **changes})


def idle(sim, engine_version, **changes):
    return forged(sim, engine_version, groups=(), **changes)


def assert_is_refuted(results, offset, why):
    replayed, audited = results
    assert (replayed.status, audited.status) == (1, 1)
    first = replayed.json["first_divergence"]
    assert (first["offset"], "engine_version" in first["fields"]) == (offset, True)
    assert why in first["engine_fault"]
    (found,) = audited.json["violations"]
    assert (found["offset"], found["kind"]) == (offset, "WrongEngine")
    assert found["message"] == first["engine_fault"]


def test_this_release_and_its_engine_are_listed_and_claimed():
    claim = new_claim("allocator")

    assert ENGINES[ENGINE_VERSION] == (FORMAT_VERSION, this_release())
    assert (claim.engine_version, claim.release) == (ENGINE_VERSION, this_release())


@pytest.mark.parametrize("engine", [99, 3, 0])
def test_a_decision_has_the_engine_of_its_claim(sim, check, engine):
    append(sim, forged(sim, engine))

    assert_is_refuted(check(sim), len(sim.log) - 1, f"has engine {ENGINE_VERSION}")


def test_even_a_right_decision_is_a_fault_under_another_engines_name(sim, check):
    append(sim, decide(sim.state).model_copy(update={"engine_version": 99}))

    assert_is_refuted(results := check(sim), len(sim.log) - 1, "names engine 99")
    assert results[0].json["verified"] == 0


@pytest.mark.parametrize(
    ("claim", "engine", "why"),
    [
        ({"version": 2, "engine_version": 99, "release": "9.9"}, 99, "names release '9.9'"),
        ({"version": 2}, 99, "no release up to this one"),
        ({"version": 2, "engine_version": 3, "release": "0.1.0"}, 3, "format level 2"),
        ({"version": 1}, 3, "format level 2"),
    ],
    ids=str,
)
def test_a_forged_claim_vouches_for_no_decision(sim, check, claim, engine, why):
    append(sim, Claimed(role="allocator", owner="forger", **claim))
    append(sim, forged(sim, engine, version=claim["version"]))

    assert_is_refuted(check(sim), len(sim.log) - 1, why)


def test_a_snapshot_keeps_the_claim(sim, check, headrace, monkeypatch):
    space_snapshots(monkeypatch, 1)
    append(sim, forged(sim, 3))
    check(sim)

    found = headrace("replay", "--log", LOG, "--json", "--from", len(sim.log) - 1).json

    assert found["from_snapshot"] == len(sim.log) - 2
    assert f"has engine {ENGINE_VERSION}" in found["first_divergence"]["engine_fault"]


@pytest.mark.parametrize(
    ("claims", "engine", "why"),
    [
        (False, 2, "has engine 3"),
        (True, 99, "no release up to this one"),
        (True, 2, "a released engine came before it"),
        (True, ENGINE_VERSION, "format level 1"),
    ],
)
def test_a_log_whose_claims_name_no_engine_allows_no_other(released, check, claims, engine, why):
    if claims:
        append(released, Claimed(role="allocator", owner="forger"))
    append(released, idle(released, engine))

    assert_is_refuted(check(released), len(released.log) - 1, why)


def test_an_earlier_engines_decisions_are_unverified_and_no_fault(released, check, headrace):
    offsets = [at for at, each in enumerate(released.log) if each.type == "Decision"]
    for role in ("informer", "allocator"):
        append(released, new_claim(role))
    stories.relist(released, "Node", node("new"))
    released.create([pod("newcomer")])
    released.schedule()

    replayed, audited = check(released)

    assert (replayed.status, audited.status) == (0, 0)
    assert replayed.json["verified"] == replayed.json["decisions"] - len(offsets) > 0
    assert replayed.json["unverified"] == [
        {"engine_version": 3, "release": "0.1.0", "decisions": len(offsets)}
        | {"first_offset": offsets[0], "last_offset": offsets[-1]}
    ]
    said = headrace("replay", "--log", LOG).out
    assert f"`replay --to {offsets[-1]}` with release 0.1.0" in said
    assert "All " not in said


def test_a_decision_in_flight_as_the_level_is_raised_is_no_fault(released, check):
    late = idle(released, 3)
    append(released, new_claim("informer"))
    append(released, late)

    replayed, audited = check(released)

    assert (replayed.status, audited.status) == (0, 0)
    assert [each["release"] for each in replayed.json["unverified"]] == ["0.1.0", None]


def test_an_earlier_engines_other_choice_is_shown(released, check, headrace):
    events = tuple(ObjectUpserted(object=each) for each in (node("n2", gpus=8), pod("a")))
    epoch = released.state.chain.informer.epoch
    append(released, EventBatch(epoch=epoch, time_ms=released.now_ms, events=events))
    append(released, forged(released, 3))
    check(released)

    shown = headrace("replay", "--log", LOG, "--from", len(released.log) - 1)

    assert shown.status == 0
    assert "Not verified: 1 decisions of engine 3" in shown.out
    assert "node n2" in shown.out


@pytest.mark.parametrize(
    "changes",
    [
        {"log_hash": "0" * 64},
        {"prev_hash": "0" * 64},
        {"state_digest": "0"},
        {"time_ms": 1},
        {"version": 2},
        {"basis_offset": 0},
        {"basis_offset": 99},
    ],
    ids=str,
)
def test_an_earlier_engine_is_still_held_to_what_follows_from_the_log(released, check, changes):
    append(released, idle(released, 3, **changes))

    replayed, _ = check(released)

    assert (replayed.status, replayed.json["diverged"]) == (1, 1)
