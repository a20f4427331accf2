"""`headrace shadow`"""

from dataclasses import asdict
from typing import Annotated

from headrace.cli.options import ConfigOption, JsonOption, LogOption, PoolOption, option
from headrace.cli.quantities import duration_ms
from headrace.cli.terminal import print_json, progress
from headrace.errors import HeadraceError
from headrace.history.shadow_policy import DEFAULT_PATIENCE_MS

DEFAULT_LIMIT = 50
MAX_LIMIT = 1_000_000


def shadow(
    log: LogOption,
    pending_for: Annotated[
        str,
        option(
            "pending-for",
            "How long the other scheduler has to place a pod that we would place.",
            metavar="DURATION",
        ),
    ] = f"{DEFAULT_PATIENCE_MS // 1000}s",
    latest: Annotated[
        int, option("latest", "How many differences to list.", min=0, max=MAX_LIMIT, metavar="N")
    ] = DEFAULT_LIMIT,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    import asyncio

    from headrace.cli import logs
    from headrace.cli.views.shadow import print_shadow
    from headrace.history.shadow import ShadowReport, report

    patience_ms = duration_ms(pending_for, "--pending-for")
    if not patience_ms:
        raise HeadraceError("--pending-for must be a time above zero", "Write it as 15s or 2m.")

    async def read(patience_ms: int) -> ShadowReport:
        async with logs.reading(log, pool) as opened:
            with progress("Judging") as on_progress:
                return await report(opened, patience_ms, latest, on_progress)

    found = asyncio.run(read(patience_ms))
    logs.say_origin(found.first_offset)
    if json:
        print_json(asdict(found))
    else:
        print_shadow(found)
