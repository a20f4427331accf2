"""Gangs that take up room without their minimum."""

from headrace.history.audit.accounts import JobAccount, Shortfall
from headrace.history.audit.findings import Finding


def partial_gang(offset: int, job: JobAccount, starts: bool) -> Finding | None:
    """After a decision that has bound some of its pods, or else evicted some."""
    if starts:
        short = job.shortfall("running", "succeeded")
        return short and gang_finding(offset, job, short, "It was started")
    # Room that is held for a moved pod's replacement counts, since the gang will be whole again.
    short = job.shortfall("running", "held", "succeeded") if runs(job) else None
    return short and gang_finding(offset, job, short, "Evictions left it running")


def runs(job: JobAccount) -> bool:
    return any(job.counts[subgroup, "running"] for subgroup, _ in job.terms.minimums)


def gang_finding(offset: int, job: JobAccount, short: Shortfall, what: str) -> Finding:
    of = "" if short.subgroup is None else f" of subgroup {short.subgroup}"
    message = f"{what} with {short.present} of the {short.minimum} pods{of} that it needs"
    return Finding(offset, "PartialGang", job.terms.job, message, short._asdict())
