"""`binpack` and `spread`, for many nodes at once. Ties under `value` go by `binpack`."""

import numpy as np

from headrace.core.nodes import View
from headrace.core.placement import gpus
from headrace.core.placement.checks import Ints, passing
from headrace.core.placement.columns import Columns
from headrace.core.placement.gpus import CARD_SHIFT, CPU_BITS
from headrace.core.placement.room import room_checks
from headrace.core.shapes import Shape
from headrace_schemas.devices import WHOLE_CARD_MILLI

UNFIT = int(np.iinfo(np.int64).max)
MOST_CPU = (1 << CPU_BITS) - 1


def column_of_costs(columns: Columns, shape: Shape, view: View, rows: Ints) -> Ints:
    admitted = columns.facts.admission(shape).passes[rows]
    fits = passing(admitted, room_checks(columns, shape, view, rows))
    return np.where(fits, _cost(columns, shape, view, rows), UNFIT)


def _cost(columns: Columns, shape: Shape, view: View, rows: Ints) -> Ints:
    spread = gpus.spreads(shape, columns.policy)
    cpu: Ints = np.minimum(columns.free("cpu", view)[rows], MOST_CPU)
    room: Ints = (columns.free_gpu_milli(view)[rows] << CPU_BITS) + cpu
    if not shape.wants_gpus:
        # Under either policy, work without GPUs keeps off the nodes that have them.
        on_gpu_node = columns.has_cards()[rows].astype(np.int64) << CARD_SHIFT
        return on_gpu_node + (-cpu if spread else room)
    room = -room if spread else room
    if gpus.needs_offers(columns, shape):
        table = gpus.offers(columns, shape, view)[rows]
        return table[:, gpus.RANK] + np.where(table[:, gpus.RANK_IS_ALL], 0, room)
    if spread or not shape.is_fraction:
        return room
    # A share fills the tightest card anywhere before it opens a fresh one.
    cards = columns.free_per_card(view)[rows]
    tightest: Ints = np.where(cards >= shape.card_milli, cards, WHOLE_CARD_MILLI).min(axis=1)
    return (tightest << CARD_SHIFT) + room
