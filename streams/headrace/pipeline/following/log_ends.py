"""Asking whether the log answers, since its own calls wait out an outage."""

import asyncio

from headrace.errors import HeadraceError
from headrace.log.interface import Log

LOG_PATIENCE_S = 2


async def log_ends(log: Log) -> dict[str, int]:
    """By pool. Empty if any of them does not answer."""
    try:
        async with asyncio.timeout(LOG_PATIENCE_S):
            return {pool: await log.pool(pool).history.end() for pool in log.pools}
    except (TimeoutError, HeadraceError):
        return {}
