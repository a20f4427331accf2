"""Why nobody is evicted for a pending job, where no search has met a particular obstacle."""

from functools import cached_property

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.demand import most_for_one_job
from headrace.core.engine.empty_cluster import EmptyCluster
from headrace.core.engine.preemption.rules import Preemptor, Reclaim
from headrace.core.engine.queue_order import Attempt
from headrace.core.engine.reservations import fits_open_node
from headrace.core.engine.work_limits import PODS_GLANCED_PER_EFFORT
from headrace.core.ledger.nodes import EMPTY
from headrace.core.ledger.resources import RESOURCES, plus, within
from headrace.core.message_texts import queue_amount
from headrace.core.projections.grouping import PREEMPTIBILITY_LABEL
from headrace.core.projections.jobs import NON_PREEMPTIBLE_PRIORITY, Job
from headrace.core.projections.queue_info import QueueShares

_LEAD = "Nobody is evicted for it"
_NONE = "runs no preemptible job"
_WHICH = (
    f"jobs of priority {NON_PREEMPTIBLE_PRIORITY} or more are not preemptible, "
    f"unless labelled {PREEMPTIBILITY_LABEL}: preemptible"
)


class Refusals:
    """Valid once the cycle will place nothing more."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._empty = cycle, EmptyCluster(cycle.state)
        self._lowest: dict[str, int | None] = {}
        self._of_others: dict[tuple[QueueShares, object], str | None] = {}

    def infeasible(self, job: Job, batch: Batch) -> str | None:
        """This goes before any other note, since no eviction could ever help."""
        if batch[0] in self._empty.infeasible_pods(job):
            return "It would not fit even if the cluster were empty"
        return None

    def of(self, attempt: Attempt) -> str:
        state, (job, batch, leaf) = self._cycle.state, attempt
        if not state.policy.evictions:
            return f"{_LEAD}, since evictions are turned off"
        if not job.spec.preempts or any(p.membership.never_preempts for p in job.live.values()):
            return f"{_LEAD}, since its preemptionPolicy is Never"
        preemptor = Preemptor(self._cycle, attempt)
        if not within(preemptor.wanted, most_for_one_job(leaf, job.spec.preemptible)):
            return f"{_LEAD}, since it is too large for its queue by itself"
        if state.catalog.reservations and not fits_open_node(state, batch[0], EMPTY, evicts=True):
            return f"{_LEAD}, since the nodes that it could use are reserved, or soon will be"
        grounds = self._by_priority(preemptor), self._by_share(preemptor)
        return f"{_LEAD}: {'; '.join(filter(None, grounds))}"

    def _by_priority(self, preemptor: Preemptor) -> str:
        leaf, below = preemptor.leaf, f"below its priority of {preemptor.priority}"
        lowest = self._lowest_priority(leaf)
        has_lower = lowest is not None and lowest < preemptor.priority
        if preemptor.by_pod:
            if has_lower:
                return f"the pods {below} would not free enough where it can run"
            return f"none of Headrace's running pods is {below}"
        if has_lower:
            return f'the preemptible jobs {below} in queue "{leaf.name}" would not free enough'
        found = f'queue "{leaf.name}" {_NONE} {below}'
        may_outrank = preemptor.priority > NON_PREEMPTIBLE_PRIORITY
        return f"{found} ({_WHICH})" if may_outrank and any(leaf.non_preemptible.basic) else found

    def _lowest_priority(self, leaf: QueueShares) -> int | None:
        if leaf.name not in self._lowest:
            jobs = self._cycle.state.job_index.preemptible.get(leaf.name, {}).values()
            self._cycle.shared_effort += len(jobs) // PODS_GLANCED_PER_EFFORT
            self._lowest[leaf.name] = min([job.spec.priority for job in jobs], default=None)
        return self._lowest[leaf.name]

    def _by_share(self, preemptor: Preemptor) -> str | None:
        """None if there is no other queue to reclaim from, or a limit is in the way."""
        leaf, wanted = preemptor.leaf, preemptor.wanted
        is_capped = preemptor.is_capped or self._cycle.charges.refusal_by_model(
            preemptor.batch, leaf, wanted
        )
        if is_capped or not any(each is not leaf for each in self._using):
            return None
        rule = Reclaim(preemptor)
        if leaf.is_spent and wanted.gpu and not rule.applies():
            return "its queue's budget is spent, so it gets only idle GPUs"
        if rule.own_models and not rule.applies():
            return rule.own_models.shortfall()
        if not rule.applies():
            after, share = plus(leaf.allocated, wanted).basic, leaf.fair_share.basic
            for index in range(1) if wanted.gpu else range(1, len(RESOURCES)):
                if after[index] > share[index]:
                    name = RESOURCES[index]
                    has, may = (queue_amount(name, each[index]) for each in (after, share))
                    return f"its queue would have {has} {name}, above its fair share of {may}"
        if (key := (leaf, wanted)) not in self._of_others:
            self._of_others[key] = self._by_others(rule)
        return self._of_others[key]

    def _by_others(self, rule: Reclaim) -> str:
        self._cycle.effort += len(self._using) // PODS_GLANCED_PER_EFFORT
        over = [q for q in self._using if q is not rule.leaf and rule.may_take_from(q)]
        if not over:
            return "no other queue is above its share"
        preemptible = self._cycle.state.job_index.preemptible
        if not (queue := next((q for q in over if preemptible.get(q.name)), None)):
            return f'queue "{over[0].name}" is above its share, but {_NONE} ({_WHICH})'
        return f'what queue "{queue.name}" has above its share would not free enough'

    @cached_property
    def _using(self) -> list[QueueShares]:
        """The leaves that have something to lose."""
        queues = self._cycle.tree.queues.values()
        return [queue for queue in queues if not queue.children and any(queue.allocated.basic)]
