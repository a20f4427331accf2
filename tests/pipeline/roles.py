"""Roles of one pool, for a test that runs them apart."""

from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.role import BinderContext, run_binders
from headrace.pipeline.concurrency import BindLimiter, until_first_ends
from headrace_schemas.events import Policy


async def run_binder(api, log, **policy):
    view = LogView(log)
    context = BinderContext(api, Policy(**policy), DEFAULT_AGENTS, BindLimiter(), {log.name: view})
    await until_first_ends(view.run(), run_binders(context, [log]))
