from itertools import count

import pytest

from headrace.history.explain.explanation import explain
from headrace.log.opening import open_log
from tests.history.stored import store


@pytest.fixture
def ask(tmp_path):
    """Explains a name in a simulation's log, as that stands."""
    serial = count()

    async def run(sim, name, moment=None, **options):
        await store(path := tmp_path / f"{next(serial)}.db", sim.log)
        async with open_log(path) as log:
            return await explain(log, name, moment, lambda done, total: None, **options)

    return run
