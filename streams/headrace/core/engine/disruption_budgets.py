"""PodDisruptionBudgets: how many more of a set of pods may be evicted."""

from collections import Counter, defaultdict
from collections.abc import Container
from functools import cached_property

from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.pods import PodState
from headrace.core.projections.selector_index import SelectorIndex
from headrace.core.state import ClusterState
from headrace_schemas.groups import DisruptionBudget


class Disruptions:
    """For one cycle. It must be asked about a pod before that pod is evicted in a trial."""

    def __init__(self, state: ClusterState, assumed: Container[str]) -> None:
        self._state, self._assumed = state, assumed
        self._budgets = state.catalog.budgets
        self._covered: dict[str, dict[str, list[PodState]]] = {}
        """By namespace, and then by budget."""
        self._covering: dict[str, list[DisruptionBudget]] = {}
        self._allowed: dict[str, int] = {}
        self._spent = Counter[str]()

    def covering(self, pod: PodState) -> list[DisruptionBudget]:
        if not self._budgets:
            return []
        if (found := self._covering.get(pod.key)) is None:
            near = (self._budgets[key] for key in sorted(self._index.that_may_select(pod)))
            found = self._covering[pod.key] = [b for b in near if matches(b.selector, pod.labels)]
        return found

    def spend(self, pod: PodState, count: int) -> None:
        for budget in self.covering(pod):
            self.allowed(budget)
            self._spent[budget.key] += count

    def _left(self, pod: PodState) -> int:
        return min((self.allowed(b) - self._spent[b.key] for b in self.covering(pod)), default=1)

    def objection(self, pod: PodState) -> str:
        budgets = self.covering(pod)
        if len(budgets) > 1:
            names = " and ".join(budget.key for budget in budgets[:2])
            return f"PodDisruptionBudgets {names} both cover {pod.key}, so it cannot be evicted"
        allowed = self.allowed(budgets[0])
        return f"PodDisruptionBudget (PDB) {budgets[0].key} allows too few evictions: {allowed}"

    def is_breached(self, pod: PodState) -> bool:
        # The API server refuses to evict a pod that has more than one budget.
        return self._left(pod) < 0 or len(self.covering(pod)) > 1

    def shields(self, pod: PodState) -> bool:
        """Whether the pod is running, and one more eviction would breach its budget."""
        return not pod.nominated and pod.key not in self._assumed and self.is_spent(pod)

    def is_spent(self, pod: PodState) -> bool:
        return len(self.covering(pod)) > 1 or self._left(pod) <= 0

    def allowed(self, budget: DisruptionBudget) -> int:
        if budget.key not in self._allowed:
            self._allowed[budget.key] = max(0, self._work_out(budget))
        return self._allowed[budget.key]

    @cached_property
    def _index(self) -> SelectorIndex[str]:
        def make() -> SelectorIndex[str]:
            index = SelectorIndex[str]()
            for key, budget in self._budgets.items():
                index.add(key, [budget.namespace], budget.selector)
            return index

        return self._state.columns.remembered("budgets", make)

    @cached_property
    def _by_namespace(self) -> dict[str, list[PodState]]:
        pods = defaultdict(list)
        for pod in self._state.pods.values():
            pods[pod.namespace].append(pod)
        return pods

    def _pods_of(self, budget: DisruptionBudget) -> list[PodState]:
        if (covered := self._covered.get(budget.namespace)) is None:
            covered = self._covered[budget.namespace] = defaultdict(list)
            for pod in self._by_namespace[budget.namespace]:
                for each in () if pod.finished else self.covering(pod):
                    covered[each.key].append(pod)
        return covered[budget.key]

    def _work_out(self, budget: DisruptionBudget) -> int:
        pods = self._pods_of(budget)
        if budget.allowed is not None:
            since = self._state.catalog.budget_offsets[budget.key]
            unreported = sum(p.evicted and (p.evicted_at > since or bool(p.eviction)) for p in pods)
            return budget.allowed - unreported
        healthy = sum(pod.stage == "bound" and pod.key not in self._assumed for pod in pods)
        expected = sum(not pod.terminating for pod in pods)
        if budget.max_unavailable is not None:
            return healthy - expected + _count(budget.max_unavailable, expected)
        return healthy - _count(budget.min_available or "0", expected)


def _count(amount: str, expected: int) -> int:
    """A percentage rounds up, as in Kubernetes."""
    return -(-int(amount[:-1]) * expected // 100) if amount.endswith("%") else int(amount)
