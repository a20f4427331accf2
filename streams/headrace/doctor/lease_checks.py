"""Whether an informer and a binder are at work, by their Leases."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from headrace.doctor.cluster_checks import Intent
from headrace.doctor.findings import Finding
from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError, Json, connect
from headrace.kube.leases import DURATION_S, GROUP, lease_name
from headrace.kube.paths import namespaced
from headrace.pipeline.roles import Role

POLL_S = 0.5
# Time for a standby to see that the holder has gone, and to take over.
PATIENCE_S = DURATION_S + 4
_ROLES = (Role.INFORMER, Role.BINDER)


async def check_leases(intent: Intent) -> AsyncIterator[Finding]:
    if intent.lease_prefix is None or intent.roles.isdisjoint(_ROLES):
        return
    findings: list[Finding] = []
    # The checks of the API server and of the permissions tell of these.
    with suppress(HeadraceError, ApiError):
        async with connect(intent.kubeconfig, intent.context) as api:
            namespace = intent.lease_namespace or api.namespace
            keys = {role: f"{namespace}/{lease_name(intent.lease_prefix, role)}" for role in _ROLES}
            # With neither, nothing has run yet, or it runs without Leases.
            if any([await _spec(api, key) for key in keys.values()]):
                findings = await asyncio.gather(*(_check(api, *each) for each in keys.items()))
    for finding in findings:
        yield finding


async def _check(api: Api, role: Role, key: str) -> Finding:
    """It waits for a renewal, since the holder's time stamps are from another clock."""
    first = await _spec(api, key)
    for _ in range(int(PATIENCE_S / POLL_S)):
        await asyncio.sleep(POLL_S)
        if (spec := await _spec(api, key)) != first and (holder := spec.get("holderIdentity")):
            return Finding(f"active {role}", "ok", f"{holder} holds the Lease {key}")
    return Finding(
        f"active {role}",
        "fault",
        f"scheduling has stopped: nobody has renewed the Lease {key} in {PATIENCE_S} s",
        f"Start a {role}, or read the last line of the one that ended.",
    )


async def _spec(api: Api, key: str) -> Json:
    lease = await api.find(namespaced("leases", key, f"{GROUP}/v1"))
    return (lease or {}).get("spec") or {}
