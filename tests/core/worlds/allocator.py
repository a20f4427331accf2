"""The allocator's part in a random world, with each of its decisions checked."""

from collections import Counter
from functools import cache

import pytest

from headrace.core.engine.decide import decide, wake_is_due
from tests.core.fold import stories
from tests.core.worlds.claims import ClaimWorld
from tests.core.worlds.features import SAMPLES, F
from tests.core.worlds.generator import RandomWorld
from tests.core.worlds.indexes import indexes_of
from tests.core.worlds.invariants import DecisionCheck, assert_binds_fit
from tests.core.worlds.reservations import assert_those_that_yield_have_gone

MAX_DECISIONS_IN_A_ROW = 60
MAX_STEPS_TO_SETTLE = 200


def play(seed, profile, rounds=None):
    allocator = Allocator(
        (ClaimWorld if F.CLAIMS in profile.always else RandomWorld)(seed, profile)
    )
    for _ in range(rounds or profile.rounds):
        allocator.play_round()
    return allocator


def random_log(seed, profile, rounds=None):
    return play(seed, profile, rounds).world.sim.log


@cache
def sample_log(name, variant=0):
    profile, seed = SAMPLES[name]
    return tuple(random_log(seed + 100 * variant, profile))


class Allocator:
    def __init__(self, world):
        self.world, self.state = world, world.state
        self.seen = Counter()
        """The actions, rules, reasons, rejections and dialects that have come up."""
        self._revision, self._last_look_ms = -1, 0

    def play_round(self):
        world = self.world
        if F.RACES not in world.features:
            world.submit_wave()
            self.settle()
            return
        # Single pods alone would leave most decisions with nothing to place.
        if F.POD_GROUPS not in world.features:
            world.submit_pod()
        world.change()
        if world.make.sometimes(0.25):
            self.decide_all()
        else:
            self.decide_once(changes_in_flight=world.make.pick(0, 1, 3, 4))

    def settle(self):
        """Until nothing more happens of itself. Victims exit in any order and at any speed."""
        world, state = self.world, self.state
        for _ in range(MAX_STEPS_TO_SETTLE):
            self.decide_all()
            if world.finish_commands():
                self.decide_all()
            if state.open_commands() or world.let_pods_exit():
                continue
            pause = state.pause
            if not (
                pause and state.changed_at > pause.reviewed_offset and state.now_ms < pause.until_ms
            ):
                return
            # An older job's reclaim may be waiting for the next review.
            world.tick(pause.until_ms - world.sim.now_ms)
        pytest.fail(f"it never stops evicting: {world.evictions}")

    def decide_all(self):
        assert not all(self.decide_once() for _ in range(MAX_DECISIONS_IN_A_ROW)), "it never stops"
        assert_those_that_yield_have_gone(self.world)
        for pod in self.state.pods.values():
            if pod.stage in ("pending", "waiting") and not pod.job.spec.unseen_owner:
                assert pod.report, f"{pod.key} has no reason"
                assert pod.report.command.message
                told_to_wait = pod.report.verdict.reason == "WaitingForRoom"
                assert told_to_wait == (pod.stage == "waiting"), f"{pod.key} has a false reason"

    def decide_once(self, changes_in_flight=0):
        """Return whether there was anything to decide."""
        world = self.world
        if (decision := self._decide()) is None:
            return False
        check = DecisionCheck(world, decision) if decision.groups else None
        failovers = world.failovers
        for _ in range(changes_in_flight):
            world.overtake(decision)
        folded = stories.append(world.sim, decision)
        if world.failovers > failovers:
            assert (bool(folded.rejection), folded.commands) == (True, ()), "it is not fenced"
        elif changes_in_flight:
            assert_binds_fit(world, folded.commands)
        else:
            assert (folded.rejection, folded.refused_groups) == (None, ()), "refused at its basis"
            if check:
                check.finish()
                self.seen["needed victim"] += check.needed_victims
        self._count(decision, folded)
        if world.make.sometimes(0.1, F.FAILOVERS):
            again = stories.append(world.sim, decision)
            assert (bool(again.rejection), again.commands) == (True, ()), "it counts twice"
            self.seen[again.rejection] += 1
        return True

    def _decide(self):
        """The live allocator looks only when it is woken, and must miss nothing by that."""
        state = self.state
        woken = state.revision != self._revision or wake_is_due(state, self._last_look_ms)
        if woken:
            self._revision, self._last_look_ms = state.revision, state.now_ms
        before, decision = indexes_of(state), decide(state)
        assert indexes_of(state) == before, "deciding changed the state"
        assert woken or not (decision and decision.groups), "nothing would have woken the allocator"
        return decision

    def _count(self, decision, folded):
        seen = self.seen
        seen[folded.rejection] += 1
        seen["refused"] += len(folded.refused_groups)
        for command in folded.commands:
            seen[command.type] += 1
            if command.type == "BindPod":
                seen[self.world.objects["Node", command.node].dialect] += 1
        seen["chosen nodes"] += bool(decision.reserved_nodes)
        seen.update(each.verdict.reason for each in decision.deferrals)
        seen["eviction loop"] += any(
            "keeps being evicted" in (each.verdict.note or "") for each in decision.deferrals
        )
        for group in decision.groups:
            seen[group.action] += 1
            seen["next in line"] += bool(group.next_job)
            seen["joined groups"] += bool(group.joins_previous)
            for step in (each for each in group.steps if each.step == "evict"):
                seen["move" if step.move_to else step.rule] += 1
