"""Where pods are and what they hold, by the API server's word and our own arithmetic."""

from collections import Counter
from collections.abc import Mapping

from kubernetes.utils import parse_quantity

from testbed.api import Api
from testbed.manifests import GPU, Json

MILLI = 1000


class Placement:
    """One reading of the cluster. Pods must be plain: no init containers or overhead."""

    def __init__(self, api: Api) -> None:
        self.room = {
            node["metadata"]["name"]: _amounts(node["status"]["allocatable"])
            for node in api.list("Node")
        }
        self.node_of: dict[str, str | None] = {}
        self.pods_on: dict[str, list[str]] = {}
        self.used: dict[str, Counter[str]] = {}
        for pod in api.list("Pod"):
            key = "{namespace}/{name}".format_map(pod["metadata"])
            self.node_of[key] = node = pod["spec"].get("nodeName")
            if node and pod["status"]["phase"] not in ("Succeeded", "Failed"):
                self.pods_on.setdefault(node, []).append(key)
                used = self.used.setdefault(node, Counter())
                used["pods"] += 1
                for container in pod["spec"]["containers"]:
                    used.update(_amounts(container["resources"].get("requests", {})))

    @property
    def bound(self) -> int:
        return sum(node is not None for node in self.node_of.values())

    def overcommitted(self) -> list[str]:
        """A node that does not exist has no room."""
        return sorted(
            name for name, used in self.used.items() if used - self.room.get(name, Counter())
        )

    def disagreements(self, node_rows: Mapping[str, Json]) -> list[str]:
        """The nodes whose row in the nodes table is wrong, missing or left over."""
        return sorted(
            name
            for name in self.room.keys() | node_rows.keys()
            if name not in self.room
            or name not in node_rows
            or not self._agrees(name, node_rows[name])
        )

    def _agrees(self, name: str, row: Json) -> bool:
        cards = row["cards"]
        room = Counter(row["allocatable"] | {GPU: len(cards)})
        used = Counter(row["used"] | {GPU: sum(card["used_milli"] for card in cards) / MILLI})
        return (
            room == self.room[name]
            and used == self.used.get(name, Counter())
            and row["pods"] == sorted(self.pods_on.get(name, ()))
        )


def _amounts(quantities: Mapping[str, str]) -> Counter[str]:
    return Counter(
        {
            name: int(parse_quantity(text) * (MILLI if name == "cpu" else 1))
            for name, text in quantities.items()
        }
    )
