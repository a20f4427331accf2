"""What a release says of a log. A recording keeps it, and every later release must agree."""

import asyncio
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from headrace.cli.main import main
from headrace.core.ledger.fold import fold
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.opening import open_log
from headrace.log.snapshots import afresh, earliest, labels_on

# Reasons and shares are left out: they are the engine's, which may change.
_KEPT_OF_ROWS = {
    "pods": ("uid", "stage", "node", "cards", "portions", "gpu_milli"),
    "nodes": ("used", "cards", "pods", "held_for"),
    "queues": ("allocated", "non_preemptible"),
}
_KEPT_OF_FINDINGS = ("offset", "kind", "subject", "figures")


def ask(*arguments):
    """The exit status of a command, and its JSON."""
    out = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with patch.object(sys, "argv", ["headrace", *map(str, arguments), "--json"]):
        try:
            with redirect_stdout(out):
                main()
        except SystemExit as stop:
            status = stop.code
    return status, json.loads(out.buffer.getvalue())


def placements(log, offset):
    _, state = ask("state", "--log", log, "--at", offset)
    invalid = [name for name, row in state["queues"].items() if "problem" in row]
    return {"time_ms": state["time_ms"], "current": state["current"], "invalid_queues": invalid} | {
        table: {key: _only(fields, row) for key, row in state[table].items()}
        for table, fields in _KEPT_OF_ROWS.items()
    }


def listing(log, name, *options):
    return ask("audit", "--log", log, "--list", name, *options)[1]


def audit(log):
    status, found = ask("audit", "--log", log)
    for name in ("violations", "notices"):
        found[name] = [_only(_KEPT_OF_FINDINGS, each) for each in found[name]]
    return found | {"status": status}


def snapshot_offsets(log):
    async def read():
        async with open_log(Path(log)) as opened:
            return [label.offset for label in await labels_on(opened.snapshots)]

    return asyncio.run(read())


def effects(log, start_from=earliest):
    """By offset, what the fold makes of each record that follows a starting point."""

    async def read():
        async with open_log(Path(log)) as opened:
            start = await start_from(opened)
            state, found = start.state, {}
            async for entry in opened.history.read(start.first_offset, await opened.history.end()):
                if is_fresh_start(entry):
                    state = afresh(opened, entry).state
                folded = fold(state, entry.offset, entry.value)
                found[str(entry.offset)] = {
                    "digest": state.digest.hex(),
                    "rejection": folded.rejection,
                    "refused_groups": list(folded.refused_groups),
                    "commands": [_without_wording(each) for each in folded.commands],
                }
            return found

    return asyncio.run(read())


def _without_wording(command):
    return command.model_dump(mode="json", exclude={"message"}, exclude_none=True)


def _only(fields, row):
    return {name: row[name] for name in fields if name in row}
