"""`plan`: what one cycle would do with manifests."""

from typing import Annotated

import typer

from headrace.cli import options
from headrace.cli.options import option
from headrace.cli.scheduler_options import with_agent_options, with_policy_options
from headrace.cli.terminal import complain, print_json, progress
from headrace.clock import now_ms, to_ms
from headrace.errors import BAD_INPUT
from headrace.history.moments import parse_time
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace_schemas.events import Policy


@with_policy_options
@with_agent_options("mig_profiles", "reservation_namespace")
def plan(
    *,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="YAML or JSON files, folders, or - for stdin."),
    ],
    now: Annotated[str | None, option("now", "Plan as of this time.", "TIME")] = None,
    policy: Policy,
    agents: AgentSettings,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.simulation import print_plan
    from headrace.doctor.queue_checks import idle_rules
    from headrace.manifests.cluster import read_cluster
    from headrace.simulation.plan import make_plan

    time_ms = now_ms() if now is None else to_ms(parse_time(now, "--now"))
    with progress("Reading"):
        manifests = read_cluster(files, time_ms, agents)
    with progress("Planning"):
        made = make_plan(manifests.objects, policy, time_ms)
    if json:
        pods = {key: pod.document() for key, pod in made.pods.items()}
        print_json(made.model_dump(exclude={"pods"}) | {"pods": pods})
    else:
        print_plan(made, manifests.objects)
    for line in (*manifests.notes, *idle_rules(manifests.objects), *manifests.problems):
        complain(line)
    if manifests.problems:
        raise typer.Exit(BAD_INPUT)
