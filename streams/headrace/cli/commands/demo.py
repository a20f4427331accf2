"""`demo`: a simulated day, whose log is left to explore."""

import asyncio
import os
from itertools import count
from typing import Annotated

from headrace.cli import logs, options
from headrace.cli.options import option
from headrace.clock import now_ms
from headrace.errors import HeadraceError
from headrace_schemas.events import Policy

_ROUND_TIME_MS = 10 * 60_000


def demo(
    log: options.NewLog = None,
    policy: options.PlacementPolicy = "binpack",
    ui: Annotated[bool, option("ui", "Then open the dashboard on it, until Ctrl-C.")] = False,
) -> None:
    from headrace.cli.views.simulation import print_demo
    from headrace.simulation.cluster import Simulation
    from headrace.simulation.demo import DAY_MINUTES, MINUTE_MS, play_demo

    log = _unused_path() if log is None else log
    start_ms = now_ms() // _ROUND_TIME_MS * _ROUND_TIME_MS - DAY_MINUTES * MINUTE_MS
    simulation = Simulation(Policy(placement=policy), start_ms, keep_log=True)
    scenes = play_demo(simulation)
    asyncio.run(logs.record(log, simulation.log))
    print_demo(scenes, simulation.state, log)
    if ui:
        from headrace.cli.commands.ui import serve_dashboard

        serve_dashboard(log, open_browser=True)


def _unused_path() -> str:
    if not os.access(os.curdir, os.W_OK):
        raise HeadraceError(
            "this folder is read-only, so the demo cannot leave its log here",
            "Run it in another, or give --log a file elsewhere.",
        )
    names = (f"headrace-demo{f'-{n}' if n > 1 else ''}.db" for n in count(1))
    return next(name for name in names if not os.path.lexists(name))
