"""One pod's sets of victims on all nodes, the cheapest first, with a look at as few as will do."""

from collections.abc import Callable, Iterable
from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.placement.claims import devices_key
from headrace.core.engine.preemption.candidate_nodes import NO_VICTIMS
from headrace.core.engine.preemption.victim_sets import VictimSet, VictimSets
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_masks import Ints, Mask

# For one pod. Past these, the cheapest so far is taken, though another might be cheaper.
MAX_COMPARED_NODES = 16
MAX_COMPARING_EFFORT = 10_000
# In a row. Past this many, ever more nodes are skipped, to sample the rest.
MAX_FAILED_NODES = 32
# On one node, for one pod.
MAX_FAILED_SETS = 16


class Ranking:
    """For one shape in one area, each node's true score or an estimate, in the order of names."""

    def __init__(
        self, cycle: Cycle, shape: Shape, sets: VictimSets, scores: Ints, nodes: Mask, unplaced: int
    ) -> None:
        columns, self._trial = cycle.state.columns, cycle.trial
        self.sets, self.pool, self.nodes, self.unplaced = sets, sets.pool, nodes, unplaced
        self._changed, self._mark = columns.changed_nodes, columns.changed_nodes.mark
        self._devices_now = partial(devices_key, columns, shape)
        self._devices = self._devices_now()
        self._name_rank = columns.facts.name_rank
        self._scores = scores.take(columns.facts.rows_by_name)
        self.known_sets: dict[int, list[VictimSet]] = {}
        """By row, of nodes whose sets depend on no other node. Call `scores` first."""

    def scores(self) -> Ints:
        """A node that has changed may cost anything, so it is the first to be looked at."""
        if self._mark != self._changed.mark:
            rows, self._mark = self._changed.since(self._mark), self._changed.mark
            # What a shared claim has been given matters on every node.
            if self._devices != (devices := self._devices_now()):
                rows, self._devices = None, devices
            for row in range(len(self.nodes)) if rows is None else rows:
                if self.nodes[row]:
                    self._scores[self._name_rank[row]] = 0
                    self.known_sets.pop(row, None)
        return self._scores

    def note(self, name_rank: int, score: int) -> None:
        scores = self.scores()
        self._trial.on_roll_back(lambda: scores.__setitem__(name_rank, 0))
        scores[name_rank] = score


class Option(NamedTuple):
    score: int
    last_ties: int
    name_rank: int
    serial: int
    node: NodeState
    victims: VictimSet


SetsOn = Callable[[NodeState, bool], Iterable[tuple[int, VictimSet]]]
"""A node's sets with their scores: counted, or else by trial."""


class Options:
    """It looks at nodes in the order of their estimates, until none could beat the best so far."""

    def __init__(
        self, cycle: Cycle, scores: Ints, sets_on: SetsOn, ranking: Ranking, keeps_scores: bool
    ) -> None:
        self._cycle, self._scores, self._sets_on = cycle, scores, sets_on
        self._ranking, self._keeps_scores = ranking, keeps_scores
        self._heap: list[Option] = []
        self._failures: dict[int, int] = {}
        self._tried: set[int] = set()
        self._serial = self._misses = 0
        self.is_misled = False
        """The estimates have proved to be of little use."""

    def next(self, most_gpus: int, patient: bool) -> Option | None:
        """None if there is no other or, unless it is `patient`, as soon as it is misled."""
        scores, heap, cycle = self._scores, self._heap, self._cycle
        last_effort, compared = cycle.effort + MAX_COMPARING_EFFORT, 0
        while (score := scores.item(rank := int(scores.argmin()))) < NO_VICTIMS:
            if self._ranking.pool.costs.gpus_in(score) > most_gpus:
                break
            if heap and (score, 0, rank) > heap[0][:3]:
                break
            is_enough = heap and (compared >= MAX_COMPARED_NODES or cycle.effort > last_effort)
            self.is_misled = (
                score < heap[0].score if is_enough else self._misses >= MAX_FAILED_NODES
            )
            if self.is_misled and not patient:
                return None
            if is_enough:
                break
            scores[rank], compared = NO_VICTIMS, compared + 1
            self._look_at(rank, by_trial=False)
            self._note(rank)
        self.is_misled = False
        return heappop(heap) if heap else None

    def succeeded(self) -> None:
        self._misses = 0

    def failed(self, option: Option, fitted: bool) -> None:
        rank = option.name_rank
        self._failures[rank] = self._failures.get(rank, 0) + 1
        if self._failures[rank] >= MAX_FAILED_SETS or self._misses >= MAX_FAILED_NODES:
            self._heap[:] = sorted(each for each in self._heap if each.name_rank != rank)
        elif not fitted and rank not in self._tried:
            self._tried.add(rank)
            self._look_at(rank, by_trial=True)
        self._note(rank)

    def _look_at(self, rank: int, by_trial: bool) -> None:
        columns = self._cycle.state.columns
        node = columns.nodes[columns.facts.rows_by_name[rank]]
        for score, victims in self._sets_on(node, by_trial):
            self._serial += 1
            heappush(
                self._heap, Option(score, victims.last_ties, rank, self._serial, node, victims)
            )

    def _note(self, rank: int) -> None:
        score = min((o.score for o in self._heap if o.name_rank == rank), default=NO_VICTIMS)
        if self._keeps_scores:
            self._ranking.note(rank, score)
        self._misses += score == NO_VICTIMS
        if score == NO_VICTIMS and (past := self._misses - MAX_FAILED_NODES) > 0:
            self._scores[np.argsort(self._scores, kind="stable")[: past**2]] = NO_VICTIMS
