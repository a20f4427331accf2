"""Keeping each placed pod's claims in the accounts, and checking those that a bind gives."""

from collections.abc import Iterator

from headrace.history.audit.accounts import Accounts, PodAccount
from headrace.history.audit.claims import Holding, are_same
from headrace.history.audit.findings import Finding, Report
from headrace.history.audit.fold_view import FoldView
from headrace.history.audit.pod_usage import extended_gpu_milli
from headrace_schemas.decisions import Bind, Seat
from headrace_schemas.dra import ResourceClaim, ResourceSlice
from headrace_schemas.objects import Pod


class ClaimHolders:
    def __init__(self, accounts: Accounts, view: FoldView, report: Report) -> None:
        self._accounts, self._books = accounts, accounts.claims
        self._view, self._report = view, report
        self._nominated: dict[PodAccount, None] = {}

    def give(self, pod: PodAccount, seat: Seat) -> None:
        """Call before the pod is placed there."""
        if not isinstance(seat, Bind) and self._view.level >= 2:
            self._nominated[pod] = None
        if not seat.claims:
            return
        claims, namespace = {}, pod.key.partition("/")[0]
        for position, each in enumerate(seat.claims):
            # The replacement of a moved pod has no claims of its own yet.
            key = f"{namespace}/{each.claim}" if each.claim else f"{pod.key}/{position}"
            claims[key] = Holding(each.devices, self._books.gpu_milli(each.devices))
            if each.classes is not None:
                pod.extended_claim = key
        self._set(pod, claims, seat.node)

    def see_names(self, pod: PodAccount, seen: Pod) -> None:
        if not (seen.resource_claims or seen.extended_claim):
            return
        names = (each.claim for each in seen.resource_claims or () if each.claim)
        keys, extended = tuple(f"{seen.namespace}/{name}" for name in names), pod.extended_claim
        if seen.extended_claim and seen.node:
            extended = f"{seen.namespace}/{seen.extended_claim}"
        if (keys, extended) != (pod.claim_keys, pod.extended_claim):
            self._accounts.count(pod, -1)
            pod.claim_keys, pod.extended_claim = keys, extended
            self._accounts.count(pod, +1)

    def see_slice(self, seen: ResourceSlice) -> None:
        self._books.see_slice(seen.name, seen)
        for key in self._books.claims_in((seen.driver, seen.pool)):
            for pod in list(self._accounts.claim_users.get(key, {}).values()):
                self.follow_status(pod)

    def see_claim(self, seen: ResourceClaim) -> None:
        accounts, books, before = self._accounts, self._books, self._books.written(seen.key)
        books.see_claim(seen.key, seen)
        for pod in list(accounts.claim_users.get(seen.key, {}).values()):
            self.follow_status(pod)
        if are_same(before, written := books.written(seen.key)):
            return
        for found in books.overcommits(accounts.now.offset, seen.key, written):
            # An open bind is withdrawn, and judged only if it lands.
            keys = {key for each in written for key in books.claims_in((each.driver, each.pool))}
            users = (pod for key in keys for pod in accounts.claim_users.get(key, {}).values())
            rivals = [pod for pod in users if pod.bind and any(accounts.claim_overcommits(pod))]
            for pod in rivals:
                pod.overtaken = pod.overtaken or accounts.now
            if not rivals:
                self._report.add(found, excuse="no open bind gave it that")

    def bind_faults(self, pod: PodAccount, step: Bind) -> Iterator[Finding]:
        offset = self._accounts.now.offset
        for key, holding in pod.claims.items():
            yield from self._books.unpublished(offset, key, holding.devices)
        yield from self._accounts.claim_overcommits(pod)
        for key in (key for key in pod.claim_keys if key not in pod.claims):
            message = f"It is bound to {step.node} with no devices for its claim {key}"
            yield Finding(offset, "UnallocatedClaim", pod.key, message, {"claim": key})

    def settle(self) -> None:
        """Call as a record ends. Which pod pays for a claim is the fold's choice, but one must."""
        accounts = self._accounts
        for key in sorted(accounts.unsettled_claims):
            pods = [pod for pod in accounts.claim_users.get(key, {}).values() if key in pod.claims]
            for pod in pods:
                self._set(pod, pod.claims)
            if len(pods) > 1 and (payers := sum(pod.claims[key].pays for pod in pods)) != 1:
                message = f"It is charged to {payers} of the {len(pods)} pods that share it"
                self._report.add(Finding(accounts.now.offset, "WrongCharge", key, message, {}))
        accounts.unsettled_claims.clear()
        for pod in list(self._nominated):
            # A change to its claims or their classes may have cost it its nomination.
            if not (pod.nominated and self._view.is_placed(pod.key)):
                del self._nominated[pod]
                if pod.nominated and accounts.pods.get(pod.key) is pod:
                    accounts.place(pod, None)

    def follow_status(self, pod: PodAccount) -> None:
        """A bound pod has what its claims say. If one says nothing, it keeps what it had."""
        if (
            not (pod.claim_keys or pod.extended_claim)
            or not pod.placement
            or pod.nominated
            or pod.bind
        ):
            return
        claims = {}
        for key in (*pod.claim_keys, *filter(None, [pod.extended_claim])):
            had = pod.claims.get(key, Holding((), 0))
            devices = self._books.written(key) or had.devices
            least = had.gpu_milli if are_same(devices, had.devices) else 0
            claims[key] = Holding(devices, max(least, self._books.gpu_milli(devices)))
        self._set(pod, claims)

    def _set(self, pod: PodAccount, claims: dict[str, Holding], node: str | None = None) -> None:
        accounts, unpaid = self._accounts, self._view.claims_unpaid_by(pod.key)
        claims = {key: each._replace(pays=key not in unpaid) for key, each in claims.items()}
        node = node or (pod.placement.node if pod.placement else "")
        if holding := claims.get(key := pod.extended_claim or ""):
            least = extended_gpu_milli(pod.needs, accounts.node_objects.get(node))
            claims[key] = holding._replace(gpu_milli=max(holding.gpu_milli, least))
        if claims != pod.claims:
            accounts.count(pod, -1)
            pod.claims = claims
            accounts.count(pod, +1)
