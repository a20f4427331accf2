"""No false alarms. HEADRACE_TEST_AUDITS=300 tries more seeds."""

import os

import pytest

from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.history.audit.auditor import Auditor
from headrace.history.audit.fold_view import FoldView
from headrace.log.interface import Entry
from headrace_schemas import Bind
from tests.core.engine import test_properties as worlds
from tests.core.fold import stories
from tests.core.storms.devices import DeviceStorm
from tests.core.storms.storm import Storm
from tests.history.audit.planting import HOUR_MS, auditor_of

SEEDS = range(int(os.environ.get("HEADRACE_TEST_AUDITS", "2")))
ROUNDS = 40


def violations_of(auditor):
    """A storm has no binder to withdraw the binds that it overtakes, so those do overbook."""
    found = auditor.finish().report.violations.in_order()
    return [each for each in found if "overtaken_at" not in each.figures]


def violations_after_a_trim(messages):
    state, half = ClusterState(), len(messages) // 2
    for offset, message in enumerate(messages[:half]):
        fold(state, offset, message.value)
    auditor = Auditor(None, FoldView(state))
    for offset, message in enumerate(messages[half:], half):
        auditor.read(Entry(offset, message.type, message.value))
    return violations_of(auditor)


def assert_clean_and_in_step(sim):
    auditor = auditor_of(sim.log)
    assert violations_of(auditor) == []
    assert violations_after_a_trim(sim.log) == []
    # Accounts that had lost track of the pods would find nothing either.
    ours = {key: pod.placement.node for key, pod in auditor.accounts.pods.items() if pod.placement}
    assert ours == {key: pod.node for key, pod in sim.state.pods.items() if pod.node}
    for key, pod in sim.state.pods.items():
        # The scheduler prices a card that the node has lost as a whole one.
        node, account = sim.state.nodes.get(pod.node), auditor.accounts.pods[key]
        if isinstance(account.placement, Bind) and max(pod.cards, default=0) < node.card_count:
            assert account.usage.charge == pod.amounts.basic, key


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("brew", [Storm, DeviceStorm])
def test_a_storm_of_races_and_failures_is_clean(brew, seed):
    storm = brew(seed)
    for _ in range(ROUNDS):
        storm.disturb()
        if decision := decide(storm.state):
            for _ in range(storm.make.pick(0, 1, 3)):
                storm.disturb()
            stories.append(storm.sim, decision)
    # Whatever is still open after this is old enough to be a violation.
    for _ in range(2):
        stories.tick(storm.sim, HOUR_MS)
        storm.sim.reserve()
        storm.let_all_exit()
    storm.sim.reserve()

    assert_clean_and_in_step(storm.sim)


# In the first the rules lead in a circle, until the scheduler's own guard stops it.
@pytest.mark.parametrize("seed", [worlds.KNOWN_HARD[1], *SEEDS[1::2]])
def test_a_random_world_is_clean(seed):
    world = worlds.play(seed).world
    world.tick(3600)
    world.settle()

    assert_clean_and_in_step(world.sim)
