"""`headrace run`"""

import re
from typing import Annotated

from headrace.cli.agent_options import (
    MigProfilesOption,
    MpsConfigMapOption,
    ReservationImageOption,
    ReservationNamespaceOption,
    ReservationRuntimeOption,
)
from headrace.cli.collector import collect_seldom
from headrace.cli.options import ConfigOption, LogOption, option, words
from headrace.cli.policy import with_policy_options
from headrace.cli.role_options import (
    ContextOption,
    KubeconfigOption,
    LeaseNamespaceOption,
    RoleOption,
    roles_named,
)
from headrace.cli.service_logs import LogFormat, LogFormatOption, log_to_stderr
from headrace.errors import HeadraceError
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace_schemas.events import Policy

_ADDRESS = re.compile(r"(?:(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):)?(?P<port>[0-9]{1,5})", re.ASCII)


@with_policy_options
def run(
    *,
    log: LogOption,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    role: RoleOption = None,
    shadow: Annotated[
        bool, option("shadow", "Only watch another scheduler, and tell where we would differ.")
    ] = False,
    pools: Annotated[
        list[str] | None,
        option("pools", "Node pools, in a fixed order. Default: the log's.", metavar="A,B"),
    ] = None,
    lease_namespace: LeaseNamespaceOption = None,
    policy: Policy,
    mig_profiles: MigProfilesOption = None,
    mps_config_map: MpsConfigMapOption = DEFAULT_AGENTS.mps_config_map,
    reservation_namespace: ReservationNamespaceOption = DEFAULT_AGENTS.reservation_namespace,
    reservation_image: ReservationImageOption = DEFAULT_AGENTS.reservation_image,
    reservation_runtime_class: ReservationRuntimeOption = None,
    metrics_address: Annotated[
        str | None,
        option("metrics-address", "Serve /metrics, /healthz and /readyz.", metavar="[HOST:]PORT"),
    ] = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    verbose: Annotated[bool, option("verbose", "Show Faust's and Kafka's own logs too.")] = False,
    config: ConfigOption = None,
) -> None:
    from headrace.kube.objects.pods import DEFAULT_SCHEDULER
    from headrace.log.address import parse_address
    from headrace.pipeline.runner import run_process
    from headrace.pipeline.settings import RunSettings

    if shadow and words(role):
        raise HeadraceError("--shadow runs as one process, with no binder", "Leave out --role.")
    if shadow and words(pools):
        raise HeadraceError("--shadow judges the default pool alone", "Leave out --pools.")
    if shadow and "scheduler_names" not in policy.model_fields_set:
        policy = policy.model_copy(update={"scheduler_names": (DEFAULT_SCHEDULER,)})
    settings = RunSettings(
        log=parse_address(log),
        roles=roles_named(role),
        shadow=shadow,
        pools=words(pools),
        lease_namespace=lease_namespace,
        metrics_address=_host_and_port(metrics_address) if metrics_address else None,
        policy=policy,
        kubeconfig=kubeconfig,
        context=context,
        agents=AgentSettings(
            mig_profiles=mig_profiles,
            mps_config_map=mps_config_map,
            reservation_namespace=reservation_namespace,
            reservation_image=reservation_image,
            reservation_runtime_class=reservation_runtime_class,
        ),
    )
    log_to_stderr(log_format, verbose=verbose)
    collect_seldom()
    run_process(settings)


def _host_and_port(text: str) -> tuple[str, int]:
    from headrace.log.address import MAX_PORT

    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"]) > MAX_PORT:
        raise HeadraceError(
            f"--metrics-address {text!r} is not [HOST:]PORT",
            "Give 9090 for loopback, or 0.0.0.0:9090 for every interface.",
        )
    return (match["host"] or "127.0.0.1").strip("[]"), int(match["port"])
