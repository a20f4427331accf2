"""Reclaim between two sibling queues of which either has quotas by GPU model.

Each model is judged by itself. A queue keeps what is within its quota for a model, however much it
borrows of others, and may take that much back.
"""

from enum import IntEnum

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.gpu_models import ALLOCATED
from headrace.core.engine.model_shares import NO_SHARE
from headrace.core.ledger.resources import Resources
from headrace.core.message_texts import gpus
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import gpus_by_flavor


class Claim(IntEnum):
    """What a queue's use of a model is within."""

    NONE = 0
    FAIR_SHARE = 1
    GENERAL_QUOTA = 2
    MODEL_QUOTA = 3


class ReclaimByModel:
    """For one batch. Make it before the trial holds any part of its search."""

    def __init__(self, cycle: Cycle, leaf: QueueShares, batch: Batch, wanted: Resources) -> None:
        assert cycle.charges.models is not None
        self._models, self._shares = cycle.charges.models, cycle.model_shares
        self._leaf, self._batch, self._wanted = leaf, batch, wanted
        choices = self._models.choices(batch) if wanted.gpu else []
        self._at_first = {q: {m: self._claim(q, m, 1) for m in choices} for q in leaf.path}

    def is_within_share(self) -> bool:
        """Whether its queue's quotas and shares of the models that it could use add up to it."""
        rooms = map(self.headroom, self._at_first[self._leaf])
        return sum(max(0, room) for room in rooms) >= self._wanted.gpu

    def shortfall(self) -> str:
        """Why it is not."""
        has = self._leaf.allocated
        each = (
            f"{gpus(_amount(has, m))} of {gpus(max(0, _amount(has, m) + self.headroom(m)))} "
            f"{m or 'of no known model'}"
            for m in self._at_first[self._leaf]
        )
        return f"its queue has too little left of its share: it has {', '.join(each)}"

    def headroom(self, model: str) -> int:
        return max(self._quota_left(self._leaf, model), self._share_left(self._leaf, model))

    def has_too_many(
        self,
        ours: QueueShares,
        theirs: QueueShares,
        allocated: Resources,
        lost: Resources,
        claim: Claim | None,
        is_placed: bool,
    ) -> bool:
        """Whether their side, with so much allocated, is over for a model of what it loses.

        Unless its `claim` is given, a batch that `is_placed` is judged by the models that it has
        been given so far, and any other by those that it could be.
        """
        claims = self._at_first[ours] if claim is None else {}
        given = {m for pod in self._batch if pod.node for m, _ in gpus_by_flavor(pod.charge)}
        if is_placed and given and claim is None:
            claims = dict.fromkeys(given, min(self._claim(ours, model, 0) for model in given))
        models = [model for model, _ in gpus_by_flavor(lost if lost.gpu else allocated)]
        if shared := [model for model in models if model in claims]:
            return any(self._yields(ours, theirs, allocated, m, claims[m], True) for m in shared)
        # It goes for a limit, or for something else than its GPUs.
        if claim is None:
            claim = min(max(claims.values(), default=Claim.NONE), Claim.GENERAL_QUOTA)
        return any(self._yields(ours, theirs, allocated, model, claim, False) for model in models)

    def _yields(
        self,
        ours: QueueShares,
        theirs: QueueShares,
        allocated: Resources,
        model: str,
        claim: Claim,
        is_wanted: bool,
    ) -> bool:
        if self._models.own_quota_left(theirs, model, allocated) >= 0:
            return claim is Claim.MODEL_QUOTA and any(
                each.used(lambda q: allocated if q is theirs else q.allocated) > each.bound.amount
                for each in self._models.unpromised(theirs, model)
            )
        if claim is not Claim.FAIR_SHARE:
            return claim is not Claim.NONE
        share, has = self._shares.get((theirs, model), NO_SHARE), _amount(allocated, model)
        if has <= share.fair:
            return False
        if not is_wanted or ours.priority != theirs.priority or not theirs.weight_milli.gpu:
            return True
        # Shares move as evicted pods come to ask for other models. So each reclaim must also leave
        # the borrowing more even than it was, which cannot go on for ever.
        deserved = self._shares.get((ours, model), NO_SHARE).deserved
        borrowed = _amount(ours.allocated, model) - deserved
        return borrowed * theirs.weight_milli.gpu < (has - share.deserved) * ours.weight_milli.gpu

    def _claim(self, queue: QueueShares, model: str, more: int) -> Claim:
        if self._quota_left(queue, model) >= more:
            is_named = any(quota.covers(model) for quota in queue.model_quotas)
            return Claim.MODEL_QUOTA if is_named else Claim.GENERAL_QUOTA
        return Claim.FAIR_SHARE if self._share_left(queue, model) >= more else Claim.NONE

    def _quota_left(self, queue: QueueShares, model: str) -> int:
        unpromised = self._models.unpromised(queue, model)
        own = self._models.own_quota_left(queue, model, queue.allocated)
        return min([own, *(each.bound.amount - each.used(ALLOCATED) for each in unpromised)])

    def _share_left(self, queue: QueueShares, model: str) -> int:
        """A quota over several models is in the share of each, until one of them uses it."""
        share, has = self._shares.get((queue, model), NO_SHARE), _amount(queue.allocated, model)
        deserved = max(0, has + self._models.own_quota_left(queue, model, queue.allocated))
        return min(share.fair, deserved + max(0, share.fair - share.deserved)) - has


def _amount(resources: Resources, model: str) -> int:
    return dict(gpus_by_flavor(resources)).get(model, 0)
