"""Putting questions to a list of records."""

from contextlib import nullcontext

from headrace.history.what_if.rerun import what_if
from headrace.history.what_if.scenario import Scenario
from headrace.log.opening import open_log
from tests.history.stored import no_progress, store


async def ask(path, messages, since=None, until=None, **changes):
    if not path.exists():
        await store(path, messages)
    async with open_log(path) as log:
        scenario = Scenario(**changes)
        return await what_if(log, scenario, since, until, lambda label: nullcontext(no_progress))
