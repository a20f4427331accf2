"""The victims that bring a job's queues within their limits, wherever those victims run."""

import numpy as np

from headrace.core.engine.cycle_state import Batch
from headrace.core.engine.preemption.candidate_nodes import Estimates, positions_in_runs
from headrace.core.engine.preemption.candidates import Candidates, Pool
from headrace.core.engine.preemption.losses import Losses
from headrace.core.engine.preemption.rules import Preemptor
from headrace.core.engine.preemption.running_jobs import MOST_AMOUNT
from headrace.core.engine.preemption.victim_sets import Shortage, VictimSets
from headrace.core.projections.jobs import job_of
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.queue_info import Excess

# Of the victims of each size, beyond those that would do by themselves.
MAX_SPARE_VICTIMS = 32
# Whole sets that are not allowed. After that, victims are taken one by one.
MAX_FAILED_SETS = 16


class QueueLimits:
    def __init__(self, preemptor: Preemptor, candidates: Candidates, losses: Losses) -> None:
        self._preemptor, self._candidates, self._losses = preemptor, candidates, losses
        self._cycle = preemptor.cycle

    def could_be_met(self, pods: Mask) -> bool:
        found = self._preemptor.shortfall()
        return found is None or int(self.amounts(found[0])[pods].sum()) >= found[1]

    def least_gpus(self, pool: Pool) -> int:
        """That meeting them must cost."""
        if (found := self._preemptor.shortfall()) is None or found[0].resource or found[0].bound:
            return 0
        return found[1] - int(self.amounts(found[0])[pool.pods & (pool.costs.gpus == 0)].sum())

    def meet(self, pods: Mask) -> bool:
        while found := self._preemptor.shortfall():
            if not self._ease(*found, self._candidates.draw_up(pods)):
                return False
        return self._preemptor.is_within_limits()

    def amounts(self, found: Excess) -> Ints:
        """By how much each pod's going would ease it."""
        columns = self._candidates.columns
        amounts = np.array([min(found.amount(each), MOST_AMOUNT) for each in columns.charges])
        helps = np.array([*(found.queue in leaf.path for leaf in columns.leaves), False])
        counts = helps[columns.leaf] & ~(found.of_quota & columns.is_preemptible)
        return np.asarray(amounts[columns.kind] * counts)

    def _ease(self, found: Excess, amount: int, pool: Pool) -> bool:
        """Return whether anybody went."""
        sets, pods = VictimSets(self._cycle, self._candidates, pool), self._few(found, amount, pool)
        shortage = Shortage(amount, lambda pod: found.amount(pod.charge))
        if any(self._take(each.pods) for each in sets.covering(shortage, pods)[:MAX_FAILED_SETS]):
            return True
        is_eased = False
        for pod in sets.cheapest_first(pods):
            if (now := self._preemptor.shortfall()) and now[0] == found:
                is_eased |= bool(self._candidates.among([pod], pool)) and self._take([pod])
        return is_eased

    def _few(self, found: Excess, amount: int, pool: Pool) -> Batch:
        """Of each size, the cheapest candidates that would help."""
        candidates, amounts = self._candidates, self.amounts(found)
        picks = np.flatnonzero(pool.pods & candidates.in_place() & (amounts > 0))
        if len(picks) > MAX_SPARE_VICTIMS:
            picks = picks[pool.promising[picks]]
            estimates = Estimates(self._cycle.state, candidates, pool.pods)
            scores, sizes = estimates.of_pods(picks, amounts, pool)
            order = np.lexsort((scores, sizes))
            picks, scores, sizes = picks[order], scores[order], sizes[order]
            # Those of one size and score are kept or dropped together, since they have no order.
            rank = positions_in_runs(sizes)
            rank -= positions_in_runs(np.cumsum((np.diff(scores, prepend=-1) != 0) | (rank == 0)))
            picks = picks[rank < amount // amounts[picks] + MAX_SPARE_VICTIMS]
        return candidates.among((candidates.columns.pods[at] for at in picks.tolist()), pool)

    def _take(self, pods: Batch) -> bool:
        jobs = list(dict.fromkeys(map(job_of, pods)))
        return self._cycle.trial.attempt(self._losses.evict, jobs, pods)
