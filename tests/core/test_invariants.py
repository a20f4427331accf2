"""The promises that must hold whatever lands between basis and decision."""

from collections import Counter

import pytest

from headrace.core.ledger.chain import Rejection
from headrace.history.replay import replay
from tests.core.fold.turmoil import Turmoil
from tests.history.stored import read_with

SEEDS = range(20)
ROUNDS = 100


def assert_not_overbooked(turmoil, bind):
    """Others may overfill a node, or shrink it. We must add nothing that is not there."""
    node = turmoil.nodes[bind.node]
    cpu, cards = 0, Counter()
    for held in turmoil.sim.state.pods.values():
        if held.node == bind.node and held.stage != "waiting":
            needs = turmoil.pods[held.key].needs
            cpu += needs.requests["cpu"]
            for index in held.cards:
                cards[index] += needs.gpus.milli
    wanted = turmoil.pods[bind.pod]
    assert bind.uid == wanted.uid
    assert len(set(bind.cards)) == (wanted.needs.gpus.count if wanted.needs.gpus else 0)
    assert cpu <= node.allocatable["cpu"]
    assert all(index < len(node.cards) and cards[index] <= 1000 for index in bind.cards)
    assert not bind.cards or cards.total() <= 1000 * len(node.cards)


@pytest.mark.parametrize("seed", SEEDS)
async def test_nothing_is_overbooked_every_wait_has_a_reason_and_replay_is_exact(seed, tmp_path):
    turmoil = Turmoil(seed)
    for _ in range(ROUNDS):
        for bind in turmoil.round():
            assert_not_overbooked(turmoil, bind)
    for bind in turmoil.sim.schedule():
        assert_not_overbooked(turmoil, bind)

    pods = turmoil.sim.state.pods
    assert pods.keys() == turmoil.pods.keys()
    assert all(each.node or each.evicted or each.report.command.message for each in pods.values())
    result = await read_with(replay, tmp_path / "log.db", turmoil.sim.log)
    assert result.decisions == sum(each.type == "Decision" for each in turmoil.sim.log)
    assert result.diverged == 0


def test_turmoil_reaches_the_races_that_it_is_meant_to():
    turmoil = Turmoil(SEEDS[0])

    for _ in range(ROUNDS):
        turmoil.round()

    assert {"bound", "refused", Rejection.FENCED, Rejection.STALE_PARENT} <= set(+turmoil.tally)
