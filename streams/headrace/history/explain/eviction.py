"""For whom a pod was evicted, by which rule, and on which figures."""

from typing import Any

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.preemption.rules import Consolidate, Preempt, Preemptor, Reclaim
from headrace.core.engine.queue_order import Attempt
from headrace.core.ledger.resources import RESOURCES, Resources, plus, total
from headrace.core.messages import queue_amount
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_shares import QueueShares, within_share
from headrace.core.rows import share
from headrace.core.state import ClusterState
from headrace.history.explain import scene
from headrace.history.explain.model import Eviction, Side
from headrace.history.explain.notes import Note, job_title
from headrace_schemas.decisions import Evict, Group
from headrace_schemas.records import Decision

Fields = dict[str, Any]


_RULES = {"consolidate": Consolidate, "reclaim": Reclaim, "preempt": Preempt}


def explain_eviction(state: ClusterState, decision: Decision, note: Note) -> Eviction:
    """The state is that at the decision's basis."""
    act, step, pod = note.act, note.step, state.pods[note.pod]
    assert act is not None
    assert isinstance(step, Evict)
    group, answer = decision.groups[act.position], note.answer
    with scene.trial_cycle(state) as cycle:
        scene.enact(cycle, decision.groups[: act.position])
        heading = scene.heading(cycle, pod)
        if step.rule == "negative_priority":
            message = f"Preempted by job {job_title(group.job)}: another scheduler placed it, with"
            message += f" the negative priority {pod.priority}"
            grounds = {"rule": "priority", "message": message, "for_job": job_title(group.job)}
        elif step.rule == "stale_gang":
            grounds = _stale(cycle, job_of(pod)) | {"for_job": job_title(group.job)}
            grounds["message"] += f". Job {job_title(group.job)} was waiting for its room"
        elif group.action == "evict_stale":
            grounds = _stale(cycle, job_of(pod))
        else:
            grounds = _for_another(cycle, decision, group, job_of(pod), step)
    return Eviction(
        **heading,
        **grounds,
        offset=act.offset,
        uid=pod.uid,
        node=pod.node,
        action=group.action,
        outcome="open" if not answer else "evicted" if answer.event == "evicted" else "failed",
        victims=tuple(sorted(each.pod for each in group.steps if isinstance(each, Evict))),
        moved_to=step.move_to.node if step.move_to else None,
    )


def _stale(cycle: Cycle, job: Job) -> Fields:
    state, since_ms = cycle.state, job.stale_since_ms
    placed, minimum = len(list(job.placed())), sum(pods.minimum for pods in job.sets.values())
    stale_ms = 0 if since_ms is None else state.now_ms - since_ms
    return {
        "rule": "stale_gang",
        "message": f"Job {job.spec.title} had been below its minimum for {stale_ms // 1000} s, "
        f"with {placed} of {minimum} pods, and a gang is allowed "
        f"{state.policy.stale_gang_grace_ms // 1000} s",
    }


def _for_another(
    cycle: Cycle, decision: Decision, group: Group, victim: Job, step: Evict
) -> Fields:
    job, title = cycle.state.job_index.jobs.get(group.job), job_title(group.job)
    leaf = cycle.tree.leaf(job.spec.queue) if job else None
    victims_leaf = cycle.tree.charged_for(victim)
    unknown = {"rule": "unknown", "message": f"Evicted for job {title} ({group.action})"}
    if not (job and leaf and victims_leaf and group.action in _RULES):
        return unknown | {"for_job": title}
    rule = _RULES[group.action](Preemptor(cycle, Attempt(job, cycle.batch_of(job), leaf)))
    started_ms = victim.running_since_ms
    fields: Fields = {
        "for_job": title,
        "for_queue": leaf.name,
        "for_priority": job.spec.priority,
        "wanted": share(rule.wanted),
        "ran_ms": None if started_ms is None else cycle.state.now_ms - started_ms,
    }
    # Format 1 did not record the rule.
    borrowed = victim.backfill_for == group.job and group.action != "consolidate"
    if step.rule == "backfill" or (borrowed and decision.version == 1):
        message = f"It ran in room that was kept for job {title}, and so had to go when that could"
        return fields | {"rule": "backfill", "message": f"{message} start"}
    fields["min_runtime_ms"] = rule.min_runtime_ms(victims_leaf)
    if step.move_to:
        message = f"Moved to gather room for job {title}, since it fitted on {step.move_to.node}"
        return fields | {"rule": "move", "message": message}
    if isinstance(rule, Reclaim):
        return fields | unknown | _reclaimed(rule, group, victim, victims_leaf)
    return fields | {
        "rule": "priority",
        "message": f"Preempted by job {title} of the same queue, whose priority of "
        f"{job.spec.priority} is above its {victim.spec.priority}",
    }


def _reclaimed(rule: Reclaim, group: Group, victim: Job, victims_leaf: QueueShares) -> Fields:
    taker, giver = rule.sides(victims_leaf)
    had, claim, gave_from = taker.allocated, plus(taker.allocated, rule.wanted), giver.allocated
    scene.evict(rule.cycle, group)
    evicted = {step.pod for step in group.steps if isinstance(step, Evict)}
    lost = total(pod.amounts for key, pod in victim.pods.items() if key in evicted)
    fields: Fields = {
        "taker": _side(taker, had, claim),
        "giver": _side(giver, gave_from, giver.allocated),
    }
    # A queue may be taken below its fair share, down to its quota, only for another's quota.
    by_quota = within_share(rule.wanted, claim, taker.deserved) and within_share(
        lost, plus(giver.allocated, lost), giver.allocatable
    )
    bound, due = giver.allocatable, taker.fair_share
    if by_quota:
        bound, due = giver.deserved, taker.deserved
    index = next((i for i, amount in enumerate(gave_from.basic) if amount > bound.basic[i]), None)
    if index is None:
        return fields

    def spelled(amounts: Resources) -> str:
        unlimited = getattr(share(amounts), RESOURCES[index]) < 0
        return "unlimited" if unlimited else queue_amount(RESOURCES[index], amounts.basic[index])

    name = "quota" if by_quota else "fair share"
    return fields | {
        "rule": "over_quota" if by_quota else "over_fair_share",
        "message": f'Reclaimed for job {rule.preemptor.job.spec.title}: queue "{giver.name}" had '
        f"{spelled(gave_from)} {RESOURCES[index]}, above its {name} of {spelled(bound)}. With the "
        f'job, queue "{taker.name}" would have {spelled(claim)}, of a {name} of {spelled(due)}',
    }


def _side(queue: QueueShares, before: Resources, after: Resources) -> Side:
    return Side(
        queue=queue.name,
        before=share(before),
        after=share(after),
        deserved=share(queue.deserved),
        fair_share=share(queue.fair_share),
        allocatable=share(queue.allocatable),
    )
