"""Where a pod's volumes let it go, and how to bind the claims that wait for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_columns import Check, Ints, Mask, NodeLabels, keep
from headrace.core.state import ClusterState
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.objects import ClaimUse, CSIStorageCapacity, Volume, VolumeClaim

# Keeps one pod's bind well within a decision.
MAX_CLAIMS_PER_POD = 256
_NO_VOLUME = -1


@dataclass(frozen=True, slots=True)
class _Supply:
    claim: VolumeClaim
    volumes: list[Volume]
    choice: Ints
    """For each node, a position in `volumes`, or `_NO_VOLUME` to provision one."""


@dataclass(slots=True)
class VolumePlan:
    checks: list[Check] = field(default_factory=list)
    supplies: list[_Supply] = field(default_factory=list)

    def bindings(self, row: int) -> tuple[VolumeBinding, ...]:
        return tuple(
            VolumeBinding(
                claim=supply.claim.name,
                claim_uid=supply.claim.uid,
                volume=None
                if (at := supply.choice[row]) == _NO_VOLUME
                else supply.volumes[at].name,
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
            volumes, provisionable = _options(state, claim)
            supply = _Supply(claim, volumes, _choose(state, volumes, plan.supplies))
            supplied = (supply.choice != _NO_VOLUME) | provisionable
            plan.supplies.append(supply)
            plan.checks.append(Check("VolumeSupply", claim.name, supplied))
            if (largest := _largest_volume(state, claim)) is not None:
                fits = (supply.choice != _NO_VOLUME) | (largest >= claim.size_bytes)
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


def _options(state: ClusterState, claim: VolumeClaim) -> tuple[list[Volume], Mask]:
    """The volumes that an unbound claim may take, best first, and where one can be made."""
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
                    return [kept] if kept else [], nowhere
                selected_node = user.node
    if selected_node is not None:
        return [], provisionable & labels.named(selected_node)
    return _candidates(state, claim), provisionable


def _candidates(state: ClusterState, claim: VolumeClaim) -> list[Volume]:
    suitable = [
        volume
        for volume in state.catalog.volumes.values()
        if volume.storage_class == claim.storage_class
        and volume.size_bytes >= claim.size_bytes
        and (volume.volume_mode, volume.attributes_class)
        == (claim.volume_mode, claim.attributes_class)
        and not volume.terminating
    ]
    suitable.sort(key=lambda volume: (volume.size_bytes, volume.name))
    for volume in suitable:
        if volume.claim == claim.key and volume.claim_uid in (None, claim.uid):
            return [volume]
    return [
        volume
        for volume in suitable
        if volume.claim is None
        and volume.available
        and volume.name not in state.allocations.kept_volumes
        and set(claim.access_modes) <= set(volume.access_modes)
        and matches(claim.selector, volume.labels)
    ]


def _choose(state: ClusterState, volumes: list[Volume], earlier: list[_Supply]) -> Ints:
    """For each node, the first volume that it can reach and that no earlier claim took there."""
    labels = state.columns.facts.labels
    positions = [{v.name: at for at, v in enumerate(supply.volumes)} for supply in earlier]
    choice = np.full(len(labels.present), _NO_VOLUME, np.int64)
    lacking = labels.present
    for at, volume in enumerate(volumes):
        takers = lacking & labels.matching_any(volume.affinity)
        for supply, position in zip(earlier, positions, strict=True):
            if volume.name in position:
                takers &= supply.choice != position[volume.name]
        choice[takers] = at
        lacking = lacking & ~takers
        if not lacking.any():
            break
    return choice
