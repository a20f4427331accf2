"""A bind's ResourceClaims: writing them, waiting for the log to show them, and undoing them.

The API server accepts one device in two claims. So no pod is bound until the log shows its claims.
Every earlier write to any claim is then in the log too, and a duplicate withdraws the bind.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from headrace.core.ledger.dra.claims import extended_key, same_devices
from headrace.core.ledger.pods import PodState
from headrace.core.state import ClusterState
from headrace.kube import claims, extended_claims
from headrace.kube.api import Api, ApiError, namespaced
from headrace.kube.claims import ClaimError, claim_key, named
from headrace.kube.device_plugins.delivery import pause
from headrace.kube.event_recorder import record_events
from headrace.kube.revocation import EXPIRED, Recheck, read_pod
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.status_updater import write_with_retries
from headrace.pipeline.concurrency import BINDS_IN_FLIGHT, BindLimiter, KeyedLocks
from headrace_schemas.commands import BindPod, ReportPending
from headrace_schemas.dra import Allocation, ClaimAllocation, ResourceClaim

# The log shows most claims sooner, and the Binding has a recheck of its own.
RECHECK_AFTER_S = 0.5
# A claim that the log does not show by then may have been cleared, as by a restore of etcd.
WRITE_AGAIN_S = 10.0
# A pod that waits for the log is told late, since telling it adds to the load that it waits for.
TELL_AFTER_S = 1.0
TELL_OF_LOG_AFTER_S = 30.0
SWEEP_S = 5.0

_LOG = "the log"

DeviceId = tuple[str, str, str]


class ClaimBinder:
    def __init__(self, api: Api, view: LogView, limiter: BindLimiter) -> None:
        self._api, self._view, self._limiter = api, view, limiter
        self.waiting = 0
        """Binds that wait for the log or for a driver, and so must not hold up other commands."""
        # A backlog's writes queue here, so that its first Bindings need not queue behind them.
        self._writing = asyncio.Semaphore(BINDS_IN_FLIGHT)
        self._claim_locks = KeyedLocks()
        self._users: dict[DeviceId, dict[asyncio.Event, BindPod]] = {}

    @asynccontextmanager
    async def using_devices(self, command: BindPod) -> AsyncIterator[None]:
        """A deleted pod's devices are given away at once, maybe before its bind is undone."""
        done, ids = asyncio.Event(), {each for c in command.claims or () for each in _ids(c)}
        earlier = [user for each in sorted(ids) for user in self._users.get(each, {}).items()]
        for each in ids:
            self._users.setdefault(each, {})[done] = command
        try:
            if earlier:
                await self._view.refresh(command.id.seq)
            for its_end, other in earlier:
                if not self._is_open(other):
                    await its_end.wait()
            yield
        finally:
            done.set()
            for each in ids:
                del self._users[each][done]
                if not self._users[each]:
                    del self._users[each]

    async def write(self, command: BindPod, recheck: Recheck) -> str | None:
        """Return why the claims cannot be allocated and reserved, if they cannot."""
        try:
            for wanted in command.claims or ():
                lock = self._claim_locks.lock(claim_key(command, wanted))
                async with lock, self._writing, self._limiter.bind():
                    if cause := await recheck():
                        return cause
                    if wanted.uid is None:
                        wanted = await extended_claims.create(self._api, command, wanted)
                    classes = self._view.state.catalog.collections["DeviceClass"]
                    plain = {name for name, each in classes.items() if not each.has_config}
                    await claims.reserve(self._api, command, wanted, plain)
        except ClaimError as error:
            return str(error)
        except ApiError as error:
            if not error.is_refusal:
                raise
            return str(error)
        return None

    async def until_ready(self, command: BindPod, recheck: Recheck) -> str | None:
        """Return once all of its gang's claims are ready, or with the reason to give up."""
        view = self._view
        await view.refresh(command.id.seq)
        pod = view.state.outstanding.get(command.pod)
        if pod and pod.extended_claim and all(each.uid for each in command.claims or ()):
            if cause := await recheck():
                return cause
            # It is left from a place on another node, and this node's kubelet would wait for it.
            await self._discard(command, extended_key(pod))
        started = written = time.monotonic()
        told = False
        while True:
            if failure := next(_failures(view.state, command), None):
                return failure
            awaited = next(_awaited(view.state, command), None)
            if not (awaited := awaited or await self._awaited_by_gang(command)):
                return None
            now = time.monotonic()
            if now - started > RECHECK_AFTER_S and (cause := await recheck()):
                late = f"the command expired while it waited for {awaited}"
                return late if cause == EXPIRED else cause
            if now - written > WRITE_AGAIN_S and not _is_logged(view.state, command):
                if cause := await self.write(command, recheck):
                    return cause
                written = time.monotonic()
            if not told and now - started > (
                TELL_OF_LOG_AFTER_S if awaited.startswith(_LOG) else TELL_AFTER_S
            ):
                told = True
                await self._tell(command, awaited)
            self.waiting += 1
            await pause(started)
            self.waiting -= 1
            await view.refresh()

    async def _tell(self, command: BindPod, awaited: str) -> None:
        async def is_latest(_: ReportPending) -> bool:
            await self._view.refresh(max_age_s=0)
            return self._is_open(command)

        report = ReportPending(
            id=command.id,
            pod=command.pod,
            uid=command.uid,
            reason="ClaimNotReady",
            message=f"It has its place on {command.node}, and waits for {awaited}",
        )
        async with self._writing:
            with suppress(ApiError):
                await record_events(self._api, report, is_latest=is_latest)

    async def _awaited_by_gang(self, command: BindPod) -> str | None:
        view = self._view
        pod = view.state.outstanding.get(command.pod)
        if pod is None or (job := pod.job) is None or job.spec.lone:
            return None

        def judge() -> tuple[str | None, int]:
            commands = (each.command for each in job.pods.values() if each.command)
            fellows = (each for each in commands if each.id.seq == command.id.seq)
            return next((a for c in fellows for a in _awaited(view.state, c)), None), len(job.pods)

        awaited = view.withdrawals.verdict(("claims", job, command.id.seq), judge)
        if not awaited and (command.claims or view.state.catalog.collections["DeviceClass"]):
            # The gang may have been judged before the record that has just ended this wait.
            await view.refresh(max_age_s=0)
        return awaited

    async def revoke(self, command: BindPod) -> None:
        """Call once the pod is marked. Deleting a claim for extended resources does as much."""
        for wanted in (each for each in command.claims or () if each.uid):
            mark = partial(claims.mark_revoked, self._api, command, wanted)
            async with self._writing:
                await write_with_retries(mark, claim_key(command, wanted))

    async def undo(self, command: BindPod) -> None:
        """Call once the bind has failed, and before that is logged."""
        await self.revoke(command)
        await write_with_retries(partial(self._release, command), f"the claims of {command.pod}")

    async def _release(self, command: BindPod) -> None:
        is_abandoned = partial(self._is_abandoned, command)
        for wanted in command.claims or ():
            key = claim_key(command, wanted)
            async with self._claim_locks.lock(key), self._writing:
                if wanted.uid is None:
                    await self._discard(command, key)
                else:
                    await claims.release(self._api, key, command.uid, is_abandoned)

    async def _discard(self, command: BindPod, key: str) -> None:
        is_abandoned = partial(self._is_abandoned, command)
        await extended_claims.discard(self._api, key, command.pod, command.uid, is_abandoned)

    async def _is_abandoned(self, command: BindPod) -> bool:
        """While the log has this command open, no later one exists for its pod."""
        await self._view.refresh(max_age_s=0)
        is_open, pod = self._is_open(command), await read_pod(self._api, command)
        if pod and pod["spec"].get("nodeName"):
            return False
        return is_open or pod is None or "deletionTimestamp" in pod["metadata"]

    def _is_open(self, command: BindPod) -> bool:
        pod = self._view.state.outstanding.get(command.pod)
        return bool(pod and pod.command and vars(pod.command.id) == vars(command.id))

    async def sweep(self) -> None:
        """Undo what no command accounts for, as after a lost log or a restore of etcd."""
        seen: set[tuple[str, str]] = set()
        while True:
            await asyncio.sleep(SWEEP_S)
            state = self._view.state
            found = {(c.key, pod.uid): (c, pod) for c, pod in _left_over(state)}
            # The log may not show yet what a failed bind has undone, so it is looked at twice.
            for each in sorted(found.keys() & seen):
                await write_with_retries(partial(self._sweep, *found[each]), each[0])
            seen = set(found)

    async def _sweep(self, claim: ResourceClaim, pod: PodState) -> None:
        async def is_abandoned() -> bool:
            await self._view.refresh(max_age_s=0)
            now = self._view.state.pods.get(pod.key)
            if not (self._view.state.current and now and now.uid == pod.uid and _is_unplaced(now)):
                return False
            raw = await self._api.find(namespaced("pods", pod.key))
            return not (raw and raw["spec"].get("nodeName"))

        if claim.extended:
            await extended_claims.discard(self._api, claim.key, pod.key, pod.uid, is_abandoned)
        else:
            await claims.release(self._api, claim.key, pod.uid, is_abandoned)


