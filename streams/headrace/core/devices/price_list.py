"""The kinds of GPU that the cluster has, and so what a pod that has no place yet may cost."""

from weakref import WeakKeyDictionary

from headrace.core.amounts import Amounts
from headrace.core.devices.prices import SUBDIVIDED, Tariff, quote
from headrace.core.shapes import Shape
from headrace.core.tally import tally


class PriceList:
    def __init__(self) -> None:
        self.tariffs: dict[Tariff, int] = {}
        """How many nodes have each."""
        self.revision = 0
        self.has_dialects = self.has_subdivided = self.has_partitioning = False
        self._estimates: WeakKeyDictionary[Shape, Amounts] = WeakKeyDictionary()

    def count(self, tariff: Tariff, sign: int) -> None:
        known = len(self.tariffs)
        tally(self.tariffs, tariff, sign)
        if known != len(self.tariffs):
            dialects = {each.dialect for each in self.tariffs} - {None}
            self.has_dialects = bool(dialects)
            self.has_subdivided = not dialects.isdisjoint(SUBDIVIDED)
            self.has_partitioning = not dialects.isdisjoint(("nos-mig", "nos-mps"))
            self.revision += 1
            self._estimates.clear()

    def varies(self, shape: Shape) -> bool:
        """Whether what it costs may depend on its node."""
        return shape.is_priced_by_card or (self.has_subdivided and shape.card_count > 0)

    def estimate(self, shape: Shape) -> Amounts:
        """What it asks of its queue: the most that it could cost."""
        if not shape.is_priced_by_card:
            return shape.bulk
        if shape not in self._estimates:
            price = max((quote(tariff, shape) or 0 for tariff in self.tariffs), default=0)
            self._estimates[shape] = price or shape.bulk[0], *shape.bulk[1:]
        return self._estimates[shape]
