"""What must hold of a log after any fault."""

import json

from headrace.core.table_rows import job_key, job_row, node_rows, queue_rows
from headrace.history.audit.auditor import audit
from headrace.history.replay import replay
from headrace.log.interface import TABLES, Log
from headrace.pipeline.follower import Follower
from testbed.manifests import Json
from testbed.waiting import soon


async def check_history(log: Log) -> None:
    replayed = await replay(log, lambda *_: None)
    assert replayed.decisions, replayed
    assert not replayed.found_a_fault, replayed
    # Both begin at the latest fresh start.
    assert replayed.first_offset == 0, "the log was taken for lost"
    violations = (await audit(log, None, lambda *_: None)).report.violations.in_order()
    assert not violations, violations


async def check_tables(log: Log, patience_s: float) -> None:
    follower, wrong = Follower(log), []

    async def equal_the_fold() -> bool:
        await follower.catch_up()
        state = follower.state
        folded = {
            "nodes": node_rows(state),
            "jobs": {job_key(state, job): job_row(job) for job in state.job_index.jobs.values()},
            "queues": {
                name: row
                for name, row in queue_rows(state).items()
                if getattr(state.catalog.queues.get(name), "pool", None) not in log.pools
            },
        }
        wrong.clear()
        for table in TABLES:
            stored = {key: _content(value) for key, value in (await log.rows(table)).items()}
            rows = {key: _content(row.encode()) for key, row in folded[table].items()}
            keys = sorted(stored.keys() | rows.keys())
            wrong.extend(f"{table}/{key}" for key in keys if stored.get(key) != rows.get(key))
        return not wrong

    try:
        await soon(equal_the_fold, patience_s)
    except AssertionError as failure:
        failure.add_note(f"rows of {log.name} that differ from the fold: {wrong}")
        raise


def _content(row: bytes) -> Json:
    # A queue's row is not written again for a new offset alone.
    return json.loads(row) | {"offset": None}
