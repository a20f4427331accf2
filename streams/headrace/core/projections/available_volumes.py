"""The PersistentVolumes of one class that unbound claims could take, node by node."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.ledger import Catalog
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_columns import Columns, keep
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.placed_pods import NodeIndex
from headrace_schemas.objects import Volume, VolumeClaim
from headrace_schemas.rules import NodeSelector, Selector

NO_VOLUME = 1 << 62
MAX_CACHED_SELECTORS = 256

_Modes = tuple[str, str, frozenset[str]]


class AvailableVolumes:
    """Valid until a volume of the class or a node's own object changes."""

    def __init__(self, columns: Columns, of_class: Iterable[Volume]) -> None:
        self._mark, self._size = columns.allocations.described_nodes.mark, len(columns.nodes)
        self.volumes: list[Volume] = []
        """Those that are for no particular claim. The smallest come first, and are taken first."""
        self._by_claim: dict[str, list[Volume]] = {}
        for volume in sorted(of_class, key=lambda volume: (volume.size_bytes, volume.name)):
            if volume.claim is not None:
                self._by_claim.setdefault(volume.claim, []).append(volume)
            elif volume.available:
                self.volumes.append(volume)
        self._kinds: dict[_Modes, int] = {}
        groups: dict[NodeSelector | None, int] = {}
        self._kind = _ints(
            self._kinds.setdefault(_modes(v), len(self._kinds)) for v in self.volumes
        )
        self._group = _ints(groups.setdefault(v.affinity, len(groups)) for v in self.volumes)
        """Volumes that the same nodes reach are in one."""
        self._reach = [np.flatnonzero(columns.facts.labels.matching_any(each)) for each in groups]
        self._rows = np.concatenate([_ints(()), *self._reach])
        self._group_at = np.repeat(np.arange(len(groups)), _ints(map(len, self._reach)))
        """With `_rows`, every pair of a group and a node that reaches it."""
        self._selected: dict[Selector | None, Mask] = {}
        self._is_free = np.ones(len(self.volumes), np.bool_)
        positions = {volume.name: at for at, volume in enumerate(self.volumes)}
        note = partial(_note_kept, positions, self._is_free)
        self._kept = NodeIndex(columns.allocations, _kept_volumes, note)

    @classmethod
    def of(cls, catalog: Catalog, columns: Columns, storage_class: str) -> "AvailableVolumes":
        found: AvailableVolumes | None = columns.cached.pop(("volumes", storage_class), None)
        if found is None or found._mark != columns.allocations.described_nodes.mark:
            own = (each for each in catalog.volumes.values() if each.storage_class == storage_class)
            found = cls(columns, (each for each in own if not each.terminating))
        keep(columns.cached, ("volumes", storage_class), found)
        return found

    def kept_for(self, claim: VolumeClaim) -> Volume | None:
        """One whose `claimRef` names it."""
        for volume in self._by_claim.get(claim.key, ()):
            is_alike = _modes(volume)[:2] == _modes(claim)[:2]
            is_its = volume.claim_uid in (None, claim.uid)
            if is_alike and is_its and volume.size_bytes >= claim.size_bytes:
                return volume
        return None

    def choices(self, claim: VolumeClaim, taken: Sequence[Ints]) -> Ints:
        """For each node, the position of the first that suits the claim and is not `taken`."""
        choice, usable = np.full(self._size, NO_VOLUME), np.flatnonzero(self._usable(claim))
        # Each of the pod's earlier claims may have taken another of a group's first volumes.
        for rounds_left in reversed(range(len(taken) + 1) if len(usable) else ()):
            firsts, groups = np.full(len(self._reach), NO_VOLUME), self._group.take(usable)
            np.minimum.at(firsts, groups, usable)
            offers = firsts.take(self._group_at)
            for other in taken:
                offers[offers == other.take(self._rows)] = NO_VOLUME
            np.minimum.at(choice, self._rows, offers)
            if rounds_left:
                usable = usable[usable != firsts.take(groups)]
        return choice

    def _usable(self, claim: VolumeClaim) -> Mask:
        self._kept.catch_up()
        wanted = _modes(claim)
        suits = [each[:2] == wanted[:2] and each[2] >= wanted[2] for each in self._kinds]
        usable = self._is_free & self._selected_by(claim.selector)
        if not all(suits):
            usable &= np.array(suits).take(self._kind)
        usable[: bisect_left(self.volumes, claim.size_bytes, key=lambda v: v.size_bytes)] = False
        return usable

    def _selected_by(self, selector: Selector | None) -> Mask:
        if (selected := self._selected.get(selector)) is None:
            options = (
                [at for value in each.values for at in self._by_label.get((each.key, value), ())]
                for each in selector or ()
                if each.operator == "In"
            )
            selected = np.zeros_like(self._is_free)
            for at in min(options, key=len, default=range(len(self.volumes))):
                selected[at] = matches(selector, self.volumes[at].labels)
            keep(self._selected, selector, selected, MAX_CACHED_SELECTORS)
        return selected

    @cached_property
    def _by_label(self) -> dict[tuple[str, str], list[int]]:
        by_label: dict[tuple[str, str], list[int]] = {}
        for at, volume in enumerate(self.volumes):
            for label in volume.labels.items():
                by_label.setdefault(label, []).append(at)
        return by_label


def _modes(item: Volume | VolumeClaim) -> _Modes:
    return item.volume_mode, item.attributes_class, frozenset(item.access_modes)


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def _kept_volumes(pod: PodState) -> Iterable[str]:
    return (binding.volume for binding in pod.volumes if binding.volume is not None)


def _note_kept(positions: dict[str, int], is_free: Mask, name: str, is_kept: bool) -> None:
    if name in positions:
        is_free[positions[name]] = not is_kept
