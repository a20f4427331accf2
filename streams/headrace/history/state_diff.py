"""A state as tables of rows, and the rows in which two states differ."""

from collections.abc import Mapping
from typing import Any

from headrace.core.next_job_status import next_job_statuses
from headrace.core.reservation_status import reservation_statuses
from headrace.core.state import ClusterState
from headrace.core.table_rows import job_key, job_row, node_rows, pod_row, queue_rows
from headrace_schemas.base import Model

Row = dict[str, Any]
Tables = dict[str, dict[str, Row | None]]


def heading_of(state: ClusterState) -> Row:
    return {
        "pool": state.pool,
        "offset": state.chain.offset,
        "time_ms": state.now_ms,
        "current": state.current,
    }


def state_document(state: ClusterState) -> Row:
    return heading_of(state) | tables_of(state)


def tables_of(state: ClusterState) -> Tables:
    jobs = {job_key(state, job): job_row(job) for job in state.job_index.jobs.values()}
    tables: dict[str, Mapping[str, Model]] = {
        "nodes": node_rows(state),
        "pods": {key: pod_row(pod) for key, pod in sorted(state.pods.items())},
        "jobs": dict(sorted(jobs.items())),
        "queues": queue_rows(state),
        "reservations": reservation_statuses(state),
        "next_jobs": next_job_statuses(state),
    }
    return {
        name: {key: row.model_dump(exclude_none=True) for key, row in rows.items()}
        for name, rows in tables.items()
    }


def changed_rows(tables: Tables, other: Tables) -> Tables:
    """The rows that are not the same in the other tables. None for those that only it has."""
    return {
        name: {
            key: rows.get(key)
            for key in sorted(rows.keys() | other[name].keys())
            if changed_fields(rows.get(key), other[name].get(key))
        }
        for name, rows in tables.items()
    }


def changed_fields(row: Row | None, other: Row | None) -> list[str]:
    row, other = row or {}, other or {}
    # A row's offset moves even when a change is undone again.
    return [name for name in row | other if name != "offset" and row.get(name) != other.get(name)]
