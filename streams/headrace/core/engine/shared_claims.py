"""Quotas and limits for the pods that use a claim that another pod pays for.

Such a pod costs nothing, but its devices stay taken for as long as it runs, and it may come to pay.
"""

from collections.abc import Iterable, Iterator

from headrace.core.ledger.dra.claims import Claims, held_by
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, Resources, plus
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.queue_info import Excess, QueueShares, over_limit, over_quota

Unpaid = dict[QueueShares, Resources]


def count_all_unpaid(claims: Claims, tree: QueueTree) -> None:
    """Call after the tree's tally."""
    for key, claim in claims.by_key.items():
        if len(claim.holders) > 1:
            set_unpaid(tree, key, unpaid(claims, tree, key))


def unpaid(claims: Claims, tree: QueueTree, key: str) -> Unpaid:
    """The claim's GPUs, in each queue whose non-preemptible pods keep them without paying."""
    keepers = [pod for pod in _holders(claims, key) if _is_non_preemptible(pod)]
    payers = [pod for pod in keepers if held_by(pod, key).pays]
    queues = _queues(tree, keepers) - _queues(tree, payers)
    return dict.fromkeys(queues, _gpus(keepers[0], key)) if queues else {}


def set_unpaid(tree: QueueTree, key: str, new: Unpaid) -> None:
    for sign, amounts in ((-1, tree.unpaid.pop(key, {})), (+1, new)):
        for queue, gpus in amounts.items():
            queue.non_preemptible = plus(queue.non_preemptible, gpus, sign)
    if new:
        tree.unpaid[key] = new


def excesses(
    claims: Claims, tree: QueueTree, batch: list[PodState], leaf: QueueShares
) -> Iterator[tuple[Excess, Resources]]:
    """What the batch would pass if it paid, in the queues where those GPUs do not count yet."""
    keys = sorted({need.key for pod in batch for need in pod.shape.claims if need.key})
    new_to_limits, new_to_quotas = Unpaid(), Unpaid()
    for key in keys:
        if holders := _holders(claims, key):
            payers = (pod for pod in holders if held_by(pod, key).pays)
            counting = [(new_to_limits, _queues(tree, payers))]
            if _is_non_preemptible(batch[0]):
                keepers = filter(_is_non_preemptible, holders)
                counting.append((new_to_quotas, _queues(tree, keepers)))
            for new, counted in counting:
                for queue in set(leaf.path) - counted:
                    new[queue] = plus(new.get(queue, NOTHING), _gpus(holders[0], key))
    for test, new in ((over_limit, new_to_limits), (over_quota, new_to_quotas)):
        for queue in filter(new.__contains__, leaf.path):
            if (found := test(queue, new[queue], new[queue])) and found.queue is queue:
                yield found, new[queue]


def _holders(claims: Claims, key: str) -> list[PodState]:
    claim = claims.by_key.get(key)
    return [pod for _, pod in sorted(claim.holders.items()) if not pod.leaving] if claim else []


def _is_non_preemptible(pod: PodState) -> bool:
    return pod.job is not None and not pod.job.spec.preemptible


def _queues(tree: QueueTree, pods: Iterable[PodState]) -> set[QueueShares]:
    leaves = (tree.charged_for(pod.job) for pod in pods if pod.job)
    return {queue for leaf in leaves if leaf for queue in leaf.path}


def _gpus(holder: PodState, key: str) -> Resources:
    gpus = held_by(holder, key).gpus
    return NOTHING.with_gpus(sum(milli for _, milli in gpus), gpus)
