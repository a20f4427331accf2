"""`headrace explain`"""

from typing import Annotated

import typer

from headrace.cli.options import AtOption, ConfigOption, JsonOption, LogOption, PoolOption, option
from headrace.cli.terminal import print_json, progress


def explain(
    name: Annotated[str, typer.Argument(metavar="NAMESPACE/NAME", help="A pod, or a job.")],
    log: LogOption,
    at: AtOption = None,
    job: Annotated[bool, option("job", "Take the job, where a pod has the same name.")] = False,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    import asyncio

    from headrace.cli import logs
    from headrace.cli.history import parse_moment
    from headrace.cli.views.explain import print_explanation
    from headrace.history.explain.explanation import explain as explain_history
    from headrace.history.explain.model import Explanation

    moment = parse_moment(at, "--at")

    async def run() -> Explanation:
        async with logs.reading_from_origin(log, pool) as opened:
            with progress("Explaining") as on_progress:
                return await explain_history(opened, name.strip(), moment, on_progress, as_job=job)

    found = asyncio.run(run())
    if json:
        print_json(found.model_dump(mode="json", exclude_none=True))
    else:
        print_explanation(found)
