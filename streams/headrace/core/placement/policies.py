"""`binpack` and `spread`: which of the nodes that fit is best, and which of its cards."""

import numpy as np

from headrace.core.nodes import NodeState, View
from headrace.core.placement.checks import Ints, passing
from headrace.core.placement.columns import Columns
from headrace.core.placement.room import room_checks
from headrace.core.shapes import Shape
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import Placement

UNFIT = np.iinfo(np.int64).max

# A cost is three fields of one integer, compared in turn: card, free GPUs, free CPU.
_CPU_BITS = 30
_GPU_BITS = 20
_CARD_SHIFT = _CPU_BITS + _GPU_BITS


def costs(columns: Columns, shape: Shape, placement: Placement, view: View) -> Ints:
    """Each node's cost for this shape, lowest best. `UNFIT` where it is barred or has no room."""

    def compute(changed: list[int]) -> Ints:
        rows = np.array(changed, np.int64)
        admitted = columns.facts.admission(shape).passes[rows]
        fits = passing(admitted, room_checks(columns, shape, view, rows))
        return np.where(fits, _cost(columns, shape, placement, view, rows), UNFIT)

    return columns.column((shape, placement, view), compute)


def choose_cards(
    host: NodeState, shape: Shape, placement: Placement, view: View
) -> tuple[int, ...]:
    """Fewer than the shape needs, if the node has no more."""
    if not shape.card_count:
        return ()
    direction = 1 if placement == "binpack" else -1
    # A pod that has to wait anyway takes the cards being vacated, and leaves the idle ones.
    vacated = host.leaving.card_milli
    best_first = sorted(
        (direction * free, index not in vacated, index)
        for index, free in enumerate(host.free_per_card(view))
        if free >= shape.card_milli
    )
    return tuple(sorted(index for *_, index in best_first[: shape.card_count]))


def _cost(columns: Columns, shape: Shape, placement: Placement, view: View, rows: Ints) -> Ints:
    cpu: Ints = np.minimum(columns.free("cpu", view)[rows], (1 << _CPU_BITS) - 1)
    gpus: Ints = columns.free_gpu_milli(view)[rows] << _CPU_BITS
    if not shape.card_count:
        # Under either policy, work without GPUs keeps off the nodes that have them.
        on_gpu_node = columns.has_cards()[rows].astype(np.int64) << _CARD_SHIFT
        return on_gpu_node + (gpus + cpu if placement == "binpack" else -cpu)
    if placement == "spread":
        return -(gpus + cpu)
    if shape.card_milli == WHOLE_CARD_MILLI:
        return gpus + cpu
    # A share fills the tightest card anywhere before it opens a fresh one.
    cards = columns.free_per_card(view)[rows]
    tightest: Ints = np.where(cards >= shape.card_milli, cards, WHOLE_CARD_MILLI).min(axis=1)
    return (tightest << _CARD_SHIFT) + gpus + cpu
