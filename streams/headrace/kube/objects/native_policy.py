"""Kubernetes' own gang settings, as its Workloads, PodGroups and Jobs have them."""

from pydantic import Field

from headrace.kube.objects.metadata import MAX_LEVEL_CHARS, Count, overruled
from headrace.kube.objects.validation import Findings, Raw, Shape, validate
from headrace_schemas.groups import Gang, TopologyRule, Wishes


class GangPolicy(Shape):
    min_count: Count | None = Field(None, ge=1)


class GroupPolicy(Shape):
    basic: Shape | None = None
    gang: GangPolicy | None = None

    def minimum(self, path: str, findings: Findings, default: int | None = None) -> int:
        """0 if its pods are no gang."""
        if (self.basic is None) == (self.gang is None):
            findings.note_malformed(f"{path} should have either basic or gang")
        if self.gang and self.gang.min_count is None and default is None:
            findings.note_malformed(f"{path}.gang.minCount is missing")
        return (self.gang.min_count or default or 1) if self.gang else 0


class TopologyKey(Shape):
    key: str = Field(min_length=1, max_length=MAX_LEVEL_CHARS)


class Constraints(Shape):
    topology: tuple[TopologyKey, ...] = ()


class DisruptionMode(Shape):
    single: Shape | None = None
    all: Shape | None = None


class Scheduling(Shape):
    """What a PodGroup's spec and a Job's `spec.scheduling` have in common."""

    scheduling_policy: GroupPolicy | None = None
    scheduling_constraints: Constraints = Constraints()
    disruption_mode: DisruptionMode = DisruptionMode()
    resource_claims: tuple[Shape, ...] = ()

    def over(self, settings: Wishes, path: str, findings: Findings) -> Wishes:
        keys = [each.key for each in self.scheduling_constraints.topology]
        if len(keys) > 1:
            findings.note_unsupported(
                f"{path}.schedulingConstraints.topology has several keys, and only one is supported"
            )
        if self.resource_claims:
            findings.note_unsupported(
                f"{path}.resourceClaims is set, and claims of a whole group are not supported"
            )
        return overruled(
            settings,
            topology=TopologyRule(topology="", required=keys[0]) if keys else None,
            evicted_whole=self.disruption_mode.all is not None or None,
        )


class ScheduledJobSpec(Shape):
    parallelism: Count = 1
    scheduling: Scheduling = Scheduling()


def job_scheduling(raw: Raw, settings: Wishes, findings: Findings) -> tuple[Gang | None, Wishes]:
    """What the PodGroup would say that the Job controller makes from `spec.scheduling`."""
    spec = validate(ScheduledJobSpec, raw, findings, "spec")
    policy, path = spec.scheduling.scheduling_policy, "spec.scheduling"
    minimum = policy and policy.minimum(f"{path}.schedulingPolicy", findings, spec.parallelism)
    settings = spec.scheduling.over(settings, path, findings)
    return Gang(min_member=minimum or 1) if minimum or settings.evicted_whole else None, settings
