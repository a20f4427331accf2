"""Instances in HAMi's MIG mode over time: evictions, edits, changing nodes and the audit."""

import pytest

from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.core.table_rows import node_rows
from headrace_schemas import MigInstance, Portion
from testbed.agents.hami_mig import CARD
from tests.core.devices import gear
from tests.core.devices.gear import ask, shares
from tests.core.fold.stories import cluster, pod, tracked
from tests.core.snapshot.test_restore import assert_restores
from tests.core.worlds import features, objects
from tests.core.worlds.allocator import play
from tests.core.worlds.devices import RandomDevices
from tests.core.worlds.test_worlds import assert_nothing_is_left, assert_state_is_consistent
from tests.history.audit.planting import auditor_of, bind, notices, plant, the_violation
from tests.kube.device_plugins.readings import hami_node, slim_node

[A100] = slim_node(hami_node(CARD)).cards
SIZES = {each.name: each.size for each in A100.profiles}


def mig_node(name="n", count=1, **changes):
    cards = [A100.model_copy(update={"id": f"{name}-{i}"} | changes) for i in range(count)]
    return gear.hami_node(name, cards=cards)


def at(profile, start, **fields):
    instance = MigInstance(profile=profile, start=start, size=SIZES[profile])
    return Portion(card_id="n-0", memory_mib=1000, instance=instance, **fields)


def tenant(name, profile, start, **fields):
    held = {"node": "n", "phase": "Running", "portions": (at(profile, start),)}
    return pod(name, needs=shares(ask(1000)), **held, **fields)


def instances(sim):
    return [(each.profile, each.start) for each in node_rows(sim.state)["n"].cards[0].instances]


def test_only_the_pod_in_the_way_is_preempted_and_its_place_is_kept():
    olds = [tenant(f"at-{start}", "1g.5gb", start) for start in (0, 1, 6)]
    sim = cluster(mig_node(), *olds, pod("urgent", needs=shares(ask(15_000)), priority=50))

    assert sim.schedule() == []
    assert [each.name for each in sim.state.pods.values() if each.evicted] == ["at-6"]
    sim.create([pod("small", needs=shares(ask(1000)))])
    assert [each.portions[0].instance.start for each in sim.schedule()] == [3]
    sim.delete([olds[2]])

    assert [each.pod for each in sim.schedule()] == ["ns/urgent"]
    assert instances(sim) == [("1g.5gb", 0), ("1g.5gb", 1), ("1g.5gb", 3), ("3g.20gb", 4)]
    assert notices(sim) == []


@pytest.mark.parametrize("edit", [at("1g.5gb", 0), Portion(card_id="n-0", memory_mib=1000)])
def test_a_pods_author_cannot_move_or_shrink_its_instance(edit):
    old = tenant("old", "3g.20gb", 4)
    sim = cluster(mig_node(), old)

    sim.create([old.model_copy(update={"portions": (edit,)})])

    assert (instances(sim), tracked(sim, "old").charge.gpu) == ([("3g.20gb", 4)], 428)
    assert auditor_of(sim.log).accounts.pods["ns/old"].usage.charge[0] == 428


def test_pods_that_were_seen_before_their_node_keep_their_instances():
    sim = cluster(tenant("old", "3g.20gb", 4), mig_node(), pod("new", needs=shares(ask(15_000))))

    sim.schedule()

    assert instances(sim) == [("3g.20gb", 0), ("3g.20gb", 4)]


@pytest.mark.parametrize("profiles", [None, A100.profiles[1:]])
def test_a_bind_is_withdrawn_when_its_profile_goes(profiles):
    sim = cluster(mig_node(), pod("new", needs=shares(ask(1000))))
    [command] = sim.reserve()
    assert Withdrawals(sim.state).cause(tracked(sim, "new"), command) is None

    sim.create([mig_node(profiles=profiles)])

    assert "has lost a card" in Withdrawals(sim.state).cause(tracked(sim, "new"), command)


@pytest.mark.parametrize("fold_is_lax", [False, True])
def test_the_audit_finds_instances_that_overlap(fold_is_lax, monkeypatch):
    if fold_is_lax:
        monkeypatch.setattr("headrace.core.ledger.decisions.recheck", lambda *_: True)
    sim = cluster(mig_node(), tenant("old", "3g.20gb", 4), pod("new", needs=shares(ask(1000))))

    plant(sim, bind("new", 0, portions=[at("1g.5gb", 5, card=0)]))

    assert (tracked(sim, "new").node is not None) == fold_is_lax
    assert "2 instances at MIG position 5 of card 0, which has 1" in the_violation(sim).message


class MigDevices(RandomDevices):
    """Only HAMi's nodes, with cards in MIG mode."""

    def __init__(self, make):
        super().__init__(make, ("hami",))

    def hami_card(self, node, index):
        usual = super().hami_card(node, index)
        return A100.model_copy(update={"id": usual.id, "numa": usual.numa, "fault": usual.fault})


@pytest.mark.parametrize("seed", range(3))
def test_random_worlds_overlap_no_instances_and_pass_the_audit(seed, monkeypatch):
    monkeypatch.setattr(objects, "RandomDevices", MigDevices)

    allocator = play(seed, features.DEVICES._replace(rounds=25))

    log = list(allocator.world.sim.log)
    assert any(b'"instance"' in each.value for each in log if each.type == "Decision")
    assert_state_is_consistent(allocator.world)
    assert auditor_of(log).finish().report.violations.in_order() == []
    assert_restores(log, 10)
    assert_nothing_is_left(allocator)
