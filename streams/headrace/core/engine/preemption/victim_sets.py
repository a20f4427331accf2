"""The sets of victims that would each make room for a pod on one node, or ease a queue's limit."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.placement.affinity_and_spread import Conflict
from headrace.core.engine.placement.search import placement_on
from headrace.core.engine.preemption.candidates import Candidates, Pool
from headrace.core.engine.preemption.victims import Victim, Victims, useless_without
from headrace.core.engine.work_limits import PLACEMENT_EFFORT, POD_EFFORT
from headrace.core.ledger.device_model import LOADED
from headrace.core.ledger.nodes import LATER, NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape, plus, total, within
from headrace.core.projections.device_use import dra_cards
from headrace.core.projections.jobs import Job, job_of

# Partial sets that are looked at for one node, on top of one for each kind of victim.
MAX_PARTIAL_SETS = 256
# Of each number of shared cards that could be cleared.
MAX_CHOICES_OF_CARDS = 10


class Shortage(NamedTuple):
    amount: int
    eased_by: Callable[[PodState], int]


class VictimSet(NamedTuple):
    pods: Batch
    lost: Batch
    """Those, and the pods of their gangs that go with them."""
    gpus: int
    ties: int
    last_ties: int


class VictimSets:
    def __init__(
        self, cycle: Cycle, candidates: Candidates, pool: Pool, by_labels: bool = False
    ) -> None:
        self._cycle, self._candidates, self.pool = cycle, candidates, pool
        self._position = candidates.columns.position
        self._gpus, self._ties = pool.costs.gpus.data, pool.costs.ties.data
        self._last_ties = pool.costs.last_ties.data
        self._in_order: dict[NodeState, Batch] = {}
        """Each node's candidates, with those that have been taken since."""
        self._by_labels = by_labels
        """The preemptor may need one victim's labels and not another's."""

    def on(
        self, node: NodeState, pod: PodState, conflicts: Sequence[Conflict], by_trial: bool
    ) -> list[VictimSet]:
        """Counted, where counting can tell. The pod may then still not fit, for other reasons."""
        self._cycle.effort += POD_EFFORT * len(node.pods)
        pods, shape = self._candidates_on(node), pod.shape
        shortages = _shortages(node, shape)
        for conflict in conflicts:
            if (excess := conflict.excess.item(node.row)) > 0:
                rivals = dict.fromkeys(self._rivals(conflict, node))
                shortages.append(Shortage(excess, rivals.__contains__))
                pods = self.cheapest_first(list({*pods, *rivals}))
        if not by_trial and (counted := self._counted(node, shape, shortages, pods)) is not None:
            return self._priced(counted)
        found = self._priced(self._covers([*_in_all(node, shape), *shortages], pods))
        return self._priced(self._tried(node, pod, pods, found[0].pods)) if found else []

    def covering(self, shortage: Shortage, pods: Batch) -> list[VictimSet]:
        """The sets of these that end it, the cheapest first."""
        return self._priced(self._covers([shortage], self.cheapest_first(pods)))

    def _candidates_on(self, node: NodeState) -> Batch:
        if (pods := self._in_order.get(node)) is not None:
            return self._candidates.not_taken(pods)
        pods = self.cheapest_first(self._candidates.among(node.pods.values(), self.pool))
        self._cycle.trial.put(self._in_order, node, pods)
        return pods

    def _counted(
        self, node: NodeState, shape: Shape, shortages: list[Shortage], pods: Batch
    ) -> list[Batch] | None:
        """None if only a trial can tell whether the node would have the devices."""
        if shape.claims or (shape.extended and node.served_by_claim(shape)):
            return None
        if not shape.card_count:
            is_partitioned = shape.slices and node.partitioning
            return None if is_partitioned else self._covers(shortages, pods)
        if not (shape.is_simple and node.is_only_counted) or LOADED in node.used(LATER):
            return None
        shares = [pod for pod in node.pods.values() if pod.shape.is_fraction and not pod.vacates]
        if not shares:
            return self._covers([*_in_all(node, shape), *shortages], pods)
        free = node.free_per_card(LATER)
        if (lacking := shape.card_count - sum(each >= shape.card_milli for each in free)) <= 0:
            return self._covers(shortages, pods)
        if shape.card_count == 1:
            cards = (
                Shortage(shape.card_milli - left, partial(_milli_of, node.name, index))
                for index, left in enumerate(free)
            )
            return [each for card in cards for each in self._covers([card, *shortages], pods)]
        if shape.is_fraction or any(len(pod.cards) > 1 for pod in shares):
            return None
        return list(self._with_cards(node, lacking, shares, shortages, pods))

    def _with_cards(
        self, node: NodeState, lacking: int, shares: Batch, shortages: list[Shortage], pods: Batch
    ) -> Iterator[Batch]:
        """Each clears some shared cards, and takes the rest of the whole ones from other pods."""
        kept = {pod.cards for pod in shares if pod not in pods}
        by_card: dict[tuple[int, ...], Batch] = {}
        for pod in pods:
            if pod in shares and pod.cards not in kept:
                by_card.setdefault(pod.cards, []).append(pod)
        cards, whole = sorted(by_card.values(), key=self._gpus_of), partial(_cards_of, node.name)
        for count in range(max(0, lacking - sum(map(whole, pods))), min(lacking, len(cards)) + 1):
            for some in islice(combinations(cards, count), MAX_CHOICES_OF_CARDS):
                gone = [pod for card in some for pod in card]
                left = [Shortage(n - sum(map(eased, gone)), eased) for n, eased in shortages]
                left = [s for s in (Shortage(lacking - count, whole), *left) if s.amount > 0]
                rest = [pod for pod in pods if pod not in gone]
                yield from (gone + each for each in self._covers(left, rest))

    def _covers(self, shortages: Sequence[Shortage], pods: Batch) -> list[Batch]:
        """Of these, which are the cheapest first."""
        alike: dict[tuple[tuple[int, ...], Hashable], Batch] = {}
        for pod in pods if shortages else ():
            if any(amounts := tuple([each.eased_by(pod) for each in shortages])):
                alike.setdefault((amounts, self._likeness(pod)), []).append(pod)
        needs = tuple([each.amount for each in shortages])
        found = _covers(needs, list(alike.values()), [amounts for amounts, _ in alike])
        self._cycle.effort += POD_EFFORT * (len(pods) + len(found))
        return found

    def _gpus_of(self, pods: Batch) -> int:
        return sum(self._gpus[self._position[pod]] for pod in pods)

    def cheapest_first(self, pods: Batch) -> Batch:
        position, gpus, ties, last = self._position, self._gpus, self._ties, self._last_ties
        return sorted(
            pods, key=lambda pod: (gpus[at := position[pod]], ties[at], last[at], pod.key)
        )

    def _likeness(self, pod: PodState) -> Hashable:
        """Equal for pods of which, by every rule, the cheapest will do as well as any."""
        job, cycle = job_of(pod), self._cycle
        gang = None if job.placed_count == 1 else (job.set_of(pod), pod.membership.leader)
        key = gang, job.spec.queue, pod.charge.gpu, cycle.has_started(pod)
        if cycle.state.catalog.budgets or self._by_labels or cycle.state.catalog.queue_policies:
            labels = self._by_labels and (pod.namespace, *sorted(pod.labels.items()))
            return key, labels, self._candidates.columns.kind.item(self._position[pod])
        return key

    def _priced(self, sets: Iterable[Batch]) -> list[VictimSet]:
        priced: dict[frozenset[PodState], VictimSet] = {}
        for pods in sets:
            if (lost := self._lost_with(pods)) is not None:
                self._cycle.effort += POD_EFFORT * len(lost)
                gpus = ties = last = 0
                for at in self._candidates.columns.positions(lost):
                    gpus, ties = gpus + self._gpus[at], ties + self._ties[at]
                    last += self._last_ties[at]
                priced.setdefault(frozenset(lost), VictimSet(pods, lost, gpus, ties, last))
        return sorted(priced.values(), key=lambda each: (each.gpus, each.ties, each.last_ties))

    def _lost_with(self, pods: Batch) -> Batch | None:
        """None if that would stop a job within its minimum runtime."""
        gangs: dict[Job, Batch] = {}
        for pod in pods:
            if (job := job_of(pod)).placed_count > 1:
                gangs.setdefault(job, []).append(pod)
        lost, cycle = pods, self._cycle
        for job, own in gangs.items():
            rest, stops = useless_without(cycle, job, own, any(map(cycle.has_started, own)))
            if stops and self._candidates.is_too_young(own[0]):
                return None
            if rest and self._candidates.may_evict(own[0]):
                lost = list(dict.fromkeys([*lost, *rest]))
        return lost

    def _rivals(self, conflict: Conflict, node: NodeState) -> Iterator[PodState]:
        """The candidates in the node's domain that count against the pod."""
        near = (conflict.domain == conflict.domain[node.row]) & (conflict.counts > 0)
        for row in np.flatnonzero(near).tolist():
            pods = self._cycle.state.allocations.rows[row].pods.values()
            self._cycle.effort += POD_EFFORT * len(pods)
            yield from filter(conflict.is_with, self._candidates.among(pods, self.pool))

    def _tried(self, node: NodeState, pod: PodState, pods: Batch, least: Batch) -> Iterator[Batch]:
        """Those that are needed of `least` and a card's pods, for each card; or else of all."""
        cards = [
            [each for each in pods if each.node == node.name and index in each.cards]
            for index in range(node.card_count if pod.shape.card_count else 0)
        ]
        if pod.shape.card_count > 1:
            busy = Counter(index for each in node.pods_in(LATER) for index in each.cards)
            cards = [each for index, each in enumerate(cards) if len(each) == busy[index]]
            cards.sort(key=self._gpus_of)
            cards = [[each for card in cards[: pod.shape.card_count] for each in card]]
        if pod.shape.plain and node.published:
            users = [{p for use in card.uses for p in use.pods} for card in dra_cards(node)]
            cards += [least, *([each for each in pods if each in some] for some in users)]
        elsewhere = [each for each in least if each.node != node.name]
        is_found = False
        for card in filter(None, cards):
            if (needed := self._needed(node, pod, [*elsewhere, *card])) is not None:
                is_found = True
                yield needed
        if not is_found and (needed := self._needed(node, pod, pods)) is not None:
            yield needed

    def _needed(self, node: NodeState, pod: PodState, pods: Batch) -> Batch | None:
        """Take them all, and reprieve the costliest first. None if the pod would still not fit."""
        cycle, victims, shape = self._cycle, Victims(self._cycle), pod.shape
        pods, fits = list(dict.fromkeys(pods)), partial(placement_on, cycle.state, pod, node, LATER)
        frees = {each: each.frees for each in pods if each.node == node.name}
        free = node.free_amounts(LATER)
        if not within(shape.min_resources, plus(free, total(frees.values()))):
            return None

        def can_stay(some: list[Victim]) -> bool:
            staying = {victim.pod for victim in some}
            gone = (each for p, each in frees.items() if p in victims and p not in staying)
            if not within(shape.min_resources, plus(free, total(gone))):
                return False
            cycle.effort += PLACEMENT_EFFORT
            return victims.put_back_among(some, [], cycle.place_on) and bool(fits())

        # Before all others, those stay whose loss would not be allowed.
        costs = {job_of(each): self._priced([[each]]) for each in reversed(pods)}
        may_evict = {job_of(each): self._candidates.may_evict(each) for each in pods}
        savepoint = cycle.trial.savepoint()
        taken = [victims.take(each) for each in pods]
        breaching = {job_of(v.pod) for v in taken if cycle.disruptions.is_breached(v.pod)}

        def order(job: Job) -> tuple[bool, int, int]:
            if job in breaching or not costs[job] or not may_evict[job]:
                return False, 0, 0
            return True, -costs[job][0].gpus, -costs[job][0].ties

        needed = None
        if fits():
            victims.reprieve(sorted(costs, key=order), can_stay)
            needed = [victim.pod for victim in victims]
        cycle.trial.roll_back(savepoint)
        return needed


