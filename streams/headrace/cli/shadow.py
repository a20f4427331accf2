"""`headrace shadow`"""

import asyncio
from dataclasses import asdict
from typing import Annotated

from headrace.cli import logs
from headrace.cli.options import ConfigOption, JsonOption, LogOption, PoolOption, option
from headrace.cli.policy import duration_ms
from headrace.cli.terminal import print_json, print_table, progress, say
from headrace.clock import timestamp
from headrace.errors import HeadraceError
from headrace.history.shadow.findings import Difference
from headrace.history.shadow.judge import DEFAULT_PATIENCE_MS
from headrace.history.shadow.report import ShadowReport, report

DEFAULT_LIMIT = 50
MAX_LIMIT = 1_000_000

_MEANINGS = {
    "placed": "Pods that it placed",
    "agreed": "  Headrace agrees",
    "other_node": "  Headrace would have chosen another node",
    "left_pending": "  Headrace would have left pending",
    "would_place": "Pending pods that Headrace would have placed",
    "would_evict": "Pods that Headrace would have evicted",
    "would_partition": "Nodes that Headrace would have partitioned",
    "unjudged": "Pods placed while the watch was down",
}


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
    patience_ms = duration_ms(pending_for, "--pending-for")
    if not patience_ms:
        raise HeadraceError("--pending-for must be a time above zero", "Write it as 15s or 2m.")

    async def read(patience_ms: int) -> ShadowReport:
        async with logs.reading_from_origin(log, pool) as opened:
            with progress("Judging") as on_progress:
                return await report(opened, patience_ms, latest, on_progress)

    found = asyncio.run(read(patience_ms))
    if json:
        print_json(asdict(found))
    else:
        _show(found)


def _show(found: ShadowReport) -> None:
    headings = ("Time", "Difference", "Subject", "Their node", "Our node", "Why")
    print_table("Differences", headings, map(_cells, found.differences))
    if found.left_out:
        say(f"{found.left_out} earlier differences are left out; --latest shows more.")
        say()
    reasons = ((reason, str(pods)) for reason, pods in found.pending_reasons.items())
    print_table("Why Headrace would have left pods pending", ("Reason", "Pods"), reasons)
    counts = ((_MEANINGS[name], str(count)) for name, count in found.counts.items())
    print_table(f"Beside {', '.join(found.schedulers)}", ("What", "Count"), counts)


def _cells(each: Difference) -> tuple[str, ...]:
    kind, nodes = each.kind.replace("_", " "), (each.their_node or "", each.our_node or "")
    return timestamp(each.time_ms), kind, each.subject, *nodes, each.message
