"""The order of arrivals in the packing experiment of the FGD paper (USENIX ATC'23)."""

import random
from collections.abc import Sequence
from dataclasses import replace

from headrace.errors import HeadraceError
from headrace.simulation.tables import MAX_ROWS
from headrace.simulation.trace import TracePod


def gpu_milli(pod: TracePod) -> int:
    gpus = pod.needs.gpus
    return gpus.count * gpus.milli if gpus else 0


def resample(pods: Sequence[TracePod], seed: int, target_milli: int | None) -> list[TracePod]:
    """Shuffle, then drop or redraw pods at random until their GPUs add up to the target."""
    chance = random.Random(seed)
    arrivals = chance.sample(pods, len(pods))
    if target_milli is None:
        return arrivals
    total = sum(map(gpu_milli, pods))
    if total > target_milli:
        dropped = set()
        for position in chance.sample(range(len(pods)), len(pods)):
            if total > target_milli:
                dropped.add(position)
                total -= gpu_milli(arrivals[position])
        return [pod for position, pod in enumerate(arrivals) if position not in dropped]
    if total * MAX_ROWS < target_milli * len(pods) or not total:
        raise HeadraceError(
            f"these pods cannot reach that demand within the limit of {MAX_ROWS:,} arrivals",
            "Lower --demand, or use a trace whose pods ask for more GPUs.",
        )
    names = {pod.name for pod in pods}
    while total + gpu_milli(drawn := chance.choice(pods)) <= target_milli:
        total += gpu_milli(drawn)
        name = f"{drawn.name}-copy-{len(arrivals)}"
        while name in names:
            name += "x"
        arrivals.append(replace(drawn, name=name))
    return arrivals
