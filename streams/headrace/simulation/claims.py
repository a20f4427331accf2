"""What the binder and kube-controller-manager would write to ResourceClaims, in a simulation."""

from collections.abc import Iterable, Iterator

from headrace.core.ledger.dra.claims import same_devices
from headrace.core.ledger.ledger import Ledger
from headrace.simulation.objects import deletion
from headrace_schemas.commands import BindPod
from headrace_schemas.dra import Allocation, ResourceClaim
from headrace_schemas.events import Event, ObjectUpserted


def reserved_claims(ledger: Ledger, binds: Iterable[BindPod]) -> list[Event]:
    """The claims of these binds, allocated and reserved."""
    known, written = ledger.catalog.collections["ResourceClaim"], dict[str, ResourceClaim]()
    for bind in binds:
        namespace = bind.pod.partition("/")[0]
        for each in bind.claims or ():
            key = f"{namespace}/{each.claim}"
            claim = written.get(key) or known.get(key)
            if claim is None and each.classes:
                names = {"namespace": namespace, "name": each.claim, "uid": f"claim-of-{bind.uid}"}
                claim = ResourceClaim.model_validate(
                    names | {"owner_uid": bind.uid, "extended": True}
                )
            if claim is not None:
                allocation = Allocation(devices=each.devices, node_selector=each.node_selector)
                others = claim.reserved_for if same_devices(allocation, claim.allocation) else ()
                consumers = tuple(dict.fromkeys((*others, bind.uid)))
                status = {"allocation": allocation, "reserved_for": consumers}
                written[key] = claim.model_copy(update=status)
    return [ObjectUpserted(object=claim) for claim in written.values()]


def released_claims(ledger: Ledger) -> Iterator[Event]:
    """Without the consumers that have ended. After the last, a claim is cleared or deleted."""
    for _, state in sorted(ledger.allocations.claims.by_key.items()):
        claim, ended = state.object, state.lag.departed
        if claim is None or set(ended).isdisjoint(claim.reserved_for):
            continue
        left = tuple(uid for uid in claim.reserved_for if uid not in ended)
        if not left and claim.owner_uid in ended:
            yield deletion(claim)
        else:
            status = {"reserved_for": left, "allocation": claim.allocation if left else None}
            yield ObjectUpserted(object=claim.model_copy(update=status))
