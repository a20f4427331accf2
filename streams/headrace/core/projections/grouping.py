"""Which job a pod belongs to: the PodGroup that it names, its owner's gang, or one of its own."""

from collections.abc import Iterator, Mapping
from itertools import chain

from headrace.core.ledger.ledger import Catalog
from headrace.core.ledger.pods import PodState
from headrace.core.projections.eviction_loops import lineage_of
from headrace.core.projections.jobs import (
    NON_PREEMPTIBLE_PRIORITY,
    Job,
    JobSpec,
)
from headrace.core.projections.layouts import LayoutError, lay_out
from headrace.core.projections.next_jobs import next_job_for
from headrace.core.projections.queue_policies import BARRED, policies_over, refusal
from headrace_schemas.decisions import Reason, Verdict
from headrace_schemas.groups import (
    Collected,
    Gang,
    Owner,
    PodGroup,
    Wishes,
    Workload,
)
from headrace_schemas.queues import PriorityClass

# Stands in for Queue objects in a cluster that has none.
IMPLICIT_QUEUE = "default"
# KAI-Scheduler's, for work that names no queue or no priority class.
DEFAULT_QUEUE = "default-queue"
DEFAULT_PRIORITY = 50
SYSTEM_CLASS_PREFIX = "system-"
PRIORITY_CLASS_LABEL = "priorityClassName"
PREEMPTIBILITY_LABEL = "kai.scheduler/preemptibility"
# Also ends a cycle of owner references.
MAX_OWNER_DEPTH = 8

_NO_WISHES = Wishes()
_ELASTIC = Gang()

Source = tuple[str, str]
"""The collection and key of an object that was looked for, whether or not it was there."""

KAI_GROUPS = "PodGroup.scheduling.run.ai"
# The collection of a source that is one of those, but that no pod has to wait for.
LEFT_BY_KAI = "left by KAI"


