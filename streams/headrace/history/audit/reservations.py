"""The audit's own account of Reservations and NextJobs, and the steps that they forbid."""

from collections.abc import Iterable, Iterator

from headrace.history.audit.findings import Finding
from headrace.history.audit.fold_view import Spec
from headrace_schemas.decisions import Bind, Evict, Group
from headrace_schemas.objects import Node
from headrace_schemas.records import Decision
from headrace_schemas.reservations import NextJob, Reservation
from headrace_schemas.rules import Requirement


class ReservationAccounts:
    def __init__(self) -> None:
        self.declared: dict[str, Reservation] = {}
        self.next_jobs: dict[str, NextJob] = {}
        self.chosen: dict[str, tuple[str, ...]] = {}
        """By UID."""

    def see_next_job(self, offset: int, seen: NextJob) -> Iterator[Finding]:
        """It is no fault, but whoever audits should know who was favoured."""
        if seen != self.next_jobs.get(seen.name) and not seen.problem:
            message = f"NextJob {seen.name} asks that any job of this name be next in line"
            yield Finding(offset, "PutNext", seen.job, message, {"next_job": seen.name})
        self.next_jobs[seen.name] = seen

    def bind_faults(
        self,
        offset: int,
        decision: Decision,
        step: Bind,
        node: Node,
        spec: Spec,
        queues: list[str],
        limit_ms: int | None,
        gang_nodes: Iterable[tuple[Node, tuple[str, ...]]],
    ) -> Iterator[Finding]:
        """`queues` are the pod's own and those above it.

        `gang_nodes` has the node and the `yields_to` of each of its gang's earlier pods.
        """
        now_ms = decision.time_ms
        if step.yields_to and not spec.preemptible:
            message = f"It is not preemptible, and is to be evicted for {step.yields_to[0]}"
            yield _finding(offset, step, step.yields_to[0], message)
        met = [
            each
            for each in self.declared.values()
            if now_ms < each.end_ms
            and (not limit_ms or each.start_ms < now_ms + limit_ms)
            and set(queues).isdisjoint(each.queues)
            and self._has(each, node)
        ]
        if met and (earlier := list(gang_nodes)):
            # A gang that is in the way already may replace the pods that it loses.
            met = [
                each
                for each in met
                if each.start_ms <= now_ms
                or not any(self._has(each, n) and each.name not in told for n, told in earlier)
            ]
        if first := min(met, key=lambda each: (each.start_ms, each.name), default=None):
            where = f"It was bound to {node.name}, which Reservation {first.name}"
            if first.start_ms <= now_ms:
                yield _finding(offset, step, first.name, f"{where} had closed to its queue")
            elif first.name not in (step.yields_to or ()):
                yield _finding(offset, step, first.name, f"{where} needs before it has to end")

    def eviction_faults(
        self, offset: int, now_ms: int, step: Evict, yields_to: tuple[str, ...] | None
    ) -> Iterator[Finding]:
        found, why = self.declared.get(step.reservation or ""), None
        if step.reservation not in (yields_to or ()):
            why = "its bind did not say that it would be"
        elif not (found and found.start_ms <= now_ms < found.end_ms):
            why = "that was not in force"
        if why:
            message = f"It was evicted for Reservation {step.reservation}, but {why}"
            figures = {"reservation": step.reservation}
            yield Finding(offset, "ForbiddenEviction", step.pod, message, figures)

    def next_job_faults(self, offset: int, group: Group, names: Iterable[str]) -> Iterator[Finding]:
        name, job = group.next_job, group.job
        found = self.next_jobs.get(name or "")
        if name and not (found and (f"{job}/".startswith(f"{found.job}/") or found.job in names)):
            message = f"It was served first for NextJob {name}, which does not name it"
            yield Finding(offset, "NotNext", job, message, {"next_job": name})

    def _has(self, reservation: Reservation, node: Node) -> bool:
        if reservation.count:
            chosen = self.chosen.get(reservation.uid, reservation.last_chosen or ())
            return not reservation.pool and node.name in chosen
        if reservation.selector is None:
            return node.name in reservation.nodes
        return all(holds(each, node.labels) for each in reservation.selector)


def holds(requirement: Requirement, labels: dict[str, str]) -> bool:
    if requirement.operator in ("In", "NotIn"):
        return (labels.get(requirement.key) in requirement.values) == (requirement.operator == "In")
    return (requirement.key in labels) == (requirement.operator == "Exists")


def _finding(offset: int, step: Bind, reservation: str, message: str) -> Finding:
    figures = {"node": step.node, "reservation": reservation}
    return Finding(offset, "ReservedNode", step.pod, message, figures)
