"""The allocator's own search, asked about all the nodes instead of the best."""

import numpy as np

from headrace.core.engine.placement.node_scores import costs
from headrace.core.engine.placement.resource_fit import resource_checks
from headrace.core.engine.placement.search import MAX_LISTED, NodeSearch
from headrace.core.engine.placement.value_scores import losses
from headrace.core.ledger.devices.allocation import DeviceAllocation
from headrace.core.ledger.devices.partitioning import slices_misfit
from headrace.core.ledger.devices.selection import (
    SCORE_SCALE,
    allocate_devices,
    capacity_of,
    node_score,
    summed,
)
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.messages import wording
from headrace.core.projections.node_filters import Ints, causes
from headrace.core.projections.value.node_values import UNVALUED, cards_lost
from headrace.history.explain.model import Failure, NodeCount, NodeOption
from headrace_schemas.decisions import Cause, Verdict
from headrace_schemas.devices import REPLICA_DIALECTS, WHOLE_CARD_MILLI

MAX_RUNNERS_UP = 3


class NodeReport(NodeSearch):
    def count(self) -> NodeCount:
        columns, shape = self._state.columns, self._pod.shape
        outside = [check for check in self._checks if check.constraint == "Topology"]
        room = resource_checks(columns, shape, self._view)
        checks = [*columns.facts.admission(shape).checks, *outside, *room, *self._checks]
        present = columns.facts.labels.present
        return NodeCount(
            total=int(present.sum()),
            fitting=int(self._feasible().sum()),
            failed=tuple(map(_failure, causes(present, checks)[:MAX_LISTED])),
        )

    def best_first(self) -> list[NodeState]:
        rows = np.flatnonzero(self._feasible())
        keys = [ranking[rows] for ranking in reversed(self._rankings().values())]
        return [
            self._state.allocations.rows[row]
            for row in rows[np.lexsort(keys)][: MAX_RUNNERS_UP + 1]
        ]

    def option(self, node: NodeState, winner: NodeState | None = None) -> NodeOption:
        figures = self._figures(node)
        if winner is None:
            return NodeOption(node=node.name, figures=figures)
        rankings = self._rankings()
        lost_on = next(name for name, r in rankings.items() if r[node.row] != r[winner.row])
        if (
            lost_on in ("worth_lost", "policy")
            and self._pod.shape.wants_gpus
            and _kind_of(node) != _kind_of(winner)
        ):
            lost_on = "kind_of_gpu"
        elif lost_on in ("worth_lost", "policy"):
            best = self._figures(winner)
            lost_on = next((name for name in best if best[name] != figures.get(name)), lost_on)
        return NodeOption(node=node.name, figures=figures, lost_on=lost_on)

    @property
    def packs(self) -> bool:
        order = self._pod.shape.card_rules.node_order or self._state.policy.placement
        return order != "spread"

    def _rankings(self) -> dict[str, Ints]:
        """In the order in which they count. The lowest value wins."""
        columns, dislikes = self._state.columns, list(self._dislikes)
        first = {"failed_bind": dislikes.pop(0)} if self._pod.backoff and dislikes else {}
        last = {"topology": dislikes.pop()} if self._area.ranking is not None and dislikes else {}
        loss = losses(self._state, self._pod.shape, self._view)
        return {
            **first,
            **dict(zip(("preferences", "spread_constraint"), dislikes, strict=False)),
            **last,
            **({} if loss is None else {"worth_lost": loss}),
            "policy": costs(columns, self._pod.shape, self._view),
            "name": columns.facts.name_rank,
        }

    def _figures(self, node: NodeState) -> dict[str, float]:
        """What goes into the policy's cost of this node, weightiest first."""
        loss = losses(self._state, self._pod.shape, self._view)
        if loss is None or loss[node.row] == UNVALUED:
            return self._packing_figures(node)
        return {"worth_lost": cards_lost(int(loss[node.row]))} | self._packing_figures(node)

    def _packing_figures(self, node: NodeState) -> dict[str, float]:
        shape, view = self._pod.shape, self._view
        gpus = {"free_gpus": node.free_gpu_milli(view) / WHOLE_CARD_MILLI}
        cpu = {"free_cpu": node.free("cpu", view) / 1000}
        if not shape.wants_gpus:
            has_gpus = {"has_gpus": float(self._state.columns.has_cards()[node.row])}
            return has_gpus | (gpus if self.packs else {}) | cpu
        if node.dialect == "tke":
            capacity = summed([capacity_of(card) for card in node.cards])
            free = capacity.plus(summed(node.card_loads(view)), -1)
            return {"free_gpu_cores": free.cores, "free_gpu_memory_mib": free.memory_mib}
        if node.dialect == "hami":
            return {"hami_score": node_score(node.cards, node.card_loads(view)) / SCORE_SCALE}
        return self._card_figures(node) | gpus | cpu

    def _card_figures(self, node: NodeState) -> dict[str, float]:
        shape, view = self._pod.shape, self._view
        if shape.slices:
            waits = node.partitioning and slices_misfit(node, shape.slices, View.NOW)
            spare = node.capacity.gpu - sum(pod.allocation.charge for pod in node.pods_in(view))
            return {"needs_partition": float(bool(waits)), "spare_gpus": spare / WHOLE_CARD_MILLI}
        allocation = allocate_devices(node, shape, self._state.policy, view)
        if shape.is_fraction and self.packs and isinstance(allocation, DeviceAllocation):
            free = node.free_per_card(view)
            return {
                "free_on_card": min(free[index] for index in allocation.cards) / WHOLE_CARD_MILLI
            }
        return {}


def _kind_of(node: NodeState) -> int:
    """A pod that would do with any GPU goes to plain cards first, and to parts of one last."""
    return 2 if node.dialect in REPLICA_DIALECTS else int(node.dialect == "hami")


def _failure(cause: Cause) -> Failure:
    message = wording(Verdict(reason="PodSchedulingErrors", causes=(cause,)))
    message = message.removeprefix(f"0/{cause.nodes} nodes fit: {cause.nodes} ")
    # The core keeps a starving job's nodes from others as it keeps a job within its domain.
    if (cause.constraint, cause.subject) == ("Topology", ""):
        message = "kept for a job that has waited longer"
    return Failure(**dict(cause), message=message)