class Grouping:
    """Holds until one of `sources`, a class, a topology, a policy or the queues' tree changes."""

    def __init__(
        self, catalog: Catalog, pod: PodState, log_format: int, unavailable: Mapping[str, str]
    ) -> None:
        self._needs_topology = False
        self._catalog, self._pod, self._format = catalog, pod, log_format
        self.sources: list[Source] = []
        self.subgroup = pod.membership.subgroup or ""
        self._owners: list[Workload] = []
        """Topmost first."""
        self._wishes = pod.membership.wishes or _NO_WISHES
        self._decider: Workload | None = None
        self._is_outsider = False
        """It is below an owner that makes gangs, but is in none of them."""
        self._unseen = self._climb(pod.membership.owner) if pod.membership.owner else None
        self._group: PodGroup | None = None
        self._is_by_group = True
        self.spec = self._of_group_or_owner()
        if self._wishes.unsupported:
            detail = f"Its owner or its PodGroup cannot be used: {self._wishes.unsupported}"
            self.spec = _refused(self.spec, "Unsupported", detail)
        if self._wishes.needs_group and not (pod.membership.group or self._group):
            detail = "It has kai.scheduler/skip-podgrouper, so it waits for pod-group-name"
            self.spec = _refused(self.spec, "InvalidGroup", detail)
        if pool := self._wishes.pool:
            detail = f'It is for node pool "{pool}", and only the default pool is served'
            self.spec = _refused(self.spec, "Unsupported", detail)
        if catalog.next_jobs and (first := next_job_for(catalog.next_jobs, self.names())):
            self.spec.next_job, self.spec.next_since_ms = first.name, first.created_ms
        self._has_policies = False
        if catalog.queue_policies:
            self._apply_policies()
        if unavailable and (kind := next(filter(unavailable.get, self._kinds()), None)):
            detail = f"It depends on {kind}, which cannot be read: {unavailable[kind]}"
            self.spec = _refused(self.spec, "NotReady", detail)
            self.spec.unavailable = True

    def names(self) -> dict[str, int]:
        """The job's own and its workloads', each with when the job was made under that name."""
        spec, owners = self.spec, self._owners
        if self._decider and not spec.lone:
            # Those below have only a part of the gang.
            owners = owners[: owners.index(self._decider) + 1]
        # A Job's later pods are the same work, but a CronJob's later Jobs are not.
        made_ms = min(spec.created_ms, owners[-1].created_ms) if owners else spec.created_ms
        workloads = (each.name for each in (*owners, self._unseen) if each)
        return {spec.title: spec.created_ms} | {f"{spec.namespace}/{n}": made_ms for n in workloads}

    def assign_limits(self, overruns: Mapping[str, int]) -> None:
        """They are kept by pod, since those of one gang may have different owners."""
        pod, annotated, enforced = self._pod, self._wishes.time_limit_ms, self._wishes.deadline_ms
        # A limit that has proved wrong would have it evicted again and again.
        if annotated and overruns.get(lineage_of(pod)) == annotated:
            annotated = None
        pod.annotated_limit_ms = annotated
        pod.limit_ms = min(annotated, enforced) if annotated and enforced else annotated or enforced

    def is_preemptible_at(self, priority: int) -> bool:
        """By KAI-Scheduler's rule."""
        said = self._wishes.preemptible
        preemptible = priority < NON_PREEMPTIBLE_PRIORITY if said is None else said
        # What cannot be evicted must not borrow what is guaranteed to others.
        return preemptible and not self._pod.membership.eviction_fails_owner

    def ignored(self) -> str | None:
        """Tell of the fields that have no effect, in the pod, its owners and its group."""
        own, group = self._pod.membership.wishes or _NO_WISHES, self._group
        fields = dict.fromkeys(own.ignored or (), "")
        for each in filter(None, (*self._owners, group)):
            for field in each.wishes.ignored or ():
                fields.setdefault(field, f' of {each.source.partition(".")[0]} "{each.name}"')
        if group and group.priority not in (None, self.spec.priority):
            fields["spec.priority"] = f' of PodGroup "{group.name}"'
        if self._wishes.preemptible is False and self.spec.preemptible:
            fields["its request not to be preempted"] = ", since the cluster has no Queues"
        named = "; ".join(field + where for field, where in fields.items())
        return f"Headrace does not honour {named}" if named else None

    def _apply_policies(self) -> None:
        spec, policies = self.spec, policies_over(self._catalog, self.spec.queue)
        self._has_policies = bool(policies)
        spec.fifo = any(policy.order == "fifo" for policy in policies) or None
        if any(policy.namespace_selector is not None for policy in policies):
            self.sources.append(("Namespace", spec.namespace))
        if (refused := refusal(self._catalog, policies, spec.namespace)) is None:
            return
        if refused.reason == "NamespaceNotAllowed":
            # A pod can get a node without us, or be relabelled once it runs.
            spec.queue += BARRED
        # What the policy guarantees is unknown, so nothing is taken from its queue.
        spec.unavailable = refused.reason == "InvalidQueue"
        if spec.problem is None:
            spec.problem, spec.is_refused = refused, True

    def _kinds(self) -> Iterator[str]:
        """Those whose objects have a say in the job, or would have if they were there."""
        yield from (collection for collection, _ in self.sources)
        if self._needs_topology:
            yield "Topology"
        if self._catalog.queues or self._wishes.queue or self._wishes.project:
            yield "Queue"
        if self._has_policies:
            yield "QueuePolicy"

    def report_successes(self, job: Job, changed: Workload | None = None) -> None:
        """Tell a gang what the pod's Job has completed, and the other Jobs of its JobSet."""
        if not (job.progress and self._owners):
            return
        own, gang = self._owners[-1], self._decider and self._decider.gang
        jobs = [own]
        if own.owner and gang and not self._is_by_group:
            progressed = self._catalog.progressed.get(own.owner.uid, {})
            # A gang hears of all of them with its first pod, and then of each change.
            keys = [changed.key] if changed else sorted(progressed) if len(job.pods) == 1 else []
            others = filter(None, map(progressed.get, keys))
            jobs += (each for each in others if gang.part_of(each.part) == gang.part_of(own.part))
        for each in jobs:
            if each.succeeded:
                by_part = gang and gang.subgroup_label and not self._is_by_group and each.part
                job.note_reported(each.uid, by_part or self.subgroup, each.succeeded)

    def _climb(self, first: Owner) -> Owner | None:
        """Gather the owners and what they say, and return the first that is missing."""
        owner: Owner | None = first
        for _ in range(MAX_OWNER_DEPTH):
            if owner is None:
                break
            found = self._find(owner.collection, owner.name)
            if not isinstance(found, Workload | PodState) or found.uid != owner.uid:
                return owner
            # Spark's executors hang from their driver, and a LeaderWorkerSet's from their leader.
            if isinstance(found, PodState):
                if self._format > 1:
                    self._wishes = _over(_handed_down(found), self._wishes)
                owner = found.membership.owner
                continue
            self._owners.insert(0, found)
            self._wishes, owner = _over(found.wishes, self._wishes), found.owner
            pod_owners = found.gang and found.gang.pod_owners
            if pod_owners and first.collection not in pod_owners:
                self._is_outsider = True
            elif not found.transparent:
                self._decider = found
        return None

    def _of_group_or_owner(self) -> JobSpec:
        reference = self._pod.membership.group
        has_owner = self._format > 1 and (self._owners or self._unseen) and not self._is_outsider
        names = self._names_by_kai() if has_owner else []
        if reference is None:
            # KAI's pod grouper has stopped, but may have made a group for this pod's siblings.
            self.sources += ((LEFT_BY_KAI, f"{self._pod.namespace}/{name}") for name in names)
            left = (self._catalog.find(KAI_GROUPS, f"{self._pod.namespace}/{n}") for n in names)
            group = next(filter(None, left), None)
        else:
            group = self._find(reference.collection, reference.name)
        if isinstance(group, PodGroup):
            self._group, self._wishes = group, _over(group.wishes, self._wishes)
        is_kais = reference is None or (
            reference.collection == KAI_GROUPS and reference.name in names
        )
        # Nothing keeps such a group up with its owner any more, or puts pods in its subgroups.
        follows_owner = self._decider and self._decider.gang and not self._unseen
        if is_kais and follows_owner and not (self._group and self._group.gives_up):
            return self._of_owner(self._group)
        if self._group and (reference or not self._group.subgroups):
            return self._of_group(self._group)
        if reference is None:
            return self._of_owner()
        spec = self._shared(reference.name, self._pod.created_ms)
        kind = reference.collection.partition(".")[0]
        return _refused(spec, "InvalidGroup", f'{kind} "{spec.title}" does not exist')

    def _names_by_kai(self) -> list[str]:
        """Those that KAI-Scheduler's pod grouper may have given the pod's PodGroup."""
        labels, gang = self._pod.labels, self._decider and self._decider.gang
        names = [f"pg-{self._unseen.name}-{self._unseen.uid}"] if self._unseen else []
        for owner in self._owners:
            names.insert(0, f"pg-{owner.name}-{owner.uid}")
            if owner is self._decider:
                break
        if gang and gang.split_by and (part := labels.get(gang.split_by)):
            names[:0] = [f"{name}-{infix}{part}" for name in names for infix in ("group-", "")]
        if spark_application := labels.get("spark-app-selector"):
            names.append(spark_application)
        return names

    def _of_group(self, group: PodGroup) -> JobSpec:
        name, minimum, membership = group.name, group.min_member, self._pod.membership
        if group.parts is not None and not group.problem:
            name = ".".join(filter(None, (name, self.subgroup, membership.replica)))
            if self.subgroup not in group.parts:
                detail = f'Workload "{group.key}" has no pod group "{self.subgroup}"'
                return _refused(self._shared(name, group.created_ms), "InvalidGroup", detail)
            minimum = group.parts[self.subgroup]
        if (group.basic or (group.parts and not minimum)) and not group.problem:
            return self._of_owner()
        spec = self._shared(name, group.created_ms)
        spec.group = group.source
        _take_marks(spec, group)
        if group.gives_up:
            detail = "Its PodGroup has schedulingBackoff 1, and was already found unschedulable"
            spec = _refused(spec, "InvalidGroup", detail)
        return self._laid_out(spec, group, minimum, group)

    def _of_owner(self, left_by_kai: PodGroup | None = None) -> JobSpec:
        pod, owner, self._is_by_group = self._pod, self._decider, False
        # Pods that must share a domain have to be one job, even if they need not start together.
        gang = owner and (owner.gang or (_ELASTIC if self._wishes.topology else None))
        if owner and gang:
            part = gang.part_of(pod.labels.get(gang.split_by or ""))
            name = "-".join(filter(None, ("pg", owner.name, owner.uid, part)))
            # It goes on under the name of a group that was made for just this gang.
            kais = left_by_kai.name if left_by_kai else ""
            kept = kais.replace(f"{owner.uid}-group-", f"{owner.uid}-") == name
            spec = self._shared(kais if kept else name, owner.created_ms)
            spec.leader_first, spec.runs_in_part = gang.leader_first, bool(gang.runs_in_part)
            spec.first_pods = (gang.first_pods_by_part or {}).get(part)
            if gang.subgroup_label:
                self.subgroup = pod.labels.get(gang.subgroup_label, self.subgroup)
            minimum = gang.min_member_by_part.get(part, gang.min_member)
            minimum = pod.membership.gang_size or minimum
            if left_by_kai:
                spec.group = left_by_kai.source if kept else None
                _take_marks(spec, left_by_kai)
                # A gang that KAI has let start with fewer pods must not count as broken.
                if not left_by_kai.subgroups:
                    minimum = min(minimum, left_by_kai.min_member)
            spec = self._laid_out(spec, owner, minimum, gang)
        else:
            spec = self._spec(f"{pod.namespace}/{pod.name}/pod", pod.name, pod.created_ms)
            if self._wishes.topology or (owner and owner.problem):
                spec = self._laid_out(spec, owner, 1, _ELASTIC)
        if self._unseen is None:
            return spec
        if self._unseen.makes_gangs:
            kind = self._unseen.collection.partition(".")[0]
            detail = f'Its owner, {kind} "{self._unseen.name}", has not been seen'
            return _refused(spec, "InvalidGroup", f"{detail}, so its gang's size is unknown")
        spec.unseen_owner = self._unseen.collection
        return spec

    def _laid_out(
        self, spec: JobSpec, source: Collected | None, minimum: int, shape: PodGroup | Gang
    ) -> JobSpec:
        rules = chain([self._wishes.topology], (each.topology for each in shape.subgroups))
        self._needs_topology = any(rule and rule.topology for rule in rules)
        if source and source.problem:
            named = f'{source.source.partition(".")[0]} "{source.key}"'
            return _refused(spec, "InvalidGroup", f"{named} cannot be used: {source.problem}")
        try:
            spec.layout = lay_out(self._catalog, minimum, shape, self._wishes.topology)
        except LayoutError as error:
            return _refused(spec, "InvalidGroup", f"Job {spec.title} cannot be placed: {error}")
        return spec

    def _shared(self, name: str, created_ms: int) -> JobSpec:
        spec = self._spec(f"{self._pod.namespace}/{name}", name, created_ms)
        spec.lone, spec.has_progress = False, self._format > 1
        return spec

    def _spec(self, job_id: str, name: str, created_ms: int) -> JobSpec:
        pod, wishes, has_queues = self._pod, self._wishes, bool(self._catalog.queues)
        preempts = not (pod.membership.never_preempts or wishes.never_preempts)
        if has_queues or self._format == 1:
            priority_class = self._priority_class()
            if priority_class:
                priority, preempts = priority_class.value, preempts and priority_class.preempts
            else:
                priority = pod.priority or (DEFAULT_PRIORITY if has_queues else 0)
            preemptible = self.is_preemptible_at(priority)
        else:
            # Nobody has chosen KAI-Scheduler's rules, so kube-scheduler's hold.
            priority, preemptible = pod.priority, True
        queue = wishes.queue or wishes.project or DEFAULT_QUEUE
        return JobSpec(
            id=job_id,
            namespace=pod.namespace,
            name=name,
            created_ms=created_ms,
            queue=queue if has_queues else IMPLICIT_QUEUE,
            priority=priority,
            preemptible=preemptible,
            preempts=preempts,
            preemption_delay_ms=wishes.preemption_delay_ms or None,
            stale_grace_ms=wishes.stale_grace_ms,
            evicted_whole=wishes.evicted_whole,
        )

    def _priority_class(self) -> PriorityClass | None:
        classes = self._catalog.priority_classes
        if not classes:
            return None
        owner = None if self._is_by_group else self._decider
        named = self._wishes.priority_class or (owner and owner.default_priority_class)
        if named and named in classes and self._may_have(classes[named]):
            return classes[named]
        if self._pod.priority:
            return None
        defaults = [each for each in classes.values() if each.global_default]
        return min(defaults, key=lambda each: (each.value, each.name), default=None)

    def _may_have(self, priority_class: PriorityClass) -> bool:
        """A system class counts only in the pod's spec, where admission and quotas guard it."""
        return (
            self._format == 1
            or not priority_class.name.startswith(SYSTEM_CLASS_PREFIX)
            or priority_class.value == self._pod.priority
        )

    def _find(self, collection: str, name: str) -> object | None:
        self.sources.append((collection, f"{self._pod.namespace}/{name}"))
        return self._catalog.find(*self.sources[-1])


def _take_marks(spec: JobSpec, group: PodGroup) -> None:
    spec.marks_unschedulable, spec.evicted_ms = group.marks_unschedulable, group.evicted_ms
    spec.started_ms, spec.stale_since_ms = group.started_ms, group.stale_since_ms


def _refused(spec: JobSpec, reason: Reason, detail: str) -> JobSpec:
    spec.problem = Verdict(reason=reason, detail=detail)
    return spec


def _over(first: Wishes, second: Wishes) -> Wishes:
    """The first to say a thing wins."""
    said = {name: wish for name, wish in vars(first).items() if wish is not None}
    if first.deadline_ms and second.deadline_ms:
        said["deadline_ms"] = min(first.deadline_ms, second.deadline_ms)
    return second.model_copy(update=said) if said else second


def _handed_down(pod: PodState) -> Wishes:
    """To the pods that it owns. The class in its spec is for itself alone."""
    said = pod.membership.wishes or _NO_WISHES
    return Wishes(
        queue=said.queue,
        project=said.project,
        priority_class=said.priority_class if PRIORITY_CLASS_LABEL in pod.labels else None,
        preemptible=said.preemptible,
    )
