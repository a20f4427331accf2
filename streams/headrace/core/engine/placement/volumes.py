"""Where a pod's volumes let it go, and how to bind the claims that wait for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from headrace.core.ledger.pods import PodState
from headrace.core.projections.available_volumes import NO_VOLUME, AvailableVolumes
from headrace.core.projections.node_columns import keep
from headrace.core.projections.node_labels import NodeLabels
from headrace.core.projections.node_masks import Check, Ints, Mask
from headrace.core.state import ClusterState
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.objects import ClaimUse, CSIStorageCapacity, Volume, VolumeClaim

# Keeps one pod's bind well within a decision.
MAX_CLAIMS_PER_POD = 256


@dataclass(frozen=True, slots=True)
class _Supply:
    claim: VolumeClaim
    volumes: list[Volume]
    choice: Ints
    """For each node, a position in `volumes`, or `NO_VOLUME` to provision one."""
    is_open: bool = False
    """They are all the available ones of its class, of which no claim has one yet."""


@dataclass(slots=True)
class VolumePlan:
    checks: list[Check] = field(default_factory=list)
    supplies: list[_Supply] = field(default_factory=list)

    def bindings(self, row: int) -> tuple[VolumeBinding, ...]:
        return tuple(
            VolumeBinding(
                claim=supply.claim.name,
                claim_uid=supply.claim.uid,
                volume=None if (at := supply.choice[row]) == NO_VOLUME else supply.volumes[at].name,
            )
            for supply in self.supplies
        )


def unready_claim(state: ClusterState, pod: PodState) -> str | None:
    """Say which claim keeps the pod off every node, if one does."""
    uses = pod.shape.needs.claims or ()
    if len(uses) > MAX_CLAIMS_PER_POD:
        return f"It uses {len(uses)} volume claims, and the limit is {MAX_CLAIMS_PER_POD}"
    for use in uses:
        if fault := _fault(state, pod, use):
            return f'PersistentVolumeClaim "{use.name}" {fault}'
    return None


def plan_volumes(state: ClusterState, pod: PodState) -> VolumePlan:
    """Only for a pod with no unready claim."""
    labels, plan = state.columns.facts.labels, VolumePlan()
    names = dict.fromkeys(use.name for use in pod.shape.needs.claims or ())
    claims = [state.catalog.claims[f"{pod.namespace}/{name}"] for name in names]
    # Small claims choose first, and equal ones in the pod's own order, as in kube-scheduler.
    for claim in sorted(claims, key=lambda claim: claim.size_bytes):
        if claim.bound and claim.volume:
            volume = state.catalog.volumes[claim.volume]
            reach = labels.matching_any(volume.affinity)
            for zone in volume.zones:
                reach = reach & labels.matching_any(zone)
            plan.checks.append(Check("VolumeAffinity", claim.name, reach))
        else:
            supply, provisionable = _supply(state, claim, plan.supplies)
            supplied = (supply.choice != NO_VOLUME) | provisionable
            plan.supplies.append(supply)
            plan.checks.append(Check("VolumeSupply", claim.name, supplied))
            if (largest := _largest_volume(state, claim)) is not None:
                fits = (supply.choice != NO_VOLUME) | (largest >= claim.size_bytes)
                check = Check("StorageCapacity", claim.name, fits, claim.size_bytes, largest)
                plan.checks.append(check)
    return plan


def _largest_volume(state: ClusterState, claim: VolumeClaim) -> Ints | None:
    """That the claim's driver can provision for each node. None if it does not say."""
    catalog, columns, name = state.catalog, state.columns, ("capacity", claim.storage_class)
    driver = catalog.csi_drivers.get(catalog.storage_classes[claim.storage_class].provisioner or "")
    if not (driver and driver.publishes_capacity):
        return None
    largest: Ints | None
    mark, largest = columns.cached.pop(name, (0, None))
    if largest is None or mark != state.allocations.described_nodes.mark:
        own = (c for c in catalog.capacities.values() if c.storage_class == claim.storage_class)
        largest = _largest_by_node(columns.facts.labels, own)
    keep(columns.cached, name, (state.allocations.described_nodes.mark, largest))
    return largest


