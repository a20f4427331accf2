"""Where a remade decision differs from the recorded one, pod by pod and node by node."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from headrace_schemas.decisions import Partition
from headrace_schemas.records import Decision

Part = dict[str, Any]
"""A step with its group's action and job, a verdict, or one plain field."""


@dataclass(frozen=True, slots=True)
class Difference:
    kind: str
    """`pod`, `node` or `field`."""
    name: str
    recorded: list[Part]
    remade: list[Part]


def differences(recorded: Decision, remade: Decision | None) -> list[Difference]:
    """Steps that differ only in their order or their grouping make none."""
    before, after = _parts(recorded), _parts(remade) if remade else {}
    subjects = [each for each in before | after if remade or each[0] != "field"]
    return [
        Difference(*subject, before.get(subject, []), after.get(subject, []))
        for subject in subjects
        if before.get(subject) != after.get(subject)
    ]


def _parts(decision: Decision) -> dict[tuple[str, str], list[Part]]:
    parts: defaultdict[tuple[str, str], list[Part]] = defaultdict(list)
    for group in decision.groups:
        for step in group.steps:
            subject = ("node", step.node) if isinstance(step, Partition) else ("pod", step.pod)
            details = step.model_dump(mode="json", exclude={"pod"}, exclude_none=True)
            parts[subject].append({"action": group.action, "job": group.job} | details)
    for deferral in decision.deferrals:
        verdict = deferral.verdict.model_dump(mode="json", exclude_none=True)
        for pod in deferral.pods:
            parts["pod", pod].append({"verdict": verdict})
    for name, value in decision.model_dump(exclude={"groups", "deferrals"}).items():
        parts["field", name].append({"value": value})
    return dict(parts)