def _shortages(node: NodeState, shape: Shape) -> list[Shortage]:
    """Of all but cards, and slices that could yet be made."""
    free, shortages = node.available(LATER).resources, []
    for resource, amount in shape.requests:
        lacking = amount - free.get(resource, 0)
        if lacking > 0 and not (node.partitioning and shape.has_slice(resource)):
            shortages.append(Shortage(lacking, partial(_request_of, node.name, resource)))
    return shortages


def _in_all(node: NodeState, shape: Shape) -> list[Shortage]:
    """Of GPUs, whichever cards they are on."""
    lacking = shape.gpu_milli - node.free_gpu_milli(LATER)
    return [Shortage(lacking, partial(_gpus_of, node.name))] if lacking > 0 else []


def _milli_of(node: str, card: int, pod: PodState) -> int:
    return pod.allocation.milli if pod.node == node and card in pod.cards else 0


def _cards_of(node: str, pod: PodState) -> int:
    return len(pod.cards) if pod.node == node and not pod.shape.is_fraction else 0


def _gpus_of(node: str, pod: PodState) -> int:
    return pod.frees.gpu if pod.node == node else 0


def _request_of(node: str, resource: str, pod: PodState) -> int:
    return dict(pod.shape.requests).get(resource, 0) if pod.node == node else 0