def _ids(allocation: Allocation) -> set[DeviceId]:
    return {(each.driver, each.pool, each.device) for each in allocation.devices}


def _logged(state: ClusterState, command: BindPod, wanted: ClaimAllocation) -> ResourceClaim | None:
    """The claim, if the log shows it as the command wants it."""
    claim: ResourceClaim | None = state.catalog.collections["ResourceClaim"].get(
        claim_key(command, wanted)
    )
    is_reserved = claim and command.uid in claim.reserved_for
    return claim if claim and is_reserved and same_devices(wanted, claim.allocation) else None


def _is_logged(state: ClusterState, command: BindPod) -> bool:
    return all(_logged(state, command, wanted) for wanted in command.claims or ())


def _awaited(state: ClusterState, command: BindPod) -> Iterator[str]:
    for wanted in command.claims or ():
        if (claim := _logged(state, command, wanted)) is None:
            yield f"{_LOG} to show the allocation of {named(wanted)}"
        elif condition := claim.awaited or claim.failed:
            yield f"the condition {condition} of {named(wanted)}"


def _failures(state: ClusterState, command: BindPod) -> Iterator[str]:
    for wanted in command.claims or ():
        if (claim := _logged(state, command, wanted)) and claim.failed:
            yield f"the driver reports {claim.failed} for {named(wanted)}"


def _is_unplaced(pod: PodState) -> bool:
    return pod.ours and pod.node is None and not pod.finished


def _left_over(state: ClusterState) -> Iterator[tuple[ResourceClaim, PodState]]:
    """The claims that are reserved or were made for a pod of ours that has no place."""
    if logged := state.catalog.collections["ResourceClaim"]:
        unplaced = {pod.uid: pod for pod in state.pods.values() if _is_unplaced(pod)}
        for claim in logged.values():
            for uid in (claim.owner_uid,) if claim.extended else claim.reserved_for:
                if uid in unplaced:
                    yield claim, unplaced[uid]
