"""No false alarms. HEADRACE_TEST_AUDITS=300 tries more seeds."""

import os

import pytest

from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.history.audit.auditor import Auditor
from headrace.history.audit.fold_view import FoldView
from headrace.log.interface import Entry
from headrace_schemas import Bind
from tests.core.worlds.allocator import play
from tests.core.worlds.features import DEVICES, MIXED, PLAIN, STARVING
from tests.history.audit.planting import HOUR_MS, auditor_of

SEEDS = range(int(os.environ.get("HEADRACE_TEST_AUDITS", "2")))


def violations_of(auditor):
    """No binder withdraws the binds that a random world overtakes, so those do overbook."""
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
            assert account.usage.charge == pod.charge.basic, key


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("profile", [MIXED, DEVICES])
def test_a_world_of_races_and_failures_is_clean(profile, seed):
    assert_clean_and_in_step(played_out(seed, profile))


# In the first the rules lead in a circle, until the scheduler's own guard stops it.
@pytest.mark.parametrize(("seed", "profile"), [(843, STARVING), *((n, PLAIN) for n in SEEDS[1::2])])
def test_a_steady_workload_is_clean(seed, profile):
    assert_clean_and_in_step(played_out(seed, profile))


def played_out(seed, profile):
    allocator = play(seed, profile)
    # Whatever is still open after this is old enough to be a violation.
    for _ in range(2):
        allocator.world.tick(HOUR_MS)
        allocator.settle()
    return allocator.world.sim
