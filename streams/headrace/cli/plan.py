"""`headrace plan`"""

from typing import Annotated

import typer

from headrace.cli.agent_options import MigProfilesOption, ReservationNamespaceOption
from headrace.cli.options import ConfigOption, JsonOption, option, parse_time
from headrace.cli.policy import with_policy_options
from headrace.cli.terminal import complain, print_json, progress
from headrace.clock import now_ms, to_ms
from headrace.errors import BAD_INPUT
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace_schemas.events import Policy


@with_policy_options
def plan(
    *,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="YAML or JSON files, folders, or - for stdin."),
    ],
    now: Annotated[str | None, option("now", "Plan as of this time.", metavar="TIME")] = None,
    policy: Policy,
    mig_profiles: MigProfilesOption = None,
    reservation_namespace: ReservationNamespaceOption = DEFAULT_AGENTS.reservation_namespace,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    from headrace.cli.views.plan import print_plan
    from headrace.manifests.cluster import read_cluster
    from headrace.simulation.plan import make_plan

    time_ms = now_ms() if now is None else to_ms(parse_time(now, "--now"))
    agents = AgentSettings(mig_profiles=mig_profiles, reservation_namespace=reservation_namespace)
    with progress("Reading"):
        manifests = read_cluster(files, time_ms, agents)
    with progress("Planning"):
        made = make_plan(manifests.objects, policy, time_ms)
    if json:
        pods = {
            key: {name: value for name, value in pod.model_dump().items() if value is not None}
            for key, pod in made.pods.items()
        }
        print_json(made.model_dump(exclude={"pods"}) | {"pods": pods})
    else:
        print_plan(made, manifests.objects)
    for line in (*manifests.notes, *manifests.problems):
        complain(line)
    if manifests.problems:
        raise typer.Exit(BAD_INPUT)
