"""The storms catch each fault when its fix is taken out, and each rule when it is broken."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest

from headrace import clock
from headrace.core.engine.preemption import rules
from headrace.core.ledger import decisions, pod_events
from headrace.core.ledger.epochs_and_hashes import Chain
from headrace.kube.api import Api
from headrace.kube.reflector import Reflector
from headrace.pipeline.informer.monitors import LogClock
from headrace_schemas import records
from headrace_schemas.base import Model
from headrace_schemas.events import WatchResumed
from testbed.faults.referee import Violation
from testbed.faults.storm import run_seed

# The search stops at the first seed that fails.
SEEDS = 100


class Bug(NamedTuple):
    plant: Callable
    mishaps: tuple[str, ...]
    complaint: str
    try_first: int
    """A seed that has shown it before. That only shortens the search."""


BUGS = {}


def bug(mishaps, complaint, try_first=0):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, tuple(mishaps.split()), complaint, try_first)

    return register


@bug("clocks", "minimum|fits, and is not bound|could evict", try_first=8)
def log_time_is_the_informers_wall_clock(patch):
    patch(LogClock, "now_ms", lambda _: clock.now_ms())
    patch(LogClock, "start", lambda *_: 0)
    patch(LogClock, "compare", lambda *_: 0)
    patch("headrace.core.ledger.clock_steps.step_of", lambda *_: 0)


@bug("clocks", "is not bound", try_first=17)
def commands_expire_by_the_binders_wall_clock(patch):
    patch("headrace.pipeline.binder.log_view.LogView.now_ms", lambda _: clock.now_ms())


@bug("foreign", "is overbooked|is tainted|is gone|is cordoned")
def an_overtaken_bind_goes_through(patch):
    patch("headrace.core.engine.withdrawn_commands._bind_fault", lambda *_: None)


@bug("races", "which had lost its place", try_first=3)
def an_overtaken_eviction_goes_through(patch):
    patch("headrace.core.engine.withdrawn_commands._needless_victims", lambda *_: set())


@bug("restores", "only the|is overbooked|was known to wait no more")
def a_broken_watch_is_resumed(patch):
    list_anew = Reflector._list

    async def only_once(reflector):
        if not reflector.version:
            return await list_anew(reflector)
        reflector.healthy = True
        return await reflector._emit(WatchResumed(kind=reflector.source.kind))

    patch(Reflector, "_list", only_once)


@bug("restores", "only the scheduler has")
def a_list_undoes_no_bind(patch):
    patch(pod_events, "_is_bound", lambda _: False)


@bug("strays", "has changed the state|is stale")
def a_batch_with_no_epoch_may_say_anything(patch):
    admit = Chain.admit
    patch(Chain, "admit", lambda chain, batch: (batch.epoch and admit(chain, batch)) or None)


@bug("strays", "only the|is overbooked|is gone|is not bound|is stale", try_first=6)
def an_unreadable_batch_is_skipped(patch):
    admit = Chain.admit_numbered

    def whatever_is_missing(chain, epoch, seq):
        rejection = admit(chain, epoch, seq)
        chain.batches = replace(chain.batches, lost=False)
        return rejection

    patch(Chain, "admit_numbered", whatever_is_missing)
    patch(Chain, "pass_over", lambda *_: None)
    patch("headrace.pipeline.informer.pool_writer.MISSING_POLL_S", 10**6)


@bug("strays", "a record of format 99")
def any_record_may_ask_for_an_upgrade(patch):
    class Versioned(Model):
        version: int
        requires: tuple[str, ...] | None = None

    patch(records, "_Versioned", Versioned)


@bug("queues", "could evict the pods of a deleted queue", try_first=6)
def a_deleted_queue_keeps_its_gpus(patch):
    leaves = rules.Reclaim.leaves
    patch(rules.Reclaim, "leaves", lambda rule: (q for q in leaves(rule) if not q.is_closed))


@bug("races", "no place for .* was accepted with it|has too few places", try_first=3)
def evictions_are_accepted_without_their_holds(patch):
    apply = decisions.apply_decision

    def apart(state, decision):
        groups = []
        for group in decision.groups:
            holds = tuple(step for step in group.steps if step.step in ("hold", "bind"))
            others = tuple(step for step in group.steps if step not in holds)
            parts = filter(None, (others, holds))
            groups += (group.model_copy(update={"steps": steps}) for steps in parts)
        return apply(state, decision.model_copy(update={"groups": tuple(groups)}))

    patch("headrace.core.ledger.decisions.apply_decision", apart)


@bug("races", "by no decision in force|Unfenced", try_first=9)
def an_allocator_is_not_fenced(patch):
    judge = Chain.rejection

    def whatever_the_epoch(chain, decision):
        return judge(chain, decision.model_copy(update={"epoch": chain.allocator.epoch}))

    patch(Chain, "rejection", whatever_the_epoch)


@bug("races", "was bound to|is overbooked|while its lock", try_first=6)
def a_binding_has_no_precondition(patch):
    post = Api.post

    def whatever_the_version(api, path, body):
        if path.endswith("/binding"):
            del body["metadata"]["resourceVersion"]
        return post(api, path, body)

    patch(Api, "post", whatever_the_version)


@bug("", "by preempt, but its priority is no lower", try_first=2)
def equals_are_preempted(patch):
    make = rules.Preempt.__init__

    def up_to_its_own(rule, preemptor):
        make(rule, preemptor)
        rule.below_priority += 1

    patch(rules.Preempt, "__init__", up_to_its_own)


@bug("", "by reclaim, but the queue")
def any_queue_is_reclaimed_from(patch):
    patch(rules.Reclaim, "_has_too_much", lambda *_: True)
    patch(rules.Reclaim, "allows", lambda *_: True)
    patch(rules.Reclaim, "applies", lambda *_: True)
    patch(rules.Reclaim, "spare_gpus", rules.Rule.spare_gpus)


@bug("", "has run for less than", try_first=8)
def minimum_runtimes_are_ignored(patch):
    patch(rules.Rule, "min_runtime_ms", lambda *_: 0)
    patch(rules.Reclaim, "min_runtime_ms", lambda *_: 0)


def first_failure(mishaps, try_first):
    for seed in dict.fromkeys((try_first, *range(SEEDS))):
        try:
            run_seed(seed, only=mishaps)
        except (Violation, records.NewerFormatError) as error:
            return seed, error
    pytest.fail(f"none of {SEEDS} seeds shows it")


@pytest.mark.parametrize("name", BUGS)
def test_a_storm_catches_it(name, monkeypatch):
    plant, mishaps, complaint, try_first = BUGS[name]
    plant(monkeypatch.setattr)

    seed, error = first_failure(mishaps, try_first)

    assert re.search(complaint, str(error))
    assert " ".join([f"testbed.faults --seed {seed} --only", *mishaps]) in error.__notes__[0]
    monkeypatch.undo()
    run_seed(seed, only=mishaps)
