"""The commands for a live cluster: `run`, `doctor` and `webhook`."""

import asyncio
import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from headrace.cli import options
from headrace.cli.options import option, words
from headrace.cli.scheduler_options import with_agent_options, with_policy_options
from headrace.cli.terminal import log_to_stderr, print_json, say
from headrace.doctor.findings import Finding
from headrace.errors import FOUND_A_FAULT, HeadraceError
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.log.address import MAX_PORT, parse_address
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.events import Policy

_ROLES = "|".join(Role)
_ADDRESS = re.compile(r"(?:(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):)?(?P<port>[0-9]{1,5})", re.ASCII)
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "bold red", "skipped": "dim"}

KubeconfigOption = Annotated[
    str | None, option("kubeconfig", "Default: where kubectl looks.", "FILE")
]
ContextOption = Annotated[str | None, option("context", "The kubeconfig context to use.", "NAME")]
RoleOption = Annotated[
    list[str] | None, option("role", f"{_ROLES}. Repeatable. Default: all.", "ROLE")
]
LeaseNamespaceOption = Annotated[
    str | None, option("lease-namespace", "Where the Leases go. Default: our own.", "NAME")
]
TlsCertOption = Annotated[Path, option("tls-cert", "The PEM certificate.", "FILE")]
TlsKeyOption = Annotated[Path, option("tls-key", "Its PEM key. Both may rotate.", "FILE")]
HostOption = Annotated[str, option("host", "The address to listen on.")]
PortOption = Annotated[int, option("port", "The port to listen on.", min=1, max=MAX_PORT)]
LogFormatOption = Annotated[
    Literal["text", "json"], option("log-format", "Of the lines on standard error.")
]


@with_policy_options
@with_agent_options()
def run(
    *,
    log: options.Log,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    role: RoleOption = None,
    shadow: Annotated[
        bool, option("shadow", "Only watch another scheduler, and tell where we would differ.")
    ] = False,
    pools: Annotated[
        list[str] | None,
        option("pools", "Node pools, in a fixed order. Default: the log's.", "A,B"),
    ] = None,
    forecasts: Annotated[
        bool, option("forecasts/--no-forecasts", "Tell waiting jobs when they should start.")
    ] = True,
    lease_namespace: LeaseNamespaceOption = None,
    policy: Policy,
    agents: AgentSettings,
    metrics_address: Annotated[
        str | None,
        option("metrics-address", "Serve /metrics, /healthz and /readyz.", "[HOST:]PORT"),
    ] = None,
    log_format: LogFormatOption = "text",
    verbose: Annotated[bool, option("verbose", "Show Faust's and Kafka's own logs too.")] = False,
) -> None:
    from headrace.kube.objects.pods import DEFAULT_SCHEDULER
    from headrace.pipeline.runner import run_process

    if shadow and words(role):
        raise HeadraceError("--shadow runs as one process, with no binder", "Leave out --role.")
    if shadow and words(pools):
        raise HeadraceError("--shadow judges the default pool alone", "Leave out --pools.")
    if shadow and "scheduler_names" not in policy.model_fields_set:
        policy = policy.model_copy(update={"scheduler_names": (DEFAULT_SCHEDULER,)})
    settings = RunSettings(
        log=parse_address(log),
        roles=_roles(role),
        shadow=shadow,
        forecasts=forecasts,
        pools=words(pools),
        lease_namespace=lease_namespace,
        metrics_address=_host_and_port(metrics_address) if metrics_address else None,
        policy=policy,
        kubeconfig=kubeconfig,
        context=context,
        agents=agents,
    )
    log_to_stderr(log_format, verbose=verbose)
    run_process(settings)


def _roles(values: list[str] | None) -> set[Role]:
    names = words(values)
    if unknown := set(names) - set(Role):
        raise HeadraceError(f"there is no role {min(unknown)!r}", f"Give --role {_ROLES}.")
    return {Role(name) for name in names} or set(Role)


def _host_and_port(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"]) > MAX_PORT:
        raise HeadraceError(
            f"--metrics-address {text!r} is not [HOST:]PORT",
            "Give 9090 for loopback, or 0.0.0.0:9090 for every interface.",
        )
    return (match["host"] or "127.0.0.1").strip("[]"), int(match["port"])


@with_agent_options("mig_profiles", "mps_config_map", "reservation_namespace")
def doctor(
    *,
    log: options.Log,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    role: RoleOption = None,
    shadow: Annotated[bool, option("shadow", "Check what `run --shadow` needs.")] = False,
    evictions: Annotated[
        bool, option("evictions/--no-evictions", "Whether `run` is to evict.")
    ] = True,
    lease_namespace: LeaseNamespaceOption = None,
    agents: AgentSettings,
    json: options.Json = False,
) -> None:
    from headrace.doctor.cluster_checks import check_cluster, check_leases
    from headrace.doctor.log_checks import check_log

    address, roles = parse_address(log), _roles(role)
    settings = RunSettings(
        kubeconfig=kubeconfig,
        context=context,
        roles={Role.INFORMER} if shadow else roles,
        policy=Policy(evictions=evictions),
        agents=agents,
        shadow=shadow,
        log=address,
        lease_namespace=lease_namespace,
    )
    findings: list[Finding] = []

    async def examine() -> None:
        for checks in (check_log(address), check_cluster(settings), check_leases(settings)):
            async for finding in checks:
                findings.append(finding)
                if not json:
                    _show(finding)

    asyncio.run(examine())
    counts = Counter(each.status for each in findings)
    if json:
        print_json({"healthy": not counts["fault"], "checks": list(map(asdict, findings))})
    else:
        say()
        say(f"Faults: {counts['fault']}. Warnings: {counts['warning']}.", "bold")
    if counts["fault"]:
        raise typer.Exit(FOUND_A_FAULT)


def _show(finding: Finding) -> None:
    say(f"{finding.status:<8} {finding.check}: {finding.message}", _COLOURS[finding.status])
    if finding.remedy:
        say(f"{'':<8} To fix: {finding.remedy}")


def webhook(
    tls_cert: TlsCertOption,
    tls_key: TlsKeyOption,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8443,
    scheduler_name: Annotated[
        list[str] | None,
        option(
            "scheduler-name", "Change pods with this schedulerName. Repeatable. Default: headrace."
        ),
    ] = None,
    runtime_class: Annotated[
        str | None, option("runtime-class", "For GPU pods that name none.", "NAME")
    ] = None,
    cdi: Annotated[bool, option("cdi", "Give fractions their cards by CDI name.")] = False,
    log_format: LogFormatOption = "text",
) -> None:
    import uvloop

    from headrace.listening import Certificate, until_signalled
    from headrace.webhook import Mutation, serving

    names = tuple(words(scheduler_name)) or Policy().scheduler_names
    mutation, certificate = Mutation(names, runtime_class, cdi), Certificate(tls_cert, tls_key)
    log_to_stderr(log_format)
    uvloop.run(until_signalled(serving(mutation, certificate, host, port)))


def serve_reports(
    log: options.Log,
    tls_cert: TlsCertOption,
    tls_key: TlsKeyOption,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8444,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    log_format: LogFormatOption = "text",
) -> None:
    import uvloop

    from headrace.kube.api import connect
    from headrace.listening import until_signalled
    from headrace.report_server.routes import serving

    async def serve() -> None:
        async with connect(kubeconfig, context) as api:
            await until_signalled(serving(log, api, (tls_cert, tls_key), host, port))

    log_to_stderr(log_format)
    uvloop.run(serve())
