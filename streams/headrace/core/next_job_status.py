"""How each NextJob stands."""

from typing import Literal

from headrace.core.ledger.pods import pod_order
from headrace.core.projections.jobs import BELOW_MINIMUM, Job
from headrace.core.projections.next_jobs import next_job_for
from headrace.core.state import ClusterState
from headrace_schemas.base import Model
from headrace_schemas.reservations import NextJob


class NextJobStatus(Model):
    job: str
    phase: Literal["Waiting", "Started", "NotFound", "Invalid"]
    message: str


def next_job_statuses(*pools: ClusterState) -> dict[str, NextJobStatus]:
    """By name, from the states of one or more pools."""
    return {name: _status(pools, each) for name, each in sorted(pools[0].catalog.next_jobs.items())}


def _status(pools: tuple[ClusterState, ...], wanted: NextJob) -> NextJobStatus:
    name = wanted.job
    if wanted.problem:
        return NextJobStatus(job=name, phase="Invalid", message=wanted.problem)
    message, started = "There is no such job. It may have ended", False
    for state in pools:
        jobs = state.job_index.jobs
        found = [job for job in jobs.values() if job.spec.next_job == wanted.name]
        if job := jobs.get(name) or jobs.get(f"{name}/pod"):
            # An older NextJob may name it too.
            if next_job_for({wanted.name: wanted}, {job.spec.title: job.spec.created_ms}):
                found.append(job)
            message = "The job of this name was made later, so it is not put first"
        elif (pod := state.pods.get(name)) and pod.job:
            message = f"That is a pod of the job {pod.job.spec.title}, which is the name to give"
        if waiting := list(filter(_waits, found)):
            pods = sorted(min(waiting, key=Job.order).pods.values(), key=pod_order)
            said = next((f". {pod.report.command.message}" for pod in pods if pod.report), "")
            return NextJobStatus(job=name, phase="Waiting", message=f"It is next{said}")
        started |= bool(found)
    if started:
        return NextJobStatus(job=name, phase="Started", message="It has started")
    return NextJobStatus(job=name, phase="NotFound", message=message)


def _waits(job: Job) -> bool:
    return bool((job.fill is BELOW_MINIMUM and job.unplaced_count) or job.nominated_count)
