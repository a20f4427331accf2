"""`headrace doctor`"""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from headrace.cli.agent_options import (
    MigProfilesOption,
    MpsConfigMapOption,
    ReservationNamespaceOption,
)
from headrace.cli.options import ConfigOption, JsonOption, LogOption, option
from headrace.cli.role_options import (
    ContextOption,
    KubeconfigOption,
    LeaseNamespaceOption,
    RoleOption,
    roles_named,
)
from headrace.cli.terminal import print_json, say
from headrace.doctor.findings import Finding
from headrace.errors import FOUND_A_FAULT
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.pipeline.settings import Role

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "bold red", "skipped": "dim"}


def doctor(
    log: LogOption,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    role: RoleOption = None,
    shadow: Annotated[bool, option("shadow", "Check what `run --shadow` needs.")] = False,
    evictions: Annotated[
        bool, option("evictions/--no-evictions", "Whether `run` is to evict.")
    ] = True,
    lease_namespace: LeaseNamespaceOption = None,
    mig_profiles: MigProfilesOption = None,
    mps_config_map: MpsConfigMapOption = DEFAULT_AGENTS.mps_config_map,
    reservation_namespace: ReservationNamespaceOption = DEFAULT_AGENTS.reservation_namespace,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    import asyncio

    from headrace.doctor.cluster_checks import Intent, check_cluster, check_leases
    from headrace.doctor.log_checks import check_log
    from headrace.log.address import KafkaAddress, parse_address
    from headrace_schemas.events import Policy

    address, roles = parse_address(log), roles_named(role)
    intent = Intent(
        kubeconfig=kubeconfig,
        context=context,
        roles={Role.INFORMER} if shadow else roles,
        policy=Policy(evictions=evictions),
        agents=AgentSettings(mig_profiles, mps_config_map, reservation_namespace),
        shadow=shadow,
        lease_prefix=address.prefix if isinstance(address, KafkaAddress) and not shadow else None,
        lease_namespace=lease_namespace,
    )
    findings: list[Finding] = []

    async def examine() -> None:
        for checks in (check_log(address), check_cluster(intent), check_leases(intent)):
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
        say(f"{'':<8} To mend: {finding.remedy}")
