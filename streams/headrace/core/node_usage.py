"""What a set of pods takes up on one node."""

from dataclasses import dataclass, field

from headrace.core.devices.grants import Grant
from headrace.core.devices.loads import NO_LOAD, Load
from headrace.core.shapes import Shape
from headrace.core.tally import tally


@dataclass(slots=True)
class Usage:
    resources: dict[str, int] = field(default_factory=dict)
    slices: dict[str, int] = field(default_factory=dict)
    """Those of the resources that are slices."""
    card_milli: dict[int, int] = field(default_factory=dict)
    gpu_milli: int = 0
    loads: dict[int, Load] = field(default_factory=dict)
    """By card, of the pods that are not counted in thousandths."""

    def charge(self, shape: Shape, grant: Grant, sign: int) -> None:
        resources = self.resources
        # `tally`, written out, since this is the fold's innermost loop.
        for resource, amount in shape.requests:
            if total := resources.get(resource, 0) + sign * amount:
                resources[resource] = total
            else:
                del resources[resource]
        for each in shape.slices:
            tally(self.slices, each.resource, sign * each.count)
        if not grant.loads:
            for index in grant.cards:
                tally(self.card_milli, index, sign * grant.milli)
            self.gpu_milli += sign * grant.milli * len(grant.cards)
            return
        for index, load in zip(grant.cards, grant.loads, strict=True):
            self.loads[index] = left = self.loads.get(index, NO_LOAD).plus(load, sign)
            if left == NO_LOAD:
                del self.loads[index]
