"""Whether an eviction has a rule that held, and a waiting job that gains by it.

Only where each pod stands is read from the fold. Sizes, priorities, queues and times are the API
server's, in any version that the decision can be excused for going by.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple

from headrace.core.state import ClusterState
from testbed.faults.room import gpus_of
from testbed.faults.store import (
    PINNED,
    group_of,
    is_leaving,
    is_ours,
    job_of,
    name_of,
    node_of,
    pool_of,
    priority_of,
    queue_of,
    quota_of,
    uid_of,
)
from testbed.faults.timeline import PLACED, Moment, Timeline
from testbed.manifests import Json

# The API server tells its time to the second.
CLOCK_SLACK_S = 2
STARTED, BOUND = ("reserved", "bound"), ("bound",)


class ClusterCommand(NamedTuple):
    rule: str
    job: str
    """The one that gains."""
    minimum: int


class Evictions:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def judge(
        self, pool: str, decision: Json, state: ClusterState
    ) -> Iterator[tuple[Json, ClusterCommand, str | None]]:
        """Each eviction that the fold has accepted, its rule, and what is wrong with it."""
        steps = [(group, step) for group in decision["groups"] for step in group["steps"]]
        case = None
        for group, step in steps:
            pod = state.pods.get(step["pod"]) if step["step"] == "evict" else None
            if pod and pod.eviction and pod.eviction.id.seq == decision["seq"]:
                case = case or _Case(self._timeline, pool, decision, state)
                job, (rule, fault) = _name(group["job"]), case.judge(group, step)
                yield step, ClusterCommand(rule, job, _minimum(self._timeline, job)), fault

    def had_its_places(self, pool: str, order: ClusterCommand, since: float) -> bool:
        """Whether the job that gains had all that it needs, at that time or at any later one."""
        for moment in reversed(self._timeline.moments[pool]):
            jobs = (job_of(self._timeline.latest("pods", name)) for name in moment.places)
            if sum(job == order.job for job in jobs) >= order.minimum:
                return True
            if moment.time <= since:
                break
        return False


class _Case:
    """One decision."""

    def __init__(
        self,
        timeline: Timeline,
        pool: str,
        decision: Json,
        state: ClusterState,
    ) -> None:
        basis = decision["basis_offset"]
        self._timeline, self._pool = timeline, pool
        self._groups, self._policy = decision["groups"], state.policy
        self._past, self._after = timeline.moments[pool][: basis + 1], timeline.moments[pool][-1]
        self._horizon = timeline.horizon(pool, basis)

    def judge(self, group: Json, step: Json) -> tuple[str, str | None]:
        victim, gainer = self._pod(step["pod"]), _name(group["job"])
        rule = step.get("rule") or ("move" if step.get("move_to") else group["action"])
        if rule == "consolidate" and step.get("move_to"):
            # A move names its rule when the group's other victims go under another action.
            rule = "move"
        if fault := self._lack_of_gain(gainer):
            return rule, fault
        gainers = [self._pod(each["pod"]) for each in self._placements(gainer)]
        if rule == "negative_priority":
            makes_way = priority_of(victim) < min(0, priority_of(gainers[0]))
            return rule, None if makes_way else "its priority is not that low"
        if not is_ours(victim):
            return rule, "it is another scheduler's"
        if rule == "stale_gang":
            return rule, self._not_stale(victim)
        fault = self._too_young(victim) or self._not_allowed(rule, victim, gainers)
        if rule == "reclaim" and not any(map(self._exists, self._queues(victim))):
            rule = "reclaim from a deleted queue"
        return rule, fault

    def _not_allowed(self, rule: str, victim: Json, gainers: list[Json]) -> str | None:
        match rule:
            case "move":
                return self._not_movable(victim)
            case "preempt":
                return self._not_outranked(victim, gainers[0])
            case "reclaim":
                return self._not_owed(victim, gainers)
        return "that is no rule for a pod that is not moved"

    def _lack_of_gain(self, job: str) -> str | None:
        steps = self._placements(job)
        if not steps or any(_name(each["pod"]) not in self._after.places for each in steps):
            return f"no place for {job} was accepted with it"
        # If one of its binds has failed since the basis, the binder must withdraw the eviction.
        names = self._past[-1].places.keys() | self._after.places.keys()
        if sum(job_of(self._pod(name)) == job for name in names) < _minimum(self._timeline, job):
            return f"{job} has too few places to start"
        for step in steps:
            versions = self._versions("pods", _name(step["pod"]))
            if not any(each and uid_of(each) == step["uid"] and _waits(each) for each in versions):
                return f"{step['pod']} was known to wait no more"
        return None

    def _not_movable(self, victim: Json) -> str | None:
        if "ownerReferences" not in victim["metadata"]:
            return "nothing would replace it"
        if name_of(victim) not in self._after.places:
            return "no place for its replacement was accepted with it"
        return None if any(map(self._exists, self._queues(victim))) else "it has no queue"

    def _not_outranked(self, victim: Json, gainer: Json) -> str | None:
        if priority_of(victim) >= priority_of(gainer):
            return "its priority is no lower"
        if self._queues(victim) & self._queues(gainer) or self._may_have_no_queues():
            return None
        return "it is in another queue"

    def _not_owed(self, victim: Json, gainers: list[Json]) -> str | None:
        """All queues are siblings of one weight, so their shares exceed their quotas alike."""
        fault = "it is in the same queue"
        for theirs, ours in sorted(product(self._queues(victim), self._queues(gainers[0]))):
            if theirs == ours:
                continue
            if not self._exists(ours):
                fault = f"the queue {ours} does not exist"
                continue
            if None in self._queue_versions(theirs):
                return None
            quota = self._least_quota(theirs)
            our_quota = max(quota_of(each) for each in self._queue_versions(ours))
            our_excess = self._least(ours) + sum(map(gpus_of, gainers)) - our_quota
            if self._most_before_last_loss(theirs) <= quota:
                fault = f"the queue {theirs} is within its quota"
            # The surplus is divided in whole GPUs.
            elif our_excess > self._most(theirs) - quota + 1:
                fault = f"the queue {ours} would be further above its quota than {theirs}"
            else:
                return None
        return fault

    def _not_stale(self, victim: Json) -> str | None:
        job = job_of(victim)
        minimum = _minimum(self._timeline, job)
        if self._placed(self._past[-1], job) >= minimum:
            return "its gang is whole"
        whole = (each for each in self._past[::-1] if self._placed(each, job, BOUND) >= minimum)
        age_s = self._age_s(next(whole, None) or self._start(job))
        if age_s < self._policy.stale_gang_grace_ms / 1000:
            return f"its gang has been short for less than {age_s:.1f} s"
        return None

    def _too_young(self, victim: Json) -> str | None:
        """The workload gives a queue the same minimum runtime for every action."""
        job = job_of(victim)
        if PINNED in victim["metadata"].get("annotations", {}):
            return None
        versions = [each for name in self._queues(victim) for each in self._queue_versions(name)]
        runtime_s = min(map(_min_runtime_s, versions))
        if (age_s := self._age_s(self._start(job))) < runtime_s:
            return f"it has run for less than {age_s:.1f} s of its minimum of {runtime_s} s"
        return None

    def _start(self, job: str) -> Moment:
        return next(each for each in self._past if self._placed(each, job, STARTED))

    def _age_s(self, moment: Moment) -> float:
        return self._after.time - self._timeline.earliest_log_time(moment) + CLOCK_SLACK_S

    def _most(self, queue: str) -> float:
        """The most GPUs that it can have had, at any point of the decision."""
        placed = (_name(step["pod"]) for step in self._steps("bind", "hold"))
        pods = map(self._pod, {*self._past[-1].places, *placed})
        return sum(gpus_of(pod) for pod in pods if queue in self._queues(pod))

    def _most_before_last_loss(self, queue: str) -> float:
        losses = Counter[str]()
        for group in (each for each in self._groups if each["action"] == "reclaim"):
            for step in group["steps"]:
                pod = self._pod(step["pod"])
                is_lost = step["step"] == "evict" and not (step.get("move_to") or step.get("rule"))
                if is_lost and self._queues(pod) == {queue}:
                    losses[job_of(pod)] += gpus_of(pod)
        return self._most(queue) - losses.total() + max(losses.values(), default=0)

    def _least(self, queue: str) -> float:
        gone = {_name(step["pod"]) for step in self._steps("evict", "release")}
        pods = map(self._pod, self._past[-1].places.keys() - gone)
        return sum(gpus_of(pod) for pod in pods if self._queues(pod) == {queue})

    def _placements(self, job: str) -> list[Json]:
        steps = self._steps("bind", "hold")
        return [each for each in steps if job_of(self._pod(each["pod"])) == job]

    def _steps(self, *kinds: str) -> list[Json]:
        return [step for group in self._groups for step in group["steps"] if step["step"] in kinds]

    def _placed(self, moment: Moment, job: str, stages: Collection[str] = PLACED) -> int:
        names = (name for name, stage in moment.places.items() if stage in stages)
        return sum(job_of(self._pod(name)) == job for name in names)

    def _queues(self, pod: Json) -> set[str]:
        """Only a label can change."""
        if group := group_of(pod):
            return {self._timeline.latest("podgroups", group)["spec"].get("queue", "")}
        versions = self._versions("pods", name_of(pod))
        return {queue_of(each) for each in (*versions, pod) if each}

    def _queue_versions(self, name: str) -> list[Json | None]:
        versions = self._versions("queues", name)
        return [each if each and pool_of(each) == self._pool else None for each in versions]

    def _exists(self, queue: str) -> bool:
        return any(self._queue_versions(queue))

    def _least_quota(self, queue: str) -> float:
        return min(map(quota_of, self._queue_versions(queue)))

    def _may_have_no_queues(self) -> bool:
        names = self._timeline.names("queues")
        return all(None in self._versions("queues", name) for name in names)

    def _versions(self, resource: str, name: str) -> list[Json | None]:
        return [each.item for each in self._timeline.since(resource, name, self._horizon)]

    def _pod(self, key: str) -> Json:
        return self._timeline.latest("pods", _name(key))


def _name(key: str) -> str:
    """Of a pod, the stand-in for one, or a job."""
    return key.removeprefix("default/").removesuffix("/pod").partition("#")[0]


def _minimum(timeline: Timeline, job: str) -> int:
    is_gang = job in timeline.names("podgroups")
    return timeline.latest("podgroups", job)["spec"]["minMember"] if is_gang else 1


def _waits(pod: Json) -> bool:
    return not (node_of(pod) or is_leaving(pod))


def _min_runtime_s(queue: Json | None) -> int:
    return int(queue["spec"].get("preemptMinRuntime", "0s").removesuffix("s")) if queue else 0
