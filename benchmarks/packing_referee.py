"""Judges a fill by the trace's files and the placements alone, with books of its own."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import numpy as np

CARD = 1000

Row = dict[str, str]


class FoulError(Exception):
    pass


def rows_by(path: Path, column: str) -> dict[str, Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return {row[column]: row for row in csv.DictReader(file)}


def allocation_at_demand(
    nodes: dict[str, Row], arrivals: Iterable[tuple[str, Row]], placements: dict[str, Row]
) -> dict[int, float]:
    """Raises `FoulError` for a pod placed where it does not fit, or dropped although it fits."""
    books, position = _Books(list(nodes.values())), {name: at for at, name in enumerate(nodes)}
    capacity, arrived, allocated = books.cards.sum(), 0, 0
    steps = defaultdict(list)
    for name, pod in arrivals:
        demand = int(pod["num_gpu"]) * int(pod["gpu_milli"])
        arrived += demand
        if placed := placements.get(name):
            cards = sorted({int(index) for index in placed["gpus"].split("|") if index})
            if not books.take(pod, position[placed["node"]], cards):
                raise FoulError(f"{name} does not fit where it was placed")
            allocated += demand
        elif books.fitting(pod).any():
            raise FoulError(f"{name} was dropped although it fits")
        steps[round(100 * arrived / capacity)].append(100 * allocated / capacity)
    return {demand: fmean(allocations) for demand, allocations in steps.items()}


class _Books:
    def __init__(self, nodes: list[Row]) -> None:
        counts = np.array([int(node["gpu"]) for node in nodes])
        self.cards = CARD * (np.arange(counts.max()) < counts[:, None])
        self._room = np.array([_amounts(node) for node in nodes])
        self._models = np.array([node["model"] for node in nodes])

    def fitting(self, pod: Row, nodes: slice = slice(None)) -> np.ndarray:
        count = int(pod["num_gpu"])
        fits = (self._room[nodes] >= _amounts(pod)).all(axis=1)
        fits &= (self.cards[nodes] >= int(pod["gpu_milli"])).sum(axis=1) >= count
        if count and pod.get("gpu_spec"):
            fits &= np.isin(self._models[nodes], pod["gpu_spec"].split("|"))
        return fits

    def take(self, pod: Row, node: int, cards: list[int]) -> bool:
        fits = self.fitting(pod, slice(node, node + 1)).all() and len(cards) == int(pod["num_gpu"])
        self._room[node] -= _amounts(pod)
        self.cards[node, cards] -= int(pod["gpu_milli"])
        return bool(fits and self.cards[node].min() >= 0)


def _amounts(row: Row) -> tuple[int, int]:
    return int(row["cpu_milli"]), int(row["memory_mib"])
