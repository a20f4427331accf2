"""What the binder and kube-controller-manager would write to ResourceClaims, in a simulation."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256

from headrace.core.ledger.dra.claims import same_devices
from headrace.core.ledger.ledger import Ledger
from headrace.simulation.objects import deletion
from headrace_schemas.commands import BindPod
from headrace_schemas.dra import Allocation, ClaimSpec, ResourceClaim
from headrace_schemas.events import Event, ObjectUpserted
from headrace_schemas.objects import Pod


def template_specs(ledger: Ledger, pod: Pod) -> dict[str, ClaimSpec]:
    """By entry, those of the claims that have been made for it."""
    known = ledger.catalog.collections["ResourceClaim"]
    made = (
        (each, known.get(f"{pod.namespace}/{each.claim}")) for each in pod.resource_claims or ()
    )
    return {each.entry: claim.spec for each, claim in made if each.generated and claim}


def with_new_claims(pod: Pod, specs: Mapping[str, ClaimSpec]) -> tuple[Pod, list[ResourceClaim]]:
    """The pod as it is once these entries have claims of their own, and those."""
    entries, claims = list(pod.resource_claims or ()), []
    for position, each in enumerate(entries):
        if each.entry in specs:
            name = f"{pod.name}-{each.entry}-{sha256(pod.uid.encode()).hexdigest()[:5]}"
            entries[position] = each.model_copy(update={"claim": name})
            claims.append(
                ResourceClaim(
                    namespace=pod.namespace,
                    name=name,
                    uid=f"{pod.uid}-{each.entry}",
                    spec=specs[each.entry],
                    owner_uid=pod.uid,
                )
            )
    return pod.model_copy(update={"resource_claims": tuple(entries)}) if claims else pod, claims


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
    claims = ledger.allocations.claims
    for state in (claims.by_key[key] for key in sorted(claims.lagging)):
        claim, ended = state.object, state.lag.departed
        if claim is None or set(ended).isdisjoint(claim.reserved_for):
            continue
        left = tuple(uid for uid in claim.reserved_for if uid not in ended)
        if not left and claim.owner_uid in ended:
            yield deletion(claim)
        else:
            status = {"reserved_for": left, "allocation": claim.allocation if left else None}
            yield ObjectUpserted(object=claim.model_copy(update=status))