def _covers(
    needs: tuple[int, ...], kinds: list[Batch], eased: list[tuple[int, ...]]
) -> list[Batch]:
    """Sets of the first few pods of some kinds, each of which meets all needs with none to spare.

    If the limit leaves none of those, it gives the ones with some to spare.
    """
    if len(kinds) == 1 == len(needs):
        count = -(-needs[0] // eased[0][0])
        return [kinds[0][:count]] if count <= len(kinds[0]) else []
    most = [(0,) * len(needs)]
    for pods, amounts in zip(reversed(kinds), reversed(eased), strict=True):
        most.append(tuple([m + a * len(pods) for m, a in zip(most[-1], amounts, strict=True)]))
    most.reverse()
    minimal: list[Batch] = []
    others: list[Batch] = []
    stack: list[tuple[int, tuple[int, ...], tuple[tuple[int, int], ...]]] = [(0, needs, ())]
    for _ in range(len(kinds) + MAX_PARTIAL_SETS):
        if not stack:
            break
        kind, left, chosen = stack.pop()
        if max(left, default=0) <= 0:
            spare = any(max(map(int.__add__, left, eased[each])) <= 0 for each, _ in chosen)
            (others if spare else minimal).append(
                [pod for each, count in chosen for pod in kinds[each][:count]]
            )
        elif all(map(int.__le__, left, most[kind])):
            pairs = list(zip(left, eased[kind], most[kind + 1], strict=True))
            enough = max([-(-need // amount) for need, amount, _ in pairs if amount])
            fewest = max([-((rest - need) // amount) for need, amount, rest in pairs if amount])
            for count in range(max(fewest, 0), min(max(enough, 0), len(kinds[kind])) + 1):
                after = tuple([need - amount * count for need, amount, _ in pairs])
                stack.append((kind + 1, after, (*chosen, (kind, count)) if count else chosen))
    return minimal or others
