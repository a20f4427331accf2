"""Whether a node has room for a shape: GPUs, other resources and host ports."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from headrace.core.devices.offers import most_pods
from headrace.core.nodes import View
from headrace.core.placement.checks import Check, Ints
from headrace.core.placement.columns import Columns
from headrace.core.placement.gpus import needs_offers, offer_checks, offers, reservation_checks
from headrace.core.shapes import Shape
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI
from headrace_schemas.rules import HostPort

Rows = Ints | slice
ALL_ROWS = slice(None)
# Small enough that a sum over all nodes cannot overflow.
_MANY = 1 << 31


def room_checks(
    columns: Columns, shape: Shape, view: View, rows: Rows = ALL_ROWS
) -> Iterator[Check]:
    if needs_offers(columns, shape):
        yield from offer_checks(columns, offers(columns, shape, view)[rows])
    elif shape.card_count:
        usable = _usable_gpu_milli(columns, shape, view, rows)
        # No node has more, and a larger number might not fit the column's integers.
        needed = min(shape.gpu_milli, (MAX_CARDS_PER_NODE + 1) * WHOLE_CARD_MILLI)
        yield Check("Gpus", "", usable >= needed, shape.gpu_milli, usable)
    if not needs_offers(columns, shape):
        yield from reservation_checks(columns, shape, view, rows)
    for resource, amount in shape.requests:
        free = columns.free(resource, view)[rows]
        passes = free >= amount
        # On a node that is cut on demand, its offer speaks for slices, and not its allocatable.
        if shape.has_slice(resource):
            passes |= columns.is_partitioned()[rows]
        yield Check("Resource", resource, passes, amount, free)
    for port in shape.needs.host_ports or ():
        yield _port_check(columns, port, view, rows)


def slots(columns: Columns, shape: Shape, view: View) -> Ints:
    """At most how many pods of this shape each node could take."""
    most = columns.facts.admission(shape).passes * np.int64(_MANY)
    for resource, amount in shape.requests:
        each = columns.free(resource, view) // amount
        if shape.has_slice(resource):
            each = np.where(columns.is_partitioned(), _MANY, each)
        most = np.minimum(most, each)
    if needs_offers(columns, shape):
        measure = partial(most_pods, shape=shape, policy=columns.policy, view=view)
        most = np.minimum(most, columns.per_node(("most pods", shape.gpu_needs, view), measure))
    elif shape.card_count:
        shares = (np.maximum(columns.free_per_card(view), 0) // shape.card_milli).sum(axis=1)
        most = np.minimum(most, shares // shape.card_count)
    return np.asarray(most)


def _usable_gpu_milli(columns: Columns, shape: Shape, view: View, rows: Rows) -> Ints:
    """How much of its request each node could give, on the cards that suit it best."""
    cards = columns.free_per_card(view)[rows]
    if shape.card_milli == WHOLE_CARD_MILLI:
        usable = (cards == WHOLE_CARD_MILLI).sum(axis=1) * WHOLE_CARD_MILLI
    else:
        roomiest = np.sort(cards, axis=1, kind="stable")[:, -shape.card_count :]
        usable = np.minimum(roomiest, shape.card_milli).sum(axis=1)
    in_all = columns.per_node(("cards in all", view), lambda host: host.room(view).cards_milli)
    capped: Ints = np.minimum(usable, in_all[rows])
    return capped


def _port_check(columns: Columns, port: HostPort, view: View, rows: Rows) -> Check:
    taken = columns.per_node((port, view), lambda host: host.port_taken(port, view))
    return Check("HostPort", f"{port.port}/{port.protocol}", ~taken[rows])