def _largest_by_node(labels: NodeLabels, capacities: Iterable[CSIStorageCapacity]) -> Ints:
    largest = np.zeros(len(labels.present), np.int64)
    # Local storage has one for each node, so those that name one domain are looked up by it.
    by_domain: dict[tuple[str, ...], dict[str | None, int]] = {}
    for each in capacities:
        if (selector := each.topology) is None:
            continue
        if selector and all(r.operator == "In" and len(r.values) == 1 for r in selector):
            sizes = by_domain.setdefault(tuple(r.key for r in selector), {})
            path = "/".join(r.values[0] for r in selector)
            sizes[path] = max(each.largest_bytes, sizes.get(path, 0))
        else:
            np.maximum(largest, each.largest_bytes * labels.matching(selector), out=largest)
    for keys, sizes in by_domain.items():
        domains = labels.nested(keys, len(keys))
        by_id = np.array([sizes.get(path, 0) for path in domains.ids], np.int64)
        np.maximum(largest, by_id[domains.of_row], out=largest)
    return largest


def _fault(state: ClusterState, pod: PodState, use: ClaimUse) -> str | None:
    claim = state.catalog.claims.get(f"{pod.namespace}/{use.name}")
    if claim is None:
        return "has not been created yet" if use.ephemeral else "does not exist"
    storage_class = state.catalog.storage_classes.get(claim.storage_class)
    waits = storage_class and storage_class.waits_for_consumer and claim.volume is None
    faults = (
        (claim.problem, f"could not be read: {claim.problem}"),
        (claim.terminating, "is being deleted"),
        (use.ephemeral and claim.owner_uid != pod.uid, "was not created for this pod"),
        (
            claim.lost or (claim.bound and claim.volume not in state.catalog.volumes),
            f'is bound to PersistentVolume "{claim.volume}", which does not exist',
        ),
        (
            not claim.bound and claim.storage_class and not storage_class,
            f'is not bound, and StorageClass "{claim.storage_class}" does not exist',
        ),
        (not claim.bound and not waits, "is not bound yet, and does not wait for a consumer"),
        (
            "ReadWriteOncePod" in claim.access_modes and claim.key in state.allocations.claim_users,
            "is ReadWriteOncePod, and another pod uses it",
        ),
    )
    return next((fault for applies, fault in faults if applies), None)


def _supply(
    state: ClusterState, claim: VolumeClaim, earlier: list[_Supply]
) -> tuple[_Supply, Mask]:
    """The volume that an unbound claim would take on each node, and where one can be made."""
    labels = state.columns.facts.labels
    storage_class = state.catalog.storage_classes[claim.storage_class]
    nowhere = np.zeros_like(labels.present)
    provisionable = (
        labels.matching_any(storage_class.topologies) if storage_class.provisions else nowhere
    )
    selected_node = claim.selected_node
    # A pod placed earlier may have settled this claim, before the API server shows it.
    for _, user in sorted(state.allocations.claim_users.get(claim.key, {}).items()):
        for binding in user.volumes:
            if binding.claim_uid == claim.uid:
                if binding.volume is not None:
                    kept = state.catalog.volumes.get(binding.volume)
                    return _only(labels, claim, kept, earlier), nowhere
                selected_node = user.node
    if selected_node is not None:
        return _only(labels, claim, None, earlier), provisionable & labels.named(selected_node)
    available = AvailableVolumes.of(state.catalog, state.columns, claim.storage_class)
    if kept := available.kept_for(claim):
        return _only(labels, claim, kept, earlier), provisionable
    rivals = (each for each in earlier if each.claim.storage_class == claim.storage_class)
    taken = [each.choice for each in rivals if each.is_open]
    return _Supply(claim, available.volumes, available.choices(claim, taken), True), provisionable


def _only(
    labels: NodeLabels, claim: VolumeClaim, volume: Volume | None, earlier: list[_Supply]
) -> _Supply:
    """On the nodes that reach it, unless an earlier claim takes it there."""
    if volume is None:
        return _Supply(claim, [], np.full(len(labels.present), NO_VOLUME))
    takers = labels.matching_any(volume.affinity)
    for supply in earlier:
        if not supply.is_open and supply.volumes == [volume]:
            takers = takers & (supply.choice == NO_VOLUME)
    return _Supply(claim, [volume], np.where(takers, 0, NO_VOLUME))
